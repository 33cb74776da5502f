#include "engine/scheduler.h"

#include "base/clock.h"
#include "base/error.h"
#include "base/machine.h"
#include "base/thread.h"
#include "engine/gpu_batches.h"
#include "engine/io_queues.h"
#include "engine/route.h"
#include "engine/workers.h"
#include "gds/client.h"

#include <math.h>
#include <stdlib.h>

/* A job that waits for the caller's stream is polled, so that it holds no worker and no slot. */
#define FIRST_POLL_SECONDS 20e-6
#define LONGEST_POLL_SECONDS 1e-3
/* Threads spin for a read to a GPU of at most this size, since it ends within SPIN_SECONDS. */
#define BRIEF_BYTES (32 * MIB)
enum { MOST_SLOTS = 8192 };
/* A range of this size that io_uring reads takes a worker only microseconds. */
#define LIGHT_BYTES (128 * KIB)

struct scheduler {
    duct_engine_options settings;
    struct staging *staging;
    struct slab_pool *snapshots;
    struct io_queues io;
    struct gds_client *gds;
    struct gpu_batches *batches;
    unsigned cpu_count;

    pthread_mutex_t mutex;
    pthread_cond_t is_empty;
    /* A job is in neither queue while it waits for its tasks, its next batch or a blocking step. */
    struct queue jobs;     /* with transfers to start; the next to be served comes first */
    struct queue ending;   /* jobs with nothing left to run */
    struct queue returned; /* tasks back from the disk */
    struct queue slotless; /* returned tasks that need a slot again */
    struct link *idle_tasks;
    struct slots slots;
    size_t job_count, queued_jobs, busy_jobs;
    size_t snapshot_count; /* of its jobs; these need no slot */
    struct workers workers;
    double last_brief_end;
    bool is_in_burst; /* the latest job is brief and warm, and came right after a brief one */
    bool was_warm;    /* the `is_warm` of the last job to end */
    bool stopping;
    struct worker each_worker[];
};

static void wake_for(struct scheduler *scheduler, bool is_light) {
    if (is_light)
        workers_wake_few(&scheduler->workers);
    else
        workers_wake(&scheduler->workers);
}

static bool is_light(const struct task *task) {
    return task->way.via == VIA_URING && task->transfer.range.object->kind == STORE_LOCAL_FILE &&
           task->transfer.range.length <= LIGHT_BYTES;
}

static void on_task_return(struct task *task) {
    struct scheduler *scheduler = task->job->scheduler;
    pthread_mutex_lock(&scheduler->mutex);
    queue_push(task->wants_slot ? &scheduler->slotless : &scheduler->returned, &task->link);
    wake_for(scheduler, is_light(task));
    pthread_mutex_unlock(&scheduler->mutex);
}

static void give_slot_back(struct scheduler *scheduler, struct task *task) {
    if (task->slot_range.nbytes)
        slots_give_back(&scheduler->slots, &task->slot_range);
    task->job->staged_bytes -= task->slot_range.nbytes;
    task->slot_range = (struct slot_range){0};
}

static void give_up_slot(struct task *task) {
    struct scheduler *scheduler = task->job->scheduler;
    pthread_mutex_lock(&scheduler->mutex);
    give_slot_back(scheduler, task);
    pthread_mutex_unlock(&scheduler->mutex);
}

static void keep_idle(struct scheduler *scheduler, struct task *task) {
    task->link.next = scheduler->idle_tasks;
    scheduler->idle_tasks = &task->link;
}

static bool has_idle_task(struct scheduler *scheduler) {
    if (scheduler->idle_tasks)
        return true;
    struct task *task = malloc(sizeof *task);
    if (!task)
        return false;
    task->io = &scheduler->io;
    task->staging = scheduler->staging;
    task->gds = scheduler->gds;
    task->batches = scheduler->batches;
    task->on_return = on_task_return;
    task->give_up_slot = give_up_slot;
    task->first_step = route_begin;
    keep_idle(scheduler, task);
    return true;
}

