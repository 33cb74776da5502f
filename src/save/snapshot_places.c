#include "save/snapshot_places.h"

#include "base/array.h"
#include "base/error.h"
#include "base/huge_pages.h"
#include "save/layout.h"

/* From this size a copy is placed so that O_DIRECT can write it from where it lies. */
#define ALIGNED_FROM_BYTES MIB
/* The GPU's copy engine slows down below this. */
enum { COPY_ALIGNMENT = 256 };

struct room {
    unsigned char *next;
    uint64_t left;
};

/* Moves as much of the item into the room as fits. */
static duct_status place(struct snapshot *snapshot, struct write_item *item, struct room *room,
                         struct pool_slab *slab, duct_error *error) {
    uint64_t gap =
        item->nbytes < ALIGNED_FROM_BYTES
            ? 0
            : (round_down(item->offset, COPY_ALIGNMENT) - (uintptr_t)room->next) % FRAME_ALIGNMENT;
    uint64_t nbytes = smaller(item->nbytes, room->left - smaller(room->left, gap));
    if (!nbytes) {
        room->left = 0;
        return DUCT_OK;
    }
    if (!array_reserve(&snapshot->segments, &snapshot->segment_capacity,
                       snapshot->segment_count + 1, sizeof *snapshot->segments))
        return fail_memory(error);
    snapshot->segments[snapshot->segment_count++] =
        (struct segment){write_item_split(item, nbytes), room->next + gap, slab};
    room->next += gap + nbytes;
    room->left -= gap + nbytes;
    return DUCT_OK;
}

static duct_status place_in_spare(struct snapshot *snapshot, duct_error *error) {
    const duct_save_options *options = &snapshot->save->options;
    struct room room = {options->spare, options->spare_bytes};
    if (!room.left)
        return DUCT_OK;
    duct_status status = batch_add_memory(&snapshot->save->builder, room.next, DUCT_MEMORY_CUDA,
                                          options->spare_stream, &snapshot->spare_channel, error);
    if (status)
        error_prefix(error, "the spare memory");
    for (size_t index = 0; !status && room.left && index < snapshot->count; index++)
        if (snapshot->items[index].nbytes &&
            snapshot->items[index].channel == snapshot->spare_channel)
            status = place(snapshot, &snapshot->items[index], &room, NULL, error);
    return status;
}

static duct_status write_directly(struct snapshot *snapshot, const struct write_item *item,
                                  duct_error *error) {
    duct_report *report = &snapshot->save->job->future->report.summary;
    report->deferred_direct_bytes += item->deferral ? item->nbytes : 0;
    snapshot->must_await_writes |= item->nbytes && !item->deferral;
    return write_plan_add(snapshot->save->plan, item, error);
}

/* Over budget, the first tensors are written directly, so the disk works in the files' order. The
 * deferred ones go before all others, since the call need not wait for those. */
static duct_status place_in_slabs(struct snapshot *snapshot, duct_error *error) {
    struct save *save = snapshot->save;
    uint64_t left = 0, deferred = 0;
    for (size_t index = 0; index < snapshot->count; index++) {
        left += snapshot->items[index].nbytes;
        deferred += snapshot->items[index].deferral ? snapshot->items[index].nbytes : 0;
    }
    uint64_t asked = save->options.budget_bytes;
    uint64_t budget = asked == 0 ? UINT64_MAX : asked == 1 ? 0 : asked;
    save->snapshot = slab_lease_begin(save->job->snapshots, left, budget);
    uint64_t all_excess = left - save->snapshot.claimed_bytes;
    uint64_t deferred_excess = smaller(all_excess, deferred),
             other_excess = all_excess - deferred_excess;
    left -= all_excess;
    struct room room = {0};
    duct_status status = DUCT_OK;
    for (struct write_item *item = snapshot->items;
         !status && item < snapshot->items + snapshot->count; item++) {
        uint64_t *excess = item->deferral ? &deferred_excess : &other_excess;
        struct write_item direct = write_item_split(item, smaller(item->nbytes, *excess));
        *excess -= direct.nbytes;
        left -= item->nbytes;
        status = write_directly(snapshot, &direct, error);
        while (!status && item->nbytes) {
            uint64_t wanted = round_up(left + item->nbytes + FRAME_ALIGNMENT, HUGE_PAGE_BYTES);
            if (!room.left && !slab_lease_grow(&save->snapshot, 0, smaller(wanted, SLAB_BYTES)))
                break;
            if (!room.left)
                room = (struct room){save->snapshot.slabs->data, save->snapshot.slabs->nbytes};
            status = place(snapshot, item, &room, save->snapshot.slabs, error);
        }
        if (!status)
            status = write_directly(snapshot, item, error);
    }
    return status;
}

duct_status snapshot_plan_writes(const struct snapshot *snapshot, struct write_plan *plan,
                                 duct_error *error) {
    struct save *save = snapshot->save;
    duct_status status = DUCT_OK;
    for (size_t index = 0; !status && index < snapshot->segment_count; index++) {
        const struct segment *segment = &snapshot->segments[index];
        struct write_item item = segment->item;
        item.channel = segment->slab ? save->host : snapshot->spare_channel;
        item.data = segment->copy;
        item.object = NULL;
        item.deferral = NULL;
        item.is_stable = true;
        status = write_plan_add(plan, &item, error);
        save->job->future->report.summary.snapshot_bytes += item.nbytes;
    }
    return status;
}

duct_status snapshot_place(struct snapshot *snapshot, duct_error *error) {
    struct save *save = snapshot->save;
    snapshot->items = calloc(save->count + 1, sizeof *snapshot->items);
    if (!snapshot->items)
        return fail_memory(error);
    for (const struct save_file *file = save->files; file < save->files + save->file_count; file++)
        for (size_t index = 0; index < file->outgoing.count; index++)
            snapshot->items[snapshot->count++] = save_item(save, file, index);
    if (snapshot_has_one_plan(save))
        qsort(snapshot->items, snapshot->count, sizeof *snapshot->items, write_item_compare);
    duct_status status = place_in_spare(snapshot, error);
    if (!status)
        status = place_in_slabs(snapshot, error);
    if (!status && snapshot_has_one_plan(save))
        status = snapshot_plan_writes(snapshot, save->plan, error);
    return status ? status : write_plan_seal(save->plan, error);
}
