#include "save/rechunk_steps.h"

#include "base/error.h"
#include "base/thread.h"
#include "save/chunk_sink.h"

#include <string.h>

struct step {
    struct rechunked *array;
    uint32_t rank;
    size_t item_bytes;
    struct store_object *sink, *scratch;
    struct tile tile;
    struct pooled_buffer spare; /* for pieces, or a chunk */
    duct_error *error;
};

static uint64_t bytes_of(const struct step *step, const struct region *region) {
    return shape_elements(step->rank, region->shape) * step->item_bytes;
}

static duct_status take_spare(struct step *step, uint64_t nbytes) {
    return buffer_pool_take(&step->spare, nbytes) ? DUCT_OK
                                                  : FAIL_MEMORY(step->error, step->sink->path);
}

static duct_status copy_to_scratch(struct step *step, size_t index) {
    struct rechunked *array = step->array;
    struct tile *tile = &step->tile;
    tiling_region(&array->source_tiling, number_set_at(&array->source_tiles, index), 0,
                  &tile->region);
    uint64_t nbytes = bytes_of(step, &tile->region);
    duct_status status = tile_source_read(&array->source, tile, step->error);
    if (tile->has_gaps)
        array->has_gaps = true;
    if (status || !tile->has_values || (status = take_spare(step, nbytes)))
        return status;
    struct region piece;
    unsigned char *to = step->spare.data;
    tiling_first_piece(&array->tiling, &tile->region, &piece);
    do {
        region_copy(step->rank, step->item_bytes, &piece, to, &piece, tile->values.data,
                    &tile->region);
        to += bytes_of(step, &piece);
    } while (tiling_next_piece(&array->tiling, &tile->region, &piece));
    uint64_t offset = atomic_fetch_add(&array->scratch_bytes, nbytes);
    array->places[index] = offset + 1;
    return store_put(step->scratch, offset, step->spare.data, nbytes, step->error);
}

static duct_status read_piece(struct step *step, const struct region *piece) {
    const struct rechunked *array = step->array;
    struct tile *tile = &step->tile;
    uint64_t number = tiling_group_at(&array->source_tiling, piece->start);
    size_t index;
    if (!number_set_find(&array->source_tiles, number, &index) || !array->places[index])
        return DUCT_OK;
    if (!tile_expect_values(tile, step->rank, zarr_array_fill(array->target), step->item_bytes))
        return FAIL_MEMORY(step->error, step->sink->path);
    struct region whole;
    tiling_region(&array->source_tiling, number, 0, &whole);
    uint64_t offset = array->places[index] - 1 +
                      region_elements_before(step->rank, &whole, piece) * step->item_bytes;
    uint64_t nbytes = bytes_of(step, piece);
    duct_status status = take_spare(step, nbytes);
    if (status ||
        (status = store_read(step->scratch, offset, step->spare.data, nbytes, step->error)))
        return status;
    region_copy(step->rank, step->item_bytes, piece, tile->values.data, &tile->region,
                step->spare.data, piece);
    return DUCT_OK;
}

static duct_status read_from_scratch(struct step *step) {
    const struct tiling *tiling = &step->array->source_tiling;
    struct region piece;
    duct_status status;
    step->tile.has_gaps = step->array->has_gaps; /* so it is filled before its first piece */
    tiling_first_piece(tiling, &step->tile.region, &piece);
    do
        status = read_piece(step, &piece);
    while (!status && tiling_next_piece(tiling, &step->tile.region, &piece));
    return status;
}

/* `piece` is the part of the chunk that lies within the array. */
static duct_status store_chunk(struct step *step, const struct region *piece) {
    const struct zarr_array *target = step->array->target;
    const struct tile *tile = &step->tile;
    if (thread_should_stop())
        return FAIL(step->error, DUCT_ERROR_CANCELLED, "%s: cancelled", step->sink->path);
    bool may_omit = target->omits_fill || tile->has_gaps;
    bool is_whole = bytes_of(step, piece) == target->chunk_bytes;
    if (!tile->has_values || (is_whole && bytes_of(step, &tile->region) == target->chunk_bytes))
        return chunk_sink_store(step->sink, target, piece->start,
                                tile->has_values ? tile->values.data : NULL, may_omit, step->error);
    duct_status status = take_spare(step, target->chunk_bytes);
    if (status)
        return status;
    if (!is_whole)
        fill_elements(step->spare.data, zarr_array_fill(target), step->item_bytes,
                      target->chunk_bytes / step->item_bytes);
    struct region chunk;
    memcpy(chunk.start, piece->start, step->rank * sizeof *chunk.start);
    memcpy(chunk.shape, target->chunk_shape, step->rank * sizeof *chunk.shape);
    region_copy(step->rank, step->item_bytes, piece, step->spare.data, &chunk, tile->values.data,
                &tile->region);
    return chunk_sink_store(step->sink, target, piece->start, step->spare.data, may_omit,
                            step->error);
}

static duct_status store_tile(struct step *step, uint64_t number) {
    const struct rechunked *array = step->array;
    uint64_t in_group = tiling_tiles_in_group(&array->tiling);
    struct tile *tile = &step->tile;
    if (!array->groups.count ||
        !tiling_region(&array->tiling, number_set_at(&array->groups, number / in_group),
                       number % in_group, &tile->region))
        return DUCT_OK;
    duct_status status = array->first_pass_steps
                             ? read_from_scratch(step)
                             : tile_source_read(&array->source, tile, step->error);
    const uint64_t *chunk = array->target->chunk_shape;
    struct tiling chunks = {step->rank, array->tiling.shape, chunk, chunk};
    struct region piece;
    tiling_first_piece(&chunks, &tile->region, &piece);
    for (bool has_more = true; !status && has_more;
         has_more = tiling_next_piece(&chunks, &tile->region, &piece))
        status = store_chunk(step, &piece);
    return status;
}

duct_status rechunked_run(struct rechunked *array, uint64_t number, struct store_object *sink,
                          struct store_object *scratch, duct_error *error) {
    const duct_tensor *info = array->source.info;
    struct step step = {.array = array,
                        .rank = info->rank,
                        .item_bytes = duct_dtype_size(info->dtype),
                        .sink = sink,
                        .scratch = scratch,
                        .error = error};
    duct_status status = number < array->first_pass_steps
                             ? copy_to_scratch(&step, number)
                             : store_tile(&step, number - array->first_pass_steps);
    buffer_pool_return(&step.tile.values);
    buffer_pool_return(&step.spare);
    return status;
}
