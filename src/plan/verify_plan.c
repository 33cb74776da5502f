#include "plan/verify_plan.h"

#include "base/arithmetic.h"

#include <stdlib.h>

struct verify_plan {
    struct plan base;
    const struct catalog_extent *extents;
    size_t count;
    struct checksum *found;
    struct channel *channel;
    size_t next;
    uint64_t taken; /* of the next extent */
};

static bool skip_finished(struct verify_plan *plan) {
    for (; plan->next < plan->count && plan->taken == plan->extents[plan->next].chunk.length;
         plan->next++)
        plan->taken = 0;
    return plan->next < plan->count;
}

static bool next_transfer(struct plan *base, size_t block_bytes, struct transfer *transfer) {
    struct verify_plan *plan = (struct verify_plan *)base;
    const struct catalog_extent *extent = &plan->extents[plan->next];
    uint64_t start = extent->chunk.offset + plan->taken;
    size_t length = smaller(extent->chunk.length - plan->taken, block_bytes - start % block_bytes);
    plan->taken += length;
    transfer->range = (struct range_end){extent->chunk.object, start, length};
    transfer->memory.channel = plan->channel;
    transfer->memory.count = 1;
    transfer->memory.pieces[0] =
        (struct piece){.row_bytes = length, .rows = 1, .owner = (void *)extent};
    return skip_finished(plan);
}

static void add_to_checksum(struct plan *base, const struct transfer *transfer,
                            const struct piece *piece, uint32_t crc) {
    const struct verify_plan *plan = (struct verify_plan *)base;
    const struct catalog_extent *extent = piece->owner;
    uint64_t end = transfer->range.offset + piece->row_bytes;
    if (extent->check)
        checksum_add(&plan->found[extent - plan->extents], crc,
                     extent->chunk.offset + extent->chunk.length - end);
}

static void note_arrival(struct plan *base, const struct transfer *transfer) {
    (void)base, (void)transfer;
}

static void destroy_plan(struct plan *base) {
    free(base);
}

struct plan *verify_plan_create(const struct catalog_extent *extents, size_t count,
                                struct checksum *found, struct channel *channel) {
    struct verify_plan *plan = malloc(sizeof *plan);
    if (!plan)
        return NULL;
    *plan = (struct verify_plan){{.next = next_transfer,
                                  .arrived = note_arrival,
                                  .add_crc = add_to_checksum,
                                  .destroy = destroy_plan},
                                 extents,
                                 count,
                                 found,
                                 channel,
                                 0,
                                 0};
    for (size_t index = 0; index < count; index++)
        plan->base.nbytes += extents[index].chunk.length;
    skip_finished(plan);
    return &plan->base;
}
