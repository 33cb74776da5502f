#include "save/framed_stream.h"

#include "base/arithmetic.h"
#include "base/error.h"
#include "save/outline.h"

#include <stdlib.h>

struct place_of_tensor {
    const struct outgoing_tensor *tensor;
    uint64_t start, end, missing_bytes;
};

struct framed_stream {
    struct store_object object;
    struct store_object *stream;
    pthread_mutex_t mutex;
    struct outline outline;
    bool has_to_commit;
    size_t next_stretch, next_place, count;
    struct place_of_tensor places[]; /* in the file's order */
};

static duct_status put_stretch(struct framed_stream *framed, const struct stretch *stretch,
                               duct_error *error) {
    void *bytes = malloc(stretch->length);
    duct_status status =
        bytes ? store_read(&framed->outline.object, stretch->offset, bytes, stretch->length, error)
              : FAIL_MEMORY(error, framed->object.path);
    if (!status)
        status = store_put(framed->stream, stretch->offset, bytes, stretch->length, error);
    free(bytes);
    return status;
}

/* Needs the mutex. */
static duct_status advance(struct framed_stream *framed, duct_error *error) {
    while (framed->next_place < framed->count && !framed->places[framed->next_place].missing_bytes)
        outline_set_crc(&framed->outline, framed->places[framed->next_place++].tensor);
    bool is_whole = framed->next_place == framed->count;
    uint64_t end = is_whole ? UINT64_MAX : framed->places[framed->next_place].start;
    const struct stretch *stretches = framed->outline.stretches;
    duct_status status = DUCT_OK;
    while (!status && framed->next_stretch < framed->outline.count &&
           stretches[framed->next_stretch].offset < end)
        status = put_stretch(framed, &stretches[framed->next_stretch++], error);
    if (status || !is_whole || !framed->has_to_commit)
        return status;
    framed->has_to_commit = false;
    return store_commit(framed->stream, error);
}

/* The engine has added the range to its tensors' CRCs by now. */
static duct_status note_range(struct framed_stream *framed, uint64_t start, uint64_t end,
                              duct_error *error) {
    size_t first = 0;
    for (size_t past = framed->count; first < past;) {
        size_t middle = (first + past) / 2;
        if (framed->places[middle].end <= start)
            first = middle + 1;
        else
            past = middle;
    }
    pthread_mutex_lock(&framed->mutex);
    for (struct place_of_tensor *place = framed->places + first;
         place < framed->places + framed->count && place->start < end; place++)
        place->missing_bytes -= smaller(end, place->end) - larger(start, place->start);
    duct_status status = advance(framed, error);
    pthread_mutex_unlock(&framed->mutex);
    return status;
}

static duct_status put(struct store_object *object, uint64_t offset, struct iovec *parts,
                       size_t count, duct_error *error) {
    struct framed_stream *framed = (struct framed_stream *)object;
    uint64_t end = offset + store_length_of(parts, count);
    duct_status status = framed->stream->writer->put(framed->stream, offset, parts, count, error);
    return status ? status : note_range(framed, offset, end, error);
}

static duct_status lend(struct store_object *object, uint64_t offset, struct iovec *parts,
                        size_t count, duct_error *error) {
    struct framed_stream *framed = (struct framed_stream *)object;
    uint64_t end = offset + store_length_of(parts, count);
    duct_status status = framed->stream->writer->lend(framed->stream, offset, parts, count, error);
    return status ? status : note_range(framed, offset, end, error);
}

static duct_status commit(struct store_object *object, duct_error *error) {
    return note_range((struct framed_stream *)object, 0, 0, error);
}

static void close_framed(struct store_object *object) {
    struct framed_stream *framed = (struct framed_stream *)object;
    store_close(framed->stream);
    outline_free(&framed->outline);
    pthread_mutex_destroy(&framed->mutex);
    free(framed);
}

static const struct store_writer framed_writer = {
    .put = put, .lend = lend, .commit = commit, .close = close_framed};

static int compare_places(const void *left, const void *right) {
    const struct place_of_tensor *first = left, *second = right;
    int order = compare_numbers(first->start, second->start);
    return order ? order : compare_numbers(first->end, second->end);
}

static void list_places(struct framed_stream *framed, const struct outgoing_file *file) {
    for (const struct outgoing_tensor *tensor = file->tensors; tensor < file->tensors + file->count;
         tensor++) {
        const duct_tensor *info = &tensor->info;
        if (!tensor->duplicate_of)
            framed->places[framed->count++] = (struct place_of_tensor){
                tensor, info->offset, info->offset + info->nbytes, info->nbytes};
    }
    qsort(framed->places, framed->count, sizeof *framed->places, compare_places);
}

duct_status framed_stream_begin(struct save *save, struct save_file *file, struct part_sink *sink,
                                bool commits, duct_error *error) {
    const char *path = save->destination.path;
    file->stream = part_stream_create(&save->uploads, sink, file->nbytes);
    struct framed_stream *framed =
        file->stream ? calloc(1, sizeof *framed + file->outgoing.count * sizeof *framed->places)
                     : NULL;
    if (!framed)
        return FAIL_MEMORY(error, path);
    framed->object = (struct store_object){.kind = STORE_STREAM,
                                           .is_from_server = file->stream->is_from_server,
                                           .writer = &framed_writer,
                                           .path = path};
    framed->stream = file->stream;
    framed->has_to_commit = commits;
    pthread_mutex_init(&framed->mutex, NULL);
    file->target = (struct write_target){&framed->object, 1};
    list_places(framed, &file->outgoing);
    duct_status status =
        outline_make(save->destination.writer, &file->outgoing, &framed->outline, error);
    return WITH_PREFIX(status, error, "%s", path);
}
