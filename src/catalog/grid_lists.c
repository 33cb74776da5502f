#include "catalog/grid_lists.h"

#include "base/arithmetic.h"

#include <stdlib.h>

static const uint64_t *chunk_shape(const struct grid *grid) {
    return grid->cells[grid->level_count - 1];
}

bool grid_list_has_keys(const struct grid *grid, const struct grid_list *list) {
    uint64_t keys = 1;
    for (const uint32_t *axis = list->axes; axis < list->axes + list->axis_count; axis++)
        if (!checked_multiply(keys, round_up(grid->shape[*axis], chunk_shape(grid)[*axis]), &keys))
            return false;
    return true;
}

uint64_t grid_list_key(const struct grid *grid, const struct grid_list *list,
                       const uint64_t *position) {
    if (list->axis_count == 1)
        return position[*list->axes];
    uint64_t chunk = 0, within = 0, chunk_keys = 1;
    for (const uint32_t *axis = list->axes; axis < list->axes + list->axis_count; axis++) {
        uint64_t length = chunk_shape(grid)[*axis];
        chunk = chunk * divide_up(grid->shape[*axis], length) + position[*axis] / length;
        within = within * length + position[*axis] % length;
        chunk_keys *= length;
    }
    return chunk * chunk_keys + within;
}

/* ---- The chunks touched. A chunk's number is the sum of what each axis adds to it ---- */

/* These two write the number and the selected count of each chunk along some axes, unless `to` is
 * NULL, and return how many there are. */

static size_t chunks_of_span(const struct grid_selection *selection, uint32_t axis,
                             struct keyed *to) {
    const struct grid_span *span = &selection->spans[axis];
    uint64_t position[LIMIT_RANK] = {0}, length = chunk_shape(selection->grid)[axis];
    size_t count = 0;
    for (uint64_t place = 0, next; place < span->count; place = next, count++) {
        position[axis] = span->start + place * span->step;
        next = grid_count_before(span, round_down(position[axis], length) + length);
        if (to)
            to[count] = (struct keyed){grid_number(selection->grid, position), next - place};
    }
    return count;
}

static const struct keyed *first_from(const struct keyed *first, const struct keyed *stop,
                                      uint64_t key) {
    while (first < stop) {
        const struct keyed *middle = first + (stop - first) / 2;
        if (middle->key < key)
            first = middle + 1;
        else
            stop = middle;
    }
    return first;
}

static size_t chunks_of_list(const struct grid *grid, const struct grid_list *list,
                             struct keyed *to) {
    uint64_t position[LIMIT_RANK] = {0}, chunk_keys = 1;
    for (uint32_t index = 0; index < list->axis_count; index++)
        chunk_keys *= chunk_shape(grid)[list->axes[index]];
    const struct keyed *stop = list->points + list->count, *next = list->points;
    size_t count = 0;
    for (const struct keyed *first = next; first < stop; first = next, count++) {
        uint64_t chunk = first->key / chunk_keys;
        while (next < stop && next->key - chunk * chunk_keys < chunk_keys)
            next++;
        for (uint32_t index = list->axis_count; to && index-- > 0;) {
            uint32_t axis = list->axes[index];
            uint64_t length = chunk_shape(grid)[axis], along = divide_up(grid->shape[axis], length);
            position[axis] = chunk % along * length;
            chunk /= along;
        }
        if (to)
            /* NOLINTNEXTLINE(clang-analyzer-security.ArrayBound): an earlier call counted them */
            to[count] = (struct keyed){grid_number(grid, position), (uint64_t)(next - first)};
    }
    return count;
}

/* The factors of a selection are its spans, and then its lists. */
static size_t chunks_of_factor(const struct grid_selection *selection, size_t factor,
                               struct keyed *to) {
    uint32_t rank = selection->grid->rank;
    return factor < rank ? chunks_of_span(selection, (uint32_t)factor, to)
                         : chunks_of_list(selection->grid, &selection->lists[factor - rank], to);
}

