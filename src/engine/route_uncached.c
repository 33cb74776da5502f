#include "engine/route_uncached.h"

#include "base/machine.h"
#include "engine/delivery.h"
#include "engine/io_queues.h"
#include "store/local/io.h"

/* A widened range may reach beyond the end of the file; the task's own does not. */
static size_t needed_bytes(const struct task *task) {
    const struct range_end *range = &task->transfer.range;
    return range->offset + range->length - task->ring_request.offset;
}

static void read_on_thread(struct task *task) {
    const struct uring_request *read = &task->ring_request;
    duct_error error;
    if (!task->in_place)
        task_drop_hold(task);
    if (local_read_direct(task_file(task), read->offset, read->data, read->length,
                          needed_bytes(task), &error))
        task_fail(task, &error);
    task->step = task_deliver;
}

static void write_on_thread(struct task *task) {
    const struct uring_request *write = &task->ring_request;
    duct_error error;
    duct_status status = local_write(task_file(task), LOCAL_DIRECT, write->offset,
                                     &(struct iovec){write->data, write->length}, 1, &error);
    if (status == DUCT_ERROR_UNSUPPORTED) /* the file knows it now, so the choice will differ */
        task->step = task->first_step;
    else if (status)
        task_fail(task, &error);
}

static enum task_state hand_to_threads(struct task *task) {
    task->way.via = VIA_THREADS;
    return task_wait_for_disk(task, task_is_write(task) ? write_on_thread : read_on_thread);
}

/* After a short or failed request a thread tries again; it finishes, or finds the words. */
static void on_ring_result(struct uring_request *request, int result) {
    struct task *task = CONTAINER_OF(request, struct task, ring_request);
    local_give_back(task_file(task), request->descriptor);
    if (result < 0 || (size_t)result < needed_bytes(task)) {
        hand_to_threads(task);
        return;
    }
    task->step = request->is_write ? NULL : task_deliver;
    task->on_return(task);
}

static enum task_state submit(struct task *task) {
    struct local_file *file = task_file(task);
    /* A file without a descriptor of its own would hold a new one for each queued request. */
    struct uring *uring = file->buffered >= 0 ? io_queues_uring(task->io) : NULL;
    if (!uring || local_borrow(file, LOCAL_DIRECT, &task->ring_request.descriptor, NULL))
        return hand_to_threads(task);
    if (!task->in_place)
        task_drop_hold(task);
    task->job->is_queueing = true;
    uring_submit(uring, &task->ring_request);
    return TASK_WAITING;
}

enum task_state route_uncached(struct task *task) {
    const struct range_end *range = &task->transfer.range;
    const struct piece *first = &task->transfer.memory.pieces[0];
    bool is_write = task_is_write(task);
    size_t alignment = local_alignment(task_file(task), is_write);
    size_t head = range->offset % alignment;
    size_t relaxed = task_file(task)->address_alignment;
    /* See local_relax_addresses for why a page may not be shared. */
    size_t unit = relaxed ? relaxed : larger(alignment, machine_page_bytes());
    task->way =
        (struct way){DUCT_ROUTE_UNCACHED, task->way.reason, VIA_URING, DUCT_DMA_NO, task->way.side};
    task->in_place = task_has_host_pieces(task) && task_is_verbatim(task) &&
                     first->row_bytes == range->length &&
                     (range->offset | range->length) % alignment == 0 &&
                     ((uintptr_t)first->data | range->length) % unit == 0;
    task->ring_request = (struct uring_request){
        .is_write = is_write,
        .is_copied = task_file(task)->lives_in_memory,
        .offset = range->offset - head,
        .data = task->in_place ? first->data : task_staged(task) - head,
        .length = (uint32_t)round_up(head + range->length, alignment),
        .done = on_ring_result,
    };
    return is_write ? task_fetch(task, submit) : submit(task);
}
