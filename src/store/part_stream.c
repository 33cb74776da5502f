#include "store/part_stream.h"

#include "base/arithmetic.h"
#include "base/array.h"
#include "base/buffer_pool.h"
#include "base/error.h"
#include "base/thread.h"

/* Lent pieces that are smaller than this on average are cheaper to copy than to list. */
#define LEAST_LENT_BYTES (64 * KIB)

struct extent {
    uint64_t offset;
    struct iovec bytes;
    struct pooled_buffer copy; /* empty if the bytes are lent */
};

struct part {
    struct part *next;
    struct part_stream *stream;
    struct pool_work work;
    size_t number;
    uint64_t nbytes;
    struct extent *extents;
    size_t count, capacity;
};

/* What changes is under the group's mutex. */
struct part_stream {
    struct store_object object;
    struct upload_group *group;
    struct part_sink *sink;
    struct part_stream *next;
    struct part *parts; /* that are not being sent yet */
    uint64_t put_bytes;
    size_t started_parts, sent_parts;
    bool is_committed, is_finishing, is_finished, is_closed;
    struct pool_work finishing;
};

static void free_part(struct part *part) {
    part->stream->group->queue->held_bytes -= part->nbytes;
    for (size_t index = 0; index < part->count; index++)
        buffer_pool_return(&part->extents[index].copy);
    free(part->extents);
    free(part);
}

static void free_stream(struct part_stream *stream) {
    for (struct part *part; (part = stream->parts);) {
        stream->parts = part->next;
        free_part(part);
    }
    stream->sink->close(stream->sink);
    free(stream);
}

static int compare_extents(const void *left, const void *right) {
    return compare_numbers(((const struct extent *)left)->offset,
                           ((const struct extent *)right)->offset);
}

/* The caller frees the pieces, which are NULL when out of memory. `part` may be NULL. */
static struct part_body body_of(struct part *part) {
    size_t count = part ? part->count : 0;
    struct part_body body = {calloc(count + 1, sizeof *body.pieces), count};
    if (count)
        qsort(part->extents, count, sizeof *part->extents, compare_extents);
    for (size_t index = 0; body.pieces && index < count; index++)
        body.pieces[index] = part->extents[index].bytes;
    return body;
}

static duct_status finish(struct part_stream *stream, duct_error *error) {
    struct part_sink *sink = stream->sink;
    if (stream->put_bytes != stream->object.size)
        return FAIL(error, DUCT_ERROR_IO, "%s: some of its bytes were never written", sink->path);
    if (stream->started_parts)
        return sink->finish(sink, NULL, error);
    struct part_body whole = body_of(stream->parts);
    duct_status status =
        whole.pieces ? sink->finish(sink, &whole, error) : FAIL_MEMORY(error, sink->path);
    free(whole.pieces);
    if (stream->parts)
        free_part(stream->parts);
    stream->parts = NULL;
    return status;
}

static void send_part(struct pool_work *work);
static void finish_in_background(struct pool_work *work);

static bool is_ready(const struct part_stream *stream, const struct part *part) {
    uint64_t part_bytes = stream->sink->part_bytes, size = stream->object.size;
    return size > part_bytes &&
           part->nbytes == smaller(part_bytes, size - part->number * part_bytes) &&
           (!stream->sink->needs_order || part->number == stream->sent_parts);
}

/* Releases the mutex. It starts all that can start, and frees a stream that is over. */
static void advance_and_unlock(struct part_stream *stream) {
    struct upload_group *group = stream->group;
    struct queue ready = {0};
    for (struct part **link = &stream->parts, *part; (part = *link);) {
        if (!is_ready(stream, part)) {
            link = &part->next;
            continue;
        }
        *link = part->next;
        stream->started_parts++;
        group->sending++;
        queue_push(&ready, &part->work.link);
    }
    if (stream->is_committed && !stream->is_finishing &&
        stream->sent_parts == stream->started_parts) {
        stream->is_finishing = true;
        group->sending++;
        queue_push(&ready, &stream->finishing.link);
    }
    bool is_over = stream->is_finished && stream->is_closed;
    struct part_stream **link = &group->streams;
    while (is_over && *link != stream)
        link = &(*link)->next;
    if (is_over)
        *link = stream->next;
    pthread_mutex_unlock(&group->mutex);
    if (is_over)
        free_stream(stream);
    for (struct link *work; (work = queue_pop(&ready));)
        thread_pool_submit(group->queue->threads, CONTAINER_OF(work, struct pool_work, link));
}

