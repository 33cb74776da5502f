#include "catalog/grid.h"

#include "base/arithmetic.h"

/* How many cells of the level lie along the axis, within one of the level before. */
static uint64_t cells_along(const struct grid *grid, uint32_t level, uint32_t axis) {
    return divide_up(level ? grid->cells[level - 1][axis] : grid->shape[axis],
                     grid->cells[level][axis]);
}

bool grid_count(struct grid *grid) {
    uint64_t count = 1;
    for (uint32_t level = grid->level_count; level-- > 0;) {
        grid->chunks_in_cell[level] = count;
        for (uint32_t axis = 0; axis < grid->rank; axis++)
            if (!checked_multiply(count, cells_along(grid, level, axis), &count))
                return false;
    }
    return count <= INT64_MAX;
}

void grid_origin(const struct grid *grid, uint64_t number, uint64_t *origin) {
    for (uint32_t axis = 0; axis < grid->rank; axis++)
        origin[axis] = 0;
    for (uint32_t level = grid->level_count; level-- > 0;) {
        for (uint32_t axis = grid->rank; axis-- > 0;) {
            uint64_t count = cells_along(grid, level, axis);
            origin[axis] += number % count * grid->cells[level][axis];
            number /= count;
        }
    }
}

uint64_t grid_number(const struct grid *grid, const uint64_t *position) {
    uint64_t number = 0;
    for (uint32_t level = 0; level < grid->level_count; level++) {
        for (uint32_t axis = 0; axis < grid->rank; axis++) {
            uint64_t count = cells_along(grid, level, axis);
            number = number * count + position[axis] / grid->cells[level][axis] % count;
        }
    }
    return number;
}

void grid_plain_strides(const struct grid *grid, int64_t *strides) {
    uint64_t stride = grid->item_bytes;
    for (uint32_t axis = grid->rank; axis-- > 0; stride *= grid->shape[axis])
        strides[axis] = (int64_t)stride;
}

uint64_t grid_count_before(const struct grid_span *span, uint64_t position) {
    return position <= span->start
               ? 0
               : smaller(divide_up(position - span->start, span->step), span->count);
}

void chunk_use_overlap(const struct chunk_use *use, const int64_t *strides,
                       struct grid_overlap *overlap) {
    const struct grid_selection *selection = use->selection;
    const struct grid *grid = selection->grid;
    const uint64_t *chunk = grid->cells[grid->level_count - 1];
    uint64_t origin[LIMIT_RANK];
    grid_origin(grid, use->number, origin);
    overlap->box.rank = 0;
    overlap->from = 0;
    overlap->to = 0;
    overlap->reach = overlap->nbytes = grid->item_bytes;
    overlap->is_all = true;
    overlap->has_more = false;
    for (uint32_t axis = 0; axis < grid->rank; axis++) {
        const struct grid_span *span = &selection->spans[axis];
        uint64_t first = grid_count_before(span, origin[axis]);
        uint64_t count = grid_count_before(span, origin[axis] + chunk[axis]) - first;
        uint64_t stride = strides ? (uint64_t)strides[axis] : 0;
        uint64_t step = count > 1 ? span->step * stride : 0;
        box_add_axis(&overlap->box, count, (int64_t)step, span->stride);
        overlap->from += (span->start + first * span->step - origin[axis]) * stride;
        overlap->reach += (count - 1) * step;
        overlap->to += (int64_t)first * span->stride;
        overlap->nbytes *= count;
        overlap->is_all &= count == smaller(chunk[axis], grid->shape[axis] - origin[axis]);
    }
}

uint64_t grid_touched_count(const struct grid_selection *selection) {
    const struct grid *grid = selection->grid;
    uint64_t count = 1;
    for (uint32_t axis = 0; axis < grid->rank; axis++) {
        const struct grid_span *span = &selection->spans[axis];
        uint64_t length = grid->cells[grid->level_count - 1][axis];
        uint64_t last = span->start + (span->count - 1) * span->step;
        count *= smaller(last / length - span->start / length + 1, span->count);
    }
    return count;
}

/* The first selected element beyond the level's cell that holds selected element `place`. */
static uint64_t place_after_cell(const struct grid_selection *selection, uint32_t level,
                                 uint32_t axis, uint64_t place) {
    const struct grid_span *span = &selection->spans[axis];
    uint64_t length = selection->grid->cells[level][axis];
    return grid_count_before(span, round_down(span->start + place * span->step, length) + length);
}

/* Starts every level from `level` on, and that one from `axis` on, at its parent's first cell. */
static void restart(struct grid_cursor *cursor, const struct grid_selection *selection,
                    uint32_t level, uint32_t axis) {
    const struct grid *grid = selection->grid;
    size_t rank = grid->rank, last = grid->level_count - 1;
    for (size_t index = level * rank + axis; index < grid->level_count * rank; index++)
        cursor->places[index] = index < rank ? 0 : cursor->places[index - rank];
    const uint64_t *places = cursor->places + last * rank;
    cursor->number = 0;
    cursor->nbytes = grid->item_bytes;
    for (level = 0; level <= last; level++) {
        for (axis = 0; axis < rank; axis++) {
            const struct grid_span *span = &selection->spans[axis];
            uint64_t count = cells_along(grid, level, axis);
            uint64_t cell = (span->start + places[axis] * span->step) / grid->cells[level][axis];
            cursor->number = cursor->number * count + cell % count;
            if (level == last)
                cursor->nbytes *=
                    place_after_cell(selection, level, axis, places[axis]) - places[axis];
        }
    }
}

void grid_cursor_begin(struct grid_cursor *cursor, const struct grid_selection *selection) {
    restart(cursor, selection, 0, 0);
}

bool grid_cursor_advance(struct grid_cursor *cursor, const struct grid_selection *selection) {
    uint32_t rank = selection->grid->rank;
    for (uint32_t level = selection->grid->level_count; level-- > 0;) {
        for (uint32_t axis = rank; axis-- > 0;) {
            uint64_t *place = &cursor->places[level * rank + axis];
            uint64_t next = place_after_cell(selection, level, axis, *place);
            uint64_t end = level ? place_after_cell(selection, level - 1, axis, *place)
                                 : selection->spans[axis].count;
            if (next < end) {
                *place = next;
                restart(cursor, selection, level, axis + 1);
                return true;
            }
        }
    }
    return false;
}
