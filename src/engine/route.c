#include "engine/route.h"

#include "base/clock.h"
#include "base/error.h"
#include "engine/route_dma.h"
#include "store/local/io.h"
#include "store/local/page_cache.h"

#include <fcntl.h>

/* Where only a trial read can tell, one miss stands for this much of the file. */
#define COLD_STRETCH_BYTES (32 * MIB)
/* Smaller copies use the link less well. */
#define LEAST_HALF_BLOCK_BYTES MIB
/* For a small job. */
#define LEAST_SHARED_BYTES (256 * KIB)
/* Shards hold different numbers of a job's chunks, and the workers should end together. */
enum { CHUNK_TASKS_PER_WORKER = 4 };

static bool is_resident(struct job *job, const struct range_end *range) {
    pthread_mutex_lock(&job->stretch_mutex);
    bool presumed_cold = job->cold.object == range->object && range->offset >= job->cold.start &&
                         range->offset < job->cold.end;
    pthread_mutex_unlock(&job->stretch_mutex);
    if (presumed_cold)
        return false;
    enum residency residency =
        page_cache_residency(local_file_of(range->object), range->offset, range->length);
    if (residency == ABSENT_BY_TRIAL) {
        pthread_mutex_lock(&job->stretch_mutex);
        job->cold =
            (struct cold_stretch){range->object, range->offset, range->offset + COLD_STRETCH_BYTES};
        pthread_mutex_unlock(&job->stretch_mutex);
    }
    return residency == RESIDENT;
}

/* Not slices with gaps, nor small tensors: their cost is in the calls. */
static bool is_bulk_for_gpu(const struct task *task) {
    return !task_is_on_host(task) && task->transfer.memory.count == 1 &&
           task_bytes(task) == task->transfer.range.length;
}

/* The copy out of the page cache is faster into slots that the CPU still caches, so it does best
 * with fewer bytes under way than a disk or a server needs. A small job is cut finer still, so that
 * every worker has a part and the link starts early. */
size_t route_block_bytes(const struct job *job, const struct plan *plan) {
    size_t nbytes = job->settings->block_bytes;
    if (plan->chunk_bytes && !plan->has_remote_chunks)
        nbytes = smaller(nbytes,
                         larger(job->chunk_bytes / job->settings->threads / CHUNK_TASKS_PER_WORKER,
                                LEAST_SHARED_BYTES));
    if (job->is_copy_bound && !job->has_chosen_gpu && nbytes / 2 >= LEAST_HALF_BLOCK_BYTES)
        nbytes /= 2;
    uint64_t share = job->spanned_bytes / job->settings->threads;
    while (job->is_warm && plan->spanned_bytes && nbytes > larger(share, LEAST_SHARED_BYTES))
        nbytes /= 2;
    return nbytes;
}

static bool can_bypass(const struct task *task) {
    struct local_file *file = task_file(task);
    return task_is_write(task) ? local_may_write_direct(file) : local_direct_alignment(file) != 0;
}

static enum task_state go_cached(struct task *task, enum reason reason) {
    task->way.reason = reason;
    return task_is_write(task) ? route_cached_write(task) : route_cached_read(task, false);
}

/* Nothing is padded, or read and written back: a neighbour may be writing the rest of the page. */
static enum task_state bypass(struct task *task, enum reason reason) {
    const struct range_end *range = &task->transfer.range;
    if (task_is_write(task) && (range->offset | range->length) % range->object->write_grain)
        return go_cached(task, REASON_PARTIAL_PAGE);
    task->way.reason = reason;
    return route_dma(task);
}

static enum task_state force_bypass(struct task *task) {
    duct_error error;
    if (route_dma_check(task, &error))
        return task_fail(task, &error);
    if (can_bypass(task))
        return bypass(task, REASON_FORCED);
    error_set(&error, DUCT_ERROR_UNSUPPORTED, 0,
              "%s: route '%s' needs O_DIRECT, which this file system refuses",
              task->transfer.range.object->path, duct_route_name(task->job->options.route));
    return task_fail(task, &error);
}

static enum task_state choose_by_policy(struct task *task) {
    struct cache_question question = {
        .is_host = task_has_host_pieces(task),
        .shares_host_memory = task->transfer.memory.channel->shares_host_memory,
        .is_raw = task_file(task)->is_raw,
        .is_writable = task_file(task)->access_mode != O_RDONLY,
        .is_scattered = task->job->options.is_scattered,
    };
    struct cache_verdict verdict = cache_policy_judge(&task->job->policy, question, clock_now());
    if (verdict.keep)
        return go_cached(task, verdict.reason);
    return can_bypass(task) && local_can_reopen_direct(task_file(task))
               ? bypass(task, verdict.reason)
               : go_cached(task, REASON_NO_DIRECT_IO);
}

static enum task_state refuse_remote(struct task *task) {
    duct_error error;
    error_set(&error, DUCT_ERROR_UNSUPPORTED, 0, "%s: route 'remote' only reads URLs",
              task->transfer.range.object->path);
    return task_fail(task, &error);
}

static enum task_state route_local(struct task *task) {
    duct_route route = task->job->options.route;
    bool is_forced = route != DUCT_ROUTE_AUTO;
    bool may_be_cached = !is_forced || route == DUCT_ROUTE_CACHED;
    bool is_warm =
        may_be_cached && !task_is_write(task) && is_resident(task->job, &task->transfer.range);
    task->job->is_warm = is_warm && !task_is_on_host(task);
    task->job->is_copy_bound = is_warm && is_bulk_for_gpu(task);
    if (is_warm) {
        task->job->is_queueing = false;
        task->way.reason = is_forced ? REASON_FORCED : REASON_RESIDENT;
        return route_cached_read(task, true);
    }
    if (!may_be_cached)
        return force_bypass(task);
    if (is_forced || task_file(task)->lives_in_memory)
        return go_cached(task, is_forced ? REASON_FORCED : REASON_IN_MEMORY);
    return choose_by_policy(task);
}

enum task_state route_begin(struct task *task) {
    const struct store_object *object = task->transfer.range.object;
    if (task->job->options.own_route)
        return task->job->options.own_route->begin(task);
    if (task->job->options.route == DUCT_ROUTE_REMOTE && !object->is_from_server)
        return refuse_remote(task);
    if (object->kind == STORE_LOCAL_FILE)
        return route_local(task);
    task->job->is_warm = task->job->is_copy_bound = false;
    if (object->kind == STORE_STREAM)
        return route_stream(task);
    if (object->kind == STORE_CHUNKS)
        return route_chunks(task);
    return object->kind == STORE_REMOTE ? route_remote(task) : route_other_object(task);
}
