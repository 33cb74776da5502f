#include "save/snapshot.h"

#include "base/error.h"
#include "base/thread.h"
#include "engine/route_snapshot.h"
#include "engine/scheduler.h"
#include "save/rechunk.h"
#include "save/snapshot_places.h"

#include <stdlib.h>

/* How often a waiting caller is asked whether it wants to stop. */
#define ASKING_SECONDS 0.02

static duct_status plan_copies(const struct snapshot *snapshot, bool are_deferred,
                               struct plan *plan, duct_error *error) {
    duct_status status = DUCT_OK;
    for (size_t index = 0; !status && index < snapshot->segment_count; index++) {
        const struct segment *segment = &snapshot->segments[index];
        const struct write_item *item = &segment->item;
        struct snapshot_copy copy = {.channel = item->channel,
                                     .data = item->data,
                                     .object = item->object,
                                     .position = item->position,
                                     .nbytes = item->nbytes,
                                     .deferral = item->deferral,
                                     .to = segment->copy,
                                     .slab = segment->slab,
                                     .pinner =
                                         item->channel->place.memory->pin ? item->channel : NULL};
        if (are_deferred == (item->deferral != NULL))
            status = snapshot_plan_add(plan, copy, error);
    }
    return status;
}

static bool is_deferred(const struct save *save, size_t index) {
    return save->origins[index].deferral && !save->tensors[index].duplicate_of;
}

/* What the call waits for: the sums of the deferred sources, and the copies of the others. */
static duct_status plan_early(const struct snapshot *snapshot, struct batch *batch,
                              duct_error *error) {
    const struct save *save = snapshot->save;
    duct_status status = batch_wait_like(batch, save->builder.batch, error);
    for (size_t index = 0; !status && index < save->count; index++) {
        const struct origin *origin = &save->origins[index];
        struct snapshot_copy sum = {.channel = origin->channel,
                                    .data = origin->data,
                                    .nbytes = save->tensors[index].info.nbytes,
                                    .deferral = origin->deferral};
        if (is_deferred(save, index))
            status = snapshot_plan_add(batch->plan, sum, error);
    }
    return status ? status : plan_copies(snapshot, false, batch->plan, error);
}

static void end_late_copies(void *context);

/* The snapshot's jobs borrow the channels of the save's, which stays open for longer. `future` is
 * set if the job has started, also after a failure. */
static duct_status start_copies(struct snapshot *snapshot, bool is_late, duct_future **future,
                                duct_error *error) {
    struct save *save = snapshot->save;
    struct job_options options = {.kind = JOB_SNAPSHOT,
                                  .path = save->destination.path,
                                  .on_end = is_late ? end_late_copies : NULL,
                                  .context = snapshot};
    struct job *job = NULL;
    duct_status status = scheduler_start_job(save->job->scheduler, &options, &job, error);
    if (status)
        return status;
    save->feeders += is_late;
    struct batch_builder builder;
    status = batch_begin(&builder, job, snapshot_plan_create(), error);
    if (!status)
        status = is_late ? plan_copies(snapshot, true, builder.batch->plan, error)
                         : plan_early(snapshot, builder.batch, error);
    if (!status)
        status = snapshot_plan_seal(builder.batch->plan, job, error);
    batch_submit(&builder, status);
    if (status)
        future_fail(job->future, error);
    *future = job->future;
    snapshot->late_copies = is_late ? job->future : NULL;
    scheduler_close_job(job);
    return status;
}

static duct_status fail_cancelled(const struct save *save, duct_error *error) {
    return FAIL(error, DUCT_ERROR_CANCELLED, "%s: the save was cancelled", save->destination.path);
}

/* Releases the future. Nothing is in flight afterwards, whatever the outcome. */
static duct_status await_copies(const struct save *save, duct_future *future, duct_error *error) {
    while (!duct_future_poll(future, ASKING_SECONDS)) {
        if (thread_should_stop()) {
            duct_future_cancel(future);
            await_and_release(DUCT_OK, future, NULL);
            return fail_cancelled(save, error);
        }
    }
    return await_and_release(DUCT_OK, future, error);
}

static duct_status start_writes(const struct snapshot *snapshot, duct_error *error) {
    struct save *save = snapshot->save;
    if (snapshot_has_one_plan(save)) {
        batch_submit(&save->builder, DUCT_OK);
        return DUCT_OK;
    }
    struct write_plan *plan = write_plan_create();
    struct batch_builder builder;
    duct_status status = batch_begin(&builder, save->job, write_plan_base(plan), error);
    if (!status)
        status = snapshot_plan_writes(snapshot, plan, error);
    if (!status)
        status = write_plan_seal(plan, error);
    batch_submit(&builder, status);
    return status;
}

/* The future is taken from the save, so that it resolves once. */
void snapshot_free_sources(struct save *save) {
    duct_future *copied = atomic_exchange(&save->copied, NULL);
    if (copied)
        future_resolve(copied);
    duct_future_release(copied);
}

static void end_reader(void *context) {
    struct save *save = context;
    if (!--save->readers)
        snapshot_free_sources(save);
}

void snapshot_stop_feeding(struct save *save) {
    if (--save->feeders)
        return;
    rechunk_submit(save);
    scheduler_close_job(save->job);
}

