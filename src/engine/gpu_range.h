/* The stages of a range on the GPU: CRCs, gathers, casts, and the spreading of rows. */
#pragma once

#include "engine/task.h"

/* Chooses the side of a range that has stages. For the GPU, it makes the task's share and returns
 * true. If that has `data_bytes`, the range must be put there; otherwise the kernels read the
 * caller's memory. */
bool gpu_range_choose(struct task *task, bool is_dma);

/* How many of its pieces a CRC covers. */
size_t gpu_range_sum_count(const struct task *task);

/* Whether the kernels will sum what its CRCs cover. */
bool gpu_range_has_sums(const struct task *task);

/* The step once the bytes are on the GPU. */
enum task_state gpu_range_run(struct task *task);
