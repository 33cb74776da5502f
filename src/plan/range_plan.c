#include "plan/range_plan.h"

#include "base/arithmetic.h"
#include "plan/selection.h"
#include "store/store.h"

#include <stdlib.h>

/* Reading a gap this long costs about as much as starting another transfer. */
#define LONGEST_GAP (64 * KIB)
/* Thinner slices, such as the rows of a lookup, would cost more to keep track of than to read. */
enum { MOST_CHECKED_SLICES = 1024 };

struct item {
    struct store_object *object;
    struct awaited awaited;
    struct selection selection;
    unsigned char *data;
    const struct arrangement *scatter; /* NULL for a dense destination */
    struct cast cast;
    struct channel *channel;
    struct crc_check *check;
    bool adds_to_check;
};

struct range_plan {
    struct read_plan reads;
    size_t count;
    /* The next byte to plan. */
    size_t item;
    uint64_t row, row_offset;
    struct item items[];
};

static uint64_t next_offset(const struct range_plan *plan) {
    return selection_row_offset(&plan->items[plan->item].selection, plan->row) + plan->row_offset;
}

/* A cast needs whole elements. */
static uint64_t least_piece(const struct item *item) {
    return item->cast.to ? duct_dtype_size(item->cast.from) : 1;
}

static bool has_close_rows(const struct selection *selection) {
    return selection->axis_count && selection->axes[0].stride - selection->row_bytes <= LONGEST_GAP;
}

static uint64_t row_span(const struct selection *selection) {
    return has_close_rows(selection) ? selection->axes[0].stride : selection->row_bytes;
}

/* As many whole rows as lie evenly within `room` bytes, or else part of one. */
static struct piece take_piece(struct range_plan *plan, uint64_t room) {
    struct item *item = &plan->items[plan->item];
    const struct selection *selection = &item->selection;
    uint64_t position = cast_bytes(item->cast, plan->row * selection->row_bytes + plan->row_offset);
    struct piece piece = {
        .row_bytes =
            smaller(selection->row_bytes - plan->row_offset, round_down(room, least_piece(item))),
        .rows = 1,
        .data = item->data + (item->scatter ? 0 : position),
        .scatter_offset = position,
        .scatter = item->scatter,
        .owner = &item->awaited,
        .check = item->check,
        .adds_to_check = item->adds_to_check,
    };
    if (piece.row_bytes == selection->row_bytes && has_close_rows(selection)) {
        struct selection_axis axis = selection->axes[0];
        piece.row_stride = axis.stride;
        piece.rows = smaller(axis.count - plan->row % axis.count,
                             (room - piece.row_bytes) / axis.stride + 1);
    }
    plan->row_offset += piece.row_bytes;
    if (plan->row_offset == selection->row_bytes) {
        plan->row_offset = 0;
        plan->row += piece.rows;
    }
    if (plan->row == selection->rows) {
        plan->row = 0;
        plan->item++;
    }
    return piece;
}

static bool can_extend(const struct range_plan *plan, const struct transfer *transfer,
                       uint64_t block_end) {
    if (plan->item == plan->count || transfer->memory.count == MOST_PIECES)
        return false;
    const struct item *item = &plan->items[plan->item];
    uint64_t offset = next_offset(plan), end = transfer->range.offset + transfer->range.length;
    return item->object == transfer->range.object && item->channel == transfer->memory.channel &&
           item->cast.from == transfer->cast.from && item->cast.to == transfer->cast.to &&
           offset >= end && offset - end <= LONGEST_GAP && offset + least_piece(item) <= block_end;
}

/* Elements of an unaligned file straddle the multiples of the block size, so a cast goes past them.
 * A block has two grains at least, which leaves room for an element wherever it starts. */
static uint64_t end_of_block(uint64_t start, struct cast cast, size_t block_bytes) {
    return cast.to ? start + (block_bytes - start % SLOT_GRAIN) / cast_growth(cast)
                   : round_down(start, block_bytes) + block_bytes;
}

static bool next_transfer(struct plan *base, size_t block_bytes, struct transfer *transfer) {
    struct range_plan *plan = (struct range_plan *)base;
    const struct item *first = &plan->items[plan->item];
    transfer->range = (struct range_end){first->object, next_offset(plan), 0};
    transfer->memory.channel = first->channel;
    transfer->memory.count = 0;
    transfer->cast = first->cast;
    uint64_t block_end = end_of_block(transfer->range.offset, first->cast, block_bytes);
    do {
        uint64_t offset = next_offset(plan);
        struct piece piece = take_piece(plan, block_end - offset);
        piece.offset = offset - transfer->range.offset;
        transfer->range.length =
            piece.offset + (piece.rows - 1) * piece.row_stride + piece.row_bytes;
        transfer->memory.pieces[transfer->memory.count++] = piece;
    } while (can_extend(plan, transfer, block_end));
    return plan->item < plan->count;
}

