#include "engine/gpu_batches.h"

#include "base/arithmetic.h"
#include "base/array.h"
#include "base/clock.h"
#include "base/error.h"
#include "base/thread.h"
#include "memory/cuda/scratch.h"

#include <math.h>
#include <stdlib.h>

enum {
    USUAL_BATCHES = 8, /* in the budget */
    /* While fewer than this run, a batch starts as soon as it can, and not only when it is full. */
    EAGER_BATCHES = 2,
    MOST_SHARES = 128,
};
/* Heaps get this much more than the latest batches have needed. */
#define HEAP_MARGIN 1.25
#define LEAST_HEAP_FRACTION (1.0 / 64)
/* Enough for most data. Chunks that run out are decoded again, with all that they may need. */
#define FIRST_HEAP_FRACTION 0.4

struct gpu_batch {
    struct link link;
    struct pool_work work; /* that creates it or runs it */
    struct gpu *gpu;
    struct gpu_scratch *scratch;
    size_t capacity;
    struct channel *creator;
    struct queue replaced; /* idle batches that were too small, to be freed first */

    size_t data_bytes, used_bytes; /* the data lies first, and all the rest is the heap */
    uint64_t heap_bound;
    size_t share_count, pending_count;
    struct queue shares; /* that are no longer pending */
};

/* One CUDA context's batches. */
struct gpu {
    struct gpu *next;
    struct gpu_batches *all;
    void *context;
    const struct job **jobs;
    size_t job_count, job_capacity;

    uint64_t held_bytes, limit; /* the budget, or less once the GPU has refused memory */
    duct_error unavailable;
    struct queue waiting; /* shares */
    size_t waiting_count;
    struct gpu_batch *open;
    struct queue idle;
    size_t running_count;
    uint64_t running_bytes;
    bool is_creating;
};

struct gpu_batches {
    uint64_t budget;
    struct thread_pool *threads;
    pthread_mutex_t mutex; /* for the rest, and all that it leads to */
    pthread_cond_t has_created;
    struct gpu *gpus;
    bool has_kernels_loaded;
    double heap_fraction; /* of the bound, that chunks are expected to need */
};

/* What is done once the lock is dropped. */
struct due {
    struct queue work, shares;
};

struct gpu_batches *gpu_batches_create(uint64_t budget) {
    struct gpu_batches *batches = calloc(1, sizeof *batches);
    if (!batches || !(batches->threads = thread_pool_create("duct-kernels", 4 * USUAL_BATCHES))) {
        free(batches);
        return NULL;
    }
    batches->budget = round_down(budget, GPU_SCRATCH_GRAIN);
    batches->heap_fraction = FIRST_HEAP_FRACTION;
    brief_mutex_init(&batches->mutex);
    pthread_cond_init(&batches->has_created, NULL);
    return batches;
}

void gpu_batches_destroy(struct gpu_batches *batches) {
    if (!batches)
        return;
    thread_pool_destroy(batches->threads);
    pthread_cond_destroy(&batches->has_created);
    pthread_mutex_destroy(&batches->mutex);
    free(batches);
}

static void free_batches(struct queue *queue) {
    for (struct link *link; (link = queue_pop(queue));) {
        struct gpu_batch *batch = CONTAINER_OF(link, struct gpu_batch, link);
        gpu_scratch_destroy(batch->scratch);
        free(batch);
    }
}

/* A task that has been returned may end its job, and with that the GPU's record. */
static void return_tasks(struct queue *shares) {
    for (struct link *link; (link = queue_pop(shares));) {
        struct task *task = CONTAINER_OF(link, struct gpu_share, link)->task;
        task->on_return(task);
    }
}

static void unlock_and_do(struct gpu_batches *batches, struct due *due) {
    pthread_mutex_unlock(&batches->mutex);
    for (struct link *link; (link = queue_pop(&due->work));)
        thread_pool_submit(batches->threads, CONTAINER_OF(link, struct pool_work, link));
    return_tasks(&due->shares);
}

/* From here to `serve`, functions need the lock. */

static struct gpu **link_to(struct gpu_batches *batches, const struct task *task) {
    struct gpu **link = &batches->gpus;
    while (*link && (*link)->context != task->transfer.memory.channel->place.context)
        link = &(*link)->next;
    return link;
}