static bool has_room(struct scheduler *scheduler) {
    return (scheduler->slots.free || scheduler->snapshot_count) && has_idle_task(scheduler);
}

/* No job takes more staging than it can use, or than its share, so a slow disk starves nobody. */
static bool is_within_share(const struct scheduler *scheduler, const struct job *job) {
    if (job->options.kind == JOB_SNAPSHOT)
        return job->in_flight < job->snapshot_depth;
    size_t most = CONTAINER_OF(job->waiting.first, struct batch, link)->plan->most_in_flight;
    if (most && job->in_flight >= most)
        return false;
    if (job->uploads && !upload_group_has_room(job->uploads, job->staged_bytes))
        return false;
    if (!job->in_flight || !scheduler->slots.free)
        return scheduler->slots.free != NULL;
    size_t usable = scheduler->settings.queue_depth + 2 * (size_t)scheduler->settings.threads;
    size_t block_bytes = scheduler->settings.block_bytes;
    size_t share = scheduler->slots.count * block_bytes / scheduler->busy_jobs;
    return job->in_flight < larger(usable, MOST_SMALL_REQUESTS) &&
           job->staged_bytes + block_bytes <= smaller(usable * block_bytes, share);
}

static bool has_more(const struct job *job) {
    return job->waiting.first && !job->future->stopping;
}

/* Puts the job in the queue that it belongs in now, if any, and says whether it did. */
static bool place_job(struct scheduler *scheduler, struct job *job) {
    if (job->is_queued || job->is_taken)
        return false;
    if (has_more(job)) {
        queue_push(&scheduler->jobs, &job->link);
        scheduler->queued_jobs++;
    } else if (job->is_closed && !job->in_flight) {
        queue_push(&scheduler->ending, &job->link);
    } else {
        return false;
    }
    return job->is_queued = true;
}

static struct job *take_job(struct queue *queue) {
    struct job *job = CONTAINER_OF(queue_pop(queue), struct job, link);
    job->is_queued = false;
    return job;
}

static struct batch *first_batch(const struct job *job) {
    return job->waiting.first ? CONTAINER_OF(job->waiting.first, struct batch, link) : NULL;
}

static void meet_first_batch(struct job *job) {
    job->first_is_open = job->waiting.first && batch_is_open(first_batch(job));
    job->next_poll = 0;
    job->poll_interval = FIRST_POLL_SECONDS;
}

static struct task *take_transfer(struct scheduler *scheduler, struct job *job) {
    struct task *task = CONTAINER_OF(scheduler->idle_tasks, struct task, link);
    scheduler->idle_tasks = task->link.next;
    task->job = job;
    task->plan = first_batch(job)->plan;
    task->step = route_begin;
    task->is_lost = task->is_summed = task->is_holding = false;
    task->wants_slot = task->is_helping = task->needs_whole_heap = false;
    task->fence = NULL;
    task->clean_up = task->release_side = NULL;
    task->share = NULL;
    task->way = (struct way){0};
    task->first_part = task;
    task->next_part = NULL;
    task->transfer.cast = (struct cast){0};
    if (!task->plan->next(task->plan, route_block_bytes(job, task->plan), &task->transfer)) {
        queue_push(&job->started, queue_pop(&job->waiting));
        meet_first_batch(job);
    }
    struct store_object *object = task->transfer.range.object; /* a snapshot has none */
    if (object && object->kind != STORE_CHUNKS) /* route_chunks checks those, by a request */
        job_note_object(job, object);
    return task;
}

/* Adds parts of the same plan, and returns the last. */
static struct task *coalesce(struct scheduler *scheduler, struct task *last) {
    struct job *job = last->job;
    struct task *first = last;
    for (size_t count = 1;; count++) {
        job->remote_bytes += last->transfer.range.length;
        if (count >= route_remote_parts(job, &last->transfer) || !job->waiting.first ||
            first_batch(job)->plan != last->plan || !has_idle_task(scheduler))
            break;
        last = last->next_part = take_transfer(scheduler, job);
    }
    last->first_part = first;
    return last;
}

