/* Selections with lists of indices. A chunk holds many boxes of one, so they are walked and not
 * kept: memory grows with the lists and the chunks touched, and not with the boxes. */
#pragma once

#include "base/arena.h"
#include "base/radix_sort.h"
#include "catalog/grid.h"

/* Points on one or more axes, whose spans then have one element. */
struct grid_list {
    uint32_t axis_count;
    const uint32_t *axes; /* ascending */
    int64_t stride;       /* between the places of one point and the next */
    size_t count;
    /* Sorted. The key is grid_list_key's, and the value is the point's number in the list. */
    const struct keyed *points;
};

/* Whether its keys fit into 64 bits. */
bool grid_list_has_keys(const struct grid *grid, const struct grid_list *list);

/* Orders points by chunk, and within one in C order. `position` has a number for every axis. */
uint64_t grid_list_key(const struct grid *grid, const struct grid_list *list,
                       const uint64_t *position);

/* The chunks that a selection touches, in order: each one's number, and its selected bytes. NULL
 * when out of memory. */
const struct keyed *grid_touched_chunks(const struct grid_selection *selection, struct arena *arena,
                                        size_t *count);

/* The shape of the largest slabs, of at most `most_bytes`, that each lie together in C order. */
void grid_slab_shape(uint32_t rank, const uint64_t *shape, size_t item_bytes, uint64_t most_bytes,
                     uint64_t *slab);

/* One such slab of a chunk. They are numbered in C order. */
struct chunk_slab {
    const uint64_t *shape;
    uint64_t number;
};

/* Walks the boxes that a chunk holds of a selection, which without lists is only one. */
struct overlap_walk {
    struct grid_overlap overlap;

    /* Its own. */
    const struct grid_selection *selection;
    const int64_t *strides;
    uint64_t from, nbytes, reach; /* of the spans alone */
    int64_t to;
    struct {
        uint64_t count, step;
        int64_t stride;
    } axes[LIMIT_RANK];
    struct list_cursor {
        const struct keyed *first, *next, *stop; /* `next` follows the current run of points */
        uint64_t chunk_key, from;
        int64_t to;
    } cursors[LIMIT_RANK];
};

/* `strides` are as for chunk_use_overlap. `slab` is NULL for the whole chunk. Otherwise the
 * selection must have lists, and this is false if it has nothing there. */
bool overlap_walk_begin(struct overlap_walk *walk, const struct chunk_use *use,
                        const int64_t *strides, const struct chunk_slab *slab);

/* False after the last. */
bool overlap_walk_advance(struct overlap_walk *walk);

/* The bytes of a decoded chunk from the first that any of its uses wants to the last. */
struct used_part {
    uint64_t start, length;
    uint64_t selected_bytes; /* summed over the uses */
    bool is_all;             /* one use wants all of the chunk */
};

struct used_part chunk_used_part(const struct chunk_use *uses, size_t count,
                                 const int64_t *strides);

/* The same for one use with lists, within a slab if that is not NULL. It may be empty. */
struct used_part listed_part(const struct chunk_use *use, const int64_t *strides,
                             const struct chunk_slab *slab);
