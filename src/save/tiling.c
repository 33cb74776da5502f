#include "save/tiling.h"

#include "base/arithmetic.h"

uint64_t tiling_group_count(const struct tiling *tiling) {
    uint64_t count = 1;
    for (uint32_t axis = 0; axis < tiling->rank; axis++)
        count *= divide_up(tiling->shape[axis], tiling->group[axis]);
    return count;
}

static uint64_t tiles_along(const struct tiling *tiling, uint32_t axis) {
    return divide_up(smaller(tiling->group[axis], tiling->shape[axis]), tiling->tile[axis]);
}

uint64_t tiling_tiles_in_group(const struct tiling *tiling) {
    uint64_t count = 1;
    for (uint32_t axis = 0; axis < tiling->rank; axis++)
        count *= tiles_along(tiling, axis);
    return count;
}

uint64_t tiling_group_at(const struct tiling *tiling, const uint64_t *position) {
    uint64_t number = 0;
    for (uint32_t axis = 0; axis < tiling->rank; axis++)
        number = number * divide_up(tiling->shape[axis], tiling->group[axis]) +
                 position[axis] / tiling->group[axis];
    return number;
}

/* How much of the tile at `position` lies from there on, and before `end`. */
static uint64_t length_from(const struct tiling *tiling, uint32_t axis, uint64_t position,
                            uint64_t end) {
    uint64_t within = position % tiling->group[axis], tile = tiling->tile[axis];
    return smaller(smaller(tile - within % tile, tiling->group[axis] - within), end - position);
}

bool tiling_region(const struct tiling *tiling, uint64_t group, uint64_t tile,
                   struct region *region) {
    for (uint32_t axis = tiling->rank; axis-- > 0;) {
        uint64_t length = tiling->shape[axis], groups = divide_up(length, tiling->group[axis]);
        uint64_t tiles = tiles_along(tiling, axis);
        region->start[axis] =
            group % groups * tiling->group[axis] + tile % tiles * tiling->tile[axis];
        if (region->start[axis] >= length)
            return false;
        region->shape[axis] = length_from(tiling, axis, region->start[axis], length);
        group /= groups, tile /= tiles;
    }
    return true;
}

static void place_piece(const struct tiling *tiling, const struct region *whole,
                        struct region *piece, uint32_t axis, uint64_t start) {
    piece->start[axis] = start;
    piece->shape[axis] = length_from(tiling, axis, start, whole->start[axis] + whole->shape[axis]);
}

void tiling_first_piece(const struct tiling *tiling, const struct region *whole,
                        struct region *piece) {
    for (uint32_t axis = 0; axis < tiling->rank; axis++)
        place_piece(tiling, whole, piece, axis, whole->start[axis]);
}

bool tiling_next_piece(const struct tiling *tiling, const struct region *whole,
                       struct region *piece) {
    for (uint32_t axis = tiling->rank; axis-- > 0;) {
        uint64_t next = piece->start[axis] + piece->shape[axis];
        bool is_inside = next < whole->start[axis] + whole->shape[axis];
        place_piece(tiling, whole, piece, axis, is_inside ? next : whole->start[axis]);
        if (is_inside)
            return true;
    }
    return false;
}

uint64_t region_elements_before(uint32_t rank, const struct region *whole,
                                const struct region *piece) {
    uint64_t count = 0, thickness = 1;
    for (uint32_t axis = 0; axis < rank; thickness *= piece->shape[axis++])
        count = count * whole->shape[axis] + thickness * (piece->start[axis] - whole->start[axis]);
    return count;
}

uint64_t shape_elements(uint32_t rank, const uint64_t *shape) {
    uint64_t count = 1;
    for (uint32_t axis = 0; axis < rank; axis++)
        if (!checked_multiply(count, shape[axis], &count))
            return UINT64_MAX;
    return count;
}

void region_copy(uint32_t rank, size_t item_bytes, const struct region *piece, unsigned char *to,
                 const struct region *to_region, const unsigned char *from,
                 const struct region *from_region) {
    uint64_t to_stride = item_bytes * shape_elements(rank, to_region->shape);
    uint64_t from_stride = item_bytes * shape_elements(rank, from_region->shape);
    struct box box;
    box.rank = 0;
    for (uint32_t axis = 0; axis < rank; axis++) {
        to_stride /= to_region->shape[axis];
        from_stride /= from_region->shape[axis];
        to += (piece->start[axis] - to_region->start[axis]) * to_stride;
        from += (piece->start[axis] - from_region->start[axis]) * from_stride;
        box_add_axis(&box, piece->shape[axis], (int64_t)from_stride, (int64_t)to_stride);
    }
    box_copy(&box, item_bytes, to, from);
}

void fill_elements(unsigned char *to, const void *element, size_t item_bytes, uint64_t count) {
    struct box box;
    box.rank = 0;
    box_add_axis(&box, count, 0, (int64_t)item_bytes);
    if (count)
        box_copy(&box, item_bytes, to, element);
}