static void destroy_plan(struct plan *base) {
    arena_free(&((struct read_plan *)base)->arena);
    free(base);
}

/* The bytes of a tensor that is decoded are added by its scratch. The last of a run of slices may
 * be thin. */
static bool adds_to_check(const struct catalog_tensor *tensor, const struct selection *selection) {
    return tensor->check && tensor->info.is_plain && selection->rows == 1 &&
           (selection->row_bytes >= tensor->info.nbytes / MOST_CHECKED_SLICES ||
            selection->offset + selection->row_bytes ==
                tensor->chunk.offset + tensor->chunk.length);
}

static duct_status add(struct read_plan *reads, const struct catalog_tensor *tensor,
                       const duct_request *request, size_t index, struct channel *channel,
                       duct_error *error) {
    struct range_plan *plan = (struct range_plan *)reads;
    struct checked_request checked;
    duct_status status = selection_check(tensor, request, &reads->arena, &checked, error);
    if (status)
        return status;
    plan->items[plan->count++] =
        (struct item){.object = tensor->chunk.object,
                      .awaited = {tensor, index, checked.nbytes},
                      .selection = checked.selection,
                      .data = request->data,
                      .scatter = checked.scatter,
                      .cast = checked.cast,
                      .channel = channel,
                      .check = tensor->check,
                      .adds_to_check = adds_to_check(tensor, &checked.selection)};
    reads->base.nbytes += checked.nbytes;
    reads->base.transformed_bytes += checked.cast.to || checked.scatter ? checked.nbytes : 0;
    return DUCT_OK;
}

void range_plan_add_raw(struct read_plan *reads, struct store_object *object, uint64_t offset,
                        uint64_t nbytes, void *data, struct channel *channel) {
    struct range_plan *plan = (struct range_plan *)reads;
    plan->items[plan->count++] =
        (struct item){.object = object,
                      .selection = {.offset = offset, .row_bytes = nbytes, .rows = 1},
                      .data = data,
                      .channel = channel,
                      .awaited.missing_bytes = nbytes};
    reads->base.nbytes += nbytes;
}

/* A catalog's tensors lie in storage order, so their addresses sort them. */
static int compare_items(const void *left, const void *right) {
    const struct item *first = left, *second = right;
    int order =
        compare_numbers((uintptr_t)first->awaited.tensor, (uintptr_t)second->awaited.tensor);
    return order ? order : compare_numbers(first->selection.offset, second->selection.offset);
}

static void seal(struct read_plan *reads) {
    struct range_plan *plan = (struct range_plan *)reads;
    size_t kept = 0;
    for (size_t index = 0; index < plan->count; index++) {
        if (plan->items[index].awaited.missing_bytes)
            plan->items[kept++] = plan->items[index];
        else
            read_plan_count(reads, &plan->items[index].awaited, 0);
    }
    plan->count = kept;
    reads->base.is_all_remote = true;
    for (size_t index = 0; index < plan->count; index++) {
        const struct item *item = &plan->items[index];
        reads->base.is_all_remote &= item->object->kind == STORE_REMOTE;
        if (item->object->kind == STORE_LOCAL_FILE)
            reads->base.spanned_bytes += item->selection.rows * row_span(&item->selection);
    }
    qsort(plan->items, plan->count, sizeof *plan->items, compare_items);
}

struct read_plan *range_plan_create(size_t capacity) {
    uint64_t item_bytes;
    if (!checked_multiply(capacity, sizeof(struct item), &item_bytes) || item_bytes > PTRDIFF_MAX)
        return NULL;
    struct read_plan *reads = calloc(1, sizeof(struct range_plan) + item_bytes);
    if (reads) {
        reads->base = (struct plan){
            .next = next_transfer, .arrived = read_plan_note_arrival, .destroy = destroy_plan};
        reads->add = add;
        reads->seal = seal;
    }
    return reads;
}

uint64_t range_plan_run_count(const struct read_plan *reads) {
    const struct range_plan *plan = (const struct range_plan *)reads;
    uint64_t count = plan->count > 0;
    for (size_t index = 1; index < plan->count; index++) {
        const struct selection *before = &plan->items[index - 1].selection;
        count +=
            plan->items[index].selection.offset > before->offset + before->row_bytes + LONGEST_GAP;
    }
    return count;
}
