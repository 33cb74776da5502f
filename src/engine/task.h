/* A transfer in flight, with its share of a staging slot. It goes by steps, which workers run. */
#pragma once

#include "engine/job.h"
#include "engine/slots.h"
#include "memory/staging.h"
#include "store/local/file.h"
#include "store/local/uring.h"

enum task_state {
    TASK_DONE,
    TASK_COPYING, /* the next step waits for `fence`, so it is best run after other work */
    TASK_LONG,    /* the next step takes long, so it is best run after the copies under way */
    TASK_WAITING, /* another thread has the task, and will call its on_return */
};

struct task;
typedef enum task_state task_step(struct task *task);

struct task {
    struct link link;

    /* Fixed. */
    struct io_queues *io;
    struct staging *staging;
    struct gds_client *gds;
    struct gpu_batches *batches;
    void (*on_return)(struct task *task);
    void (*give_up_slot)(struct task *task); /* early, on a worker */
    task_step *first_step;

    struct job *job;
    struct plan *plan;
    struct slot_range slot_range;
    /* The tasks coalesced into one remote request, in order. This task is the last of them. */
    struct task *first_part, *next_part;
    struct way way;
    task_step *step; /* NULL after the last */
    bool is_lost;    /* failed, or passed over because the job is stopping */
    bool in_place;   /* storage reaches the caller's memory without the slot */
    bool is_summed;
    bool wants_slot; /* it starts over, and has given up its own */
    bool is_holding; /* counted among its future's holders */
    task_step *after_fetch;
    struct fence *fence;
    void (*blocking_step)(struct task *task);
    void (*hand_on)(struct task *task);  /* after that; on_return unless it chooses another */
    void (*clean_up)(struct task *task); /* after the last step, however it ends; or NULL */
    struct chunk_task *chunks;           /* route_chunks.c's */
    /* For stages on the GPU. */
    struct gpu_share *share;
    task_step *after_reserving;
    void (*release_side)(struct task *task); /* like clean_up */
    bool is_helping;                         /* it is decoded on the host while the GPU is busy */
    bool needs_whole_heap;                   /* it has run out of the usual share */
    struct pool_work work;
    struct uring_request ring_request;
    struct transfer transfer;
};

/* Runs the next step. After the last, counts the bytes and tells the plan. */
enum task_state task_advance(struct task *task);

/* Frees what its steps have taken. */
void task_clean_up(struct task *task);

/* Whether a task that is copying could advance without waiting. */
bool task_has_arrived(const struct task *task);

/* The room that it needs in a slot. */
size_t task_slot_bytes(const struct task *task);

/* The rest is for the routes. */

static inline struct local_file *task_file(const struct task *task) {
    return local_file_of(task->transfer.range.object);
}

static inline bool task_is_write(const struct task *task) {
    return job_is_write(task->job);
}

static inline bool task_is_on_host(const struct task *task) {
    return task->transfer.memory.channel->place.memory->is_addressable;
}

static inline bool task_has_host_pieces(const struct task *task) {
    return task_is_on_host(task) && task->transfer.memory.pieces[0].data;
}

/* Whether each row goes to its place as it is stored, so that it could do without the slot. */
bool task_is_verbatim(const struct task *task);

/* Whether its pieces are in host memory and, end to end, are the whole range. */
bool task_can_skip_slot(const struct task *task);

/* Of the rows, as stored. */
uint64_t task_bytes(const struct task *task);

/* Where the first byte of the range lies in the slot. */
unsigned char *task_staged(const struct task *task);

/* A step starts with a hold on the caller's memory, and may let go of it for a long wait that does
 * not touch that, so that an abandoned job's caller need not wait too. False if the task is lost.
 */
bool task_hold(struct task *task);
void task_drop_hold(struct task *task);

/* Says why the task's stages stay on the host. The job's first cause for a side is reported, and
 * logged. Returns `side`. */
__attribute__((format(printf, 3, 4))) enum side
task_explain_side(const struct task *task, enum side side, const char *format, ...);

/* Fails the task's job. */
enum task_state task_fail(struct task *task, const duct_error *error);

/* The same, for an error that does not name the file yet. */
enum task_state task_fail_naming_file(struct task *task, duct_error *error);

/* Runs `blocking_step`, which may set the next step, on a thread that is free to wait for the disk.
 */
enum task_state task_wait_for_disk(struct task *task, void (*blocking_step)(struct task *task));

/* The same for a server, which has threads of its own so that a slow one holds up no disk. */
enum task_state task_wait_for_server(struct task *task, void (*blocking_step)(struct task *task));

/* Gives the plan the CRCs that it wants, once. */
void task_sum(struct task *task);

/* Whether a load compares the CRCs that its file states. */
bool task_wants_checks(const struct task *task);

/* Copies into or out of the slot. `then` may be NULL. */
enum task_state task_start_copies(struct task *task, const struct copy *copies, size_t count,
                                  task_step *then);

/* The same, but waits for them. False if the task is lost. */
bool task_copy_now(struct task *task, const struct copy *copies, size_t count);

/* The first step of a write: from the source to the slot. */
enum task_state task_fetch(struct task *task, task_step *then);
