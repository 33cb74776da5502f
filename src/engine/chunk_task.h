/* What a transfer of chunks does whichever side decodes them: it chooses how to fetch, checks that
 * the array is still the one that was opened, and notes its way for the report. */
#pragma once

#include "decode/chunk_read.h"
#include "engine/chunk_delivery.h"

#include <semaphore.h>

struct chunk_task {
    struct cache_verdict verdict;
    bool is_reading;        /* between chunk_read_begin and chunk_read_end */
    bool has_fetched;       /* at least once */
    sem_t *fetch_permit;    /* held from a fetch on a waiting thread until its decoding; or NULL */
    duct_error failure;     /* its status is DUCT_OK until then */
    struct gpu_chunks *gpu; /* gpu_chunks.c's; or NULL */
    struct chunk_use uses[MOST_PIECES];
    struct chunk_delivery delivery;
    struct chunk_read read;
};

static inline struct chunked_array *task_array(const struct task *task) {
    return (struct chunked_array *)task->transfer.range.object;
}

static inline bool task_is_remote(const struct task *task) {
    return task->transfer.range.object->is_from_server;
}

/* Sets `task->chunks`, and the way's `via`. False when out of memory. */
bool chunk_task_begin(struct task *task);

/* Comes before the first fetch, and may wait for a server. */
duct_status chunk_task_check_before(struct task *task, duct_error *error);

/* Runs the step on a thread that may wait for the array's storage. */
enum task_state chunk_task_hand_over(struct task *task, void (*blocking_step)(struct task *task));

/* Tells the job's later tasks whether this one's fetches have waited for a disk. */
void chunk_task_note_fetch(struct task *task);

void chunk_task_return_permit(struct chunk_task *chunks);
void chunk_task_end_read(struct chunk_task *chunks);

/* The last step, also after `failure` was set. */
enum task_state chunk_task_finish(struct task *task);
