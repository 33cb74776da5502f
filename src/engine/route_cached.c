/* Route `cached`: through the page cache. */
#include "engine/route.h"

#include "base/clock.h"
#include "store/local_io.h"
#include "store/page_cache.h"

#include <fcntl.h>

/* Copying this much out of the page cache costs about as much as another call. */
#define LONGEST_COPIED_GAP (2 * KIB)

static void enter(struct task *task, enum via via) {
    const struct memory_end *memory = &task->transfer.memory;
    size_t covered = 0;
    for (size_t index = 0; index < memory->count; index++)
        covered += memory->pieces[index].row_bytes;
    /* The pieces, end to end, must be the whole range. */
    task->in_place = task_has_host_pieces(task) && task_is_verbatim(task) &&
                     covered == task->transfer.range.length;
    task->way = (struct way){DUCT_ROUTE_CACHED, task->way.reason, via, DUCT_DMA_NO};
}

static void move_parts(struct task *task, size_t start, struct iovec *parts, size_t count) {
    struct store_object *object = task->transfer.range.object;
    uint64_t offset = task->transfer.range.offset + start;
    duct_error error;
    if (task_is_write(task)
            ? local_write(task_file(task), LOCAL_BUFFERED, offset, parts, count, &error)
            : object->store->read(object, offset, parts, count, &error))
        task_fail(task, &error);
}

static void move_stretch(struct task *task, size_t start, size_t end) {
    move_parts(task, start, &(struct iovec){task_staged(task) + start, end - start}, 1);
}

static void move_now(struct task *task) {
    const struct memory_end *memory = &task->transfer.memory;
    if (!task->in_place) {
        move_stretch(task, 0, task->transfer.range.length);
        return;
    }
    struct iovec parts[MOST_PIECES];
    for (size_t index = 0; index < memory->count; index++)
        parts[index] = (struct iovec){memory->pieces[index].data, memory->pieces[index].row_bytes};
    move_parts(task, 0, parts, memory->count);
}

/* For a range that is in memory already: passes over the gaps between its rows. */
static void read_rows(struct task *task) {
    const struct memory_end *sink = &task->transfer.memory;
    if (task->in_place) {
        move_now(task);
        return;
    }
    size_t start = 0, end = 0;
    for (const struct piece *piece = sink->pieces; piece < sink->pieces + sink->count; piece++) {
        size_t span = (piece->rows - 1) * piece->row_stride + piece->row_bytes;
        bool is_sparse = piece->row_stride > piece->row_bytes + LONGEST_COPIED_GAP;
        for (size_t row = 0; !task->is_lost && row < (is_sparse ? piece->rows : 1); row++) {
            size_t offset = piece->offset + row * piece->row_stride;
            if (offset > end + LONGEST_COPIED_GAP) {
                move_stretch(task, start, end);
                start = offset;
            }
            end = offset + (is_sparse ? piece->row_bytes : span);
        }
    }
    if (!task->is_lost)
        move_stretch(task, start, end);
}

static void charge_cpu(struct task *task, uint64_t nbytes, double cpu_start) {
    cache_policy_observe(&task->job->policy, nbytes, clock_thread_cpu() - cpu_start, clock_now());
}

static void read_and_charge(struct task *task, void (*read)(struct task *task)) {
    double start = clock_thread_cpu();
    read(task);
    /* A host destination would cost its copy and its page faults on the other route too. */
    if (!task->in_place)
        charge_cpu(task, 0, start);
}

static enum task_state read_filled(struct task *task) {
    read_and_charge(task, read_rows);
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
    bool filled =
        should_fill(task) && page_cache_fill(task_file(task), range->offset, range->length);
    charge_cpu(task, range->length, start);
    if (!filled)
        read_and_charge(task, move_now);
    task->step = filled ? read_filled : task_deliver;
}

enum task_state route_cached_read(struct task *task, bool is_resident) {
    enter(task, is_resident ? VIA_WORKER : VIA_THREADS);
    if (!is_resident)
        return task_send_away(task, fill);
    read_rows(task);
    return task->is_lost ? TASK_DONE : task_deliver(task);
}

static void decode(struct task *task) {
    read_rows(task);
    task->step = task_deliver;
}

enum task_state route_cached_decode(struct task *task) {
    task->way.reason = REASON_DECODED;
    enter(task, VIA_THREADS);
    return task_send_away(task, decode);
}

/* Not on a worker: the kernel makes a writer wait once many pages are dirty. */
static enum task_state store(struct task *task) {
    return task_send_away(task, move_now);
}

enum task_state route_cached_write(struct task *task) {
    enter(task, VIA_THREADS);
    return task_fetch(task, store);
}
