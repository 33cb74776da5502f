/* The link idles for microseconds around each copy and event, a tenth of a block's time. Larger
 * blocks would fall out of the CPU's caches, so while the GPU is busy, the workers' copies gather
 * into one batch with one event. */
#include "memory/cuda/channel.h"

#include "base/arithmetic.h"
#include "base/clock.h"
#include "base/error.h"
#include "base/thread.h"
#include "memory/cuda/copy_stream.h"
#include "memory/cuda/place.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>

/* 2 MiB loses 6% of the rate, and 16 or 24 MiB gain nothing. */
#define BATCH_BYTES (8 * MIB)
enum { BATCH_COPIES = 2 * MOST_COPIES };

struct cuda_fence {
    struct fence base;
    cuda_event event;
    bool is_batch; /* or else a mark, whose event may belong to another context */
};

struct copy_batch {
    struct cuda_fence fence;
    struct copy_batch *next_idle;
    size_t holders, count, nbytes;
    bool all_pinned;
    cuda_result launch_result;
    atomic_bool is_launched, has_arrived;
    cuda_address to[BATCH_COPIES], from[BATCH_COPIES];
    size_t lengths[BATCH_COPIES];
    size_t special_count; /* strided, or from memory that may be freed */
    struct copy special[BATCH_COPIES];
};

struct cuda_channel {
    struct channel base;
    /* Held across driver calls. A worker that finds it taken leaves its copies and reads on. */
    pthread_mutex_t launch_mutex;
    struct copy_stream *copier;
    /* The copier's. The first copy asks for it, which spares the submitting thread, and a job that
     * copies nothing. */
    cuda_stream stream;
    cuda_event last_launched;
    /* Never held across them. */
    pthread_mutex_t mutex;
    struct copy_batch *gathering, *idle_batches;
};

static struct cuda_channel *channel_of(const struct fence *fence) {
    return (struct cuda_channel *)fence->channel;
}

