/* Route `uncached`: O_DIRECT. An unaligned range is widened within its slot, and the copies then
 * start at the right byte, so nothing needs fixing afterwards. */
#include "engine/route.h"

#include "engine/readers.h"
#include "store/local.h"

static struct local_file *file_of(const struct task *task) {
    return local_file_of(task->transfer.source.object);
}

/* The widened range may reach beyond the end of the file; the source does not. */
static size_t needed_bytes(const struct task *task) {
    const struct range_end *source = &task->transfer.source;
    return source->offset + source->length - task->ring_read.offset;
}

static void read_on_thread(struct pool_work *work) {
    struct task *task = CONTAINER_OF(work, struct task, work);
    const struct uring_read *read = &task->ring_read;
    duct_error error;
    task->is_read = !task->job->future->stopping;
    if (task->is_read && local_read_direct(file_of(task), read->offset, read->data, read->length,
                                           needed_bytes(task), &error))
        task_fail(task, &error);
    task->on_read(task);
}

static void hand_to_threads(struct task *task) {
    task->lane = LANE_UNCACHED_THREADS;
    task->work.run = read_on_thread;
    thread_pool_submit(task->readers->threads, &task->work);
}

/* After a short or failed read a thread tries again; it finishes, or finds the words. */
static void on_ring_result(struct uring_read *read, int result) {
    struct task *task = CONTAINER_OF(read, struct task, ring_read);
    local_give_back(file_of(task), read->descriptor);
    task->is_read = result >= 0 && (size_t)result >= needed_bytes(task);
    if (task->is_read)
        task->on_read(task);
    else
        hand_to_threads(task);
}

static bool can_read_in_place(const struct transfer *transfer, size_t alignment) {
    const struct piece *piece = &transfer->sink.pieces[0];
    return transfer->sink.channel->place.memory->is_addressable &&
           piece->row_bytes == transfer->source.length &&
           (transfer->source.offset | piece->row_bytes | (uintptr_t)piece->data) % alignment == 0;
}

bool route_uncached_read(struct task *task, size_t alignment) {
    const struct range_end *source = &task->transfer.source;
    size_t head = source->offset % alignment;
    task->in_place = can_read_in_place(&task->transfer, alignment);
    task->ring_read = (struct uring_read){
        .offset = source->offset - head,
        .data = task->in_place ? task->transfer.sink.pieces[0].data : task_staged(task) - head,
        .length = (uint32_t)round_up(head + source->length, alignment),
        .done = on_ring_result,
    };
    /* A file without a descriptor of its own would hold a new one for each queued read. */
    struct uring *uring = file_of(task)->buffered >= 0 ? readers_uring(task->readers) : NULL;
    task->lane = LANE_UNCACHED_URING;
    if (uring && !local_borrow(file_of(task), LOCAL_DIRECT, &task->ring_read.descriptor, NULL))
        uring_submit(uring, &task->ring_read);
    else
        hand_to_threads(task);
    return false;
}