static size_t place_of(const struct gpu *gpu, const struct job *job) {
    size_t index = 0;
    while (index < gpu->job_count && gpu->jobs[index] != job)
        index++;
    return index;
}

/* NULL when out of memory. */
static struct gpu *join(struct gpu_batches *batches, const struct task *task) {
    struct gpu **link = link_to(batches, task), *gpu = *link;
    if (!gpu && (gpu = *link = malloc(sizeof *gpu)))
        *gpu = (struct gpu){.all = batches,
                            .context = task->transfer.memory.channel->place.context,
                            .limit = batches->budget};
    if (!gpu || place_of(gpu, task->job) < gpu->job_count)
        return gpu;
    if (!array_reserve(&gpu->jobs, &gpu->job_capacity, gpu->job_count + 1, sizeof(struct job *)))
        return NULL;
    gpu->jobs[gpu->job_count++] = task->job;
    return gpu;
}

static size_t bytes_without_heap(const struct gpu_share *share) {
    const struct gpu_work *work = &share->work;
    return share->data_bytes +
           gpu_work_list_bytes(work->sum_count, work->chunk_count, work->move_count);
}

static size_t bytes_needed(const struct gpu *gpu, const struct gpu_share *share) {
    double fraction = share->task->needs_whole_heap ? 1 : gpu->all->heap_fraction;
    size_t heap = round_up((uint64_t)((double)share->heap_bound * fraction), GPU_SHARE_GRAIN);
    return smaller(bytes_without_heap(share) + heap, gpu->limit);
}

static void make_idle(struct gpu_batch *batch) {
    batch->data_bytes = batch->used_bytes = batch->heap_bound = batch->share_count = 0;
    batch->shares = (struct queue){0};
    queue_push(&batch->gpu->idle, &batch->link);
}

static void run_batch(struct pool_work *work);
static void create_batch(struct pool_work *work);

static void start_if_complete(struct gpu_batch *batch, struct due *due) {
    if (batch->pending_count || batch == batch->gpu->open)
        return;
    if (!batch->shares.first) {
        make_idle(batch);
        return;
    }
    batch->gpu->running_count++;
    batch->gpu->running_bytes += batch->capacity;
    batch->work.run = run_batch;
    queue_push(&due->work, &batch->work.link);
}

static void close_open(struct gpu *gpu, struct due *due) {
    struct gpu_batch *batch = gpu->open;
    gpu->open = NULL;
    if (batch)
        start_if_complete(batch, due);
}

static struct gpu_batch *take_idle(struct gpu *gpu, size_t nbytes) {
    struct gpu_batch *found = NULL;
    struct queue rest = {0};
    for (struct link *link; (link = queue_pop(&gpu->idle));) {
        struct gpu_batch *batch = CONTAINER_OF(link, struct gpu_batch, link);
        if (!found && batch->capacity >= nbytes)
            found = batch;
        else
            queue_push(&rest, link);
    }
    gpu->idle = rest;
    return found;
}

static void start_creating(struct gpu *gpu, const struct gpu_share *share, size_t nbytes,
                           struct due *due) {
    uint64_t room = gpu->limit - gpu->held_bytes, idle_bytes = 0;
    for (const struct link *link = gpu->idle.first; link; link = link->next)
        idle_bytes += CONTAINER_OF(link, struct gpu_batch, link)->capacity;
    if (gpu->is_creating || room + idle_bytes < nbytes)
        return;
    struct gpu_batch *batch = calloc(1, sizeof *batch);
    if (!batch) {
        gpu->limit = 0;
        return;
    }
    if (room < nbytes) {
        batch->replaced = gpu->idle;
        gpu->idle = (struct queue){0};
        gpu->held_bytes -= idle_bytes;
        room += idle_bytes;
    }
    batch->gpu = gpu;
    batch->creator = share->task->transfer.memory.channel;
    bool only_sums = !share->data_bytes;
    batch->capacity =
        smaller(round_up(larger(only_sums ? 0 : gpu->all->budget / USUAL_BATCHES, nbytes),
                         GPU_SCRATCH_GRAIN),
                room);
    batch->work.run = create_batch;
    gpu->held_bytes += batch->capacity;
    gpu->is_creating = true;
    queue_push(&due->work, &batch->work.link);
}