static duct_status fail_cancelled(const struct part_stream *stream, duct_error *error) {
    return FAIL(error, DUCT_ERROR_CANCELLED, "%s: the save was cancelled", stream->sink->path);
}

static duct_status begin_work(const struct part_stream *stream, duct_error *error) {
    thread_set_stop_flag(stream->group->stopping);
    return thread_should_stop() ? fail_cancelled(stream, error) : DUCT_OK;
}

/* The owner is told under the mutex, so that it cannot close the group meanwhile. */
static void end_work(struct upload_group *group, const duct_error *failure) {
    thread_set_stop_flag(NULL);
    pthread_mutex_lock(&group->mutex);
    if (!--group->sending)
        pthread_cond_broadcast(&group->is_idle);
    group->on_sent(group->context, failure);
    pthread_mutex_unlock(&group->mutex);
}

static void send_part(struct pool_work *work) {
    struct part *part = CONTAINER_OF(work, struct part, work);
    struct part_stream *stream = part->stream;
    struct upload_group *group = stream->group;
    struct part_body body = body_of(part);
    duct_error error;
    duct_status status = begin_work(stream, &error);
    if (!status)
        status = body.pieces ? stream->sink->send(stream->sink, part->number, body, &error)
                             : FAIL_MEMORY(&error, stream->sink->path);
    if (status == DUCT_ERROR_CANCELLED) /* a request would call it a read */
        fail_cancelled(stream, &error);
    free(body.pieces);
    free_part(part);
    if (!status) {
        pthread_mutex_lock(&group->mutex);
        stream->sent_parts++;
        advance_and_unlock(stream);
    }
    end_work(group, status ? &error : NULL);
}

static void finish_in_background(struct pool_work *work) {
    struct part_stream *stream = CONTAINER_OF(work, struct part_stream, finishing);
    struct upload_group *group = stream->group;
    duct_error error;
    duct_status status = begin_work(stream, &error);
    if (!status && !(status = finish(stream, &error))) {
        pthread_mutex_lock(&group->mutex);
        stream->is_finished = true;
        advance_and_unlock(stream);
    }
    end_work(group, status ? &error : NULL);
}

/* Needs the mutex. NULL when out of memory. */
static struct part *part_at(struct part_stream *stream, uint64_t offset) {
    size_t number = offset / stream->sink->part_bytes;
    struct part *part = stream->parts;
    while (part && part->number != number)
        part = part->next;
    if (part || !(part = malloc(sizeof *part)))
        return part;
    *part = (struct part){stream->parts, stream, {.run = send_part}, .number = number};
    return stream->parts = part;
}

/* Takes the extent, which lies within one part. */
static duct_status add_extent(struct part_stream *stream, struct extent extent, duct_error *error) {
    pthread_mutex_lock(&stream->group->mutex);
    struct part *part = part_at(stream, extent.offset);
    if (!part || !array_reserve(&part->extents, &part->capacity, part->count + 1, sizeof extent)) {
        pthread_mutex_unlock(&stream->group->mutex);
        buffer_pool_return(&extent.copy);
        return FAIL_MEMORY(error, stream->object.path);
    }
    part->extents[part->count++] = extent;
    part->nbytes += extent.bytes.iov_len;
    stream->put_bytes += extent.bytes.iov_len;
    stream->group->queue->held_bytes += extent.bytes.iov_len;
    advance_and_unlock(stream);
    return DUCT_OK;
}

/* Takes up to `most` bytes off the first piece that has any. */
static struct iovec take_bytes(struct iovec **pieces, size_t most) {
    while (!(*pieces)->iov_len)
        ++*pieces;
    struct iovec taken = {(*pieces)->iov_base, smaller((*pieces)->iov_len, most)};
    (*pieces)->iov_base = (char *)taken.iov_base + taken.iov_len;
    (*pieces)->iov_len -= taken.iov_len;
    return taken;
}

