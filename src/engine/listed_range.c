#include "engine/listed_range.h"

#include "base/arithmetic.h"
#include "catalog/grid_lists.h"
#include "transform/strided.h"

enum { CAST_BYTES = 8192 };

static void cast_box(const struct grid_overlap *overlap, struct cast cast, unsigned char *to,
                     const unsigned char *from) {
    const struct box *box = &overlap->box;
    struct arrangement source = {cast.from, 0, box->rank, box->shape, box->from_strides};
    struct arrangement sink = {cast.to, 0, box->rank, box->shape, box->to_strides};
    size_t from_bytes = duct_dtype_size(cast.from), to_bytes = duct_dtype_size(cast.to);
    size_t most = CAST_BYTES / larger(from_bytes, to_bytes);
    unsigned char values[CAST_BYTES];
    for (uint64_t done = 0, count, total = overlap->nbytes / from_bytes; done < total;
         done += count) {
        struct rectangle rows =
            arrangement_rectangle(&sink, done * to_bytes, smaller(total - done, most) * to_bytes);
        count = rows.count * rows.row_bytes / to_bytes;
        arrangement_read(&source, from, done * from_bytes, values, count * from_bytes);
        cast_elements(cast, values, values, count);
        strided_scatter(to + rows.place, values, rows.row_bytes, rows.count, rows.stride);
    }
}

static void deliver_piece(const struct piece *piece, const unsigned char *staged) {
    const struct grid_selection *selection = piece->chunk.selection;
    const struct grid *grid = selection->grid;
    int64_t strides[LIMIT_RANK];
    grid_plain_strides(grid, strides);
    uint64_t start = listed_part(&piece->chunk, strides, NULL).start;
    struct overlap_walk walk;
    overlap_walk_begin(&walk, &piece->chunk, strides, NULL);
    do {
        const struct grid_overlap *overlap = &walk.overlap;
        const unsigned char *from = staged + (overlap->from - start);
        if (selection->cast.to)
            cast_box(overlap, selection->cast, selection->data + overlap->to, from);
        else
            box_copy(&overlap->box, grid->item_bytes, selection->data + overlap->to, from);
    } while (overlap_walk_advance(&walk));
}

void listed_range_deliver(const struct task *task) {
    const struct memory_end *sink = &task->transfer.memory;
    for (const struct piece *piece = sink->pieces; piece < sink->pieces + sink->count; piece++)
        deliver_piece(piece, task_staged(task) + piece->offset);
}
