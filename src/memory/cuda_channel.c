/* The link idles for microseconds around each copy and event, a tenth of a block's time. Larger
 * blocks would fall out of the CPU's caches, so while the GPU is busy, the workers' copies gather
 * into a convoy that goes as one batch with one event. */
#include "memory/cuda_channel.h"

#include "base/arithmetic.h"
#include "base/error.h"
#include "base/thread.h"
#include "memory/cuda_lane.h"
#include "memory/cuda_place.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>

/* 2 MiB loses 6% of the rate, and 16 or 24 MiB gain nothing. */
#define CONVOY_BYTES (8 * MIB)
enum { CONVOY_COPIES = 2 * MOST_COPIES };

struct cuda_fence {
    struct fence base;
    cuda_event event;
    bool is_convoy; /* or else a mark, whose event may belong to another context */
};

struct convoy {
    struct cuda_fence fence;
    struct convoy *next_spare;
    size_t holders, count, nbytes;
    bool all_pinned;
    cuda_result launch_result;
    atomic_bool is_launched, has_arrived;
    cuda_address to[CONVOY_COPIES], from[CONVOY_COPIES];
    size_t lengths[CONVOY_COPIES];
    size_t strided_count;
    struct copy strided[CONVOY_COPIES];
};

struct cuda_channel {
    struct channel base;
    /* Held across driver calls. A worker that finds it taken leaves its copies and reads on. */
    pthread_mutex_t launch_mutex;
    struct cuda_lane *lane;
    /* The lane's. The first copy asks for it, which spares the submitting thread, and a job that
     * copies nothing. */
    cuda_stream stream;
    cuda_event last_launched;
    /* Never held across them. */
    pthread_mutex_t mutex;
    struct convoy *gathering, *spares;
};

static struct cuda_channel *channel_of(const struct fence *fence) {
    return (struct cuda_channel *)fence->channel;
}

duct_status cuda_open(const struct place *place, bool is_sink, struct channel **result,
                      duct_error *error) {
    struct cuda_channel *channel = calloc(1, sizeof *channel);
    /* Writes do not share, since a snapshot would hold the others up. */
    if (!channel || !(channel->lane = cuda_lane_join(place->context, is_sink))) {
        free(channel);
        return FAIL(error, DUCT_ERROR_MEMORY, "out of host memory");
    }
    channel_init(&channel->base, place);
    cuda_survey(&channel->base);
    pthread_mutex_init(&channel->launch_mutex, NULL);
    brief_mutex_init(&channel->mutex);
    *result = &channel->base;
    return DUCT_OK;
}

static void destroy_fence(struct cuda_fence *fence) {
    cuda.event_destroy(fence->event);
    free(fence);
}

void cuda_close(struct channel *base) {
    struct cuda_channel *channel = (struct cuda_channel *)base;
    cuda_spare_captures();
    for (struct convoy *convoy; (convoy = channel->spares);) {
        channel->spares = convoy->next_spare;
        destroy_fence(&convoy->fence);
    }
    cuda_lane_leave(channel->lane);
    pthread_mutex_destroy(&channel->launch_mutex);
    pthread_mutex_destroy(&channel->mutex);
    free(channel);
}

/* In the current context. */
static duct_status create_fence(struct channel *channel, bool is_convoy, struct cuda_fence **result,
                                duct_error *error) {
    struct cuda_fence *fence = malloc(is_convoy ? sizeof(struct convoy) : sizeof *fence);
    if (!fence)
        return FAIL(error, DUCT_ERROR_MEMORY, "out of host memory");
    *fence = (struct cuda_fence){.base.channel = channel, .is_convoy = is_convoy};
    /* Blocking, so that a worker that waits for the link leaves its CPU to others. */
    unsigned flags = CUDA_EVENT_DISABLE_TIMING | CUDA_EVENT_BLOCKING_SYNC;
    duct_status status =
        cuda_check(cuda.event_create(&fence->event, flags), "create a CUDA event", error);
    if (status)
        free(fence);
    else
        *result = fence;
    return status;
}

static duct_status mark_in_context(struct channel *channel, cuda_stream stream,
                                   struct fence **result, duct_error *error) {
    cuda_result state = cuda.stream_query(stream);
    if (state != CUDA_NOT_READY)
        return cuda_check(state, "use the stream", error);
    struct cuda_fence *fence = NULL;
    duct_status status = create_fence(channel, false, &fence, error);
    if (status)
        return status;
    status = cuda_check(cuda.event_record(fence->event, stream), "use the stream", error);
    if (status)
        destroy_fence(fence);
    else
        *result = &fence->base;
    return status;
}

