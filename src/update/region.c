#include "update/region.h"

#include "base/arithmetic.h"

void region_whole(const struct region *region, struct region_part *part) {
    for (uint32_t axis = 0; axis < region->rank; axis++) {
        part->low[axis] = 0;
        part->high[axis] = region->count[axis];
    }
}

uint64_t region_elements(const struct region *region, const struct region_part *part) {
    uint64_t count = 1;
    for (uint32_t axis = 0; axis < region->rank; axis++)
        count *= part->high[axis] - part->low[axis];
    return count;
}

/* A step of at least a cell gives each element its own, and a shorter one skips none. */
static uint64_t cells_on_axis(const struct region *region, const struct region_part *part,
                              uint32_t axis, uint64_t unit) {
    if (region->step[axis] >= unit)
        return part->high[axis] - part->low[axis];
    return region_position(region, axis, part->high[axis] - 1) / unit -
           region_position(region, axis, part->low[axis]) / unit + 1;
}

uint64_t region_count_cells(const struct region *region, const struct region_part *part,
                            const uint64_t *unit) {
    uint64_t count = 1;
    for (uint32_t axis = 0; axis < region->rank; axis++)
        count *= cells_on_axis(region, part, axis, unit[axis]);
    return count;
}

static uint64_t first_from(const struct region *region, uint32_t axis, uint64_t position) {
    uint64_t start = region->start[axis];
    return position <= start ? 0 : divide_up(position - start, region->step[axis]);
}

void region_cell(const struct region *region, const struct region_part *part, const uint64_t *unit,
                 uint64_t number, struct region_part *cell) {
    for (uint32_t axis = region->rank; axis-- > 0;) {
        uint64_t length = unit[axis], count = cells_on_axis(region, part, axis, length);
        uint64_t place = number % count, low = part->low[axis];
        number /= count;
        uint64_t origin =
            region->step[axis] >= length
                ? round_down(region_position(region, axis, low + place), length)
                : round_down(region_position(region, axis, low), length) + place * length;
        cell->low[axis] = larger(low, first_from(region, axis, origin));
        cell->high[axis] = smaller(part->high[axis], first_from(region, axis, origin + length));
    }
}

void region_cell_around(const struct region *region, const struct region_part *part,
                        const uint64_t *unit, struct region_part *cell) {
    for (uint32_t axis = 0; axis < region->rank; axis++) {
        uint64_t origin = round_down(region_position(region, axis, part->low[axis]), unit[axis]);
        cell->low[axis] = first_from(region, axis, origin);
        cell->high[axis] =
            smaller(region->count[axis], first_from(region, axis, origin + unit[axis]));
    }
}

bool region_fills_cell(const struct region *region, const struct region_part *cell,
                       const uint64_t *unit, const uint64_t *shape) {
    for (uint32_t axis = 0; axis < region->rank; axis++) {
        uint64_t origin = round_down(region_position(region, axis, cell->low[axis]), unit[axis]);
        if (cell->high[axis] - cell->low[axis] != smaller(unit[axis], shape[axis] - origin))
            return false;
    }
    return true;
}

uint64_t region_cell_offset(const struct region *region, const struct region_part *part,
                            const struct region_part *cell) {
    uint64_t before = 0, across = 1;
    for (uint32_t axis = region->rank; axis-- > 0; across *= part->high[axis] - part->low[axis])
        before = (cell->low[axis] - part->low[axis]) * across +
                 (cell->high[axis] - cell->low[axis]) * before;
    return before;
}

void region_strides(const struct region *region, const struct region_part *part,
                    uint64_t item_bytes, int64_t *strides) {
    for (uint32_t axis = region->rank; axis-- > 0; item_bytes *= part->high[axis] - part->low[axis])
        strides[axis] = (int64_t)item_bytes;
}
