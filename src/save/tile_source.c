#include "save/tile_source.h"

#include "base/error.h"
#include "base/thread.h"
#include "catalog/chunk_table.h"
#include "decode/array_reader.h"
#include "decode/cast_view.h"
#include "decode/chunk_read.h"
#include "decode/metadata_watch.h"

#include <string.h>

bool tile_expect_values(struct tile *tile, uint32_t rank, const void *fill, size_t item_bytes) {
    if (tile->has_values)
        return true;
    uint64_t count = shape_elements(rank, tile->region.shape);
    if (!buffer_pool_take(&tile->values, count * item_bytes))
        return false;
    if ((tile->is_filled = tile->has_gaps))
        fill_elements(tile->values.data, fill, item_bytes, count);
    return tile->has_values = true;
}

/* ---- From chunks ---- */

struct gathering {
    struct chunked_array *array;
    struct tile *tile;
    struct chunk_use uses[MOST_CHUNK_USES]; /* of one shard, and not read yet */
    size_t use_count;
};

static bool expect_values(const struct gathering *gathering) {
    const struct coding *coding = chunked_array_coding(gathering->array);
    return tile_expect_values(gathering->tile, coding->rank, coding->fill, coding->item_bytes);
}

static unsigned char *offer(void *context, const struct grid_selection *selection,
                            const struct grid_overlap *overlap) {
    const struct gathering *gathering = context;
    return gathering->tile->has_values &&
                   box_is_dense(&overlap->box, overlap->box.to_strides, selection->grid->item_bytes)
               ? gathering->tile->values.data + overlap->to
               : NULL;
}

static duct_status deliver(void *context, const struct grid_selection *selection,
                           const struct grid_overlap *overlap, const unsigned char *from,
                           duct_error *error) {
    const struct gathering *gathering = context;
    struct tile *tile = gathering->tile;
    bool is_gap = from == chunked_array_coding(gathering->array)->fill;
    tile->has_gaps |= is_gap;
    if (is_gap && (!tile->has_values || tile->is_filled))
        return DUCT_OK;
    if (!expect_values(gathering))
        return FAIL_MEMORY(error, gathering->array->object.path);
    if (from != tile->values.data + overlap->to)
        box_copy(&overlap->box, selection->grid->item_bytes, tile->values.data + overlap->to, from);
    return DUCT_OK;
}

static duct_status read_uses(struct gathering *gathering, duct_error *error) {
    if (thread_should_stop())
        return FAIL(error, DUCT_ERROR_CANCELLED, "%s: cancelled", gathering->array->object.path);
    struct chunk_request request = {.array = gathering->array,
                                    .uses = gathering->uses,
                                    .use_count = gathering->use_count,
                                    .start = gathering->array->conversion_start,
                                    .deliver = deliver,
                                    .offer = offer,
                                    .context = gathering,
                                    .is_read_once = true};
    struct chunk_read read;
    duct_status status = DUCT_OK;
    gathering->use_count = 0;
    chunk_read_begin(&read, &request);
    while (!status && !read.is_done)
        if (!(status = chunk_read_fetch(&read, error)) && !read.is_done)
            status = chunk_read_decode(&read, error);
    chunk_read_end(&read, status);
    return chunk_read_explain(&read, status, error);
}

/* Whether one read can take this chunk too. */
static bool can_join(const struct gathering *gathering, uint64_t number) {
    const struct grid *grid = &gathering->array->grid;
    if (gathering->use_count == MOST_CHUNK_USES)
        return false;
    if (grid->table)
        return chunk_table_are_neighbours(grid->table,
                                          gathering->uses[gathering->use_count - 1].number, number);
    uint64_t in_shard = grid->level_count > 1 ? grid->chunks_in_cell[grid->level_count - 2] : 1;
    return gathering->uses->number / in_shard == number / in_shard;
}

static void add_gap(struct gathering *gathering, const struct chunk_use *use) {
    struct tile *tile = gathering->tile;
    tile->has_gaps = true;
    if (!tile->has_values || tile->is_filled)
        return;
    struct grid_overlap overlap;
    chunk_use_overlap(use, NULL, &overlap);
    deliver(gathering, use->selection, &overlap, chunked_array_coding(gathering->array)->fill,
            NULL);
}

