#include "engine/scheduler.h"

#include "base/clock.h"
#include "base/error.h"
#include "base/machine.h"
#include "base/thread.h"
#include "engine/readers.h"
#include "engine/route.h"

#include <math.h>
#include <stdlib.h>

/* A job that waits for the caller's stream is polled, so that it holds no worker and no slot. */
#define FIRST_POLL_SECONDS 20e-6
#define LONGEST_POLL_SECONDS 1e-3
enum { MOST_SLOTS = 8192 };

struct worker {
    struct scheduler *scheduler;
    pthread_t thread;
    int numa_node;
    struct task *copying; /* on its way to a GPU while the worker reads the next */
};

struct scheduler {
    duct_engine_options settings;
    struct staging *staging;
    struct readers readers;
    cpu_set_t granted_cpus;
    unsigned cpu_count;
    atomic_int numa_node; /* where the workers should run, or -1 */

    pthread_mutex_t mutex;
    pthread_cond_t has_work, is_empty;
    struct queue jobs;  /* the next to be served comes first */
    struct queue read;  /* tasks whose data has come from the disk */
    struct link *spare; /* idle tasks, the most recently used, and so warmest, first */
    size_t job_count, busy_jobs, task_count, slot_count;
    unsigned worker_count, sleepers;
    bool has_timekeeper, stopping;
    struct worker workers[];
};

static void *run_worker(void *argument);

/* Workers start when work finds none asleep, so a small load starts few. */
static bool wake_worker(struct scheduler *scheduler) {
    if (scheduler->sleepers || scheduler->worker_count == scheduler->settings.threads) {
        pthread_cond_signal(&scheduler->has_work);
        return true;
    }
    struct worker *worker = &scheduler->workers[scheduler->worker_count];
    *worker = (struct worker){.scheduler = scheduler, .numa_node = -2};
    bool started = thread_start(&worker->thread, "duct-worker", run_worker, worker);
    scheduler->worker_count += started;
    return started;
}

static void on_task_read(struct task *task) {
    struct scheduler *scheduler = task->job->scheduler;
    pthread_mutex_lock(&scheduler->mutex);
    queue_push(&scheduler->read, &task->link);
    wake_worker(scheduler);
    pthread_mutex_unlock(&scheduler->mutex);
}

static void keep_spare(struct scheduler *scheduler, struct task *task) {
    task->link.next = scheduler->spare;
    scheduler->spare = &task->link;
}

static bool has_spare_task(struct scheduler *scheduler) {
    if (scheduler->spare || scheduler->task_count == scheduler->slot_count)
        return scheduler->spare != NULL;
    struct task *task = calloc(1, sizeof *task);
    if (!task)
        return false;
    task->readers = &scheduler->readers;
    task->staging = scheduler->staging;
    task->slot = scheduler->task_count++;
    task->block_bytes = scheduler->settings.block_bytes;
    task->on_read = on_task_read;
    keep_spare(scheduler, task);
    return true;
}

/* No job takes more slots than it can use, or than its share, so a slow disk starves nobody. */
static bool may_take_slot(const struct scheduler *scheduler, const struct job *job) {
    size_t usable = scheduler->settings.queue_depth + 2 * (size_t)scheduler->settings.threads;
    return !job->in_flight ||
           job->in_flight < smaller(usable, scheduler->slot_count / scheduler->busy_jobs);
}

static struct batch *first_batch(const struct job *job) {
    return job->waiting.first ? CONTAINER_OF(job->waiting.first, struct batch, link) : NULL;
}

static void meet_first_batch(struct job *job) {
    job->first_is_open = job->waiting.first && batch_is_open(first_batch(job));
    job->next_poll = 0;
    job->poll_interval = FIRST_POLL_SECONDS;
}

static struct task *claim_task(struct scheduler *scheduler, struct job *job) {
    struct task *task = CONTAINER_OF(scheduler->spare, struct task, link);
    scheduler->spare = task->link.next;
    scheduler->busy_jobs += !job->in_flight++;
    task->job = job;
    task->plan = first_batch(job)->plan;
    if (!task->plan->next(task->plan, task->block_bytes, &task->transfer)) {
        queue_push(&job->started, queue_pop(&job->waiting));
        meet_first_batch(job);
    }
    job_note_object(job, task->transfer.source.object);
    return task;
}

/* From here to run_worker, functions are entered and left with the lock, and drop it to work. */

static void retire(struct scheduler *scheduler, struct task *task) {
    scheduler->busy_jobs -= !--task->job->in_flight;
    keep_spare(scheduler, task);
}