duct_status cuda_open(const struct place *place, bool is_sink, struct channel **result,
                      duct_error *error) {
    struct cuda_channel *channel = calloc(1, sizeof *channel);
    /* Writes do not share, since a snapshot would hold the others up. */
    if (!channel || !(channel->copier = copy_stream_join(place->context, is_sink))) {
        free(channel);
        return fail_memory(error);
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
    cuda_ignore_captures();
    for (struct copy_batch *batch; (batch = channel->idle_batches);) {
        channel->idle_batches = batch->next_idle;
        destroy_fence(&batch->fence);
    }
    copy_stream_leave(channel->copier);
    pthread_mutex_destroy(&channel->launch_mutex);
    pthread_mutex_destroy(&channel->mutex);
    free(channel);
}

/* In the current context. */
static duct_status create_fence(struct channel *channel, bool is_batch, struct cuda_fence **result,
                                duct_error *error) {
    struct cuda_fence *fence = malloc(is_batch ? sizeof(struct copy_batch) : sizeof *fence);
    if (!fence)
        return fail_memory(error);
    *fence = (struct cuda_fence){.base.channel = channel, .is_batch = is_batch};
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
    cuda_ignore_captures();
    cuda_result state = cuda.event_query(((struct cuda_fence *)fence)->event);
    *passed = state == 0;
    return state == CUDA_NOT_READY ? DUCT_OK : cuda_check(state, "wait for the stream", error);
}

/* Whether the driver took the copies in one call. If not, single copies do it or say what is wrong.
 */
static bool enqueue_batch(struct copy_batch *batch, cuda_stream stream) {
    struct cuda_copy_attributes attributes = {.source_order = CUDA_SOURCE_IN_STREAM_ORDER};
    size_t first = 0, failed;
    if (batch->count < 2 || !batch->all_pinned)
        return false;
    if (cuda.copy_batch)
        return !cuda.copy_batch(batch->to, batch->from, batch->lengths, batch->count, &attributes,
                                &first, 1, stream);
    return cuda.copy_batch_12 &&
           !cuda.copy_batch_12(batch->to, batch->from, batch->lengths, batch->count, &attributes,
                               &first, 1, &failed, stream);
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
static cuda_result enqueue(struct copy_batch *batch, cuda_stream stream) {
    cuda_result result = 0;
    size_t singles = enqueue_batch(batch, stream) ? 0 : batch->count;
    for (size_t index = 0; !result && index < singles; index++)
        result =
            cuda.copy_async(batch->to[index], batch->from[index], batch->lengths[index], stream);
    /* The other calls would take a freed address for the host's, and read it. */
    for (const struct copy *copy = batch->special;
         !result && copy < batch->special + batch->special_count; copy++)
        result = copy->may_be_freed
                     ? cuda.copy_to_host(copy->to, (uintptr_t)copy->from, copy->length, stream)
                     : enqueue_rows(*copy, stream);
    if (!result)
        result = cuda.event_record(batch->fence.event, stream);
    if (result)
        cuda.stream_synchronize(stream);
    return result;
}

/* Sends what has gathered, and says whether there was anything. Needs the launch lock. */
static bool launch(struct cuda_channel *channel) {
    pthread_mutex_lock(&channel->mutex);
    struct copy_batch *batch = channel->gathering;
    channel->gathering = NULL;
    pthread_mutex_unlock(&channel->mutex);
    if (!batch)
        return false;
    batch->launch_result = cuda.context_push(channel->base.place.context);
    if (!batch->launch_result) {
        if (!channel->stream)
            batch->launch_result = copy_stream_get(channel->copier, &channel->stream);
        if (!batch->launch_result)
            batch->launch_result = enqueue(batch, channel->stream);
        cuda_leave();
    }
    channel->last_launched = batch->fence.event;
    batch->is_launched = true;
    return true;
}

static void keep_idle(struct cuda_channel *channel, struct copy_batch *batch) {
    batch->next_idle = channel->idle_batches;
    channel->idle_batches = batch;
}

static duct_status add_idle_batch(struct cuda_channel *channel, duct_error *error) {
    struct cuda_fence *fence = NULL;
    duct_status status = cuda_enter(channel->base.place.context, error);
    if (status)
        return status;
    status = create_fence(&channel->base, true, &fence, error);
    cuda_leave();
    pthread_mutex_lock(&channel->mutex);
    if (!status)
        keep_idle(channel, (struct copy_batch *)fence);
    pthread_mutex_unlock(&channel->mutex);
    return status;
}

enum addition { ADDED, ADDED_AND_FULL, NO_ROOM, NO_BATCH };

/* Needs the channel's lock. */
static enum addition add_copies(struct cuda_channel *channel, const struct copy *copies,
                                size_t count, bool pinned, struct fence **fence) {
    if (!channel->gathering && channel->idle_batches) {
        struct copy_batch *fresh = channel->gathering = channel->idle_batches;
        channel->idle_batches = fresh->next_idle;
        fresh->holders = fresh->count = fresh->special_count = fresh->nbytes = 0;
        fresh->all_pinned = true;
        fresh->is_launched = fresh->has_arrived = false;
    }
    struct copy_batch *batch = channel->gathering;
    if (!batch || batch->count + batch->special_count + count > BATCH_COPIES)
        return batch ? NO_ROOM : NO_BATCH;
    for (const struct copy *copy = copies; copy < copies + count; copy++) {
        batch->nbytes += copy->length * (copy->more_rows + 1);
        if (copy->more_rows || copy->may_be_freed) {
            batch->special[batch->special_count++] = *copy;
            continue;
        }
        batch->to[batch->count] = (uintptr_t)copy->to;
        batch->from[batch->count] = (uintptr_t)copy->from;
        batch->lengths[batch->count++] = copy->length;
    }
    batch->all_pinned &= pinned;
    batch->holders++;
    *fence = &batch->fence.base;
    return batch->nbytes >= BATCH_BYTES ? ADDED_AND_FULL : ADDED;
}

duct_status cuda_send(struct channel *base, const struct copy *copies, size_t count, bool pinned,
                      struct fence **fence, duct_error *error) {
    struct cuda_channel *channel = (struct cuda_channel *)base;
    enum addition outcome = NO_BATCH;
    cuda_ignore_captures();
    for (*fence = NULL; !*fence;) {
        pthread_mutex_lock(&channel->mutex);
        outcome = add_copies(channel, copies, count, pinned, fence);
        pthread_mutex_unlock(&channel->mutex);
        duct_status status = outcome == NO_BATCH ? add_idle_batch(channel, error) : DUCT_OK;
        if (status)
            return status;
        if (outcome == NO_ROOM) {
            pthread_mutex_lock(&channel->launch_mutex);
            launch(channel);
            pthread_mutex_unlock(&channel->launch_mutex);
        }
    }
    if (pthread_mutex_trylock(&channel->launch_mutex) == 0) {
        if (outcome == ADDED_AND_FULL || !channel->last_launched ||
            cuda.event_query(channel->last_launched) != CUDA_NOT_READY)
            launch(channel);
        pthread_mutex_unlock(&channel->launch_mutex);
    }
    return DUCT_OK;
}

bool cuda_has_arrived(struct fence *fence) {
    struct copy_batch *batch = (struct copy_batch *)fence;
    cuda_ignore_captures();
    /* Until a launch has succeeded, the event tells of the batch's previous use. */
    if (!batch->has_arrived && batch->is_launched && !batch->launch_result &&
        cuda.event_query(batch->fence.event) == 0)
        batch->has_arrived = true;
    return batch->has_arrived;
}

/* One thread at a time launches and asks for all, since calls would contend for the driver's lock.
 * None sleeps on the launch lock, because its sleepers wake one by one. */
static void spin_for(struct cuda_channel *channel, struct copy_batch *batch) {
    double end = clock_now() + SPIN_SECONDS;
    do {
        if (pthread_mutex_trylock(&channel->launch_mutex) != 0)
            continue;
        if (!launch(channel))
            cuda_has_arrived(&batch->fence.base);
        pthread_mutex_unlock(&channel->launch_mutex);
    } while (!batch->has_arrived && thread_spin(end));
}

duct_status cuda_wait(struct fence *fence, bool should_spin, duct_error *error) {
    struct cuda_channel *channel = channel_of(fence);
    struct copy_batch *batch = (struct copy_batch *)fence;
    cuda_ignore_captures();
    if (should_spin && !batch->has_arrived)
        spin_for(channel, batch);
    if (batch->has_arrived)
        return DUCT_OK;
    if (!batch->is_launched) {
        pthread_mutex_lock(&channel->launch_mutex);
        if (!batch->is_launched)
            launch(channel);
        pthread_mutex_unlock(&channel->launch_mutex);
    }
    cuda_result result = batch->launch_result;
    if (!result && (result = cuda.event_synchronize(batch->fence.event)))
        cuda.stream_synchronize(channel->stream);
    if (!result)
        batch->has_arrived = true;
    return cuda_check(result, "copy to or from the GPU", error);
}

void cuda_release(struct fence *fence) {
    if (!((struct cuda_fence *)fence)->is_batch) {
        destroy_fence((struct cuda_fence *)fence);
        return;
    }
    struct cuda_channel *channel = channel_of(fence);
    struct copy_batch *batch = (struct copy_batch *)fence;
    pthread_mutex_lock(&channel->mutex);
    if (!--batch->holders)
        keep_idle(channel, batch);
    pthread_mutex_unlock(&channel->mutex);
}