static void take_slot(struct scheduler *scheduler, struct task *task) {
    const struct range_end *range = &task->transfer.range;
    task->slot_range = task->first_part == task
                           ? slots_take(&scheduler->slots, range->offset, task_slot_bytes(task))
                           : slots_take(&scheduler->slots, 0, scheduler->settings.block_bytes);
    task->job->staged_bytes += task->slot_range.nbytes;
    task->wants_slot = false;
}

static struct task *claim_task(struct scheduler *scheduler, struct job *job) {
    struct task *task = take_transfer(scheduler, job);
    scheduler->busy_jobs += !job->in_flight++;
    if (job->options.kind == JOB_SNAPSHOT) {
        task->step = route_snapshot;
        task->slot_range = (struct slot_range){0};
        return task;
    }
    if (task->plan->is_all_remote)
        task = coalesce(scheduler, task);
    take_slot(scheduler, task);
    return task;
}

static void retire(struct scheduler *scheduler, struct task *task) {
    struct job *job = task->job;
    for (struct task *part = task->first_part; part; part = part->next_part) {
        if (!task->is_lost && job->options.kind != JOB_SNAPSHOT)
            report_count(&job->future->report, part->way, task_bytes(part));
        keep_idle(scheduler, part);
    }
    give_slot_back(scheduler, task);
    scheduler->busy_jobs -= !--job->in_flight;
    place_job(scheduler, job);
}

void scheduler_run_blocking(const struct job *job, struct pool_work *work) {
    thread_pool_submit(job->scheduler->io.disk_threads, work);
}

static void run_blocking_step(struct pool_work *work) {
    struct job *job = CONTAINER_OF(work, struct job, work);
    struct scheduler *scheduler = job->scheduler;
    duct_error error;
    if (job->blocking_step(job->options.context, &error))
        future_fail(job->future, &error);
    pthread_mutex_lock(&scheduler->mutex);
    job->is_taken = false;
    if (place_job(scheduler, job))
        workers_wake(&scheduler->workers);
    pthread_mutex_unlock(&scheduler->mutex);
}

/* From here to run_worker, functions are entered and left with the lock, and drop it to work. */

/* `task` may be NULL. */
static void run_task(struct worker *worker, struct task *task, bool is_light) {
    struct scheduler *scheduler = worker->scheduler;
    struct queue done = {0};
    scheduler->workers.free_count -= !is_light;
    if (!is_light && scheduler->returned.first)
        wake_for(scheduler, true);
    pthread_mutex_unlock(&scheduler->mutex);
    workers_follow_gpu(&scheduler->workers, worker);
    /* A task that has a share of a GPU batch and no slot starts no copy, and its step is brief.
     * Waiting for this worker's copies after each such step would leave the link idle. */
    bool is_back_from_kernels = task && task->share && !task->slot_range.nbytes;
    enum task_state state = task ? task_advance(task) : TASK_WAITING;
    if (state == TASK_LONG) {
        copying_settle(&worker->copying, NULL, &done);
        state = task_advance(task);
    }
    if (!is_back_from_kernels)
        copying_settle(&worker->copying, state == TASK_COPYING ? task : NULL, &done);
    if (state == TASK_DONE)
        queue_push(&done, &task->link);
    pthread_mutex_lock(&scheduler->mutex);
    scheduler->workers.free_count += !is_light;
    for (struct link *link; (link = queue_pop(&done));)
        retire(scheduler, CONTAINER_OF(link, struct task, link));
}

static void start_blocking_step(struct scheduler *scheduler, struct job *job,
                                job_step **blocking_step) {
    job->is_taken = true;
    job->blocking_step = *blocking_step;
    job->work.run = run_blocking_step;
    *blocking_step = NULL;
    pthread_mutex_unlock(&scheduler->mutex);
    scheduler_run_blocking(job, &job->work);
    pthread_mutex_lock(&scheduler->mutex);
}

