#include "plan/range_plan.h"

#include "base/arithmetic.h"
#include "base/array.h"
#include "base/error.h"
#include "plan/listed_slabs.h"
#include "plan/lists.h"
#include "plan/selection.h"
#include "plan/shard_request.h"
#include "store/store.h"

#include <stdlib.h>

/* Reading a gap this long costs about as much as starting another transfer. */
#define LONGEST_GAP (64 * KIB)
/* Thinner slices, such as the rows of a lookup, would cost more to keep track of than to read. */
enum { MOST_CHECKED_SLICES = 1024 };

struct item {
    struct store_object *object;
    struct awaited awaited;
    struct tensor_shard *shard; /* or NULL */
    struct selection selection;
    /* If not NULL, there is one of these for each row, and the item has no cast of its own. */
    const struct listed_slab *slabs;
    unsigned char *data;
    const struct arrangement *scatter; /* NULL for a dense destination */
    struct cast cast;
    struct channel *channel;
    struct crc_check *check;
    bool adds_to_check;
};

struct range_plan {
    struct read_plan reads;
    struct item *items;
    size_t count, capacity;
    /* The next byte to plan. */
    size_t item;
    uint64_t row, row_offset;
};

static uint64_t next_offset(const struct range_plan *plan) {
    const struct item *item = &plan->items[plan->item];
    return item->slabs ? item->selection.offset + item->slabs[plan->row].offset
                       : selection_row_offset(&item->selection, plan->row) + plan->row_offset;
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

static struct piece take_slab(struct range_plan *plan) {
    struct item *item = &plan->items[plan->item];
    const struct listed_slab *slab = &item->slabs[plan->row];
    plan->row = (plan->row + 1) % item->selection.rows;
    plan->item += !plan->row;
    return (struct piece){.row_bytes = slab->length,
                          .rows = 1,
                          .data = item->data,
                          .chunk = slab->use,
                          .listed_bytes = slab->selected_bytes,
                          .owner = &item->awaited,
                          .check = item->check};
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
    uint64_t least = item->slabs ? item->slabs[plan->row].length : least_piece(item);
    return item->object == transfer->range.object && item->channel == transfer->memory.channel &&
           !item->slabs == !transfer->memory.pieces[0].listed_bytes &&
           item->cast.from == transfer->cast.from && item->cast.to == transfer->cast.to &&
           item->cast.mask_scale == transfer->cast.mask_scale && offset >= end &&
           offset - end <= LONGEST_GAP && offset + least <= block_end;
}

/* Elements of an unaligned file straddle the multiples of the block size, so a cast goes past them.
 * A block has two grains at least, which leaves room for an element or a slab wherever it starts.
 */
static uint64_t end_of_block(uint64_t start, const struct item *item, size_t block_bytes) {
    return item->cast.to || item->slabs
               ? start + (block_bytes - start % SLOT_GRAIN) / cast_growth(item->cast)
               : round_down(start, block_bytes) + block_bytes;
}

static bool next_transfer(struct plan *base, size_t block_bytes, struct transfer *transfer) {
    struct range_plan *plan = (struct range_plan *)base;
    const struct item *first = &plan->items[plan->item];
    transfer->range = (struct range_end){first->object, next_offset(plan), 0};
    transfer->memory.channel = first->channel;
    transfer->memory.count = 0;
    transfer->cast = first->cast;
    uint64_t block_end = end_of_block(transfer->range.offset, first, block_bytes);
    do {
        uint64_t offset = next_offset(plan);
        struct piece piece = first->slabs ? take_slab(plan) : take_piece(plan, block_end - offset);
        piece.offset = offset - transfer->range.offset;
        transfer->range.length =
            piece.offset + (piece.rows - 1) * piece.row_stride + piece.row_bytes;
        transfer->memory.pieces[transfer->memory.count++] = piece;
    } while (can_extend(plan, transfer, block_end));
    return plan->item < plan->count;
}

static void destroy_plan(struct plan *base) {
    struct range_plan *plan = (struct range_plan *)base;
    arena_free(&plan->reads.arena);
    free(plan->reads.shard_reads);
    free(plan->items);
    free(plan);
}

/* The bytes of a tensor that is decoded are added by its scratch. The last of a run of slices may
 * be thin. */
static bool adds_to_check(const struct catalog_tensor *tensor, const struct selection *selection) {
    return tensor->check && tensor->info.is_plain && selection->rows == 1 &&
           (selection->row_bytes >= tensor->info.nbytes / MOST_CHECKED_SLICES ||
            selection->offset + selection->row_bytes ==
                tensor->chunk.offset + tensor->chunk.length);
}

/* The tensor's chunk gives the item's offset. */
static duct_status add_item(struct range_plan *plan, const struct catalog_tensor *tensor,
                            const duct_request *request, struct item item, duct_error *error) {
    struct read_plan *reads = &plan->reads;
    struct checked_request checked;
    duct_status status =
        selection_check(tensor, request, item.cast, &reads->arena, &checked, error);
    if (status)
        return status;
    if (!array_reserve(&plan->items, &plan->capacity, plan->count + 1, sizeof item))
        return fail_memory(error);
    item.awaited.missing_bytes = checked.nbytes;
    item.selection = checked.selection;
    item.data = request->data;
    item.scatter = checked.scatter;
    plan->items[plan->count++] = item;
    reads->base.nbytes += checked.nbytes;
    reads->base.transformed_bytes += item.cast.to || checked.scatter ? checked.nbytes : 0;
    return DUCT_OK;
}

/* The shard's offset is not known yet, so the item's counts from the shard's first element. */
static duct_status add_shard(struct range_plan *plan, struct item item, const duct_request *request,
                             duct_error *error) {
    struct read_plan *reads = &plan->reads;
    struct tensor_shard *shard = item.shard;
    const duct_tensor *info = &item.awaited.whole->tensor->info;
    struct shard_request own;
    if (!shard_request_make(info, request, item.cast, shard, &own))
        return DUCT_OK;
    if (!array_reserve(&reads->shard_reads, &reads->shard_read_capacity,
                       reads->shard_read_count + 1, sizeof *reads->shard_reads))
        return fail_memory(error);
    struct catalog_tensor box = {
        .info = {.dtype = info->dtype, .rank = info->rank, .shape = shard->shape}};
    duct_status status = add_item(plan, &box, &own.request, item, error);
    if (!status)
        reads->shard_reads[reads->shard_read_count++] =
            (struct shard_read){shard, plan->items[plan->count - 1].awaited.missing_bytes};
    return status;
}

/* The item has its cast, its channel, and a `whole` that counts for it. */
static duct_status add_part(struct range_plan *plan, struct item item, const duct_request *request,
                            duct_error *error) {
    const struct catalog_tensor *tensor = item.awaited.whole->tensor;
    if (!tensor->sharding) {
        item.awaited.tensor = tensor;
        return add_item(plan, tensor, request, item, error);
    }
    duct_slice rows =
        tensor->info.rank ? selection_slice(&tensor->info, request, 0) : (duct_slice){0, 1, 1};
    struct shard_range range = sharding_find_rows(tensor->sharding, rows.start, rows.stop);
    duct_status status = DUCT_OK;
    for (item.shard = range.first; !status && item.shard < range.end; item.shard++)
        status = add_shard(plan, item, request, error);
    return status;
}

/* Moves the item's count to a `whole`, for its parts. */
static duct_status make_whole(struct range_plan *plan, struct item *item, uint64_t nbytes,
                              duct_error *error) {
    struct awaited *whole = arena_allocate(&plan->reads.arena, sizeof *whole);
    if (!whole)
        return fail_memory(error);
    *whole = (struct awaited){
        .tensor = item->awaited.tensor, .index = item->awaited.index, .missing_bytes = nbytes};
    item->awaited = (struct awaited){.whole = whole};
    return DUCT_OK;
}

/* Each point becomes a slice, so that it takes the ordinary routes. */
static duct_status add_points(struct range_plan *plan, struct item item, unsigned char *data,
                              struct listed_request *listed, duct_error *error) {
    const duct_tensor *info = &item.awaited.tensor->info;
    uint64_t count = 1, points[LIMIT_RANK];
    for (uint32_t axis = 0; axis < info->rank; axis++)
        count *= listed->lists[axis] ? listed->shape[axis] : 1;
    duct_request request = {.nbytes = cast_bytes(item.cast, listed->nbytes / count),
                            .slices = listed->slices,
                            .slice_count = info->rank,
                            .strides = listed->strides};
    duct_status status = make_whole(plan, &item, listed->nbytes, error);
    for (uint64_t number = 0; !status && number < count; number++) {
        uint64_t rest = number, index = 0;
        int64_t place = 0;
        for (uint32_t axis = 0; !status && axis < info->rank; axis++) {
            if (!listed->lists[axis])
                continue;
            points[axis] = rest % listed->shape[axis];
            rest /= listed->shape[axis];
            place += (int64_t)points[axis] * listed->strides[axis];
            status = lists_index(info->shape, listed->lists[axis], points[listed->leaders[axis]],
                                 &index, error);
            listed->slices[axis] = (duct_slice){index, index + 1, 1};
        }
        request.data = data + place;
        status = status ? status : add_part(plan, item, &request, error);
    }
    return status;
}

static duct_status add_lists(struct range_plan *plan, struct item item, const duct_request *request,
                             duct_error *error) {
    struct read_plan *reads = &plan->reads;
    const struct catalog_tensor *tensor = item.awaited.tensor;
    struct listed_request listed;
    duct_status status = lists_check(tensor, request, item.cast, &reads->arena, &listed, error);
    if (status)
        return status;
    if (listed.nbytes && !lists_are_thin(tensor, &listed))
        return add_points(plan, item, request->data, &listed, error);
    struct grid_selection selection = {.data = request->data, .cast = item.cast};
    if (listed.nbytes &&
        (status = listed_slabs_find(&tensor->info, &listed, selection, &reads->arena, &item.slabs,
                                    &item.selection.rows, error)))
        return status;
    if (!array_reserve(&plan->items, &plan->capacity, plan->count + 1, sizeof item))
        return fail_memory(error);
    item.selection.offset = tensor->chunk.offset;
    item.awaited.missing_bytes = listed.nbytes;
    item.data = request->data;
    item.cast = (struct cast){0};
    plan->items[plan->count++] = item;
    reads->base.nbytes += listed.nbytes;
    return DUCT_OK;
}

static duct_status add(struct read_plan *reads, const struct catalog_tensor *tensor,
                       const duct_request *request, struct cast cast, size_t index,
                       struct channel *channel, duct_error *error) {
    struct range_plan *plan = (struct range_plan *)reads;
    struct item item = {
        .awaited = {.tensor = tensor, .index = index}, .cast = cast, .channel = channel};
    if (request->list_count)
        return add_lists(plan, item, request, error);
    struct checked_request checked = {0};
    duct_status status =
        tensor->sharding ? selection_check(tensor, request, cast, &reads->arena, &checked, error)
                         : DUCT_OK;
    if (status || !checked.nbytes)
        return status ? status : add_item(plan, tensor, request, item, error);
    status = make_whole(plan, &item, checked.nbytes, error);
    return status ? status : add_part(plan, item, request, error);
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

static void find_source(struct item *item) {
    const struct catalog_tensor *tensor = item->awaited.tensor;
    if (item->shard) {
        const struct shard_contents *contents = item->shard->contents;
        tensor = contents->tensor;
        item->selection.offset += tensor->chunk.offset;
    }
    if (!tensor)
        return;
    item->object = tensor->chunk.object;
    item->check = tensor->check;
    item->adds_to_check = !item->slabs && adds_to_check(tensor, &item->selection);
}

/* A catalog's tensors lie in storage order, so their addresses sort them. Shards have none. */
static int compare_items(const void *left, const void *right) {
    const struct item *first = left, *second = right;
    int order =
        compare_numbers((uintptr_t)first->awaited.tensor, (uintptr_t)second->awaited.tensor);
    if (!order && first->shard && second->shard) {
        order = compare_numbers(first->shard->file_number, second->shard->file_number);
        order = order
                    ? order
                    : compare_numbers(first->shard->archive.offset, second->shard->archive.offset);
    }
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
        struct item *item = &plan->items[index];
        find_source(item);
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
    struct range_plan *plan = calloc(1, sizeof *plan);
    if (!plan || !(plan->items = malloc(larger(item_bytes, 1)))) {
        free(plan);
        return NULL;
    }
    plan->capacity = capacity;
    plan->reads.base = (struct plan){
        .next = next_transfer, .arrived = read_plan_note_arrival, .destroy = destroy_plan};
    plan->reads.add = add;
    plan->reads.seal = seal;
    return &plan->reads;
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
