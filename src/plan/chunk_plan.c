#include "plan/chunk_plan.h"

#include "base/arithmetic.h"
#include "base/error.h"
#include "catalog/chunk_table.h"
#include "catalog/grid.h"
#include "plan/lists.h"
#include "plan/selection.h"
#include "store/store.h"

#include <stdlib.h>

struct item {
    struct grid_selection selection;
    struct grid_cursor cursor;
    const struct keyed *next_chunk, *chunks_end; /* with lists, the chunks after the cursor's */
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

/* False after the last chunk. */
static bool advance(struct item *item) {
    if (!item->selection.list_count)
        return grid_cursor_advance(&item->cursor, &item->selection);
    if (item->next_chunk == item->chunks_end)
        return false;
    item->cursor.number = item->next_chunk->key;
    item->cursor.nbytes = item->next_chunk++->value;
    return true;
}

static struct piece take_piece(struct chunk_plan *plan) {
    struct item *item = plan->heap[0];
    struct piece piece = {.row_bytes = item->cursor.nbytes,
                          .rows = 1,
                          .data = item->selection.data,
                          .chunk = {item->cursor.number, &item->selection},
                          .owner = &item->awaited};
    if (!advance(item))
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

static duct_status begin_slices(struct arena *arena, struct item *item, const duct_request *request,
                                duct_error *error) {
    const duct_tensor *info = &item->awaited.tensor->info;
    const struct grid *grid = item->selection.grid;
    struct checked_request checked;
    duct_status status = selection_check(item->awaited.tensor, request, item->selection.cast, arena,
                                         &checked, error);
    if (status || !checked.nbytes)
        return status;
    item->awaited.missing_bytes = checked.nbytes;
    struct grid_span *spans = arena_allocate(arena, info->rank * sizeof *spans);
    item->cursor.places = arena_allocate(arena, sizeof(uint64_t) * info->rank * grid->level_count);
    if (!spans || !item->cursor.places)
        return fail_memory(error);
    uint64_t dense_stride = cast_bytes(item->selection.cast, grid->item_bytes);
    for (uint32_t axis = info->rank; axis-- > 0; dense_stride *= spans[axis].count)
        spans[axis] =
            selection_span(selection_slice(info, request, axis),
                           request->strides ? request->strides[axis] : (int64_t)dense_stride);
    item->selection.spans = spans;
    grid_cursor_begin(&item->cursor, &item->selection);
    return DUCT_OK;
}

static duct_status begin_lists(struct arena *arena, struct item *item, const duct_request *request,
                               duct_error *error) {
    struct listed_request listed;
    duct_status status =
        lists_check(item->awaited.tensor, request, item->selection.cast, arena, &listed, error);
    if (status || !listed.nbytes ||
        (status = lists_select(&listed, arena, &item->selection, error)))
        return status;
    item->awaited.missing_bytes = listed.nbytes;
    size_t count;
    if (!(item->next_chunk = grid_touched_chunks(&item->selection, arena, &count)))
        return fail_memory(error);
    item->chunks_end = item->next_chunk + count;
    advance(item);
    return DUCT_OK;
}

/* It only guides choices, so beyond any real job it may fall short. */
static void count_chunks(struct plan *plan, const struct item *item) {
    const struct grid_selection *selection = &item->selection;
    uint64_t count = selection->list_count ? (uint64_t)(item->chunks_end - item->next_chunk) + 1
                                           : grid_touched_count(selection);
    plan->chunk_bytes += smaller(count, UINT32_MAX) * smaller(selection->grid->chunk_bytes, GIB);
    plan->has_remote_chunks |= item->awaited.tensor->chunk.object->is_from_server;
}

static duct_status add(struct read_plan *reads, const struct catalog_tensor *tensor,
                       const duct_request *request, struct cast cast, size_t index,
                       struct channel *channel, duct_error *error) {
    struct chunk_plan *plan = (struct chunk_plan *)reads;
    struct item *item = &plan->items[plan->count];
    *item = (struct item){.selection = {.grid = tensor->grid, .data = request->data, .cast = cast},
                          .awaited = {.tensor = tensor, .index = index},
                          .channel = channel};
    duct_status status =
        (request->list_count ? begin_lists : begin_slices)(&reads->arena, item, request, error);
    if (status)
        return status;
    plan->count++;
    if (item->awaited.missing_bytes)
        count_chunks(&reads->base, item);
    reads->base.transformed_bytes = reads->base.nbytes += item->awaited.missing_bytes;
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
