/* A transfer in flight, with the staging slot that it owns. It is read, then sent, then settled. */
#pragma once

#include "base/thread_pool.h"
#include "engine/job.h"
#include "memory/staging.h"
#include "store/uring.h"

struct task {
    struct link link;

    /* Fixed. */
    struct readers *readers;
    struct staging *staging;
    size_t slot, block_bytes;
    void (*on_read)(struct task *task); /* runs when a read that did not finish at once does */

    struct job *job;
    struct plan *plan;
    enum lane lane;
    enum reason reason;
    bool is_read;  /* false after a failure, or when passed over because the job is stopping */
    bool in_place; /* read straight into the destination */
    void (*finish_read)(struct task *task); /* what the route leaves to a worker, or NULL */
    struct fence *fence;
    struct pool_work work;
    struct uring_read ring_read;
    struct transfer transfer;
};

/* Where the first byte of the source lies in the slot. */
unsigned char *task_staged(const struct task *task);

/* Fails the task's job. */
void task_fail(struct task *task, const duct_error *error);

/* Finishes the read, and starts moving it to its destination. Sets `fence` if that goes on
 * afterwards. */
void task_send(struct task *task);

/* Waits for the fence, then counts the bytes and tells the plan. */
void task_settle(struct task *task);
