/* A task's part in a batch of GPU stages:
 *
 *     create, reserve, put the stored bytes at `data` and fill in the lists, run, read the results
 *
 * It is freed when the task ends or starts over. */
#pragma once

#include "engine/task.h"
#include "transform/gpu/work.h"

struct gpu_share {
    struct link link;
    struct task *task;
    /* What it needs. The lists have room for their counts, which may be lowered later. */
    size_t data_bytes;
    uint64_t heap_bound;
    struct gpu_work work;
    struct gpu_move *moves; /* the work's, to be written */

    double since;       /* when it began to wait for room */
    duct_error refusal; /* if it can have none */
    /* From the reservation until the run. */
    struct gpu_batch *batch;
    unsigned char *data; /* in GPU memory, at a multiple of GPU_SHARE_GRAIN */
};

enum { GPU_SHARE_GRAIN = 256 };

/* Sets `task->share`, and returns it. NULL when out of memory. */
struct gpu_share *gpu_share_create(struct task *task, size_t sums, size_t chunks, size_t moves);

/* Runs the lists of several shares as one work, and hands out the results. `work` has the heap. */
struct gpu_scratch;
duct_status gpu_shares_run(const struct queue *shares, struct gpu_scratch *scratch,
                           struct gpu_work work, duct_error *error);
