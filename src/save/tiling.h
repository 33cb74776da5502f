/* Cutting an array into boxes. Arithmetic only. */
#pragma once

#include "base/limits.h"
#include "transform/box.h"

/* A part of an array. */
struct region {
    uint64_t start[LIMIT_RANK], shape[LIMIT_RANK];
};

/* The array is cut into groups, and each group into tiles. Both are numbered in C order, and are
 * short where the group or the array ends. */
struct tiling {
    uint32_t rank;
    const uint64_t *shape, *group, *tile;
};

uint64_t tiling_group_count(const struct tiling *tiling);
uint64_t tiling_tiles_in_group(const struct tiling *tiling);

/* The group that holds an element. */
uint64_t tiling_group_at(const struct tiling *tiling, const uint64_t *position);

/* False if that tile lies past the end of the array. */
bool tiling_region(const struct tiling *tiling, uint64_t group, uint64_t tile,
                   struct region *region);

/* These walk the pieces into which the tiles cut a region that is not empty, in C order. The second
 * returns false after the last. */
void tiling_first_piece(const struct tiling *tiling, const struct region *whole,
                        struct region *piece);
bool tiling_next_piece(const struct tiling *tiling, const struct region *whole,
                       struct region *piece);

/* How many elements the pieces before this one have. */
uint64_t region_elements_before(uint32_t rank, const struct region *whole,
                                const struct region *piece);

/* UINT64_MAX if it overflows. */
uint64_t shape_elements(uint32_t rank, const uint64_t *shape);

/* Copies `piece` between two dense blocks in C order, each of which holds a region around it. */
void region_copy(uint32_t rank, size_t item_bytes, const struct region *piece, unsigned char *to,
                 const struct region *to_region, const unsigned char *from,
                 const struct region *from_region);

/* Sets `count` elements to `element`. */
void fill_elements(unsigned char *to, const void *element, size_t item_bytes, uint64_t count);