static void free_snapshot(struct snapshot *snapshot) {
    free(snapshot->items);
    free(snapshot->segments);
    free(snapshot);
}

static void end_late_copies(void *context) {
    struct snapshot *snapshot = context;
    struct save *save = snapshot->save;
    duct_error error;
    duct_status status = future_failure(snapshot->late_copies, &error);
    if (!status && (status = start_writes(snapshot, &error)))
        error_prefix(&error, "%s", save->destination.path);
    if (status)
        future_fail(save->job->future, &error);
    /* The job is stopping and runs none of it, but the caller may be waiting on that plan. */
    if (status && snapshot_has_one_plan(save))
        batch_submit(&save->builder, DUCT_OK);
    free_snapshot(snapshot);
    end_reader(save);
    snapshot_stop_feeding(save);
}

/* The bytes of the deferred sources; 0 unless all of them have their sums. */
static uint64_t bytes_summed(const struct save *save) {
    uint64_t nbytes = 0;
    for (size_t index = 0; index < save->count; index++) {
        if (is_deferred(save, index) && save->origins[index].deferral->is_unsummed)
            return 0;
        nbytes += is_deferred(save, index) ? save->tensors[index].info.nbytes : 0;
    }
    return nbytes;
}

static bool has_deferred(const struct save *save) {
    size_t index = 0;
    while (index < save->count && !is_deferred(save, index))
        index++;
    return index < save->count;
}

/* Starts the direct writes too, if they have a plan of their own. */
static duct_status copy_early(struct snapshot *snapshot, bool *writes_directly, duct_error *error) {
    struct save *save = snapshot->save;
    duct_future *copies = NULL;
    duct_status status = snapshot_place(snapshot, error);
    if (!status && (snapshot->segment_count || has_deferred(save)))
        status = start_copies(snapshot, false, &copies, error);
    *writes_directly = write_plan_unstable_bytes(save->plan);
    save->readers = 1 + *writes_directly;
    write_plan_notify(save->plan, end_reader, save);
    bool is_brief = !snapshot->must_await_writes; /* then the writes would only delay the call */
    bool has_one_plan = snapshot_has_one_plan(save);
    if (!is_brief && !has_one_plan)
        batch_submit(&save->builder, status);
    if (status && copies)
        await_and_release(DUCT_OK, copies, NULL);
    if (status)
        error_prefix(error, "%s", save->destination.path);
    else if (copies)
        status = await_copies(save, copies, error);
    if (has_one_plan ? status != DUCT_OK : is_brief)
        batch_submit(&save->builder, status);
    return status;
}

/* Takes the snapshot over. `late` is set if the copies of the deferred sources have started. */
static duct_status go_on(struct snapshot *snapshot, duct_future **late, duct_error *error) {
    struct save *save = snapshot->save;
    duct_status status = has_deferred(save) ? start_copies(snapshot, true, late, error)
                                            : start_writes(snapshot, error);
    if (!*late && status && snapshot_has_one_plan(save))
        batch_submit(&save->builder, status);
    if (!*late)
        free_snapshot(snapshot);
    return WITH_PREFIX(status, error, "%s", save->destination.path);
}

static duct_status copy_and_write(struct snapshot *snapshot, duct_future **copied,
                                  duct_error *error) {
    struct save *save = snapshot->save;
    duct_report *report = &save->job->future->report.summary;
    bool writes_directly = false;
    duct_status status = copy_early(snapshot, &writes_directly, error);
    if (status) {
        free_snapshot(snapshot);
        return status;
    }
    uint64_t deferred_bytes = bytes_summed(save);
    *copied = deferred_bytes ? future_create() : NULL;
    save->copied = *copied;
    bool must_await_writes = writes_directly && (snapshot->must_await_writes || !*copied);
    report->deferred_bytes = *copied ? deferred_bytes : 0;
    report->deferred_direct_bytes = *copied ? report->deferred_direct_bytes : 0;
    duct_future *late = NULL;
    status = go_on(snapshot, &late, error);
    if (!status && must_await_writes && !write_plan_wait(save->plan, &save->job->future->stopping))
        status = fail_cancelled(save, error);
    if (status) {
        duct_future_cancel(late);
        await_and_release(late ? DUCT_OK : status, late, NULL);
        duct_future_release(*copied);
        return status;
    }
    if (late && !*copied)
        return await_copies(save, late, error);
    duct_future_release(late);
    return DUCT_OK;
}

duct_status snapshot_and_start(struct save *save, duct_future **copied, duct_error *error) {
    struct snapshot *snapshot = calloc(1, sizeof *snapshot);
    if (!snapshot) {
        batch_destroy(save->builder.batch);
        return FAIL_MEMORY(error, save->destination.path);
    }
    snapshot->save = save;
    atomic_bool is_interrupted = false;
    thread_set_stop_callback(&is_interrupted, save->options.should_stop, save->options.user);
    duct_status status = copy_and_write(snapshot, copied, error);
    thread_set_stop_flag(NULL);
    return status;
}

duct_status snapshot_check_deferred(const struct save *save, duct_error *error) {
    duct_status status = DUCT_OK;
    for (size_t index = 0; !status && index < save->count; index++)
        if (is_deferred(save, index))
            status = deferral_check(save->origins[index].deferral,
                                    save->tensors[index].checksum.value, error);
    return WITH_PREFIX(status, error, "%s", save->destination.path);
}