/* Gives the share a place, or finds that it can have none. False if it has to wait. */
static bool answer(struct gpu *gpu, struct gpu_share *share, struct due *due) {
    if (gpu->unavailable.status || bytes_without_heap(share) > gpu->limit) {
        share->task->way.side = gpu->unavailable.status ? SIDE_HOST_UNAVAILABLE : SIDE_HOST_NO_ROOM;
        if (gpu->unavailable.status)
            share->refusal = gpu->unavailable;
        else
            error_set(&share->refusal, DUCT_ERROR_MEMORY, 0,
                      "%zu KiB of scratch memory are needed at once, which is more than %s",
                      bytes_without_heap(share) >> 10,
                      gpu->limit < gpu->all->budget ? "the GPU has free" : "gpu_scratch_bytes");
        return true;
    }
    size_t nbytes = bytes_needed(gpu, share);
    struct gpu_batch *batch = gpu->open;
    if (!batch || batch->used_bytes + nbytes > batch->capacity ||
        batch->share_count == MOST_SHARES) {
        close_open(gpu, due);
        batch = gpu->open = take_idle(gpu, nbytes);
    }
    if (!batch) {
        start_creating(gpu, share, nbytes, due);
        return !gpu->limit && answer(gpu, share, due);
    }
    share->batch = batch;
    share->data = gpu_scratch_data(batch->scratch) + batch->data_bytes;
    batch->data_bytes += share->data_bytes;
    batch->used_bytes += nbytes;
    batch->heap_bound += share->heap_bound;
    batch->share_count++;
    batch->pending_count++;
    return true;
}

static void serve(struct gpu *gpu, struct due *due) {
    while (gpu->waiting.first) {
        struct gpu_share *share = CONTAINER_OF(gpu->waiting.first, struct gpu_share, link);
        if (!answer(gpu, share, due))
            break;
        gpu->waiting_count--;
        queue_push(&due->shares, queue_pop(&gpu->waiting));
    }
    if (gpu->open && !gpu->open->pending_count && gpu->running_count < EAGER_BATCHES)
        close_open(gpu, due);
}

static void create_batch(struct pool_work *work) {
    struct gpu_batch *batch = CONTAINER_OF(work, struct gpu_batch, work);
    struct gpu *gpu = batch->gpu;
    struct gpu_batches *batches = gpu->all;
    duct_error error;
    free_batches(&batch->replaced);
    duct_status status =
        gpu_scratch_create(batch->creator, batch->capacity, &batch->scratch, &error);
    struct due due = {0};
    pthread_mutex_lock(&batches->mutex);
    if (status) {
        gpu->limit = gpu->held_bytes -= batch->capacity;
        if (status != DUCT_ERROR_MEMORY)
            gpu->unavailable = error;
        free(batch);
    } else {
        batches->has_kernels_loaded = true;
        make_idle(batch);
    }
    gpu->is_creating = false;
    pthread_cond_broadcast(&batches->has_created);
    serve(gpu, &due);
    unlock_and_do(batches, &due);
}

/* The estimate rises at once and falls by halves. */
static void learn_heap_need(struct gpu_batches *batches, uint64_t demand, uint64_t bound) {
    double fraction = HEAP_MARGIN * (double)demand / (double)bound;
    batches->heap_fraction =
        fmin(fmax(fmax(fraction, batches->heap_fraction / 2), LEAST_HEAP_FRACTION), 1);
}

static void run_batch(struct pool_work *work) {
    struct gpu_batch *batch = CONTAINER_OF(work, struct gpu_batch, work);
    struct gpu *gpu = batch->gpu;
    struct queue shares = batch->shares;
    for (struct link *link = shares.first; link; link = link->next)
        task_hold(CONTAINER_OF(link, struct gpu_share, link)->task);
    struct gpu_progress progress = {0};
    duct_error error;
    duct_status status = gpu_shares_run(
        &shares, batch->scratch,
        (struct gpu_work){.progress = &progress,
                          .heap = gpu_scratch_data(batch->scratch) + batch->data_bytes,
                          .heap_bytes = batch->capacity - batch->data_bytes},
        &error);
    for (struct link *link = shares.first; link; link = link->next) {
        struct task *task = CONTAINER_OF(link, struct gpu_share, link)->task;
        if (status) {
            duct_error own = error;
            task_fail_naming_file(task, &own);
        }
        task_drop_hold(task);
    }
    struct due due = {0};
    pthread_mutex_lock(&gpu->all->mutex);
    if (batch->heap_bound)
        learn_heap_need(gpu->all, progress.heap_demand, batch->heap_bound);
    gpu->running_count--;
    gpu->running_bytes -= batch->capacity;
    make_idle(batch);
    serve(gpu, &due);
    unlock_and_do(gpu->all, &due);
    return_tasks(&shares);
}

