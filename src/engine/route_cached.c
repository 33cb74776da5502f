/* Route `cached`, through the page cache, and the objects that are read or written as plainly. */
#include "engine/route.h"

#include "base/clock.h"
#include "engine/side.h"
#include "engine/sparse_read.h"
#include "memory/pages.h"
#include "store/local/io.h"
#include "store/local/page_cache.h"

#include <fcntl.h>

static void enter(struct task *task, enum via via) {
    task->in_place = task_can_skip_slot(task);
    task->way = (struct way){DUCT_ROUTE_CACHED, task->way.reason, via, DUCT_DMA_NO, task->way.side};
}

static bool may_lend(const struct task *task) {
    const struct memory_end *memory = &task->transfer.memory;
    bool is_stable = task->in_place && task->transfer.range.object->writer->lend;
    for (size_t index = 0; is_stable && index < memory->count; index++)
        is_stable = memory->pieces[index].is_stable;
    return is_stable;
}

static void move_now(struct task *task) {
    const struct range_end *range = &task->transfer.range;
    const struct piece *pieces = task->transfer.memory.pieces;
    size_t count = task->in_place ? task->transfer.memory.count : 1;
    struct iovec parts[MOST_PIECES];
    parts[0] = (struct iovec){task_staged(task), range->length};
    for (size_t index = 0; task->in_place && index < count; index++)
        parts[index] = (struct iovec){pieces[index].data, pieces[index].row_bytes};
    if (task->in_place && !task_is_write(task))
        pages_prepare_block(parts[count - 1].iov_base, parts[count - 1].iov_len);
    duct_error error;
    struct store_object *object = range->object;
    if ((!task_is_write(task) ? object->reader->read
         : may_lend(task)     ? object->writer->lend
                              : object->writer->put)(object, range->offset, parts, count, &error))
        task_fail(task, &error);
}

/* For a file's range that is in the page cache. */
static void read_resident(struct task *task) {
    if (task->in_place || !sparse_read(task))
        move_now(task);
}

static void charge_cpu(struct task *task, uint64_t nbytes, double cpu_start) {
    cache_policy_observe(&task->job->policy, nbytes, clock_thread_cpu() - cpu_start, clock_now());
}

static void read_and_charge(struct task *task, void (*read)(struct task *task)) {
    double start = clock_thread_cpu();
    read(task);
    charge_cpu(task, 0, start);
}

static enum task_state read_filled(struct task *task) {
    read_and_charge(task, read_resident);
    return task->is_lost ? TASK_DONE : task_deliver(task);
}

/* Filling reads the surroundings too. Scattered reads have no use for them, and in a file being
 * written they would put pages in the cache that a direct write is replacing. */
static bool should_fill(const struct task *task) {
    return !task->job->options.is_scattered && task_file(task)->access_mode == O_RDONLY;
}

/* The copy is left to a worker, so that this thread asks the disk for the next block at once. */
static void fill(struct task *task) {
    const struct range_end *range = &task->transfer.range;
    double start = clock_thread_cpu();
    task_drop_hold(task);
    bool filled =
        should_fill(task) && page_cache_fill(task_file(task), range->offset, range->length);
    charge_cpu(task, range->length, start);
    if (!filled && (!task->in_place || task_hold(task)))
        read_and_charge(task, move_now);
    task->step = filled ? read_filled : task_deliver;
}

enum task_state route_cached_read(struct task *task, bool is_resident) {
    enter(task, is_resident ? VIA_WORKER : VIA_THREADS);
    if (!is_resident)
        return task_wait_for_disk(task, fill);
    read_resident(task);
    return task->is_lost ? TASK_DONE : task_deliver(task);
}

static void read_object(struct task *task) {
    if (!task->in_place && task->way.route != DUCT_ROUTE_REMOTE)
        task_drop_hold(task);
    move_now(task);
    task->step = task_deliver;
}

/* A file is not written on a worker: the kernel makes a writer wait once many pages are dirty. */
static enum task_state store(struct task *task) {
    if (task->transfer.range.object->kind != STORE_STREAM)
        return task_wait_for_disk(task, move_now);
    move_now(task);
    return TASK_DONE;
}

enum task_state route_cached_write(struct task *task) {
    enter(task, VIA_THREADS);
    if (task->transfer.range.object->is_from_server)
        task->way.route = DUCT_ROUTE_REMOTE;
    return task_fetch(task, store);
}

enum task_state route_stream(struct task *task) {
    bool is_remote = task->transfer.range.object->is_from_server;
    task->way.reason = is_remote ? REASON_UPLOAD : REASON_APPEND_ONLY;
    return route_cached_write(task);
}

static void run_own_step(struct task *task) {
    duct_error error;
    if (task->plan->run(task->plan, &task->transfer, &error))
        task_fail(task, &error);
}

static enum task_state route_own_step(struct task *task) {
    const struct store_object *source = task->transfer.memory.pieces->source;
    enter(task, VIA_THREADS);
    if (task->transfer.range.object->is_from_server)
        task->way.route = DUCT_ROUTE_REMOTE;
    return source && source->is_from_server ? task_wait_for_server(task, run_own_step)
                                            : task_wait_for_disk(task, run_own_step);
}

enum task_state route_other_object(struct task *task) {
    const struct store_object *object = task->transfer.range.object;
    task->way.reason = task_is_write(task) ? REASON_ENCODED : REASON_DECODED;
    if (task_is_write(task))
        return task->plan->run ? route_own_step(task) : route_cached_write(task);
    side_keep_on_host(task);
    enter(task, VIA_THREADS);
    if (!object->is_from_server)
        return task_wait_for_disk(task, read_object);
    task->way.route = DUCT_ROUTE_REMOTE;
    return task_wait_for_server(task, read_object);
}