static void poll_job(struct scheduler *scheduler, struct job *job) {
    struct batch *batch = first_batch(job);
    job->is_taken = true;
    pthread_mutex_unlock(&scheduler->mutex);
    bool is_open = false;
    duct_error error;
    if (batch_poll(batch, &is_open, &error)) {
        error_prefix(&error, "%s", job->options.path);
        future_fail(job->future, &error);
    }
    pthread_mutex_lock(&scheduler->mutex);
    job->is_taken = false;
    job->first_is_open = is_open;
    job->next_poll = clock_now() + job->poll_interval;
    if (job->poll_interval < LONGEST_POLL_SECONDS)
        job->poll_interval *= 1.5;
    place_job(scheduler, job);
}

static bool end_a_job(struct scheduler *scheduler) {
    if (!scheduler->ending.first)
        return false;
    struct job *job = take_job(&scheduler->ending);
    if (job->options.after && !job->future->stopping) {
        start_blocking_step(scheduler, job, &job->options.after);
        return true;
    }
    if (job->clean_up) {
        start_blocking_step(scheduler, job, &job->clean_up);
        return true;
    }
    scheduler->was_warm = job->is_warm;
    if (job->is_brief)
        scheduler->last_brief_end = clock_now();
    scheduler->snapshot_count -= job->options.kind == JOB_SNAPSHOT;
    if (!--scheduler->job_count)
        pthread_cond_broadcast(&scheduler->is_empty);
    scheduler->workers.free_count--;
    /* Its callback may take a while. */
    if (scheduler->jobs.first || scheduler->ending.first || scheduler->returned.first)
        workers_wake(&scheduler->workers);
    pthread_mutex_unlock(&scheduler->mutex);
    if (job->has_joined_batches)
        gpu_batches_leave(scheduler->batches, job);
    job_finish(job, staging_pinned_bytes(scheduler->staging));
    pthread_mutex_lock(&scheduler->mutex);
    scheduler->workers.free_count++;
    return true;
}

static void start_task(struct worker *worker, struct job *job) {
    struct scheduler *scheduler = worker->scheduler;
    struct task *task = claim_task(scheduler, job);
    place_job(scheduler, job);
    bool is_light = job->is_queueing && task->transfer.range.length <= LIGHT_BYTES;
    if (scheduler->jobs.first)
        wake_for(scheduler,
                 CONTAINER_OF(scheduler->jobs.first, struct job, link) == job && is_light);
    /* Each wakes two, since a batch of patches takes little longer than waking all in turn. */
    if (scheduler->jobs.first && task->plan->chunk_bytes && scheduler->workers.idle)
        workers_wake(&scheduler->workers);
    run_task(worker, task, is_light);
}

/* A job that has nothing in flight waits for another, which may run on another engine. */
static bool has_transfer(struct job *job, double *next_look) {
    if (!job->options.own_route || job->options.own_route->has_transfer(job))
        return true;
    if (!job->in_flight)
        *next_look = fmin(*next_look, clock_now() + LONGEST_POLL_SECONDS);
    return false;
}

/* Does one step for the first job that has one. If none has, says when to look again. */
static bool serve_a_job(struct worker *worker, double *next_look) {
    struct scheduler *scheduler = worker->scheduler;
    for (size_t left = scheduler->queued_jobs; left && has_room(scheduler); left--) {
        struct job *job = take_job(&scheduler->jobs);
        scheduler->queued_jobs--;
        if (!has_more(job)) {
            place_job(scheduler, job);
        } else if (job->options.before) {
            start_blocking_step(scheduler, job, &job->options.before);
        } else if (job->first_is_open && is_within_share(scheduler, job) &&
                   has_transfer(job, next_look)) {
            start_task(worker, job);
        } else if (!job->first_is_open && job->next_poll <= clock_now()) {
            poll_job(scheduler, job);
        } else {
            if (!job->first_is_open && job->next_poll < *next_look)
                *next_look = job->next_poll;
            place_job(scheduler, job);
            continue;
        }
        return true;
    }
    return scheduler->ending.first != NULL; /* a job may have been cancelled meanwhile */
}

