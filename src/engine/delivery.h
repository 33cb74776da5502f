/* The last stages of a read, for ranges and chunks alike: values that were gathered in the slot are
 * cast there, and copied to their places. */
#pragma once

#include "engine/task.h"

/* Values of one destination, back to back in the slot. */
struct packed_run {
    unsigned char *bytes;
    size_t length; /* as stored */
    struct cast cast;
    unsigned char *cast_to; /* in the slot; it may be `bytes` */
    unsigned char *data;
    const struct arrangement *scatter; /* as in a piece, or NULL */
    uint64_t scatter_offset;
};

/* Copies that wait to be sent together. */
struct delivery {
    struct task *task;
    size_t count;
    struct copy copies[MOST_COPIES];
};

/* These two return false if the task is lost. After a flush, the slot is free to be used again. */
bool delivery_add(struct delivery *delivery, struct packed_run run);
bool delivery_flush(struct delivery *delivery);

/* Starts the last copies. */
enum task_state delivery_end(struct delivery *delivery);

/* The step that follows the fetch of a range: checks its rows, gathers them, and delivers them. */
enum task_state task_deliver(struct task *task);

/* For a build without ISA-L: reports the bytes that a CRC would have covered. */
void task_skip_checks(const struct task *task);
