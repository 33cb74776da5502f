/* Reads any region of an array that is being saved, in the dtype that it is saved in. */
#pragma once

#include "base/buffer_pool.h"
#include "decode/chunked_array.h"
#include "save/number_set.h"
#include "save/tiling.h"

/* The values are in one of three places. */
struct tile_source {
    const duct_tensor *info; /* as saved */

    struct chunked_array *array;
    struct number_set files;         /* of the array; those that may exist */
    const struct store_object *cast; /* the cast view of the array, or NULL */

    const unsigned char *data; /* host memory, in C order */

    struct store_object *object; /* in C order, from `position` on */
    uint64_t position;
};

/* Dense values of a region, in C order. A zeroed one is empty. Return `values` to the pool. */
struct tile {
    struct region region;
    struct pooled_buffer values;
    bool has_values; /* otherwise all are the fill value, and `values` holds nothing */
    bool has_gaps;   /* some are the fill value because their chunk is not stored */
    bool is_filled;  /* with the fill value, before the first piece went in */
};

duct_status tile_source_read(const struct tile_source *source, struct tile *tile,
                             duct_error *error);

/* Fails if chunks that are not stored cannot be cast. */
duct_status tile_source_check_fill(const struct tile_source *source, duct_error *error);

/* For whoever assembles a tile from pieces: call it before each piece that has values, and set
 * `has_gaps` for each that has none. Once both kinds have been met, the gaps that follow must be
 * filled by the caller, unless this has returned with `is_filled` set. So a tile without values
 * costs nothing. False when out of memory. */
bool tile_expect_values(struct tile *tile, uint32_t rank, const void *fill, size_t item_bytes);
