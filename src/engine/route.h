/* The ways between a task's range and its memory. Each function is a task's step. */
#pragma once

#include "engine/delivery.h"

/* For a job whose transfers depend on each other, and have steps of their own. */
struct own_route {
    /* Whether its plan can yield a transfer now. Runs under the scheduler's lock. It is asked again
     * when one of its transfers ends, and now and then while none is in flight. */
    bool (*has_transfer)(struct job *job);
    task_step *begin;
};

/* The size for the plan's next transfer: a block at most. Needs the scheduler's lock. */
size_t route_block_bytes(const struct job *job, const struct plan *plan);

/* Chooses the route, notes why, and takes it. */
enum task_state route_begin(struct task *task);

enum task_state route_cached_read(struct task *task, bool is_resident);
enum task_state route_cached_write(struct task *task);

/* For a STORE_STREAM object. */
enum task_state route_stream(struct task *task);

/* For an object that is no file: it decodes or encodes one. */
enum task_state route_other_object(struct task *task);

enum task_state route_chunks(struct task *task);
enum task_state route_remote(struct task *task);

/* From memory to memory, with no slot. */
enum task_state route_snapshot(struct task *task);

/* The most parts for the coalesced request that this transfer ends. Needs the scheduler's lock. */
size_t route_remote_parts(const struct job *job, const struct transfer *transfer);
