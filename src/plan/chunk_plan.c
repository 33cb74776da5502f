#include "plan/chunk_plan.h"

#include "base/error.h"
#include "catalog/chunk_table.h"
#include "catalog/grid.h"
#include "plan/selection.h"

#include <stdlib.h>

struct item {
    struct grid_selection selection;
    struct grid_cursor cursor;
    struct awaited awaited;
    struct channel *channel;
};

struct chunk_plan {
    struct read_plan reads;
    size_t count, unfinished;
    struct item **heap; /* the unfinished items; the first has the earliest chunk */
    struct item items[];
};

static bool is_earlier(const struct item *first, const struct item *second) {
    if (first->awaited.tensor != second->awaited.tensor)
        return first->awaited.tensor < second->awaited.tensor;
    if (first->cursor.number != second->cursor.number)
        return first->cursor.number < second->cursor.number;
    return (uintptr_t)first->channel < (uintptr_t)second->channel;
}

static void sift_down(struct chunk_plan *plan, size_t at) {
    struct item **heap = plan->heap, *item = heap[at];
    for (size_t child; (child = 2 * at + 1) < plan->unfinished; at = child) {
        child += child + 1 < plan->unfinished && is_earlier(heap[child + 1], heap[child]);
        if (!is_earlier(heap[child], item))
            break;
        heap[at] = heap[child];
    }
    heap[at] = item;
}

static struct piece take_piece(struct chunk_plan *plan) {
    struct item *item = plan->heap[0];
    struct piece piece = {.row_bytes = item->cursor.nbytes,
                          .rows = 1,
                          .data = item->selection.data,
                          .chunk = {item->cursor.number, &item->selection},
                          .owner = &item->awaited};
    if (!grid_cursor_advance(&item->cursor, &item->selection))
        plan->heap[0] = plan->heap[--plan->unfinished];
    sift_down(plan, 0);
    return piece;
}

/* `room` is what the transfer may still decode, in chunks. */
static bool can_extend(const struct chunk_plan *plan, const struct transfer *transfer,
                       uint64_t *room) {
    const struct memory_end *memory = &transfer->memory;
    if (!plan->unfinished || memory->count == MOST_PIECES)
        return false;
    const struct item *item = plan->heap[0];
    const struct grid *grid = item->selection.grid;
    uint64_t last = memory->pieces[memory->count - 1].chunk.number;
    if (item->awaited.tensor->chunk.object != transfer->range.object ||
        item->channel != memory->channel)
        return false;
    if (item->cursor.number == last)
        return true;
    if (grid->table)
        return *room > 1 && chunk_table_are_neighbours(grid->table, last, item->cursor.number) &&
               (*room)--;
    uint64_t in_shard = grid->level_count > 1 ? grid->chunks_in_cell[grid->level_count - 2] : 1;
    return item->cursor.number / in_shard == last / in_shard && (*room)-- > 1;
}

static bool next_transfer(struct plan *base, size_t block_bytes, struct transfer *transfer) {
    struct chunk_plan *plan = (struct chunk_plan *)base;
    const struct item *first = plan->heap[0];
    uint64_t room = block_bytes / first->selection.grid->chunk_bytes;
    transfer->range = (struct range_end){.object = first->awaited.tensor->chunk.object};
    transfer->memory.channel = first->channel;
    transfer->memory.count = 0;
    do
        transfer->memory.pieces[transfer->memory.count++] = take_piece(plan);
    while (can_extend(plan, transfer, &room));
    return plan->unfinished > 0;
}

static void destroy_plan(struct plan *base) {
    struct chunk_plan *plan = (struct chunk_plan *)base;
    arena_free(&plan->reads.arena);
    free(plan->heap);
    free(plan);
}

static duct_status begin_walk(struct chunk_plan *plan, struct item *item,
                              const duct_request *request, duct_error *error) {
    const duct_tensor *info = &item->awaited.tensor->info;
    const struct grid *grid = item->selection.grid;
    struct grid_span *spans = arena_allocate(&plan->reads.arena, info->rank * sizeof *spans);
    item->cursor.places =
        arena_allocate(&plan->reads.arena, sizeof(uint64_t) * info->rank * grid->level_count);
    if (!spans || !item->cursor.places)
        return fail_memory(error);
    uint64_t dense_stride = cast_bytes(item->selection.cast, grid->item_bytes);
    for (uint32_t axis = info->rank; axis-- > 0; dense_stride *= spans[axis].count) {
        duct_slice slice = selection_slice(info, request, axis);
        uint64_t count = selection_length(slice);
        spans[axis] =
            (struct grid_span){slice.start, count > 1 ? slice.step : 1, count,
                               request->strides ? request->strides[axis] : (int64_t)dense_stride};
    }
    item->selection.spans = spans;
    grid_cursor_begin(&item->cursor, &item->selection);
    return DUCT_OK;
}

static duct_status add(struct read_plan *reads, const struct catalog_tensor *tensor,
                       const duct_request *request, size_t index, struct channel *channel,
                       duct_error *error) {
    struct chunk_plan *plan = (struct chunk_plan *)reads;
    struct checked_request checked;
    duct_status status = selection_check(tensor, request, &plan->reads.arena, &checked, error);
    if (status)
        return status;
    struct item *item = &plan->items[plan->count];
    *item = (struct item){
        .selection = {tensor->grid, NULL, request->data, checked.cast},
        .awaited = {.tensor = tensor, .index = index, .missing_bytes = checked.nbytes},
        .channel = channel};
    if (checked.nbytes && (status = begin_walk(plan, item, request, error)))
        return status;
    plan->count++;
    reads->base.transformed_bytes = reads->base.nbytes += checked.nbytes;
    return DUCT_OK;
}

static void seal(struct read_plan *reads) {
    struct chunk_plan *plan = (struct chunk_plan *)reads;
    for (struct item *item = plan->items; item < plan->items + plan->count; item++) {
        if (item->awaited.missing_bytes)
            plan->heap[plan->unfinished++] = item;
        else
            read_plan_count(reads, &item->awaited, 0);
    }
    for (size_t at = plan->unfinished / 2; at-- > 0;)
        sift_down(plan, at);
}

struct read_plan *chunk_plan_create(size_t capacity) {
    struct item **heap = calloc(capacity + 1, sizeof(struct item *));
    struct chunk_plan *plan =
        heap ? calloc(1, sizeof *plan + capacity * sizeof(struct item)) : NULL;
    if (!plan) {
        free(heap);
        return NULL;
    }
    plan->reads.base = (struct plan){
        .next = next_transfer, .arrived = read_plan_note_arrival, .destroy = destroy_plan};
    plan->reads.add = add;
    plan->reads.seal = seal;
    plan->heap = heap;
    return &plan->reads;
}