static bool copy_bytes(struct iovec **pieces, size_t length, struct extent *extent) {
    if (!buffer_pool_take(&extent->copy, length))
        return false;
    extent->bytes = (struct iovec){extent->copy.data, length};
    for (size_t done = 0; done < length;) {
        struct iovec taken = take_bytes(pieces, length - done);
        memcpy(extent->copy.data + done, taken.iov_base, taken.iov_len);
        done += taken.iov_len;
    }
    return true;
}

static duct_status add_pieces(struct part_stream *stream, uint64_t offset, struct iovec *pieces,
                              size_t count, bool are_lent, duct_error *error) {
    uint64_t end = offset + store_length_of(pieces, count), part_bytes = stream->sink->part_bytes;
    are_lent &= end - offset >= count * LEAST_LENT_BYTES;
    duct_status status = DUCT_OK;
    while (!status && offset < end) {
        size_t length = smaller(end - offset, part_bytes - offset % part_bytes);
        struct extent extent = {.offset = offset};
        if (are_lent)
            extent.bytes = take_bytes(&pieces, length);
        else if (!copy_bytes(&pieces, length, &extent))
            return FAIL_MEMORY(error, stream->object.path);
        offset += extent.bytes.iov_len;
        status = add_extent(stream, extent, error);
    }
    return status;
}

static duct_status put(struct store_object *object, uint64_t offset, struct iovec *pieces,
                       size_t count, duct_error *error) {
    return add_pieces((struct part_stream *)object, offset, pieces, count, false, error);
}

static duct_status lend(struct store_object *object, uint64_t offset, struct iovec *pieces,
                        size_t count, duct_error *error) {
    return add_pieces((struct part_stream *)object, offset, pieces, count, true, error);
}

static duct_status commit(struct store_object *object, duct_error *error) {
    (void)error;
    struct part_stream *stream = (struct part_stream *)object;
    pthread_mutex_lock(&stream->group->mutex);
    if (object->size == STREAM_SIZE_UNKNOWN)
        object->size = stream->put_bytes;
    stream->is_committed = true;
    advance_and_unlock(stream);
    return DUCT_OK;
}

/* An abort waits for the server, so it is left to upload_group_close. */
static void close_stream(struct store_object *object) {
    struct part_stream *stream = (struct part_stream *)object;
    pthread_mutex_lock(&stream->group->mutex);
    stream->is_closed = true;
    advance_and_unlock(stream);
}

static const struct store_writer stream_writer = {
    .put = put, .lend = lend, .commit = commit, .close = close_stream};

struct store_object *part_stream_create(struct upload_group *group, struct part_sink *sink,
                                        uint64_t size) {
    struct part_stream *stream = malloc(sizeof *stream);
    if (!stream) {
        sink->close(sink);
        return NULL;
    }
    pthread_mutex_lock(&group->mutex);
    *stream = (struct part_stream){.object = {.kind = STORE_STREAM,
                                              .is_from_server = sink->is_remote,
                                              .writer = &stream_writer,
                                              .path = sink->path,
                                              .size = size},
                                   .group = group,
                                   .sink = sink,
                                   .next = group->streams,
                                   .finishing = {.run = finish_in_background}};
    group->streams = stream;
    pthread_mutex_unlock(&group->mutex);
    return &stream->object;
}

duct_status part_stream_finish(struct store_object *stream, duct_error *error) {
    return finish((struct part_stream *)stream, error);
}

void upload_group_init(struct upload_group *group) {
    pthread_mutex_init(&group->mutex, NULL);
    pthread_cond_init(&group->is_idle, NULL);
}

bool upload_group_has_room(const struct upload_group *group, uint64_t coming_bytes) {
    return group->queue->held_bytes + coming_bytes < group->queue->most_bytes ||
           (!coming_bytes && !group->sending);
}

bool upload_group_wait(struct upload_group *group) {
    pthread_mutex_lock(&group->mutex);
    while (group->sending)
        pthread_cond_wait(&group->is_idle, &group->mutex);
    pthread_mutex_unlock(&group->mutex);
    return !*group->stopping;
}

void upload_group_close(struct upload_group *group) {
    upload_group_wait(group);
    for (struct part_stream *stream; (stream = group->streams);) {
        group->streams = stream->next;
        free_stream(stream);
    }
    pthread_cond_destroy(&group->is_idle);
    pthread_mutex_destroy(&group->mutex);
}
