#include "decode/array_reader.h"

#include "base/arithmetic.h"
#include "base/clock.h"
#include "base/error.h"
#include "decode/chunk_cache.h"
#include "decode/chunk_read.h"
#include "decode/metadata_watch.h"

#include <string.h>

static duct_status copy_out(void *context, const struct grid_selection *selection,
                            const struct grid_overlap *overlap, const unsigned char *from,
                            duct_error *error) {
    (void)context, (void)error;
    box_copy(&overlap->box, selection->grid->item_bytes, selection->data + overlap->to, from);
    return DUCT_OK;
}

static duct_status read_chunk(const struct chunk_request *request, duct_error *error) {
    struct chunk_read read;
    duct_status status = DUCT_OK;
    chunk_read_begin(&read, request);
    while (!status && !read.is_done)
        if (!(status = chunk_read_fetch(&read, error)) && !read.is_done)
            status = chunk_read_decode(&read, error);
    chunk_read_end(&read, status);
    return chunk_read_explain(&read, status, error);
}

/* Selects as many of the `most` elements from number `first` on as make one box. Returns how many.
 */
static uint64_t select_run(const struct grid *grid, uint64_t first, uint64_t most,
                           struct grid_span *spans) {
    uint64_t count = 1, stride = grid->item_bytes;
    bool is_whole = true; /* so far */
    for (uint32_t axis = grid->rank; axis-- > 0;) {
        uint64_t length = grid->shape[axis], start = first % length;
        uint64_t taken = is_whole ? smaller(length - start, most / count) : 1;
        spans[axis] = (struct grid_span){start, 1, taken, (int64_t)stride};
        is_whole &= taken == length;
        count *= taken, stride *= length, first /= length;
    }
    return count;
}

static duct_status read_elements(struct chunked_array *array, uint64_t first, uint64_t count,
                                 unsigned char *to, duct_error *error) {
    struct grid_span spans[LIMIT_RANK];
    uint64_t places[LIMIT_RANK * MOST_GRID_LEVELS];
    double start = array->conversion_start;
    duct_status status = chunk_table_fill(array->grid.table, error);
    if (!status)
        status = metadata_watch_check(array, SINCE_OPENING, start, error);
    while (!status && count) {
        struct grid_selection selection = {.grid = &array->grid, .spans = spans, .data = to};
        struct grid_cursor cursor = {.places = places};
        uint64_t taken = select_run(&array->grid, first, count, spans);
        grid_cursor_begin(&cursor, &selection);
        do {
            struct chunk_request request = {.array = array,
                                            .uses = &(struct chunk_use){cursor.number, &selection},
                                            .use_count = 1,
                                            .deliver = copy_out,
                                            .start = start,
                                            .may_wait = true};
            status = read_chunk(&request, error);
        } while (!status && grid_cursor_advance(&cursor, &selection));
        first += taken, count -= taken, to += taken * array->grid.item_bytes;
    }
    return status;
}

/* The range may cut elements at both ends. */
static duct_status read_part(struct store_object *object, uint64_t offset, unsigned char *to,
                             size_t length, duct_error *error) {
    struct chunked_array *array = (struct chunked_array *)object;
    size_t item_bytes = array->grid.item_bytes;
    duct_status status = DUCT_OK;
    while (!status && length) {
        size_t within = offset % item_bytes, taken = within ? 0 : round_down(length, item_bytes);
        unsigned char cut[MOST_ELEMENT_BYTES];
        status = read_elements(array, offset / item_bytes, larger(taken / item_bytes, 1),
                               taken ? to : cut, error);
        if (!status && !taken)
            memcpy(to, cut + within, taken = smaller(item_bytes - within, length));
        offset += taken, to += taken, length -= taken;
    }
    return status;
}

void chunked_array_note_converted(struct chunked_array *array) {
    double now = clock_now(), last = array->last_converted;
    while (last < now && !atomic_compare_exchange_weak(&array->last_converted, &last, now))
        continue;
}

static duct_status read_values(struct store_object *object, uint64_t offset, struct iovec *parts,
                               size_t count, duct_error *error) {
    duct_status status = store_each_part(read_part, object, offset, parts, count, error);
    chunked_array_note_converted((struct chunked_array *)object);
    return status;
}

static duct_status check_unchanged(struct store_object *object, duct_error *error) {
    const struct chunked_array *array = (struct chunked_array *)object;
    return metadata_watch_check(array, SINCE_OPENING, array->last_converted, error);
}

static void close_array(struct store_object *object) {
    if (((struct chunked_array *)object)->has_cached)
        chunk_cache_drop(&((struct chunked_array *)object)->caches->chunks, object);
}

static const struct store_reader array_reader = {
    .read = read_values, .check_unchanged = check_unchanged, .close = close_array};

duct_status chunked_array_finish(struct chunked_array *array, const char *path, uint64_t nbytes,
                                 duct_error *error) {
    struct grid *grid = &array->grid;
    const struct coding *coding = array->codings[0];
    for (grid->level_count = 1;; coding = coding->stages[0].inner, grid->level_count++) {
        array->codings[grid->level_count - 1] = coding;
        grid->cells[grid->level_count - 1] = coding->shape;
        if (coding->stage_count != 1 || coding->stages[0].codec != &shard_codec)
            break;
    }
    grid->item_bytes = coding->item_bytes;
    grid->chunk_bytes = coding->nbytes;
    array->object = (struct store_object){.kind = STORE_CHUNKS,
                                          .is_from_server = array->folder->is_remote,
                                          .reader = &array_reader,
                                          .path = path,
                                          .size = nbytes};
    return grid_count(grid) ? DUCT_OK : FAIL(error, DUCT_ERROR_FORMAT, "it has over 2^63 chunks");
}

void chunked_array_begin_conversion(struct chunked_array *array) {
    array->conversion_start = clock_now();
    chunk_table_fill(array->grid.table, NULL); /* once for all threads; a read meets any failure */
}

uint64_t chunked_array_row_bytes(const struct chunked_array *array) {
    const struct coding *chunk = chunked_array_coding(array);
    uint64_t nbytes = chunk->nbytes;
    bool comes_back = false; /* for each index of an earlier axis */
    for (uint32_t axis = 0; axis < chunk->rank; comes_back |= chunk->shape[axis++] > 1)
        if (comes_back &&
            !checked_multiply(nbytes, divide_up(array->grid.shape[axis], chunk->shape[axis]),
                              &nbytes))
            return UINT64_MAX;
    return nbytes;
}
