#include "engine/copying.h"

#include "engine/gpu_share.h"

/* Enough for a worker to read on while the driver is held up. More gains nothing, and is pinned. */
enum { MOST_TASKS = 16, MOST_BLOCKS = 2 };

/* A range that the GPU widens leaves part of its slot unused. */
static size_t bytes_of(const struct task *task) {
    return task->share ? smaller(task->share->data_bytes, task->slot_range.nbytes)
                       : task->slot_range.nbytes;
}

static bool has_room_for(const struct copying *copying, const struct task *task) {
    return copying->count < MOST_TASKS &&
           copying->nbytes + bytes_of(task) <= MOST_BLOCKS * task->job->settings->block_bytes;
}

void copying_settle(struct copying *copying, struct task *next, struct queue *done) {
    while (copying->count) {
        struct task *oldest = CONTAINER_OF(copying->tasks.first, struct task, link);
        if (next && has_room_for(copying, next) && !task_has_arrived(oldest))
            break;
        queue_pop(&copying->tasks);
        copying->count--;
        copying->nbytes -= bytes_of(oldest);
        enum task_state state = TASK_COPYING;
        while (state == TASK_COPYING)
            state = task_advance(oldest);
        if (state == TASK_DONE)
            queue_push(done, &oldest->link);
    }
    if (next) {
        queue_push(&copying->tasks, &next->link);
        copying->count++;
        copying->nbytes += bytes_of(next);
    }
}
