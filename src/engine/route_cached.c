/* Route `cached`: through the page cache. */
#include "engine/route.h"

#include "base/clock.h"
#include "engine/readers.h"
#include "store/page_cache.h"

/* Whether the destinations, end to end, are the whole range. */
static bool can_read_in_place(const struct transfer *transfer) {
    size_t covered = 0;
    for (size_t index = 0; index < transfer->sink.count; index++)
        covered += transfer->sink.pieces[index].row_bytes;
    return transfer->sink.channel->place.memory->is_addressable &&
           covered == transfer->source.length;
}

static void read_now(struct task *task) {
    const struct range_end *source = &task->transfer.source;
    const struct memory_end *sink = &task->transfer.sink;
    struct iovec parts[MOST_PIECES];
    parts[0] = (struct iovec){task_staged(task), source->length};
    for (size_t index = 0; task->in_place && index < sink->count; index++)
        parts[index] = (struct iovec){sink->pieces[index].data, sink->pieces[index].row_bytes};
    duct_error error;
    task->is_read = true;
    if (source->object->store->read(source->object, source->offset, parts,
                                    task->in_place ? sink->count : 1, &error))
        task_fail(task, &error);
}

static void fill_and_read(struct task *task) {
    const struct range_end *source = &task->transfer.source;
    double start = clock_thread_cpu();
    page_cache_fill(local_file_of(source->object), source->offset, source->length);
    double filled = clock_thread_cpu();
    read_now(task);
    /* A host destination would cost its copy and its page faults on the other route too. */
    double cost = (task->in_place ? filled : clock_thread_cpu()) - start;
    cache_policy_observe(&task->job->policy, source->length, cost, clock_now());
}

static void read_on_thread(struct pool_work *work) {
    struct task *task = CONTAINER_OF(work, struct task, work);
    if (!task->job->future->stopping)
        fill_and_read(task);
    task->on_read(task);
}

bool route_cached_read(struct task *task, bool is_resident) {
    task->in_place = can_read_in_place(&task->transfer);
    task->lane = is_resident ? LANE_CACHED_WORKER : LANE_CACHED_THREADS;
    if (is_resident) {
        read_now(task);
        return true;
    }
    task->work.run = read_on_thread;
    thread_pool_submit(task->readers->threads, &task->work);
    return false;
}