duct_status cuda_mark(struct channel *channel, void *stream, struct fence **fence,
                      duct_error *error) {
    void *context;
    *fence = NULL;
    duct_status status = cuda_stream_context(stream, channel->place.context, &context, error);
    if (!status)
        status = cuda_enter(context, error);
    if (status)
        return status;
    status = mark_in_context(channel, stream, fence, error);
    cuda_leave();
    return status;
}

duct_status cuda_poll(struct fence *fence, bool *passed, duct_error *error) {
    cuda_spare_captures();
    cuda_result state = cuda.event_query(((struct cuda_fence *)fence)->event);
    *passed = state == 0;
    return state == CUDA_NOT_READY ? DUCT_OK : cuda_check(state, "wait for the stream", error);
}

/* Whether the driver took the convoy as a batch. If not, single copies do it or say what is wrong.
 */
static bool enqueue_batch(struct convoy *convoy, cuda_stream stream) {
    struct cuda_copy_attributes attributes = {.source_order = CUDA_SOURCE_IN_STREAM_ORDER};
    size_t first = 0, failed;
    if (convoy->count < 2 || !convoy->all_pinned)
        return false;
    if (cuda.copy_batch)
        return !cuda.copy_batch(convoy->to, convoy->from, convoy->lengths, convoy->count,
                                &attributes, &first, 1, stream);
    return cuda.copy_batch_12 &&
           !cuda.copy_batch_12(convoy->to, convoy->from, convoy->lengths, convoy->count,
                               &attributes, &first, 1, &failed, stream);
}

/* The driver refuses rows that go backwards or lie 2 GiB apart, and may refuse those that span
 * several mappings. Halving finds what it takes. */
static cuda_result enqueue_rows(struct copy copy, cuda_stream stream) {
    struct cuda_rows rows = {
        .from = {.memory_type = CUDA_MEMORY_HOST, .host = copy.from, .pitch = copy.length},
        .to = {.memory_type = CUDA_MEMORY_DEVICE,
               .device = (uintptr_t)copy.to,
               .pitch = (size_t)copy.to_stride},
        .row_bytes = copy.length,
    };
    cuda_result result = 0;
    for (size_t left = copy.more_rows + 1, most = copy.to_stride > 0 ? left : 1; !result && left;) {
        rows.count = smaller(left, most);
        result = rows.count > 1 ? cuda.copy_rows(&rows, stream)
                                : cuda.copy_async(rows.to.device, (uintptr_t)rows.from.host,
                                                  copy.length, stream);
        if (result == CUDA_INVALID_VALUE && rows.count > 1) {
            most = rows.count / 2;
            result = 0;
            continue;
        }
        left -= rows.count;
        rows.to.device += rows.count * rows.to.pitch;
        rows.from.host = (const char *)rows.from.host + rows.count * copy.length;
    }
    return result;
}

/* Neighbouring destinations are never joined into one copy: it may not span two allocations. */
static cuda_result enqueue(struct convoy *convoy, cuda_stream stream) {
    cuda_result result = 0;
    size_t singles = enqueue_batch(convoy, stream) ? 0 : convoy->count;
    for (size_t index = 0; !result && index < singles; index++)
        result =
            cuda.copy_async(convoy->to[index], convoy->from[index], convoy->lengths[index], stream);
    for (size_t index = 0; !result && index < convoy->strided_count; index++)
        result = enqueue_rows(convoy->strided[index], stream);
    if (!result)
        result = cuda.event_record(convoy->fence.event, stream);
    if (result)
        cuda.stream_synchronize(stream);
    return result;
}

/* Sends what has gathered, if anything. Needs the launch lock. */
static void launch(struct cuda_channel *channel) {
    pthread_mutex_lock(&channel->mutex);
    struct convoy *convoy = channel->gathering;
    channel->gathering = NULL;
    pthread_mutex_unlock(&channel->mutex);
    if (!convoy)
        return;
    convoy->launch_result = cuda.context_push(channel->base.place.context);
    if (!convoy->launch_result) {
        if (!channel->stream)
            convoy->launch_result = cuda_lane_stream(channel->lane, &channel->stream);
        if (!convoy->launch_result)
            convoy->launch_result = enqueue(convoy, channel->stream);
        cuda_leave();
    }
    channel->last_launched = convoy->fence.event;
    convoy->is_launched = true;
}

static void keep_spare(struct cuda_channel *channel, struct convoy *convoy) {
    convoy->next_spare = channel->spares;
    channel->spares = convoy;
}

