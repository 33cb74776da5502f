#include "engine/route.h"

#include "base/clock.h"
#include "base/error.h"
#include "store/page_cache.h"

/* Where only a trial read can tell, one miss stands for this much of the file. */
#define COLD_STRETCH_BYTES (32 * MIB)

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

static bool force_uncached(struct task *task) {
    struct store_object *object = task->transfer.source.object;
    size_t alignment = local_direct_alignment(local_file_of(object));
    if (alignment)
        return route_uncached_read(task, alignment);
    duct_error error;
    error_set(&error, DUCT_ERROR_UNSUPPORTED, 0,
              "%s: route 'uncached' needs O_DIRECT, which this file system refuses", object->path);
    task_fail(task, &error);
    return true;
}

static bool read_cold(struct task *task) {
    const struct channel *channel = task->transfer.sink.channel;
    struct cache_destination destination = {channel->place.memory->is_addressable,
                                            channel->shares_host_memory};
    struct cache_verdict verdict = cache_policy_judge(&task->job->policy, destination, clock_now());
    task->reason = verdict.reason;
    if (!verdict.keep) {
        size_t alignment = local_direct_alignment(local_file_of(task->transfer.source.object));
        if (alignment)
            return route_uncached_read(task, alignment);
        task->reason = REASON_NO_DIRECT_IO;
    }
    return route_cached_read(task, false);
}

bool route_read(struct task *task) {
    duct_route route = task->job->options.route;
    task->is_read = false;
    task->finish_read = NULL;
    task->reason = route == DUCT_ROUTE_AUTO ? REASON_RESIDENT : REASON_FORCED;
    if (route == DUCT_ROUTE_UNCACHED)
        return force_uncached(task);
    bool resident = is_resident(task->job, &task->transfer.source);
    if (resident || route == DUCT_ROUTE_CACHED)
        return route_cached_read(task, resident);
    return read_cold(task);
}
