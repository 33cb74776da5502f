/* Chooses the tiles in which an array goes from one grid of chunks to another. A tile is what one
 * step holds in memory. */
#pragma once

#include "save/tiling.h"

struct tile_problem {
    uint32_t rank;
    const uint64_t *shape;
    const uint64_t *source_chunk; /* the least that is worth reading */
    const uint64_t *chunk, *shard;
    uint64_t most_elements; /* of a tile, unless a chunk has more */
    uint64_t fair_elements; /* fewer are not worth a step */
    bool is_sparse;
};

/* Tiles are whole chunks of the target, and groups are whole shards. Each array has the rank. */
struct tile_shapes {
    uint64_t *tile, *group;
    uint64_t *source_tile; /* whole chunks of the source; set only for two passes */
};

/* True if one pass will do, which reads at most twice as many chunks as the source has. Otherwise a
 * first pass must copy the source's tiles to a scratch file. */
bool tile_shapes_choose(const struct tile_problem *problem, const struct tile_shapes *shapes);
