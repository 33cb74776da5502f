/* A worker's tasks that cross the link while it starts the next. A zeroed one is empty. */
#pragma once

#include "engine/task.h"

struct copying {
    struct queue tasks;
    size_t count, nbytes;
};

/* Advances the tasks whose copies have arrived, so that their slots are reused while the CPU still
 * caches them. Waits for as many more as leave room for `next`, and adds that. With no `next` it
 * waits for all, or their jobs could wait for all of another. Those that end join `done`. */
void copying_settle(struct copying *copying, struct task *next, struct queue *done);
