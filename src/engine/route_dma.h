/* Routes `cufile` and `fgds`. Their calls block, so each block is a waiting thread's blocking step.
 */
#pragma once

#include "engine/task.h"

/* A step for a range that route_uncached could move: takes the job's GPUDirect Storage route, or
 * `uncached` if that is better. */
enum task_state route_dma(struct task *task);

/* Fails unless the library of a forced GPUDirect Storage route is there. */
duct_status route_dma_check(const struct task *task, duct_error *error);

/* Whether a task that bypasses the page cache should try DMA. Notes the route, or the reason. */
bool route_dma_choose(struct task *task);

/* Reads from a chunk's file, which is open with O_DIRECT. If this is false, the task has either
 * failed or must go on without DMA. */
bool route_dma_read(struct task *task, int descriptor, uint64_t offset, size_t length, void *to);
