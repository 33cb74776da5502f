#include "engine/slots.h"

#include "base/arithmetic.h"
#include "base/settings.h"
#include "engine/transfer.h"
#include "store/local.h"

#include <stdlib.h>

_Static_assert(SLOT_GRAIN % MOST_DIRECT_ALIGNMENT == 0, "a widened range must fit its berth");
_Static_assert(LEAST_BLOCK_BYTES >= 2 * SLOT_GRAIN, "an element may straddle two grains");

bool slots_init(struct slots *slots, size_t count, size_t slot_bytes) {
    struct slot *all = calloc(count, sizeof *all);
    *slots = (struct slots){.all = all, .free = all, .count = count, .slot_bytes = slot_bytes};
    for (size_t index = 1; all && index < count; index++)
        all[index - 1].next_free = &all[index];
    return all != NULL;
}

void slots_destroy(struct slots *slots) {
    free(slots->all);
}

struct berth slots_take(struct slots *slots, uint64_t range_offset, size_t range_length) {
    size_t head = range_offset % SLOT_GRAIN;
    size_t nbytes = round_up(head + range_length, SLOT_GRAIN);
    struct slot *slot = slots->open;
    if (!slot || slot->used_bytes + nbytes > slots->slot_bytes) {
        slot = slots->free;
        slots->free = slot->next_free;
        slot->used_bytes = 0;
        if (nbytes < slots->slot_bytes)
            slots->open = slot;
    }
    struct berth berth = {(size_t)(slot - slots->all), slot->used_bytes + head, nbytes};
    slot->used_bytes += nbytes;
    slot->users++;
    return berth;
}

void slots_give_back(struct slots *slots, const struct berth *berth) {
    struct slot *slot = &slots->all[berth->slot];
    if (--slot->users)
        return;
    if (slots->open == slot)
        slots->open = NULL;
    slot->next_free = slots->free;
    slots->free = slot;
}
