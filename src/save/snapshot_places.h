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

/* Lists the segments, and gives the rest to the save's plan, which it seals. */
duct_status snapshot_place(struct snapshot *snapshot, duct_error *error);
