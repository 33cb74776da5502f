/* The elements that a write selects, and how a grid of cells cuts them. */
#pragma once

#include "base/limits.h"

#include <stdbool.h>
#include <stdint.h>

/* On each axis, the elements start, start + step, and so on. No count is 0. */
struct region {
    uint32_t rank;
    uint64_t start[LIMIT_RANK], step[LIMIT_RANK], count[LIMIT_RANK];
};

/* Some of them, by their numbers on each axis: from `low` to below `high`. */
struct region_part {
    uint64_t low[LIMIT_RANK], high[LIMIT_RANK];
};

/* Where an element of the region lies in the array. */
static inline uint64_t region_position(const struct region *region, uint32_t axis,
                                       uint64_t number) {
    return region->start[axis] + number * region->step[axis];
}

void region_whole(const struct region *region, struct region_part *part);
uint64_t region_elements(const struct region *region, const struct region_part *part);

/* The cells have the shape `unit`, and start at the array's origin. Only those that hold an element
 * of `part` count, in C order. */
uint64_t region_count_cells(const struct region *region, const struct region_part *part,
                            const uint64_t *unit);
void region_cell(const struct region *region, const struct region_part *part, const uint64_t *unit,
                 uint64_t number, struct region_part *cell);

/* All that the region has in the cell that holds the first element of `part`. */
void region_cell_around(const struct region *region, const struct region_part *part,
                        const uint64_t *unit, struct region_part *cell);

/* Whether `cell` has all the elements that its cell has within an array of this shape. */
bool region_fills_cell(const struct region *region, const struct region_part *cell,
                       const uint64_t *unit, const uint64_t *shape);

/* If the cells of `part` lie one after the other, each dense: the elements before `cell`. */
uint64_t region_cell_offset(const struct region *region, const struct region_part *part,
                            const struct region_part *cell);

/* Those of its elements in C order, in bytes. */
void region_strides(const struct region *region, const struct region_part *part,
                    uint64_t item_bytes, int64_t *strides);