/* In a burst of small reads, the next is likely to come sooner than a sleeper could wake. */
static bool should_spin(const struct scheduler *scheduler) {
    return scheduler->is_in_burst && clock_now() - scheduler->last_brief_end < 2 * SPIN_SECONDS;
}

/* Tasks of GPU stages take no time here, and a batch may be waiting for one. So all go at once. */
static bool resume_a_task(struct worker *worker) {
    struct scheduler *scheduler = worker->scheduler;
    bool has_slot = scheduler->slotless.first && scheduler->slots.free;
    struct link *link = queue_pop(has_slot ? &scheduler->slotless : &scheduler->returned);
    struct task *task = link ? CONTAINER_OF(link, struct task, link) : NULL;
    if (has_slot)
        take_slot(scheduler, task);
    if (task)
        run_task(worker, task, is_light(task));
    while (scheduler->returned.first &&
           CONTAINER_OF(scheduler->returned.first, struct task, link)->share)
        run_task(worker, CONTAINER_OF(queue_pop(&scheduler->returned), struct task, link), false);
    return link != NULL;
}

static void *run_worker(void *argument) {
    struct worker *worker = argument;
    struct scheduler *scheduler = worker->scheduler;
    thread_mark_own();
    pthread_mutex_lock(&scheduler->mutex);
    while (!scheduler->stopping) {
        double next_look = INFINITY;
        if (end_a_job(scheduler))
            continue;
        /* One of each in turn. A disk may return all its blocks at once, and would stand idle if
         * they were all delivered before it was asked for more. */
        bool has_resumed = resume_a_task(worker);
        if (scheduler->ending.first || serve_a_job(worker, &next_look) || has_resumed)
            continue;
        if (worker->copying.count)
            run_task(worker, NULL, worker->copying.nbytes <= worker->copying.count * LIGHT_BYTES);
        else
            workers_sleep(&scheduler->workers, worker, &scheduler->mutex, should_spin(scheduler),
                          next_look);
    }
    pthread_mutex_unlock(&scheduler->mutex);
    return NULL;
}

duct_status scheduler_create(const duct_engine_options *settings, struct scheduler **result,
                             duct_error *error) {
    struct scheduler *scheduler =
        calloc(1, sizeof *scheduler + settings->threads * sizeof(struct worker));
    if (!scheduler)
        return fail_memory(error);
    scheduler->settings = *settings;
    size_t slot_count = smaller(settings->staging_bytes / settings->block_bytes, MOST_SLOTS);
    scheduler->staging = staging_create(slot_count, settings->block_bytes);
    scheduler->snapshots = slab_pool_create();
    scheduler->gds = gds_client_create(&scheduler->settings);
    scheduler->batches = gpu_batches_create(settings->gpu_scratch_bytes);
    scheduler->cpu_count = machine_cpus("");
    scheduler->workers = (struct workers){.scheduler = scheduler,
                                          .run = run_worker,
                                          .all = scheduler->each_worker,
                                          .most = settings->threads,
                                          .numa_node = -1};
    sched_getaffinity(0, sizeof(cpu_set_t), &scheduler->workers.granted_cpus);
    brief_mutex_init(&scheduler->mutex);
    pthread_cond_init(&scheduler->is_empty, NULL);
    /* With one task and one worker, every job can end whatever else runs out later. */
    pthread_mutex_lock(&scheduler->mutex);
    bool ready = io_queues_init(&scheduler->io, settings) && scheduler->staging &&
                 scheduler->snapshots && scheduler->gds && scheduler->batches &&
                 slots_init(&scheduler->slots, slot_count, settings->block_bytes) &&
                 has_room(scheduler) && workers_wake(&scheduler->workers);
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
    while (scheduler->workers.idle)
        workers_wake(&scheduler->workers);
    pthread_mutex_unlock(&scheduler->mutex);
    workers_join(&scheduler->workers);
    io_queues_destroy(&scheduler->io);
    for (struct link *link; (link = scheduler->idle_tasks);) {
        scheduler->idle_tasks = link->next;
        free(CONTAINER_OF(link, struct task, link));
    }
    gpu_batches_destroy(scheduler->batches);
    gds_client_destroy(scheduler->gds);
    slots_destroy(&scheduler->slots);
    staging_destroy(scheduler->staging);
    slab_pool_close(scheduler->snapshots);
    pthread_cond_destroy(&scheduler->is_empty);
    pthread_mutex_destroy(&scheduler->mutex);
    free(scheduler);
}

