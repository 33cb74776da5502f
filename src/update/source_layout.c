#include "update/source_layout.h"

#include "base/arithmetic.h"

/* A block is at least a worker's fair bite. For a GPU it grows on until its runs use the link well.
 */
#define LEAST_BLOCK_BYTES (2 * MIB)
#define MOST_BLOCK_BYTES (64 * MIB)
#define LEAST_RUN_BYTES MIB
/* The files of a tile are all unfinished at once. */
#define MOST_TILE_BYTES (256 * MIB)
/* Copying a gap of this size takes less time than starting another copy. */
#define MOST_GAP_BYTES (16 * KIB)
/* On the host, a piece should stay in the CPU's cache while it is cast. */
#define HOST_PIECE_BYTES MIB
enum { MOST_CHUNKS_IN_BLOCK = 4096 };

static uint64_t distance(const struct source_layout *layout, uint32_t axis) {
    int64_t stride = layout->strides[axis];
    return stride < 0 ? -(uint64_t)stride : (uint64_t)stride;
}

/* The host gathers in the chunks' order. A GPU's copies follow the source's. */
static void sort_axes(struct source_layout *layout) {
    uint32_t rank = layout->region->rank;
    for (uint32_t count = 0; count < rank; count++) {
        uint32_t axis = rank - 1 - count, place = count;
        for (; layout->slot_bytes && place &&
               distance(layout, layout->order[place - 1]) > distance(layout, axis);
             place--)
            layout->order[place] = layout->order[place - 1];
        layout->order[place] = axis;
    }
}

/* The most elements that the region has in a cell, on one axis. */
static uint64_t extent(const struct source_layout *layout, const uint64_t *unit, uint32_t axis) {
    return smaller(layout->region->count[axis], divide_up(unit[axis], layout->region->step[axis]));
}

static uint64_t elements_in(const struct source_layout *layout, const uint64_t *unit) {
    uint64_t count = 1;
    for (uint32_t axis = 0; axis < layout->region->rank; axis++)
        count *= extent(layout, unit, axis);
    return count;
}

/* Chooses the largest piece of a block that fits. Returns the bytes of each of its runs. */
static uint64_t choose_piece(struct source_layout *layout) {
    uint64_t room = layout->slot_bytes, run = layout->item_bytes, copies = 1;
    uint64_t elements = (room ? room : HOST_PIECE_BYTES) / layout->item_bytes;
    bool is_full = false;
    layout->run_axes = 0;
    for (uint32_t place = 0; place < layout->region->rank; place++) {
        uint32_t axis = layout->order[place];
        uint64_t length = extent(layout, layout->block, axis), stride = distance(layout, axis);
        uint64_t taken = is_full ? 1 : smaller(length, elements);
        if (!room ||
            (layout->run_axes == place && (taken == 1 || stride <= run + MOST_GAP_BYTES))) {
            taken = room && stride ? smaller(taken, 1 + (room - run) / stride) : taken;
            run += (taken - 1) * stride;
            layout->run_axes++;
        } else {
            taken = smaller(taken, smaller(MOST_COPIES, room / run) / copies);
            copies *= taken;
        }
        is_full |= taken < length;
        elements /= taken;
        layout->piece[axis] = taken;
    }
    return run;
}

/* Returns the factor by which the block's chunks have grown in number. */
static uint64_t grow_block(struct source_layout *layout, const struct grid *grid, uint32_t axis,
                           uint64_t factor) {
    uint64_t chunk = layout->block[axis], in_file = grid->cells[0][axis] / chunk;
    uint64_t most_files = MOST_TILE_BYTES / (elements_in(layout, layout->tile) * grid->item_bytes);
    uint64_t files = smaller(smaller(factor / in_file, larger(most_files, 1)),
                             divide_up(grid->shape[axis], grid->cells[0][axis]));
    if (files)
        factor = files * in_file;
    while (!files && in_file % factor)
        factor--;
    layout->block[axis] *= factor;
    layout->tile[axis] = larger(layout->tile[axis], layout->block[axis]);
    return smaller(factor, layout->region->count[axis]);
}

