/* A snapshot that the caller saves by other means. Unlike a save's, each copy is in one piece. */
#include "api/sized.h"
#include "base/error.h"
#include "base/limits.h"
#include "base/machine.h"
#include "base/thread.h"
#include "engine/engine.h"
#include "engine/route_snapshot.h"
#include "engine/scheduler.h"
#include "memory/locate.h"
#include "save/origin.h"
#include "transform/isal.h"

#include <stdlib.h>

#define NAME "the snapshot"
/* So that O_DIRECT can write each copy from where it lies. */
enum { COPY_ALIGNMENT = 4096 };

struct duct_snapshot {
    atomic_int references; /* the caller's and the job's */
    struct slab_lease lease;
    struct arena arena;
    bool has_deferred;
    size_t count;
    struct member {
        struct origin origin;
        uint64_t nbytes;
        struct snapshot_copy copy;
    } members[];
};

void duct_snapshot_release(duct_snapshot *snapshot) {
    if (!snapshot || --snapshot->references)
        return;
    slab_lease_end(&snapshot->lease);
    arena_free(&snapshot->arena);
    free(snapshot);
}

static void end_job(void *context) {
    duct_snapshot *snapshot = context;
    for (size_t index = 0; index < snapshot->count; index++)
        origin_close(&snapshot->members[index].origin);
    duct_snapshot_release(snapshot);
}

static duct_status add_source(duct_snapshot *snapshot, struct batch_builder *builder,
                              const void *theirs, duct_error *error) {
    struct member *member = &snapshot->members[snapshot->count++];
    duct_source source = DUCT_SOURCE_INIT;
    duct_status status = sized_import(&source, theirs, "duct_source", error);
    if (!status)
        status = origin_measure(&source, &member->nbytes, error);
    if (!status && member->nbytes > INT64_MAX)
        status = fail_memory(error);
    if (!status && member->nbytes)
        status = origin_find(builder, &snapshot->arena, &source, &member->origin, error);
    if (!status && member->nbytes)
        status = origin_defer(&snapshot->arena, &source, &member->origin, error);
    snapshot->has_deferred |= member->origin.deferral != NULL;
    return WITH_PREFIX(status, error, "source %zu", snapshot->count - 1);
}

/* The channel of a source's GPU, or else of the current one. NULL if there is no GPU. */
static struct channel *find_pinner(struct job *job) {
    for (size_t index = 0; index < job->channel_count; index++)
        if (job->channels[index]->place.memory->pin)
            return job->channels[index];
    struct place place;
    struct channel *channel = NULL;
    bool is_open = !memory_place_for(DUCT_MEMORY_PINNED, DUCT_GPU_CURRENT, &place, NULL) &&
                   !job_channel(job, &place, &channel, NULL);
    return is_open ? channel : NULL;
}

static uint64_t room_for(const struct member *member) {
    return round_up(member->nbytes, COPY_ALIGNMENT);
}

/* A new slab ends where a copy does, so none of it is wasted. */
static uint64_t slab_bytes_from(const duct_snapshot *snapshot, size_t index) {
    uint64_t nbytes = 0;
    while (index < snapshot->count && nbytes < SLAB_BYTES)
        nbytes += room_for(&snapshot->members[index++]);
    return nbytes;
}

static duct_status place_copies(duct_snapshot *snapshot, const struct batch_builder *builder,
                                void **copies, duct_error *error) {
    /* It claims nothing, so it leaves the budgets of saves alone. */
    snapshot->lease = slab_lease_begin(builder->job->snapshots, 0, 0);
    struct channel *pinner = find_pinner(builder->job);
    struct pool_slab *slab = NULL;
    for (size_t index = 0, used = 0; index < snapshot->count; index++) {
        struct member *member = &snapshot->members[index];
        copies[index] = NULL;
        if (!member->nbytes)
            continue;
        if (!slab || room_for(member) > slab->nbytes - used) {
            slab = slab_lease_grow(&snapshot->lease, room_for(member),
                                   slab_bytes_from(snapshot, index));
            used = 0;
            if (slab)
                staging_share_with_children(slab->staging);
        }
        if (!slab)
            return fail_memory(error);
        member->copy = (struct snapshot_copy){.channel = member->origin.channel,
                                              .data = member->origin.data,
                                              .object = member->origin.object,
                                              .nbytes = member->nbytes,
                                              .deferral = member->origin.deferral,
                                              .to = slab->data + used,
                                              .slab = slab,
                                              .pinner = pinner};
        copies[index] = member->copy.to;
        used += room_for(member);
    }
    return DUCT_OK;
}

