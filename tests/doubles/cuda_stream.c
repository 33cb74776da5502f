#include "cuda_double.h"

#include "base/queue.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { LATENESS_MICROSECONDS = 200 };

struct operation {
    struct link link;
    enum { COPY, FILL, RECORD, CALL } kind;
    cuda_address to, from;
    size_t length;
    size_t row_bytes, gap; /* at `to`, if there is a gap between rows */
    void *snapshot;        /* of a pageable source, which the caller may reuse at once */
    bool is_to_pageable;
    unsigned char value;
    cuda_event event;
    void (*function)(void *);
    void *argument;
};

struct CUstream_st {
    cuda_context context;
    pthread_t thread;
    struct queue operations; /* the first is running */
    bool is_closing;
    cuda_stream next;
};

struct CUevent_st {
    cuda_context context;
    int pending;
    bool is_destroyed;
};

static _Atomic(cuda_stream) all_streams; /* also the closed ones, so that a later use is noticed */
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;

/* Where the CPU finds device or pinned memory, or else NULL. */
static void *reach(cuda_address address, size_t length) {
    void *data = (void *)(uintptr_t)address;
    return is_pinned(data, length) ? data : device_bytes(address, length, &(int){0});
}

static size_t span_of(const struct operation *operation) {
    size_t gaps = operation->gap ? operation->length / operation->row_bytes - 1 : 0;
    return operation->length + gaps * operation->gap;
}

static void copy_rows(char *to, const char *from, const struct operation *operation) {
    size_t row_bytes = operation->gap ? operation->row_bytes : operation->length;
    for (size_t row = 0; row * row_bytes < operation->length; row++)
        memcpy(to + row * (row_bytes + operation->gap), from + row * row_bytes, row_bytes);
}

static void perform(struct operation *operation) {
    if (operation->kind == RECORD) {
        if (!--operation->event->pending && operation->event->is_destroyed)
            free(operation->event);
        return;
    }
    if (operation->kind == CALL) {
        pthread_mutex_unlock(&double_mutex);
        operation->function(operation->argument);
        pthread_mutex_lock(&double_mutex);
        return;
    }
    void *to = operation->is_to_pageable ? (void *)(uintptr_t)operation->to
                                         : reach(operation->to, span_of(operation));
    void *from =
        operation->snapshot ? operation->snapshot : reach(operation->from, operation->length);
    if (!to || (operation->kind == COPY && !from))
        misuse("memory was freed or unpinned under a running copy");
    if (operation->kind == FILL)
        memset(to, operation->value, operation->length);
    else
        copy_rows(to, from, operation);
}

static void *run_stream(void *argument) {
    cuda_stream stream = argument;
    pthread_mutex_lock(&double_mutex);
    while (stream->operations.first || !stream->is_closing) {
        if (!stream->operations.first) {
            pthread_cond_wait(&changed, &double_mutex);
            continue;
        }
        struct link *last = stream->operations.last;
        pthread_mutex_unlock(&double_mutex);
        usleep(LATENESS_MICROSECONDS);
        pthread_mutex_lock(&double_mutex);
        for (bool done = false; !done;) {
            struct operation *first =
                CONTAINER_OF(stream->operations.first, struct operation, link);
            perform(first);
            done = queue_pop(&stream->operations) == last;
            free(first->snapshot);
            free(first);
            pthread_cond_broadcast(&changed);
        }
    }
    pthread_mutex_unlock(&double_mutex);
    return NULL;
}

static cuda_stream open_stream(void) {
    cuda_stream stream = calloc(1, sizeof *stream);
    if (!stream || pthread_create(&stream->thread, NULL, run_stream, stream))
        misuse("cannot start a stream");
    stream->context = current_context();
    return stream;
}

static void close_stream(cuda_stream stream) {
    pthread_mutex_lock(&double_mutex);
    stream->is_closing = true;
    pthread_cond_broadcast(&changed);
    pthread_mutex_unlock(&double_mutex);
    pthread_join(stream->thread, NULL);
}

cuda_result cuStreamDestroy_v2(cuda_stream stream);

void close_streams_of(cuda_context context) {
    if (context->default_stream)
        close_stream(context->default_stream);
    free(context->default_stream);
    context->default_stream = NULL;
    for (cuda_stream each = all_streams; each; each = each->next)
        if (each->context == context && !each->is_closing)
            cuStreamDestroy_v2(each);
}