const struct keyed *grid_touched_chunks(const struct grid_selection *selection, struct arena *arena,
                                        size_t *count) {
    size_t factors = selection->grid->rank + selection->list_count, total = 1, most = 1;
    for (size_t factor = 0; factor < factors; factor++) {
        size_t along = chunks_of_factor(selection, factor, NULL);
        total *= along;
        most = larger(most, along);
    }
    struct keyed *chunks =
        total < PTRDIFF_MAX / sizeof *chunks ? arena_allocate(arena, total * sizeof *chunks) : NULL;
    struct keyed *own = chunks ? calloc(most, sizeof *own) : NULL;
    if (!own)
        return NULL;
    chunks[0] = (struct keyed){0, selection->grid->item_bytes};
    *count = 1;
    for (size_t factor = 0; factor < factors; factor++) {
        size_t along = chunks_of_factor(selection, factor, own);
        for (size_t before = *count; before-- > 0;) {
            struct keyed outer = chunks[before];
            /* NOLINTBEGIN(clang-analyzer-security.ArrayBound): both passes count alike */
            for (size_t index = 0; index < along; index++)
                chunks[before * along + index] =
                    (struct keyed){outer.key + own[index].key, outer.value * own[index].value};
            /* NOLINTEND(clang-analyzer-security.ArrayBound) */
        }
        *count *= along;
    }
    free(own);
    return radix_sort(chunks, total) ? chunks : NULL;
}

/* ---- Within a chunk ---- */

void grid_slab_shape(uint32_t rank, const uint64_t *shape, size_t item_bytes, uint64_t most_bytes,
                     uint64_t *slab) {
    uint64_t room = most_bytes / item_bytes;
    for (uint32_t axis = rank; axis-- > 0; room /= slab[axis])
        slab[axis] = smaller(shape[axis], room);
}

/* The first element of a chunk, and the first and last of the part that is looked at. */
struct bounds {
    uint64_t origin[LIMIT_RANK], first[LIMIT_RANK], last[LIMIT_RANK];
};

static void find_bounds(const struct chunk_use *use, const struct chunk_slab *slab,
                        struct bounds *bounds) {
    const struct grid *grid = use->selection->grid;
    uint64_t number = slab ? slab->number : 0;
    grid_origin(grid, use->number, bounds->origin);
    for (uint32_t axis = grid->rank; axis-- > 0;) {
        uint64_t whole = chunk_shape(grid)[axis], length = slab ? slab->shape[axis] : whole;
        uint64_t along = divide_up(whole, length), start = number % along * length;
        bounds->first[axis] = bounds->origin[axis] + start;
        bounds->last[axis] = bounds->first[axis] + smaller(length, whole - start) - 1;
        number /= along;
    }
}

/* Finds what the spans and the lists have within the bounds. False if that is nothing. */
static bool enter(struct overlap_walk *walk, const struct chunk_use *use, const int64_t *strides,
                  const struct bounds *bounds) {
    const struct grid_selection *selection = walk->selection = use->selection;
    const struct grid *grid = selection->grid;
    uint64_t listed_axes = 0;
    walk->strides = strides;
    for (size_t index = 0; index < selection->list_count; index++) {
        const struct grid_list *list = &selection->lists[index];
        struct list_cursor *cursor = &walk->cursors[index];
        const struct keyed *stop = list->points + list->count;
        cursor->chunk_key = grid_list_key(grid, list, bounds->origin);
        cursor->first = first_from(list->points, stop, grid_list_key(grid, list, bounds->first));
        cursor->stop = first_from(cursor->first, stop, grid_list_key(grid, list, bounds->last) + 1);
        if (cursor->first == cursor->stop)
            return false;
        for (uint32_t each = 0; each < list->axis_count; each++)
            listed_axes |= (uint64_t)1 << list->axes[each];
    }
    walk->from = 0;
    walk->to = 0;
    walk->reach = walk->nbytes = grid->item_bytes;
    for (uint32_t axis = 0; axis < grid->rank; axis++) {
        const struct grid_span *span = &selection->spans[axis];
        walk->axes[axis].count = 1;
        walk->axes[axis].step = 0;
        walk->axes[axis].stride = span->stride;
        if (listed_axes >> axis & 1)
            continue;
        uint64_t first = grid_count_before(span, bounds->first[axis]);
        uint64_t count = grid_count_before(span, bounds->last[axis] + 1) - first;
        uint64_t stride = strides ? (uint64_t)strides[axis] : 0;
        if (!count)
            return false;
        walk->axes[axis].count = count;
        walk->axes[axis].step = count > 1 ? span->step * stride : 0;
        walk->from += (span->start + first * span->step - bounds->origin[axis]) * stride;
        walk->to += (int64_t)first * span->stride;
        walk->reach += (count - 1) * walk->axes[axis].step;
        walk->nbytes *= count;
    }
    return true;
}

