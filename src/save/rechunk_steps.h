/* The steps that take one array to its new chunks. In one pass, each step reads a tile and stores
 * its chunks. In two, the first copies the source's tiles to a scratch file, each as the pieces
 * that the tiles of the second want of it. */
#pragma once

#include "format/zarr/write.h"
#include "save/tile_source.h"

struct rechunked {
    size_t index; /* among the save's tensors */
    struct tile_source source;
    const struct zarr_array *target;

    uint64_t *shapes; /* of both tilings */
    struct tiling tiling;
    struct number_set groups;                   /* that may have values */
    uint64_t first_pass_steps, last_pass_steps; /* the first is 0 for one pass */
    size_t most_in_flight;

    /* For two passes. */
    struct tiling source_tiling;
    struct number_set source_tiles; /* that may have values */
    uint64_t *places; /* of each of those: 1 more than its offset in the scratch file, or 0 */
    atomic_uint_fast64_t scratch_bytes;
    atomic_bool has_gaps;
};

/* Steps of one pass may run at the same time. */
duct_status rechunked_run(struct rechunked *array, uint64_t number, struct store_object *sink,
                          struct store_object *scratch, duct_error *error);