void source_layout_choose(struct source_layout *layout, const struct grid *grid) {
    sort_axes(layout);
    for (uint32_t axis = 0; axis < grid->rank; axis++) {
        layout->block[axis] = grid->cells[grid->level_count - 1][axis];
        layout->tile[axis] = grid->cells[0][axis];
    }
    uint64_t chunks = 1, least_run = smaller(LEAST_RUN_BYTES, layout->slot_bytes / 2);
    for (uint32_t place = 0; place < grid->rank; place++) {
        uint64_t wanted = choose_piece(layout) < least_run ? MOST_BLOCK_BYTES : LEAST_BLOCK_BYTES;
        uint64_t factor = smaller(wanted / (elements_in(layout, layout->block) * grid->item_bytes),
                                  MOST_CHUNKS_IN_BLOCK / chunks);
        if (factor > 1)
            chunks *= grow_block(layout, grid, layout->order[place], factor);
    }
    choose_piece(layout);
}

uint64_t source_layout_count_pieces(const struct source_layout *layout,
                                    const struct region_part *block) {
    uint64_t count = 1;
    for (uint32_t axis = 0; axis < layout->region->rank; axis++)
        count *= divide_up(block->high[axis] - block->low[axis], layout->piece[axis]);
    return count;
}

void source_layout_piece(const struct source_layout *layout, const struct region_part *block,
                         uint64_t number, struct region_part *piece) {
    for (uint32_t axis = layout->region->rank; axis-- > 0;) {
        uint64_t length = layout->piece[axis];
        uint64_t count = divide_up(block->high[axis] - block->low[axis], length);
        piece->low[axis] = block->low[axis] + number % count * length;
        piece->high[axis] = smaller(piece->low[axis] + length, block->high[axis]);
        number /= count;
    }
}

/* A piece's runs are equally long, and lie back to back in the slot. */
struct runs {
    size_t nbytes, count;
    size_t before; /* the bytes before a run's first element, where strides are negative */
};

static struct runs runs_of(const struct source_layout *layout, const struct region_part *piece) {
    struct runs runs = {layout->item_bytes, 1, 0};
    for (uint32_t place = 0; place < layout->region->rank; place++) {
        uint32_t axis = layout->order[place];
        uint64_t length = piece->high[axis] - piece->low[axis];
        uint64_t reach = place < layout->run_axes ? (length - 1) * distance(layout, axis) : 0;
        runs.nbytes += reach;
        runs.before += layout->strides[axis] < 0 ? reach : 0;
        runs.count *= place < layout->run_axes ? 1 : length;
    }
    return runs;
}

size_t source_layout_slot_bytes(const struct source_layout *layout,
                                const struct region_part *piece) {
    struct runs runs = runs_of(layout, piece);
    return runs.nbytes * runs.count;
}

size_t source_layout_view(const struct source_layout *layout, const struct region_part *piece,
                          void *slot, struct piece_view *view, struct copy *copies) {
    view->first = layout->data;
    for (uint32_t axis = 0; axis < layout->region->rank; axis++) {
        view->strides[axis] = layout->strides[axis];
        view->first += (int64_t)piece->low[axis] * layout->strides[axis];
    }
    if (!slot)
        return 0;
    struct runs runs = runs_of(layout, piece);
    if (copies)
        *copies =
            (struct copy){.to = slot, .from = view->first - runs.before, .length = runs.nbytes};
    view->first = (unsigned char *)slot + runs.before;
    size_t count = 1;
    for (uint32_t place = layout->run_axes; place < layout->region->rank; place++) {
        uint32_t axis = layout->order[place];
        size_t length = piece->high[axis] - piece->low[axis];
        view->strides[axis] = (int64_t)(count * runs.nbytes);
        for (size_t index = count; copies && index < count * length; index++)
            copies[index] = (struct copy){.to = (unsigned char *)slot + index * runs.nbytes,
                                          .from = (const char *)copies[index - count].from +
                                                  layout->strides[axis],
                                          .length = runs.nbytes};
        count *= length;
    }
    return count;
}