/* What the point adds to an offset in the decoded chunk. */
static uint64_t offset_of(const struct overlap_walk *walk, size_t index,
                          const struct keyed *point) {
    if (!walk->strides)
        return 0;
    const struct grid_list *list = &walk->selection->lists[index];
    uint64_t within = point->key - walk->cursors[index].chunk_key, offset = 0;
    for (const uint32_t *axis = list->axes + list->axis_count - 1; axis > list->axes; axis--) {
        uint64_t length = chunk_shape(walk->selection->grid)[*axis];
        offset += within % length * (uint64_t)walk->strides[*axis];
        within /= length;
    }
    return offset + within * (uint64_t)walk->strides[*list->axes];
}

/* Neighbours in the list that lie at even distances in the chunk make one axis of a box. */
static void take_run(struct overlap_walk *walk, size_t index, const struct keyed *first) {
    const struct grid_list *list = &walk->selection->lists[index];
    struct list_cursor *cursor = &walk->cursors[index];
    uint64_t count = 1, step = 0, last = cursor->from = offset_of(walk, index, first);
    for (; first + count < cursor->stop && first[count].value == first->value + count; count++) {
        uint64_t offset = offset_of(walk, index, first + count);
        if (offset < last || (count > 1 && offset - last != step))
            break;
        step = offset - last;
        last = offset;
    }
    cursor->next = first + count;
    cursor->to = (int64_t)first->value * list->stride;
    walk->axes[*list->axes].count = count;
    walk->axes[*list->axes].step = step;
    walk->axes[*list->axes].stride = list->stride;
}

static void describe_box(struct overlap_walk *walk) {
    const struct grid_selection *selection = walk->selection;
    struct grid_overlap *overlap = &walk->overlap;
    overlap->box.rank = 0;
    overlap->from = walk->from;
    overlap->to = walk->to;
    overlap->reach = walk->reach;
    overlap->nbytes = walk->nbytes;
    overlap->is_all = overlap->has_more = false;
    for (size_t index = 0; index < selection->list_count; index++) {
        const struct list_cursor *cursor = &walk->cursors[index];
        uint32_t axis = *selection->lists[index].axes;
        overlap->from += cursor->from;
        overlap->to += cursor->to;
        overlap->reach += (walk->axes[axis].count - 1) * walk->axes[axis].step;
        overlap->nbytes *= walk->axes[axis].count;
        overlap->has_more |= cursor->next < cursor->stop;
    }
    for (uint32_t axis = 0; axis < selection->grid->rank; axis++)
        if (walk->axes[axis].count > 1)
            box_add_axis(&overlap->box, walk->axes[axis].count, (int64_t)walk->axes[axis].step,
                         walk->axes[axis].stride);
}

bool overlap_walk_begin(struct overlap_walk *walk, const struct chunk_use *use,
                        const int64_t *strides, const struct chunk_slab *slab) {
    if (!use->selection->list_count) {
        chunk_use_overlap(use, strides, &walk->overlap);
        return true;
    }
    struct bounds bounds;
    find_bounds(use, slab, &bounds);
    if (!enter(walk, use, strides, &bounds))
        return false;
    for (size_t index = 0; index < use->selection->list_count; index++)
        take_run(walk, index, walk->cursors[index].first);
    describe_box(walk);
    return true;
}