/* Needs the lock. */
static cuda_stream resolve(cuda_stream stream) {
    if ((uintptr_t)stream > CUDA_STREAM_PER_THREAD_HANDLE) {
        if (stream->is_closing)
            misuse("used a stream that was destroyed, or outlived its context");
        return stream;
    }
    if (!current_context())
        misuse("used a default stream with no current context");
    if (!current_context()->default_stream)
        current_context()->default_stream = open_stream();
    return current_context()->default_stream;
}

static cuda_result check_operation(cuda_stream stream, const struct operation *operation) {
    int device = -1;
    if (stream->context != current_context())
        return INVALID_HANDLE;
    if (operation->kind == RECORD || operation->kind == CALL)
        return operation->event && operation->event->context != stream->context ? INVALID_HANDLE
                                                                                : 0;
    if (!device_bytes(operation->to, span_of(operation), &device) && operation->kind == COPY)
        device_bytes(operation->from, operation->length, &device);
    return operation->length && device == stream->context->device ? 0 : INVALID_VALUE;
}

static cuda_result enqueue(cuda_stream stream, struct operation operation) {
    cuda_result result = begin_in_context();
    if (result)
        return result;
    pthread_mutex_lock(&double_mutex);
    stream = resolve(stream);
    result = check_operation(stream, &operation);
    struct operation *queued = result ? NULL : malloc(sizeof *queued);
    if (queued) {
        *queued = operation;
        cuda_double_controls.copies += operation.kind == COPY;
        queued->is_to_pageable = operation.kind == COPY && !reach(operation.to, operation.length);
        cuda_double_controls.pageable_copies += queued->is_to_pageable;
        if (operation.kind == COPY && !reach(operation.from, operation.length)) {
            cuda_double_controls.pageable_copies++;
            if (!(queued->snapshot = malloc(operation.length)))
                misuse("out of host memory");
            memcpy(queued->snapshot, (void *)(uintptr_t)operation.from, operation.length);
        }
        if (operation.event)
            operation.event->pending++;
        queue_push(&stream->operations, &queued->link);
        pthread_cond_broadcast(&changed);
    }
    pthread_mutex_unlock(&double_mutex);
    return result;
}

cuda_result cuStreamCreate(cuda_stream *stream, unsigned flags) {
    cuda_result result = flags == CUDA_STREAM_NON_BLOCKING ? begin_in_context() : INVALID_VALUE;
    if (!result) {
        *stream = open_stream();
        pthread_mutex_lock(&double_mutex);
        (*stream)->next = all_streams;
        all_streams = *stream;
        pthread_mutex_unlock(&double_mutex);
        cuda_double_controls.streams++;
    }
    return result;
}

cuda_result cuCtxGetStreamPriorityRange(int *least, int *greatest) {
    *least = 0;
    *greatest = -5;
    return begin_call();
}

/* libcufile may ask for a blocking stream. */
cuda_result cuStreamCreateWithPriority(cuda_stream *stream, unsigned flags, int priority) {
    (void)flags, (void)priority;
    return cuStreamCreate(stream, CUDA_STREAM_NON_BLOCKING);
}

cuda_result cuStreamDestroy_v2(cuda_stream stream) {
    if (stream->is_closing)
        misuse("a stream was destroyed twice, or outlived its context");
    close_stream(stream);
    cuda_double_controls.streams--;
    return 0;
}

cuda_result cuStreamGetCtx(cuda_stream stream, cuda_context *context) {
    *context = stream->context;
    return begin_call();
}

cuda_result cuStreamQuery(cuda_stream stream) {
    cuda_result result = begin_call();
    pthread_mutex_lock(&double_mutex);
    bool busy = resolve(stream)->operations.first != NULL;
    pthread_mutex_unlock(&double_mutex);
    return result || !busy ? result : CUDA_NOT_READY;
}

cuda_result cuStreamSynchronize(cuda_stream stream) {
    pthread_mutex_lock(&double_mutex);
    while (resolve(stream)->operations.first)
        pthread_cond_wait(&changed, &double_mutex);
    pthread_mutex_unlock(&double_mutex);
    return 0;
}

