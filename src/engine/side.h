/* Choosing whether a task's stages run on the host or on the GPU. */
#pragma once

#include "engine/task.h"

/* All per byte of the values as stored, decompressed. */
struct side_question {
    bool has_kernels;    /* for all its stages */
    bool needs_gpu;      /* the bytes would not otherwise pass the host, as on a DMA route */
    const char *lack;    /* otherwise what has none, for the report; or NULL */
    bool suits_host;     /* whatever the rest says */
    double host_seconds; /* of one CPU, for the stages */
    double host_crossing, gpu_crossing; /* the link's time with each side, in plain bytes */
    double latency;                     /* of the kernels, in seconds for the task */
    uint64_t decoded_bytes;             /* of its chunks, if they are decoded whole; otherwise 0 */
    uint64_t scratch_bytes;             /* the most that the task needs */
    size_t growth;                      /* of its cast */
};

/* Sets `task->way.side`, unless the GPU has been ruled out before. Says whether it is the GPU. */
bool side_choose(struct task *task, const struct side_question *question);

/* For stages that have no kernel. */
void side_keep_on_host(struct task *task);

/* Frees what the task holds for its side. */
void side_release(struct task *task);

/* Starts the task over, with a slot. `side` is why it stays off the GPU, or else SIDE_NONE. */
enum task_state side_start_over(struct task *task, enum side side);

/* What the cast takes on one CPU, per stored byte. */
double side_cast_seconds(struct cast cast);
