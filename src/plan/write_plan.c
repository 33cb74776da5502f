#include "plan/write_plan.h"

#include "base/arithmetic.h"
#include "base/array.h"
#include "base/error.h"
#include "base/monitor.h"

#include <inttypes.h>
#include <math.h>

struct write_plan {
    struct plan base;
    struct write_item *items;
    size_t count, capacity;
    size_t next;
    uint64_t taken; /* of the next item */
    uint64_t unstable_bytes;
    atomic_uint_fast64_t written_bytes; /* of those */
    atomic_bool is_awaited;
    void (*on_written)(void *context);
    void *context;
};

struct write_item write_item_split(struct write_item *item, uint64_t nbytes) {
    struct write_item head = *item;
    item->offset += nbytes;
    item->nbytes -= nbytes;
    item->position += nbytes;
    item->data = item->data ? item->data + nbytes : NULL;
    head.nbytes = nbytes;
    head.bytes_after += item->nbytes;
    return head;
}

static bool follows(const struct write_item *item, const struct write_item *before) {
    return item->target == before->target && item->offset == before->offset + before->nbytes &&
           item->channel == before->channel && !item->object == !before->object;
}

static uint64_t transfer_end(const struct write_plan *plan, uint64_t start, size_t block_bytes) {
    const struct write_item *last = &plan->items[plan->next];
    const struct write_item *stop = last + smaller(plan->count - plan->next, MOST_PIECES);
    size_t grain = last->target->grain;
    uint64_t limit =
        start % grain ? round_up(start, grain) : round_down(start, block_bytes) + block_bytes;
    while (last->offset + last->nbytes < limit && last + 1 < stop && follows(last + 1, last))
        last++;
    uint64_t end = smaller(last->offset + last->nbytes, limit), whole_end = round_down(end, grain);
    return whole_end > start ? whole_end : end;
}

static bool next_transfer(struct plan *base, size_t block_bytes, struct transfer *transfer) {
    struct write_plan *plan = (struct write_plan *)base;
    const struct write_item *first = &plan->items[plan->next];
    uint64_t start = first->offset + plan->taken;
    size_t length = transfer_end(plan, start, block_bytes) - start;
    transfer->range = (struct range_end){first->target->object, start, length};
    transfer->memory.channel = first->channel;
    transfer->memory.count = 0;
    for (size_t covered = 0; covered < length;) {
        struct write_item *item = &plan->items[plan->next];
        size_t nbytes = smaller(item->nbytes - plan->taken, length - covered);
        transfer->memory.pieces[transfer->memory.count++] = (struct piece){
            .offset = covered,
            .row_bytes = nbytes,
            .rows = 1,
            .data = item->data ? (unsigned char *)item->data + plan->taken : NULL,
            .source = item->object,
            .source_offset = item->position + plan->taken,
            .owner = item,
            .is_stable = item->is_stable,
        };
        covered += nbytes;
        plan->taken = (plan->taken + nbytes) % item->nbytes;
        plan->next += !plan->taken;
    }
    return plan->next < plan->count;
}

static void add_to_checksum(struct plan *base, const struct transfer *transfer,
                            const struct piece *piece, uint32_t crc) {
    (void)base;
    const struct write_item *item = piece->owner;
    uint64_t piece_end = transfer->range.offset + piece->offset + piece->row_bytes;
    if (item->checksum)
        checksum_add(item->checksum, crc,
                     item->offset + item->nbytes - piece_end + item->bytes_after);
}

static void note_arrival(struct plan *base, const struct transfer *transfer) {
    struct write_plan *plan = (struct write_plan *)base;
    uint64_t length = 0;
    for (size_t index = 0; index < transfer->memory.count; index++)
        length +=
            transfer->memory.pieces[index].is_stable ? 0 : transfer->memory.pieces[index].row_bytes;
    if (!length || atomic_fetch_add(&plan->written_bytes, length) + length < plan->unstable_bytes)
        return;
    if (plan->on_written)
        plan->on_written(plan->context);
    if (!plan->is_awaited)
        return;
    process_lock();
    process_wake();
    process_unlock();
}

static void destroy_plan(struct plan *base) {
    free(((struct write_plan *)base)->items);
    free(base);
}

struct write_plan *write_plan_create(void) {
    struct write_plan *plan = calloc(1, sizeof *plan);
    if (plan)
        plan->base =
            (struct plan){.next = next_transfer, .arrived = note_arrival, .destroy = destroy_plan};
    return plan;
}

struct plan *write_plan_base(struct write_plan *plan) {
    return (struct plan *)plan;
}

duct_status write_plan_add(struct write_plan *plan, const struct write_item *item,
                           duct_error *error) {
    if (!item->nbytes)
        return DUCT_OK;
    if (!array_reserve(&plan->items, &plan->capacity, plan->count + 1, sizeof *item))
        return fail_memory(error);
    plan->items[plan->count++] = *item;
    plan->base.nbytes += item->nbytes;
    plan->unstable_bytes += item->is_stable ? 0 : item->nbytes;
    plan->base.may_change |= item->deferral != NULL;
    if (item->checksum)
        plan->base.add_crc = add_to_checksum;
    return DUCT_OK;
}

int write_item_compare(const void *left, const void *right) {
    const struct write_item *first = left, *second = right;
    int order = compare_numbers((uintptr_t)first->target, (uintptr_t)second->target);
    return order ? order : compare_numbers(first->offset, second->offset);
}

duct_status write_plan_seal(struct write_plan *plan, duct_error *error) {
    if (plan->count)
        qsort(plan->items, plan->count, sizeof *plan->items, write_item_compare);
    for (size_t index = 1; index < plan->count; index++) {
        const struct write_item *item = &plan->items[index], *before = item - 1;
        if (item->target == before->target && item->offset < before->offset + before->nbytes)
            return FAIL(error, DUCT_ERROR_ARGUMENT, "two ranges overlap at offset %" PRIu64,
                        item->offset);
    }
    return DUCT_OK;
}

uint64_t write_plan_unstable_bytes(const struct write_plan *plan) {
    return plan->unstable_bytes;
}

void write_plan_notify(struct write_plan *plan, void (*on_written)(void *context), void *context) {
    plan->on_written = on_written;
    plan->context = context;
}

bool write_plan_wait(struct write_plan *plan, const atomic_bool *job_is_stopping) {
    plan->is_awaited = true;
    bool goes_on = true;
    process_lock();
    while (goes_on && plan->written_bytes < plan->unstable_bytes && !*job_is_stopping)
        goes_on = process_wait(INFINITY);
    process_unlock();
    return goes_on;
}