cuda_result cuEventCreate(cuda_event *event, unsigned flags) {
    (void)flags;
    cuda_result result = begin_in_context();
    if (result)
        return result;
    if (!(*event = calloc(1, sizeof **event)))
        return CUDA_OUT_OF_MEMORY;
    (*event)->context = current_context();
    cuda_double_controls.events++;
    return 0;
}

cuda_result cuEventDestroy_v2(cuda_event event) {
    pthread_mutex_lock(&double_mutex);
    event->is_destroyed = true;
    if (!event->pending)
        free(event);
    pthread_mutex_unlock(&double_mutex);
    cuda_double_controls.events--;
    return 0;
}

cuda_result cuEventRecord(cuda_event event, cuda_stream stream) {
    return enqueue(stream, (struct operation){.kind = RECORD, .event = event});
}

cuda_result cuEventQuery(cuda_event event) {
    cuda_result result = begin_call();
    pthread_mutex_lock(&double_mutex);
    bool pending = event->pending;
    pthread_mutex_unlock(&double_mutex);
    return result || !pending ? result : CUDA_NOT_READY;
}

cuda_result cuEventSynchronize(cuda_event event) {
    cuda_result result = begin_call();
    pthread_mutex_lock(&double_mutex);
    while (!result && event->pending)
        pthread_cond_wait(&changed, &double_mutex);
    pthread_mutex_unlock(&double_mutex);
    return result;
}

cuda_result cuMemcpyAsync(cuda_address to, cuda_address from, size_t length, cuda_stream stream) {
    return enqueue(stream,
                   (struct operation){.kind = COPY, .to = to, .from = from, .length = length});
}

cuda_result cuMemcpyDtoHAsync_v2(void *to, cuda_address from, size_t length, cuda_stream stream) {
    while (cuda_double_controls.hold_copies_to_host)
        usleep(100);
    pthread_mutex_lock(&double_mutex);
    bool is_on_device = device_bytes(from, length, &(int){0}) != NULL;
    pthread_mutex_unlock(&double_mutex);
    return is_on_device ? cuMemcpyAsync((uintptr_t)to, from, length, stream) : INVALID_VALUE;
}

/* Refuses rows in more than one allocation, as a driver may. */
cuda_result cuMemcpy2DAsync_v2(const struct cuda_rows *rows, cuda_stream stream) {
    if (rows->from.memory_type != CUDA_MEMORY_HOST || rows->to.memory_type != CUDA_MEMORY_DEVICE ||
        rows->from.pitch != rows->row_bytes || !rows->count)
        misuse("rows of a kind that the double does not know");
    if (rows->to.pitch < rows->row_bytes || rows->to.pitch > INT32_MAX)
        return INVALID_VALUE;
    return enqueue(stream, (struct operation){.kind = COPY,
                                              .to = rows->to.device,
                                              .from = (uintptr_t)rows->from.host,
                                              .length = rows->count * rows->row_bytes,
                                              .row_bytes = rows->row_bytes,
                                              .gap = rows->to.pitch - rows->row_bytes});
}

/* Runs the copies backwards, since a batch promises no order. */
/* NOLINTBEGIN(readability-non-const-parameter): the driver's signature */
cuda_result cuMemcpyBatchAsync_v2(cuda_address *to, cuda_address *from, size_t *lengths,
                                  size_t count, struct cuda_copy_attributes *attributes,
                                  size_t *starts, size_t attribute_count, cuda_stream stream) {
    /* NOLINTEND(readability-non-const-parameter) */
    if (cuda_double_controls.refuse_batches)
        return NOT_SUPPORTED;
    if (!stream || attribute_count != 1 || starts[0] != 0 ||
        attributes->source_order != CUDA_SOURCE_IN_STREAM_ORDER)
        misuse("a batch with wrong attributes");
    cuda_double_controls.batches++;
    cuda_result result = 0;
    while (!result && count--)
        result = cuMemcpyAsync(to[count], from[count], lengths[count], stream);
    return result;
}

cuda_result cuMemsetD8Async(cuda_address to, unsigned char value, size_t length,
                            cuda_stream stream) {
    return enqueue(stream,
                   (struct operation){.kind = FILL, .to = to, .value = value, .length = length});
}

cuda_result cuLaunchHostFunc(cuda_stream stream, void (*function)(void *), void *argument) {
    return enqueue(stream,
                   (struct operation){.kind = CALL, .function = function, .argument = argument});
}