struct gpu_state gpu_batches_look(const struct task *task) {
    struct gpu_batches *batches = task->batches;
    pthread_mutex_lock(&batches->mutex);
    const struct gpu *gpu = *link_to(batches, task);
    struct gpu_state state = {batches->has_kernels_loaded, gpu && gpu->held_bytes,
                              gpu ? gpu->waiting_count : 0, 0};
    if (state.waiting_count && 2 * gpu->running_bytes > gpu->limit)
        state.longest_wait =
            clock_now() - CONTAINER_OF(gpu->waiting.first, struct gpu_share, link)->since;
    pthread_mutex_unlock(&batches->mutex);
    return state;
}

static enum task_state take_answer(struct task *task) {
    if (task->share->refusal.status)
        task_explain_side(task, task->way.side, "%s", task->share->refusal.message);
    if (!task->share->batch)
        gpu_batches_withdraw(task);
    return task->after_reserving(task);
}

enum task_state gpu_batches_reserve(struct task *task, task_step *then) {
    struct gpu_batches *batches = task->batches;
    struct gpu_share *share = task->share;
    share->data_bytes = round_up(share->data_bytes, GPU_SHARE_GRAIN);
    task->after_reserving = then;
    task->job->has_joined_batches = true;
    struct due due = {0};
    pthread_mutex_lock(&batches->mutex);
    struct gpu *gpu = join(batches, task);
    if (!gpu)
        task->way.side = SIDE_HOST_NO_ROOM;
    bool is_answered = !gpu || (!gpu->waiting.first && answer(gpu, share, &due));
    if (!is_answered) {
        task->step = take_answer;
        task_drop_hold(task);
        gpu->waiting_count++;
        share->since = clock_now();
        queue_push(&gpu->waiting, &share->link);
    }
    unlock_and_do(batches, &due);
    return is_answered ? take_answer(task) : TASK_WAITING;
}

/* The batch no longer waits for this share. */
static void settle(struct gpu_share *share, bool is_ready) {
    struct gpu_batch *batch = share->batch;
    struct gpu_batches *batches = batch->gpu->all;
    struct due due = {0};
    share->batch = NULL;
    pthread_mutex_lock(&batches->mutex);
    if (is_ready)
        queue_push(&batch->shares, &share->link);
    batch->pending_count--;
    start_if_complete(batch, &due);
    serve(batch->gpu, &due);
    unlock_and_do(batches, &due);
}

enum task_state gpu_batches_run(struct task *task, task_step *then) {
    task->step = then;
    task_drop_hold(task);
    task->give_up_slot(task);
    settle(task->share, true);
    return TASK_WAITING;
}

void gpu_batches_withdraw(struct task *task) {
    if (task->share && task->share->batch)
        settle(task->share, false);
    free(task->share);
    task->share = NULL;
}

/* A batch that is being created may be using the job's channel. */
static void remove_job(struct gpu_batches *batches, const struct job *job) {
    for (struct gpu *gpu = batches->gpus; gpu; gpu = gpu->next) {
        if (place_of(gpu, job) == gpu->job_count)
            continue;
        while (gpu->is_creating)
            pthread_cond_wait(&batches->has_created, &batches->mutex);
        size_t place = place_of(gpu, job);
        gpu->jobs[place] = gpu->jobs[--gpu->job_count];
    }
}

void gpu_batches_leave(struct gpu_batches *batches, const struct job *job) {
    struct queue unused = {0};
    pthread_mutex_lock(&batches->mutex);
    remove_job(batches, job);
    for (struct gpu **link = &batches->gpus, *gpu; (gpu = *link);) {
        if (gpu->job_count) {
            link = &gpu->next;
            continue;
        }
        while (gpu->idle.first)
            queue_push(&unused, queue_pop(&gpu->idle));
        *link = gpu->next;
        free(gpu->jobs);
        free(gpu);
    }
    pthread_mutex_unlock(&batches->mutex);
    free_batches(&unused);
}