/* The early ones are the copies that are not deferred, and the sums of those that are. */
static duct_status plan_copies(const duct_snapshot *snapshot, bool is_early,
                               const struct batch_builder *builder, duct_error *error) {
    duct_status status = DUCT_OK;
    for (size_t index = 0; !status && index < snapshot->count; index++) {
        struct snapshot_copy copy = snapshot->members[index].copy;
        if (is_early && copy.deferral) {
            copy.to = NULL;
            copy.slab = NULL;
        }
        if (is_early || copy.deferral)
            status = snapshot_plan_add(builder->batch->plan, copy, error);
    }
    return status ? status : snapshot_plan_seal(builder->batch->plan, builder->job, error);
}

/* Runs one half as a job of its own, behind the gates of `outer`, and waits for it. */
static duct_status run_half(const duct_snapshot *snapshot, bool is_early,
                            const struct batch_builder *outer, duct_error *error) {
    struct job_options options = {.kind = JOB_SNAPSHOT, .path = "copying"};
    struct job *job = NULL;
    duct_status status = scheduler_start_job(outer->job->scheduler, &options, &job, error);
    if (status)
        return status;
    struct batch_builder builder;
    status = batch_begin(&builder, job, snapshot_plan_create(), error);
    if (!status)
        status = batch_wait_like(builder.batch, outer->batch, error);
    if (!status)
        status = plan_copies(snapshot, is_early, &builder, error);
    batch_submit(&builder, status);
    duct_future *future = job->future;
    scheduler_close_job(job);
    duct_status outcome = await_and_release(DUCT_OK, future, status ? NULL : error);
    return status ? status : outcome;
}

static bool is_summed(const duct_snapshot *snapshot) {
    for (const struct member *each = snapshot->members; each < snapshot->members + snapshot->count;
         each++)
        if (each->copy.deferral && each->copy.deferral->is_unsummed)
            return false;
    return true;
}

static duct_status plan_rest(const duct_snapshot *snapshot, const struct batch_builder *builder,
                             duct_error *error) {
    if (!snapshot->has_deferred)
        return plan_copies(snapshot, true, builder, error);
    duct_status status = run_half(snapshot, true, builder, error);
    if (status)
        return status;
    return is_summed(snapshot) ? plan_copies(snapshot, false, builder, error)
                               : run_half(snapshot, false, builder, error);
}

static duct_status start(duct_snapshot *snapshot, struct job *job, const duct_source *sources,
                         size_t count, void **copies, duct_error *error) {
    struct batch_builder builder;
    duct_status status = batch_begin(&builder, job, snapshot_plan_create(), error);
    /* The caller's header, not ours, decides how far apart the sources lie. */
    for (size_t index = 0; !status && index < count; index++)
        status =
            add_source(snapshot, &builder, (const char *)sources + index * sources->size, error);
    if (!status)
        status = place_copies(snapshot, &builder, copies, error);
    if (!status)
        status = plan_rest(snapshot, &builder, error);
    batch_submit(&builder, status);
    return status;
}

duct_status duct_snapshot_async(duct_engine *engine, const duct_source *sources, size_t count,
                                void **copies, duct_snapshot **result, duct_future **future,
                                duct_error *error) {
    if (count && !(sources && copies))
        return FAIL(error, DUCT_ERROR_ARGUMENT, NAME ": the sources or the copies are NULL");
    if (count > LIMIT_TENSORS)
        return FAIL(error, DUCT_ERROR_LIMIT, NAME ": there are more tensors than the limit of %d",
                    LIMIT_TENSORS);
    duct_snapshot *snapshot = calloc(1, sizeof *snapshot + count * sizeof *snapshot->members);
    if (!snapshot)
        return FAIL_MEMORY(error, NAME);
    struct job_options options = {
        .kind = JOB_SNAPSHOT, .path = NAME, .on_end = end_job, .context = snapshot};
    struct job *job = NULL;
    duct_error failure;
    snapshot->references = 2;
    if (engine_start_job(engine, &options, &job, &failure) ||
        start(snapshot, job, sources, count, copies, &failure)) {
        error_prefix(&failure, NAME);
        if (job)
            abandon_job(job, &failure);
        slab_lease_end(&snapshot->lease);
        arena_free(&snapshot->arena);
        free(snapshot);
        return fail_with(error, &failure);
    }
    *result = snapshot;
    *future = job->future;
    scheduler_close_job(job);
    return DUCT_OK;
}

static duct_status check_copy(void *context, size_t index, duct_error *error) {
    const struct snapshot_copy *copy = &((const duct_snapshot *)context)->members[index].copy;
    return copy->deferral ? deferral_check(copy->deferral, crc32_of(copy->to, copy->nbytes), error)
                          : DUCT_OK;
}

duct_status duct_snapshot_check(duct_snapshot *snapshot, duct_error *error) {
    enum { MOST_THREADS = 8 };
    duct_error failure;
    unsigned threads = (unsigned)smaller(divide_up(machine_cpus(""), 2), MOST_THREADS);
    return snapshot->has_deferred &&
                   thread_for_each(snapshot->count, threads, check_copy, snapshot, &failure)
               ? fail_with(error, &failure)
               : DUCT_OK;
}