duct_status scheduler_start_job(struct scheduler *scheduler, const struct job_options *options,
                                struct job **result, duct_error *error) {
    unsigned reading_cpus = (unsigned)smaller(scheduler->cpu_count, scheduler->io.thread_count);
    struct job *job = job_create(options, &scheduler->settings, reading_cpus);
    if (!job)
        return fail_memory(error);
    job->scheduler = scheduler;
    job->snapshots = scheduler->snapshots;
    pthread_mutex_lock(&scheduler->mutex);
    scheduler->job_count++;
    scheduler->snapshot_count += options->kind == JOB_SNAPSHOT;
    job->is_warm = scheduler->was_warm;
    pthread_mutex_unlock(&scheduler->mutex);
    *result = job;
    return DUCT_OK;
}

void scheduler_add_batch(struct job *job, struct batch *batch) {
    struct scheduler *scheduler = job->scheduler;
    job->future->total_bytes += batch->plan->nbytes;
    job->transformed_bytes += batch->plan->transformed_bytes;
    job->chunk_bytes += batch->plan->chunk_bytes;
    pthread_mutex_lock(&scheduler->mutex);
    /* Jobs for GPUs on different nodes must not drag the workers to and fro. */
    if (scheduler->job_count == 1)
        scheduler->workers.numa_node = job->numa_node;
    job->spanned_bytes += batch->plan->spanned_bytes;
    job->is_brief = job->has_gpu && !job_is_write(job) && job->future->total_bytes <= BRIEF_BYTES;
    scheduler->is_in_burst = job->is_brief && job->is_warm &&
                             job->start_time - scheduler->last_brief_end < SPIN_SECONDS / 2;
    job->future->is_imminent = scheduler->is_in_burst;
    queue_push(&job->waiting, &batch->link);
    if (first_batch(job) == batch)
        meet_first_batch(job);
    place_job(scheduler, job);
    workers_wake(&scheduler->workers);
    pthread_mutex_unlock(&scheduler->mutex);
}

static void on_sent(void *context, const duct_error *failure) {
    struct job *job = context;
    struct scheduler *scheduler = job->scheduler;
    if (failure)
        future_fail(job->future, failure);
    pthread_mutex_lock(&scheduler->mutex);
    if (scheduler->jobs.first)
        workers_wake(&scheduler->workers);
    pthread_mutex_unlock(&scheduler->mutex);
}

void scheduler_add_uploads(struct job *job, struct upload_group *group, job_step *clean_up) {
    struct scheduler *scheduler = job->scheduler;
    *group = (struct upload_group){.queue = &scheduler->io.uploads,
                                   .stopping = &job->future->stopping,
                                   .on_sent = on_sent,
                                   .context = job};
    upload_group_init(group);
    pthread_mutex_lock(&scheduler->mutex);
    job->uploads = group;
    job->clean_up = clean_up;
    pthread_mutex_unlock(&scheduler->mutex);
}

void scheduler_close_job(struct job *job) {
    struct scheduler *scheduler = job->scheduler;
    pthread_mutex_lock(&scheduler->mutex);
    job->is_closed = true;
    if (place_job(scheduler, job))
        workers_wake(&scheduler->workers);
    pthread_mutex_unlock(&scheduler->mutex);
}
