/* Sharing out the GPUs' scratch memory. One chunk is too little work for a GPU, so tasks gather in
 * a batch, which has a scratch of its own. Its kernels run once all its tasks' bytes are there.
 * Several batches fill and run at once. The jobs on a GPU share them, and the last frees them. */
#pragma once

#include "engine/gpu_share.h"

struct gpu_batches;

/* NULL when out of memory. */
struct gpu_batches *gpu_batches_create(uint64_t budget);
void gpu_batches_destroy(struct gpu_batches *batches);

/* What a task would meet on its GPU now. */
struct gpu_state {
    bool has_kernels_loaded, has_scratch;
    size_t waiting_count; /* of the tasks that wait for scratch memory */
    double longest_wait; /* of those, so far; 0 unless they wait for the kernels and not the link */
};

struct gpu_state gpu_batches_look(const struct task *task);

/* Waits for room for the task's share. If there can be none, `then` finds that the task has no
 * share, and a host's side. */
enum task_state gpu_batches_reserve(struct task *task, task_step *then);

/* Gives up the task's slot, and waits for the kernels. */
enum task_state gpu_batches_run(struct task *task, task_step *then);

/* Frees the task's share, if it has one. No copy into it may be running. */
void gpu_batches_withdraw(struct task *task);

/* For a job with nothing in flight. */
void gpu_batches_leave(struct gpu_batches *batches, const struct job *job);
