/* The steps of a transfer of chunks. While their files are in the page cache, one worker fetches,
 * decodes and delivers them, so that they stay in its CPU's cache. Otherwise they are fetched as
 * ranges are, by io_uring or by a thread that may wait, while the workers decode others. */
#include "engine/route.h"

#include "base/error.h"
#include "base/thread.h"
#include "engine/chunk_task.h"
#include "engine/gpu_chunks.h"
#include "engine/io_queues.h"

/* Less than this is decoded where it was fetched, since handing it over would add a tenth. */
#define LEAST_HANDED_BYTES MIB

/* Both return whether the read goes on. */

static bool fetch(struct task *task) {
    struct chunk_task *chunks = task->chunks;
    drop_hold_if_local(task);
    duct_status status =
        chunks->has_fetched ? DUCT_OK : chunk_task_check_before(task, &chunks->failure);
    chunks->has_fetched = true;
    chunks->failure.status = status ? status : chunk_read_fetch(&chunks->read, &chunks->failure);
    if (chunks->failure.status || chunks->read.is_done)
        chunk_task_end_read(chunks);
    return chunks->is_reading;
}

static bool decode(struct task *task) {
    struct chunk_task *chunks = task->chunks;
    drop_hold_if_local(task);
    chunks->failure.status = chunk_read_decode(&chunks->read, &chunks->failure);
    chunk_task_return_permit(chunks);
    if (chunks->failure.status || chunks->read.is_done)
        chunk_task_end_read(chunks);
    return chunks->is_reading;
}

static void fetch_on_thread(struct task *task);

static enum task_state decode_on_worker(struct task *task) {
    return decode(task) ? chunk_task_hand_over(task, fetch_on_thread) : chunk_task_finish(task);
}

static void on_ring_result(struct uring_request *request, int result) {
    struct task *task = CONTAINER_OF(request, struct task, ring_request);
    task->chunks->read.fetch.direct.result = result;
    task->step = decode_on_worker;
    task->on_return(task);
}

static void queue_read(struct task *task) {
    const struct store_fetch *fetch = &task->chunks->read.fetch;
    task->way.via = VIA_URING;
    task->ring_request = (struct uring_request){.descriptor = fetch->direct.descriptor,
                                                .offset = fetch->direct.offset,
                                                .data = fetch->data,
                                                .length = (uint32_t)fetch->direct.length,
                                                .done = on_ring_result};
    task_drop_hold(task);
    uring_submit(io_queues_uring(task->io), &task->ring_request);
}

/* Whoever has a permit, a claim on a chunk or a share of the quota needs only a worker to go on,
 * and workers wait for none of those. So these threads cannot all wait for each other. */
static void fetch_on_thread(struct task *task) {
    struct chunk_task *chunks = task->chunks;
    drop_hold_if_local(task);
    do {
        chunks->fetch_permit =
            task_is_remote(task) ? &task->io->remote_fetches : &task->io->local_fetches;
        while (sem_wait(chunks->fetch_permit) != 0)
            continue;
        if (!fetch(task))
            break;
        if (chunks->read.fetch.direct.is_pending) {
            task->hand_on = queue_read;
            return;
        }
        if (chunk_read_bytes_to_decode(&chunks->read) >= LEAST_HANDED_BYTES) {
            task->step = decode_on_worker;
            return;
        }
    } while (decode(task));
    task->step = chunk_task_finish;
}

static enum task_state read_on_worker(struct task *task) {
    thread_set_stop_flag(&task->job->future->stopping);
    while (fetch(task) && decode(task))
        continue;
    enum task_state state = chunk_task_finish(task);
    thread_set_stop_flag(NULL);
    return state;
}

enum task_state route_chunks(struct task *task) {
    chunk_cache_set_budget(&task_array(task)->caches->chunks,
                           task->job->settings->chunk_cache_bytes);
    if (!chunk_task_begin(task)) {
        duct_error error;
        fail_memory(&error);
        return task_fail_naming_file(task, &error);
    }
    if (gpu_chunks_choose(task))
        return gpu_chunks_begin(task);
    if (task->way.via != VIA_WORKER)
        return chunk_task_hand_over(task, fetch_on_thread);
    if (!task->is_helping)
        return read_on_worker(task);
    task->step = read_on_worker;
    return TASK_LONG;
}
