/* How a write cuts its source. A block is some whole chunks' worth of it, which is gathered before
 * any of those is encoded. A piece is the part of a block that one transfer fetches. */
#pragma once

#include "catalog/grid.h"
#include "memory/memory.h"
#include "update/region.h"

struct source_layout {
    /* The caller fills in these. */
    const struct region *region;
    const unsigned char *data; /* the first element */
    int64_t strides[LIMIT_RANK];
    size_t item_bytes;
    size_t slot_bytes; /* 0 if the source is read where it lies */

    uint32_t order[LIMIT_RANK]; /* the axes, the fastest first */
    uint32_t run_axes;          /* so many of them lie close enough to be copied in one run */
    uint64_t block[LIMIT_RANK]; /* in the array. On each axis it divides a file, or the reverse */
    uint64_t tile[LIMIT_RANK];  /* whole files and whole blocks, which end before others begin */
    uint64_t piece[LIMIT_RANK]; /* in selected elements */
};

void source_layout_choose(struct source_layout *layout, const struct grid *grid);

uint64_t source_layout_count_pieces(const struct source_layout *layout,
                                    const struct region_part *block);
void source_layout_piece(const struct source_layout *layout, const struct region_part *block,
                         uint64_t number, struct region_part *piece);

/* Where a piece's elements can be read. */
struct piece_view {
    const unsigned char *first;
    int64_t strides[LIMIT_RANK];
};

/* The room that a piece takes in a slot. */
size_t source_layout_slot_bytes(const struct source_layout *layout,
                                const struct region_part *piece);

/* `slot` is NULL to view the source itself. Otherwise, unless `copies` is NULL, this lists the
 * copies that bring the piece there, and returns their number, which is at most MOST_COPIES. */
size_t source_layout_view(const struct source_layout *layout, const struct region_part *piece,
                          void *slot, struct piece_view *view, struct copy *copies);
