#include "memory/cuda_lane.h"

#include "base/thread.h"

#include <stdlib.h>

struct cuda_lane {
    struct cuda_lane *next;
    void *context;
    size_t users;
    _Atomic(cuda_stream) stream;
};

/* Under the process's lock, as are their counts of users. */
static struct cuda_lane *shared_lanes;

/* The link to the context's shared lane, or the one that ends the list. */
static struct cuda_lane **link_to(const void *context) {
    struct cuda_lane **link = &shared_lanes;
    while (*link && (*link)->context != context)
        link = &(*link)->next;
    return link;
}

struct cuda_lane *cuda_lane_join(void *context, bool is_shared) {
    struct cuda_lane *fresh = calloc(1, sizeof *fresh), *lane = fresh;
    if (!fresh)
        return NULL;
    fresh->context = context;
    process_lock();
    if (is_shared) {
        struct cuda_lane **link = link_to(context);
        lane = *link = *link ? *link : fresh;
    }
    lane->users++;
    process_unlock();
    if (lane != fresh)
        free(fresh);
    return lane;
}

cuda_result cuda_lane_stream(struct cuda_lane *lane, cuda_stream *stream) {
    if (!lane->stream) {
        cuda_stream made = NULL, none = NULL;
        /* Non-blocking, or the legacy default stream's kernels and our copies would take turns. */
        cuda_result result = cuda.stream_create(&made, CUDA_STREAM_NON_BLOCKING);
        if (result)
            return result;
        if (!atomic_compare_exchange_strong(&lane->stream, &none, made))
            cuda.stream_destroy(made);
    }
    *stream = lane->stream;
    return 0;
}

void cuda_lane_leave(struct cuda_lane *lane) {
    process_lock();
    bool is_last = !--lane->users;
    struct cuda_lane **link = link_to(lane->context);
    if (is_last && *link == lane)
        *link = lane->next;
    process_unlock();
    if (!is_last)
        return;
    if (lane->stream)
        cuda.stream_destroy(lane->stream);
    free(lane);
}
