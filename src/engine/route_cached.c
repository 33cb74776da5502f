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

static void charge_cpu(struct task *task, uint64_t nbytes, double cpu_start) {
    cache_policy_observe(&task->job->policy, nbytes, clock_thread_cpu() - cpu_start, clock_now());
}

static void read_filled(struct task *task) {
    double start = clock_thread_cpu();
    read_now(task);
    /* A host destination would cost its copy and its page faults on the other route too. */
    if (!task->in_place)
        charge_cpu(task, 0, start);
}

/* The copy is left to a worker, so that this thread asks the disk for the next block at once. */
static void fill_on_thread(struct pool_work *work) {
    struct task *task = CONTAINER_OF(work, struct task, work);
    const struct range_end *source = &task->transfer.source;
    if (!task->job->future->stopping) {
        double start = clock_thread_cpu();
        bool filled =
            page_cache_fill(local_file_of(source->object), source->offset, source->length);
        charge_cpu(task, source->length, start);
        if (filled)
            task->finish_read = read_filled;
        else
            read_filled(task);
    }
    task->on_read(task);
}

bool route_cached_read(struct task *task, bool is_resident) {
    task->in_place = can_read_in_place(&task->transfer);
    task->lane = is_resident ? LANE_CACHED_WORKER : LANE_CACHED_THREADS;
    if (is_resident) {
        read_now(task);
        return true;
    }
    task->work.run = fill_on_thread;
    thread_pool_submit(task->readers->threads, &task->work);
    return false;
}