bool overlap_walk_advance(struct overlap_walk *walk) {
    if (!walk->overlap.has_more)
        return false;
    size_t index = walk->selection->list_count - 1;
    for (; walk->cursors[index].next == walk->cursors[index].stop; index--)
        take_run(walk, index, walk->cursors[index].first);
    take_run(walk, index, walk->cursors[index].next);
    describe_box(walk);
    return true;
}

static bool is_in_c_order(const struct overlap_walk *walk, const struct grid_list *list) {
    for (uint32_t index = 1; index < list->axis_count; index++)
        if (walk->strides[list->axes[index - 1]] <= walk->strides[list->axes[index]])
            return false;
    return true;
}

static void add_list_to_part(const struct overlap_walk *walk, size_t index,
                             struct used_part *used) {
    const struct list_cursor *cursor = &walk->cursors[index];
    uint64_t least = offset_of(walk, index, cursor->first);
    uint64_t most = offset_of(walk, index, cursor->stop - 1);
    if (!is_in_c_order(walk, &walk->selection->lists[index])) {
        for (const struct keyed *point = cursor->first; point < cursor->stop; point++) {
            least = smaller(least, offset_of(walk, index, point));
            most = larger(most, offset_of(walk, index, point));
        }
    }
    used->start += least;
    used->length += most - least;
    used->selected_bytes *= (uint64_t)(cursor->stop - cursor->first);
}

static uint64_t distinct_bytes(const struct overlap_walk *walk) {
    uint64_t nbytes = walk->nbytes;
    for (size_t index = 0; index < walk->selection->list_count; index++) {
        const struct list_cursor *cursor = &walk->cursors[index];
        uint64_t count = 1;
        for (const struct keyed *point = cursor->first + 1; point < cursor->stop; point++)
            count += point->key != point[-1].key;
        nbytes *= count;
    }
    return nbytes;
}

struct used_part listed_part(const struct chunk_use *use, const int64_t *strides,
                             const struct chunk_slab *slab) {
    const struct grid *grid = use->selection->grid;
    struct overlap_walk walk;
    struct bounds bounds;
    find_bounds(use, slab, &bounds);
    if (!enter(&walk, use, strides, &bounds))
        return (struct used_part){0};
    struct used_part used = {walk.from, walk.reach, walk.nbytes, false};
    for (size_t index = 0; index < use->selection->list_count; index++)
        add_list_to_part(&walk, index, &used);
    uint64_t all_bytes = grid->item_bytes;
    for (uint32_t axis = 0; axis < grid->rank; axis++)
        all_bytes *= smaller(chunk_shape(grid)[axis], grid->shape[axis] - bounds.origin[axis]);
    used.is_all = used.selected_bytes >= all_bytes && distinct_bytes(&walk) == all_bytes;
    return used;
}

static struct used_part part_of(const struct chunk_use *use, const int64_t *strides) {
    if (use->selection->list_count)
        return listed_part(use, strides, NULL);
    struct grid_overlap overlap;
    chunk_use_overlap(use, strides, &overlap);
    return (struct used_part){overlap.from, overlap.reach, overlap.nbytes, overlap.is_all};
}

struct used_part chunk_used_part(const struct chunk_use *uses, size_t count,
                                 const int64_t *strides) {
    struct used_part used = {.start = UINT64_MAX};
    uint64_t end = 0;
    for (const struct chunk_use *use = uses; use < uses + count; use++) {
        struct used_part own = part_of(use, strides);
        used.start = smaller(used.start, own.start);
        end = larger(end, own.start + own.length);
        used.selected_bytes += own.selected_bytes;
        used.is_all |= own.is_all;
    }
    used.length = end - used.start;
    return used;
}
