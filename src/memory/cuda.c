/* The table of functions for CUDA memory. */
#include "base/error.h"
#include "memory/cuda_place.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

struct cuda_fence {
    struct fence base;
    cuda_event event;
    bool reusable; /* marks are not: they may belong to another context */
    struct cuda_fence *next_spare;
};

struct cuda_channel {
    struct channel base;
    cuda_stream stream; /* one is enough: a GPU runs its incoming copies in turn anyway */
    pthread_mutex_t mutex;
    struct cuda_fence *spares;
};

static duct_status cuda_open(const struct place *place, struct channel **result,
                             duct_error *error) {
    struct cuda_channel *channel = calloc(1, sizeof *channel);
    if (!channel)
        return FAIL(error, DUCT_ERROR_MEMORY, "out of host memory");
    duct_status status = cuda_enter(place->context, error);
    if (!status) {
        /* Non-blocking, or the legacy default stream's kernels and our copies would take turns. */
        status = cuda_check(cuda.stream_create(&channel->stream, CUDA_STREAM_NON_BLOCKING),
                            "create a CUDA stream", error);
        cuda_leave();
    }
    if (status) {
        free(channel);
        return status;
    }
    channel_init(&channel->base, place);
    cuda_survey(&channel->base);
    pthread_mutex_init(&channel->mutex, NULL);
    *result = &channel->base;
    return DUCT_OK;
}

static void destroy_fence(struct cuda_fence *fence) {
    cuda.event_destroy(fence->event);
    free(fence);
}

static void cuda_close(struct channel *base) {
    struct cuda_channel *channel = (struct cuda_channel *)base;
    for (struct cuda_fence *fence; (fence = channel->spares);) {
        channel->spares = fence->next_spare;
        destroy_fence(fence);
    }
    cuda.stream_destroy(channel->stream);
    pthread_mutex_destroy(&channel->mutex);
    free(channel);
}

/* In the current context. */
static duct_status create_fence(struct channel *channel, bool reusable, struct cuda_fence **result,
                                duct_error *error) {
    struct cuda_fence *fence = malloc(sizeof *fence);
    if (!fence)
        return FAIL(error, DUCT_ERROR_MEMORY, "out of host memory");
    *fence = (struct cuda_fence){.base.channel = channel, .reusable = reusable};
    unsigned flags = CUDA_EVENT_DISABLE_TIMING | (getenv("X_SPIN") ? 0 : CUDA_EVENT_BLOCKING_SYNC);
    duct_status status =
        cuda_check(cuda.event_create(&fence->event, flags), "create a CUDA event", error);
    if (status)
        free(fence);
    else
        *result = fence;
    return status;
}

static duct_status take_fence(struct cuda_channel *channel, struct cuda_fence **fence,
                              duct_error *error) {
    pthread_mutex_lock(&channel->mutex);
    *fence = channel->spares;
    if (*fence)
        channel->spares = (*fence)->next_spare;
    pthread_mutex_unlock(&channel->mutex);
    return *fence ? DUCT_OK : create_fence(&channel->base, true, fence, error);
}

