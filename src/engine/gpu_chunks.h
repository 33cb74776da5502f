/* The steps of a transfer of chunks that the GPU decodes. Their stored bytes go to scratch memory,
 * through the slot or by DMA. At anything unusual, such as a missing, changed or damaged chunk, the
 * task starts over on the host, which knows what to do or say. */
#pragma once

#include "engine/chunk_task.h"

/* Chooses the side of a task that has been begun, and says whether it is the GPU. */
bool gpu_chunks_choose(struct task *task);

enum task_state gpu_chunks_begin(struct task *task);
