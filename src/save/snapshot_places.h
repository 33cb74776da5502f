/* Where each byte of a save in the background waits for the disk: in spare GPU memory, in a slab,
 * or in its source, from which it is written directly. */
#pragma once

#include "save/state.h"

/* A stretch of one source, and its place in the snapshot. */
struct segment {
    struct write_item item;
    unsigned char *copy;
    struct pool_slab *slab; /* NULL in the caller's spare GPU memory */
};

struct snapshot {
    struct save *save;
    struct write_item *items; /* what has no place yet */
    size_t count;
    struct segment *segments;
    size_t segment_count, segment_capacity;
    struct channel *spare_channel;
    bool must_await_writes; /* they read a source that is not deferred */
    duct_future *late_copies;
};

/* An upload must get its bytes in the files' order, or it would hold many unfinished parts. So the
 * save's one plan then writes the segments too, and starts once they are filled. */
static inline bool snapshot_has_one_plan(const struct save *save) {
    return save->destination.remote != NULL;
}

/* Adds the writes of the segments to a plan. */
duct_status snapshot_plan_writes(const struct snapshot *snapshot, struct write_plan *plan,
                                 duct_error *error);

/* Lists the segments, and gives the rest to the save's plan, which it seals. */
duct_status snapshot_place(struct snapshot *snapshot, duct_error *error);