static duct_status add_spare(struct cuda_channel *channel, duct_error *error) {
    struct cuda_fence *fence = NULL;
    duct_status status = cuda_enter(channel->base.place.context, error);
    if (status)
        return status;
    status = create_fence(&channel->base, true, &fence, error);
    cuda_leave();
    pthread_mutex_lock(&channel->mutex);
    if (!status)
        keep_spare(channel, (struct convoy *)fence);
    pthread_mutex_unlock(&channel->mutex);
    return status;
}

enum boarding { BOARDED, BOARDED_AND_DUE, NO_ROOM, NO_CONVOY };

/* Needs the channel's lock. */
static enum boarding board(struct cuda_channel *channel, const struct copy *copies, size_t count,
                           bool pinned, struct fence **fence) {
    if (!channel->gathering && channel->spares) {
        struct convoy *fresh = channel->gathering = channel->spares;
        channel->spares = fresh->next_spare;
        fresh->holders = fresh->count = fresh->strided_count = fresh->nbytes = 0;
        fresh->all_pinned = true;
        fresh->is_launched = fresh->has_arrived = false;
    }
    struct convoy *convoy = channel->gathering;
    if (!convoy || convoy->count + convoy->strided_count + count > CONVOY_COPIES)
        return convoy ? NO_ROOM : NO_CONVOY;
    for (const struct copy *copy = copies; copy < copies + count; copy++) {
        convoy->nbytes += copy->length * (copy->more_rows + 1);
        if (copy->more_rows) {
            convoy->strided[convoy->strided_count++] = *copy;
            continue;
        }
        convoy->to[convoy->count] = (uintptr_t)copy->to;
        convoy->from[convoy->count] = (uintptr_t)copy->from;
        convoy->lengths[convoy->count++] = copy->length;
    }
    convoy->all_pinned &= pinned;
    convoy->holders++;
    *fence = &convoy->fence.base;
    return convoy->nbytes >= CONVOY_BYTES ? BOARDED_AND_DUE : BOARDED;
}

duct_status cuda_send(struct channel *base, const struct copy *copies, size_t count, bool pinned,
                      struct fence **fence, duct_error *error) {
    struct cuda_channel *channel = (struct cuda_channel *)base;
    enum boarding boarding = NO_CONVOY;
    cuda_spare_captures();
    for (*fence = NULL; !*fence;) {
        pthread_mutex_lock(&channel->mutex);
        boarding = board(channel, copies, count, pinned, fence);
        pthread_mutex_unlock(&channel->mutex);
        duct_status status = boarding == NO_CONVOY ? add_spare(channel, error) : DUCT_OK;
        if (status)
            return status;
        if (boarding == NO_ROOM) {
            pthread_mutex_lock(&channel->launch_mutex);
            launch(channel);
            pthread_mutex_unlock(&channel->launch_mutex);
        }
    }
    if (pthread_mutex_trylock(&channel->launch_mutex) == 0) {
        if (boarding == BOARDED_AND_DUE || !channel->last_launched ||
            cuda.event_query(channel->last_launched) != CUDA_NOT_READY)
            launch(channel);
        pthread_mutex_unlock(&channel->launch_mutex);
    }
    return DUCT_OK;
}

bool cuda_has_arrived(struct fence *fence) {
    struct convoy *convoy = (struct convoy *)fence;
    cuda_spare_captures();
    /* Until a launch has succeeded, the event tells of the convoy's last journey. */
    if (!convoy->has_arrived && convoy->is_launched && !convoy->launch_result &&
        cuda.event_query(convoy->fence.event) == 0)
        convoy->has_arrived = true;
    return convoy->has_arrived;
}

duct_status cuda_wait(struct fence *fence, duct_error *error) {
    struct cuda_channel *channel = channel_of(fence);
    struct convoy *convoy = (struct convoy *)fence;
    if (convoy->has_arrived)
        return DUCT_OK;
    cuda_spare_captures();
    if (!convoy->is_launched) {
        pthread_mutex_lock(&channel->launch_mutex);
        if (!convoy->is_launched)
            launch(channel);
        pthread_mutex_unlock(&channel->launch_mutex);
    }
    cuda_result result = convoy->launch_result;
    if (!result && (result = cuda.event_synchronize(convoy->fence.event)))
        cuda.stream_synchronize(channel->stream);
    if (!result)
        convoy->has_arrived = true;
    return cuda_check(result, "copy to or from the GPU", error);
}

void cuda_release(struct fence *fence) {
    if (!((struct cuda_fence *)fence)->is_convoy) {
        destroy_fence((struct cuda_fence *)fence);
        return;
    }
    struct cuda_channel *channel = channel_of(fence);
    struct convoy *convoy = (struct convoy *)fence;
    pthread_mutex_lock(&channel->mutex);
    if (!--convoy->holders)
        keep_spare(channel, convoy);
    pthread_mutex_unlock(&channel->mutex);
}