/* A node with too few of our CPUs would cost more than its nearness gains. */
static void follow_gpu(struct worker *worker) {
    const struct scheduler *scheduler = worker->scheduler;
    int node = scheduler->numa_node;
    if (node == worker->numa_node)
        return;
    worker->numa_node = node;
    cpu_set_t near;
    bool known = node >= 0 && machine_node_cpus("", node, &near);
    if (known)
        CPU_AND(&near, &near, &scheduler->granted_cpus);
    bool enough = known && (unsigned)CPU_COUNT(&near) >= scheduler->settings.threads;
    sched_setaffinity(0, sizeof near, enough ? &near : &scheduler->granted_cpus);
}

/* The previous copy is settled whatever this task is, or its job could wait for all of another. */
static void run_task(struct worker *worker, struct task *task, bool needs_reading) {
    struct scheduler *scheduler = worker->scheduler;
    struct task *previous = worker->copying;
    pthread_mutex_unlock(&scheduler->mutex);
    follow_gpu(worker);
    bool is_ours = !needs_reading || route_read(task);
    if (is_ours)
        task_send(task);
    worker->copying = is_ours && task->fence ? task : NULL;
    struct task *finished[] = {previous, is_ours && !task->fence ? task : NULL};
    for (size_t index = 0; index < COUNT_OF(finished); index++)
        if (finished[index])
            task_settle(finished[index]);
    pthread_mutex_lock(&scheduler->mutex);
    for (size_t index = 0; index < COUNT_OF(finished); index++)
        if (finished[index])
            retire(scheduler, finished[index]);
}

static void settle_copy(struct worker *worker) {
    pthread_mutex_unlock(&worker->scheduler->mutex);
    task_settle(worker->copying);
    pthread_mutex_lock(&worker->scheduler->mutex);
    retire(worker->scheduler, worker->copying);
    worker->copying = NULL;
}

static void poll_job(struct scheduler *scheduler, struct job *job) {
    struct batch *batch = first_batch(job);
    job->is_polling = true;
    pthread_mutex_unlock(&scheduler->mutex);
    bool is_open = false;
    duct_error error;
    if (batch_poll(batch, &is_open, &error)) {
        error_prefix(&error, "%s", job->options.path);
        future_fail(job->future, &error);
    }
    pthread_mutex_lock(&scheduler->mutex);
    job->is_polling = false;
    job->first_is_open = is_open;
    job->next_poll = clock_now() + job->poll_interval;
    if (job->poll_interval < LONGEST_POLL_SECONDS)
        job->poll_interval *= 1.5;
}

static void finish_job(struct scheduler *scheduler, struct job *job) {
    if (!--scheduler->job_count)
        pthread_cond_broadcast(&scheduler->is_empty);
    pthread_mutex_unlock(&scheduler->mutex);
    job_finish(job, staging_pinned_bytes(scheduler->staging));
    pthread_mutex_lock(&scheduler->mutex);
}

/* Does one step for the first job that has one. If none has, says when to look again. */
static bool serve_a_job(struct worker *worker, double *next_look) {
    struct scheduler *scheduler = worker->scheduler;
    for (size_t left = scheduler->job_count; left; left--) {
        struct job *job = CONTAINER_OF(queue_pop(&scheduler->jobs), struct job, link);
        bool has_more = job->waiting.first && !job->future->stopping;
        if (!has_more && job->is_closed && !job->in_flight && !job->is_polling) {
            finish_job(scheduler, job);
            return true;
        }
        queue_push(&scheduler->jobs, &job->link);
        if (!has_more || job->is_polling)
            continue;
        if (!job->first_is_open) {
            if (job->next_poll <= clock_now()) {
                poll_job(scheduler, job);
                return true;
            }
            *next_look = job->next_poll < *next_look ? job->next_poll : *next_look;
        } else if (may_take_slot(scheduler, job) && has_spare_task(scheduler)) {
            struct task *task = claim_task(scheduler, job);
            if (job->waiting.first || scheduler->job_count > 1)
                wake_worker(scheduler);
            run_task(worker, task, true);
            return true;
        }
    }
    return false;
}

static void sleep_until(struct scheduler *scheduler, double deadline) {
    bool keeps_time = deadline < INFINITY && !scheduler->has_timekeeper;
    scheduler->sleepers++;
    if (keeps_time) {
        scheduler->has_timekeeper = true;
        clock_wait_until(&scheduler->has_work, &scheduler->mutex, deadline);
        scheduler->has_timekeeper = false;
    } else {
        pthread_cond_wait(&scheduler->has_work, &scheduler->mutex);
    }
    scheduler->sleepers--;
}

static bool send_a_read_task(struct worker *worker) {
    struct link *link = queue_pop(&worker->scheduler->read);
    if (link)
        run_task(worker, CONTAINER_OF(link, struct task, link), false);
    return link != NULL;
}