static void cuda_release(struct fence *base) {
    struct cuda_fence *fence = (struct cuda_fence *)base;
    struct cuda_channel *channel = (struct cuda_channel *)base->channel;
    if (!fence->reusable) {
        destroy_fence(fence);
        return;
    }
    pthread_mutex_lock(&channel->mutex);
    fence->next_spare = channel->spares;
    channel->spares = fence;
    pthread_mutex_unlock(&channel->mutex);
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

static duct_status cuda_mark(struct channel *channel, void *stream, struct fence **fence,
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

static cuda_result enqueue_batch(cuda_stream stream, const struct copy *copies, size_t count) {
    cuda_address to[MOST_COPIES], from[MOST_COPIES];
    size_t lengths[MOST_COPIES], first = 0, failed;
    for (size_t index = 0; index < count; index++) {
        to[index] = (uintptr_t)copies[index].to;
        from[index] = (uintptr_t)copies[index].from;
        lengths[index] = copies[index].length;
    }
    struct cuda_copy_attributes attributes = {.source_order = CUDA_SOURCE_IN_STREAM_ORDER};
    if (cuda.copy_batch)
        return cuda.copy_batch(to, from, lengths, count, &attributes, &first, 1, stream);
    return cuda.copy_batch_12(to, from, lengths, count, &attributes, &first, 1, &failed, stream);
}

/* Neighbouring destinations are never joined into one copy: it may not span two allocations. */
static cuda_result enqueue(cuda_stream stream, const struct copy *copies, size_t count,
                           bool pinned) {
    enum { FEWEST_IN_A_BATCH = 3 };
    /* If the driver refuses the batch, single copies do the same or say what is wrong. */
    if (count >= FEWEST_IN_A_BATCH && pinned && (cuda.copy_batch || cuda.copy_batch_12) &&
        enqueue_batch(stream, copies, count) == 0)
        return 0;
    cuda_result result = 0;
    for (const struct copy *copy = copies; !result && copy < copies + count; copy++)
        result = cuda.copy_in((uintptr_t)copy->to, copy->from, copy->length, stream);
    return result;
}

static duct_status send_in_context(struct cuda_channel *channel, const struct copy *copies,
                                   size_t count, bool pinned, struct fence **result,
                                   duct_error *error) {
    struct cuda_fence *fence = NULL;
    duct_status status = take_fence(channel, &fence, error);
    if (status)
        return status;
    cuda_result outcome = enqueue(channel->stream, copies, count, pinned);
    if (!outcome)
        outcome = cuda.event_record(fence->event, channel->stream);
    if (outcome) {
        cuda.stream_synchronize(channel->stream);
        cuda_release(&fence->base);
    } else {
        *result = &fence->base;
    }
    return cuda_check(outcome, "copy to the GPU", error);
}

static duct_status cuda_send(struct channel *channel, const struct copy *copies, size_t count,
                             bool pinned, struct fence **fence, duct_error *error) {
    *fence = NULL;
    duct_status status = cuda_enter(channel->place.context, error);
    if (status)
        return status;
    status = send_in_context((struct cuda_channel *)channel, copies, count, pinned, fence, error);
    cuda_leave();
    return status;
}

static duct_status cuda_poll(struct fence *fence, bool *passed, duct_error *error) {
    cuda_result state = cuda.event_query(((struct cuda_fence *)fence)->event);
    *passed = state == 0;
    return state == CUDA_NOT_READY ? DUCT_OK : cuda_check(state, "wait for the stream", error);
}

static duct_status cuda_wait(struct fence *fence, duct_error *error) {
    cuda_result result = cuda.event_synchronize(((struct cuda_fence *)fence)->event);
    if (result)
        cuda.stream_synchronize(((struct cuda_channel *)fence->channel)->stream);
    return cuda_check(result, "copy to the GPU", error);
}

/* The driver is asked, not a flag of ours: pinning ends silently with the context that did it. */
static duct_status cuda_pin(struct channel *channel, void *data, size_t length, duct_error *error) {
    duct_status status = cuda_enter(channel->place.context, error);
    if (status)
        return status;
    struct cuda_pointer pointer;
    cuda_result result = cuda_describe(data, &pointer);
    if (!result && pointer.memory_type != CUDA_MEMORY_HOST)
        result = cuda.host_register(data, length, CUDA_HOST_PORTABLE);
    cuda_leave();
    return cuda_check(result, "pin staging memory", error);
}

static void cuda_unpin(void *data) {
    struct cuda_pointer pointer;
    if (cuda_describe(data, &pointer) || pointer.memory_type != CUDA_MEMORY_HOST ||
        cuda_enter(pointer.context, NULL))
        return;
    cuda.host_unregister(data);
    cuda_leave();
}

static duct_status cuda_allocate(const struct place *place, bool pinned, size_t length, void **data,
                                 duct_error *error) {
    duct_status status = cuda_enter(place->context, error);
    if (status)
        return status;
    cuda_address address = 0;
    cuda_result result = pinned ? cuda.host_allocate(data, length, CUDA_HOST_PORTABLE)
                                : cuda.allocate(&address, length);
    if (!pinned)
        *data = (void *)(uintptr_t)address;
    cuda_leave();
    char action[96];
    snprintf(action, sizeof action, "allocate %zu bytes %s GPU %d", length,
             pinned ? "pinned for" : "on", place->device);
    return cuda_check(result, action, error);
}

static void cuda_free(const struct place *place, bool pinned, void *data) {
    if (cuda_enter(place->context, NULL))
        return;
    if (pinned)
        cuda.host_free(data);
    else
        cuda.free((uintptr_t)data);
    cuda_leave();
}

static duct_status cuda_copy(const struct place *place, const struct copy *copy,
                             duct_error *error) {
    duct_status status = cuda_enter(place->context, error);
    if (status)
        return status;
    cuda_result result = cuda.copy((uintptr_t)copy->to, (uintptr_t)copy->from, copy->length);
    if (!result) /* from pageable memory, cuMemcpy returns before the bytes arrive */
        result = cuda.stream_synchronize(NULL);
    cuda_leave();
    return cuda_check(result, "copy between host and GPU", error);
}

const struct memory cuda_memory = {
    .open = cuda_open,
    .close = cuda_close,
    .mark = cuda_mark,
    .send = cuda_send,
    .poll = cuda_poll,
    .wait = cuda_wait,
    .release = cuda_release,
    .pin = cuda_pin,
    .unpin = cuda_unpin,
    .allocate = cuda_allocate,
    .free = cuda_free,
    .copy = cuda_copy,
};
