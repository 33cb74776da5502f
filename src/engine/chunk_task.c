#include "engine/chunk_task.h"

#include "base/clock.h"
#include "engine/io_queues.h"
#include "gds/driver.h"

#include <stdlib.h>

_Static_assert((size_t)MOST_PIECES <= (size_t)MOST_CHUNK_USES, "every piece is a use");

/* A cold chunk may have come in with its neighbour, so one warm fetch says little. */
enum { CONVINCING_FETCHES = 16 };

/* Asking how much memory is free takes longer than a small batch that is in the page cache. */
static struct cache_verdict judge(struct task *task) {
    struct job *job = task->job;
    if (task_is_remote(task))
        return (struct cache_verdict){true, REASON_URL};
    if (job->options.route != DUCT_ROUTE_AUTO)
        return (struct cache_verdict){job->options.route == DUCT_ROUTE_CACHED, REASON_FORCED};
    if (job->options.cache == DUCT_CACHE_AUTO && !job->has_met_disk)
        return (struct cache_verdict){true, REASON_FITS_IN_MEMORY};
    struct cache_question question = {.is_host = task_has_host_pieces(task),
                                      .shares_host_memory =
                                          task->transfer.memory.channel->shares_host_memory};
    return cache_policy_judge(&job->policy, question, clock_now());
}

static void note_way(struct task *task) {
    const struct chunk_read *read = &task->chunks->read;
    struct cache_verdict verdict = task->chunks->verdict;
    bool has_waited = read->file.has_waited, has_bypassed = read->file.has_bypassed;
    if (!read->has_fetched && task->way.side != SIDE_GPU)
        task->way.side = SIDE_NONE;
    if (gds_driver_of(task->way.route)) {
        task->way.reason = verdict.reason;
        return;
    }
    bool was_refused = has_bypassed && task->way.reason == REASON_GDS_REFUSED;
    task->way.route = task_is_remote(task) ? DUCT_ROUTE_REMOTE
                      : has_bypassed       ? DUCT_ROUTE_UNCACHED
                                           : DUCT_ROUTE_CACHED;
    task->way.reason = !read->has_fetched                             ? REASON_CHUNK_CACHE
                       : was_refused                                  ? REASON_GDS_REFUSED
                       : read->has_filled                             ? REASON_FILL_VALUE
                       : task_is_remote(task)                         ? REASON_URL
                       : has_bypassed || (has_waited && verdict.keep) ? verdict.reason
                       : has_waited                                   ? REASON_DECODED
                                                                      : REASON_RESIDENT;
}

void chunk_task_note_fetch(struct task *task) {
    const struct chunk_read *read = &task->chunks->read;
    struct job *job = task->job;
    if (read->file.has_waited) {
        job->has_met_disk = true;
        job->warm_fetches = 0;
    } else if (read->has_fetched && job->warm_fetches < CONVINCING_FETCHES) {
        job->warm_fetches++;
    }
}

static double read_start(const struct job *job) {
    return job->options.is_as_opened ? SINCE_OPENING : job->start_time;
}

/* This check tells a replacement before the read from one during it. A read of one object is of
 * one version either way, so that saves a request. */
duct_status chunk_task_check_before(struct task *task, duct_error *error) {
    struct job *job = task->job;
    if (task_is_remote(task) && task_bytes(task) == job->future->total_bytes)
        return DUCT_OK;
    return metadata_watch_check(task_array(task), read_start(job), job->start_time, error);
}

void chunk_task_return_permit(struct chunk_task *chunks) {
    if (chunks->fetch_permit)
        sem_post(chunks->fetch_permit);
    chunks->fetch_permit = NULL;
}

void chunk_task_end_read(struct chunk_task *chunks) {
    if (chunks->is_reading)
        chunk_read_end(&chunks->read, chunks->failure.status || !chunks->read.is_done);
    chunks->is_reading = false;
    chunk_task_return_permit(chunks);
}

static void free_chunks(struct task *task) {
    chunk_task_end_read(task->chunks);
    free(task->chunks->gpu);
    free(task->chunks);
}

static enum task_state deliver_rest(struct task *task) {
    note_way(task);
    if (!task->chunks->gpu)
        chunk_task_note_fetch(task);
    return delivery_end(&task->chunks->delivery.delivery);
}

/* After a failure this finds its cause. Otherwise it is the last transfer's check for all. */
static void check_after(struct task *task) {
    struct chunk_task *chunks = task->chunks;
    duct_error *error = &chunks->failure;
    drop_hold_if_local(task);
    if (error->status ? chunk_read_explain(&chunks->read, error->status, error)
                      : watch_list_check(&task->job->watches, read_start(task->job), error))
        task_fail(task, error);
    task->step = deliver_rest;
}

enum task_state chunk_task_hand_over(struct task *task, void (*blocking_step)(struct task *task)) {
    return (task_is_remote(task) ? task_wait_for_server : task_wait_for_disk)(task, blocking_step);
}

enum task_state chunk_task_finish(struct task *task) {
    struct job *job = task->job;
    duct_error *error = &task->chunks->failure;
    if (task->is_lost)
        return TASK_DONE;
    if (!error->status && !watch_list_add(&job->watches, task_array(task), error)) {
        uint64_t nbytes = task_bytes(task);
        if (atomic_fetch_add(&job->fetched_chunk_bytes, nbytes) + nbytes < job->future->total_bytes)
            return deliver_rest(task);
    }
    if (task->way.via != VIA_WORKER)
        return chunk_task_hand_over(task, check_after);
    check_after(task);
    task->step = NULL;
    return task->is_lost ? TASK_DONE : deliver_rest(task);
}

bool chunk_task_begin(struct task *task) {
    struct chunk_task *chunks = task->chunks = malloc(sizeof *chunks);
    if (!chunks)
        return false;
    task->clean_up = free_chunks;
    chunks->verdict = judge(task);
    chunks->is_reading = true;
    chunks->has_fetched = false;
    chunks->fetch_permit = NULL;
    chunks->gpu = NULL;
    chunks->failure.status = DUCT_OK;
    chunks->delivery.delivery.task = task;
    chunks->delivery.delivery.count = chunks->delivery.used_bytes = 0;

    struct job *job = task->job;
    const struct memory_end *memory = &task->transfer.memory;
    for (size_t index = 0; index < memory->count; index++)
        chunks->uses[index] = memory->pieces[index].chunk;
    bool bypasses = !chunks->verdict.keep, is_large = chunk_read_is_large(task_array(task));
    bool may_wait = task_is_remote(task) || is_large ||
                    ((job->has_met_disk || bypasses) && job->warm_fetches < CONVINCING_FETCHES);
    task->way = (struct way){
        .via = may_wait ? VIA_THREADS : VIA_WORKER, .dma = DUCT_DMA_NO, .side = task->way.side};
    struct chunk_request request = {
        .array = task_array(task),
        .uses = chunks->uses,
        .use_count = memory->count,
        .start = job->start_time,
        .deliver = chunk_delivery_take,
        .offer = chunk_delivery_offer,
        .context = &chunks->delivery,
        .should_bypass = bypasses,
        .is_likely_cold = job->has_met_disk && job->warm_fetches < CONVINCING_FETCHES,
        .skips_checksums = job->settings->checksums == DUCT_OFF && job->options.kind != JOB_VERIFY,
        .is_read_once = job->options.is_read_once,
        .may_wait = may_wait,
        .may_queue = may_wait && bypasses && !is_large && io_queues_uring(task->io),
    };
    chunk_read_begin(&chunks->read, &request);
    return true;
}