static duct_status gather(const struct tile_source *source, struct tile *tile, duct_error *error) {
    const struct grid *grid = &source->array->grid;
    struct grid_span spans[LIMIT_RANK];
    uint64_t places[LIMIT_RANK * MOST_GRID_LEVELS], stride = grid->item_bytes;
    for (uint32_t axis = grid->rank; axis-- > 0; stride *= tile->region.shape[axis])
        spans[axis] = (struct grid_span){.start = tile->region.start[axis],
                                         .step = 1,
                                         .count = tile->region.shape[axis],
                                         .stride = (int64_t)stride};
    struct grid_selection selection = {.grid = grid, .spans = spans};
    struct grid_cursor cursor = {.places = places};
    struct gathering gathering = {.array = source->array, .tile = tile};
    duct_status status = DUCT_OK;
    grid_cursor_begin(&cursor, &selection);
    do {
        struct chunk_use use = {.number = cursor.number, .selection = &selection};
        if (gathering.use_count && !can_join(&gathering, use.number))
            status = read_uses(&gathering, error);
        if (number_set_find(&source->files, use.number / grid->chunks_in_cell[0], NULL))
            gathering.uses[gathering.use_count++] = use;
        else
            add_gap(&gathering, &use);
    } while (!status && grid_cursor_advance(&cursor, &selection));
    return status || !gathering.use_count ? status : read_uses(&gathering, error);
}

static duct_status cast_tile(const struct tile_source *source, struct tile *tile,
                             duct_error *error) {
    uint64_t count = shape_elements(source->info->rank, tile->region.shape);
    struct pooled_buffer stored = tile->values;
    tile->values = (struct pooled_buffer){0};
    duct_status status =
        buffer_pool_take(&tile->values, count * duct_dtype_size(source->info->dtype))
            ? cast_view_apply(source->cast, tile->values.data, stored.data, count, error)
            : FAIL_MEMORY(error, source->cast->path);
    buffer_pool_return(&stored);
    return status;
}

duct_status tile_source_check_fill(const struct tile_source *source, duct_error *error) {
    return source->cast ? cast_view_apply(source->cast, (unsigned char[MOST_ELEMENT_BYTES]){0},
                                          chunked_array_coding(source->array)->fill, 1, error)
                        : DUCT_OK;
}

static duct_status read_chunks(const struct tile_source *source, struct tile *tile,
                               duct_error *error) {
    struct chunked_array *array = source->array;
    duct_status status = metadata_watch_check(array, SINCE_OPENING, array->conversion_start, error);
    if (!status)
        status = gather(source, tile, error);
    chunked_array_note_converted(array);
    if (!status && tile->has_gaps)
        status = tile_source_check_fill(source, error);
    return status || !source->cast || !tile->has_values ? status : cast_tile(source, tile, error);
}

/* ---- From values in C order ---- */

static duct_status read_runs(const struct tile_source *source, struct tile *tile,
                             duct_error *error) {
    const duct_tensor *info = source->info;
    size_t item_bytes = duct_dtype_size(info->dtype);
    uint64_t run[LIMIT_RANK];
    bool is_whole = true; /* so far */
    for (uint32_t axis = info->rank; axis-- > 0; is_whole &= tile->region.shape[axis] == run[axis])
        run[axis] = is_whole ? info->shape[axis] : 1;
    struct tiling runs = {info->rank, info->shape, run, run};
    struct region piece;
    unsigned char *to = tile->values.data;
    duct_status status;
    tiling_first_piece(&runs, &tile->region, &piece);
    do {
        uint64_t first = 0, nbytes = shape_elements(info->rank, piece.shape) * item_bytes;
        for (uint32_t axis = 0; axis < info->rank; axis++)
            first = first * info->shape[axis] + piece.start[axis];
        status =
            store_read(source->object, source->position + first * item_bytes, to, nbytes, error);
        to += nbytes;
    } while (!status && tiling_next_piece(&runs, &tile->region, &piece));
    return status;
}

duct_status tile_source_read(const struct tile_source *source, struct tile *tile,
                             duct_error *error) {
    const duct_tensor *info = source->info;
    size_t item_bytes = duct_dtype_size(info->dtype);
    if (source->array)
        return read_chunks(source, tile, error);
    if (!tile_expect_values(tile, info->rank, NULL, item_bytes))
        return FAIL_MEMORY(error, info->name);
    if (source->object)
        return read_runs(source, tile, error);
    struct region whole = {0};
    memcpy(whole.shape, info->shape, info->rank * sizeof *info->shape);
    region_copy(info->rank, item_bytes, &tile->region, tile->values.data, &tile->region,
                source->data, &whole);
    return DUCT_OK;
}