static void *run_worker(void *argument) {
    struct worker *worker = argument;
    struct scheduler *scheduler = worker->scheduler;
    pthread_mutex_lock(&scheduler->mutex);
    while (!scheduler->stopping) {
        double next_look = INFINITY;
        if (send_a_read_task(worker) || serve_a_job(worker, &next_look))
            continue;
        if (worker->copying)
            settle_copy(worker);
        else
            sleep_until(scheduler, next_look);
    }
    pthread_mutex_unlock(&scheduler->mutex);
    return NULL;
}

duct_status scheduler_create(const duct_engine_options *settings, struct scheduler **result,
                             duct_error *error) {
    struct scheduler *scheduler =
        calloc(1, sizeof *scheduler + settings->threads * sizeof(struct worker));
    if (!scheduler)
        return FAIL(error, DUCT_ERROR_MEMORY, "out of host memory");
    scheduler->settings = *settings;
    scheduler->slot_count = smaller(settings->staging_bytes / settings->block_bytes, MOST_SLOTS);
    scheduler->staging = staging_create(scheduler->slot_count, settings->block_bytes);
    scheduler->cpu_count = machine_cpus("");
    scheduler->numa_node = -1;
    sched_getaffinity(0, sizeof scheduler->granted_cpus, &scheduler->granted_cpus);
    brief_mutex_init(&scheduler->mutex);
    clock_condition_init(&scheduler->has_work);
    pthread_cond_init(&scheduler->is_empty, NULL);
    /* With one task and one worker, every job can end whatever else runs out later. */
    pthread_mutex_lock(&scheduler->mutex);
    bool ready = readers_init(&scheduler->readers, settings) && scheduler->staging &&
                 has_spare_task(scheduler) && wake_worker(scheduler);
    pthread_mutex_unlock(&scheduler->mutex);
    if (!ready) {
        scheduler_destroy(scheduler);
        return FAIL(error, DUCT_ERROR_MEMORY, "cannot start the engine: out of memory or threads");
    }
    *result = scheduler;
    return DUCT_OK;
}

void scheduler_destroy(struct scheduler *scheduler) {
    pthread_mutex_lock(&scheduler->mutex);
    while (scheduler->job_count)
        pthread_cond_wait(&scheduler->is_empty, &scheduler->mutex);
    scheduler->stopping = true;
    pthread_cond_broadcast(&scheduler->has_work);
    pthread_mutex_unlock(&scheduler->mutex);
    for (unsigned index = 0; index < scheduler->worker_count; index++)
        pthread_join(scheduler->workers[index].thread, NULL);
    readers_destroy(&scheduler->readers);
    for (struct link *link; (link = scheduler->spare);) {
        scheduler->spare = link->next;
        free(CONTAINER_OF(link, struct task, link));
    }
    staging_destroy(scheduler->staging);
    pthread_cond_destroy(&scheduler->is_empty);
    pthread_cond_destroy(&scheduler->has_work);
    pthread_mutex_destroy(&scheduler->mutex);
    free(scheduler);
}

duct_status scheduler_start_job(struct scheduler *scheduler, const struct job_options *options,
                                struct job **result, duct_error *error) {
    unsigned reading_cpus =
        (unsigned)smaller(scheduler->cpu_count, scheduler->readers.thread_count);
    struct job *job = job_create(options, &scheduler->settings, reading_cpus);
    if (!job)
        return FAIL(error, DUCT_ERROR_MEMORY, "out of host memory");
    job->scheduler = scheduler;
    pthread_mutex_lock(&scheduler->mutex);
    queue_push(&scheduler->jobs, &job->link);
    scheduler->job_count++;
    pthread_mutex_unlock(&scheduler->mutex);
    *result = job;
    return DUCT_OK;
}

void scheduler_add_batch(struct job *job, struct batch *batch) {
    struct scheduler *scheduler = job->scheduler;
    job->future->total_bytes += batch->plan->nbytes;
    pthread_mutex_lock(&scheduler->mutex);
    /* Jobs for GPUs on different nodes must not drag the workers to and fro. */
    if (scheduler->job_count == 1)
        scheduler->numa_node = job->numa_node;
    queue_push(&job->waiting, &batch->link);
    if (first_batch(job) == batch)
        meet_first_batch(job);
    wake_worker(scheduler);
    pthread_mutex_unlock(&scheduler->mutex);
}

void scheduler_close_job(struct job *job) {
    struct scheduler *scheduler = job->scheduler;
    pthread_mutex_lock(&scheduler->mutex);
    job->is_closed = true;
    if (!job->in_flight) /* otherwise the worker that retires its last task ends it */
        wake_worker(scheduler);
    pthread_mutex_unlock(&scheduler->mutex);
}
