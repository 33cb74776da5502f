#include "engine/route_snapshot.h"

#include "base/array.h"
#include "base/error.h"
#include "engine/gpu_batches.h"
#include "engine/route.h"
#include "engine/side.h"
#include "memory/locate.h"

/* A worker waits for its transfer, so this bounds how long other jobs go without that worker. It is
 * about 5 ms on the link. */
#define LINK_TRANSFER_BYTES (256 * MIB)
/* Enough to keep a GPU's link busy while a worker wakes up and sends its next transfer. */
enum { DEPTH_PER_GPU = 3 };
/* While the program runs on, its own copies to the host wait behind ours. So a GPU has only one of
 * this size in flight. */
#define PACED_TRANSFER_BYTES (16 * MIB)
/* A kernel counts in 32 bits. */
#define MOST_SUMMED_BYTES GIB

/* Neighbouring copies that make one transfer. */
struct run {
    size_t first, count;
    size_t ordinal; /* among the runs of its channel */
};

struct snapshot_plan {
    struct plan base;
    struct snapshot_copy *copies;
    size_t count, capacity;
    struct run *runs;
    size_t run_count, next_run;
};

static bool is_from_host(const struct snapshot_copy *copy) {
    return copy->channel->place.memory->is_addressable;
}

static bool is_paced(const struct snapshot_copy *copy) {
    return copy->to && copy->deferral && !copy->deferral->is_unsummed;
}

static duct_status fail_changed(const struct deferral *deferral, const char *how,
                                duct_error *error) {
    return FAIL(error, DUCT_ERROR_CHANGED,
                "tensor '%.400s' %s before it was copied, so nothing was saved", deferral->label,
                how);
}

duct_status deferral_check(const struct deferral *deferral, uint32_t crc, duct_error *error) {
    return deferral->is_unsummed || deferral->at_call.value == crc
               ? DUCT_OK
               : fail_changed(deferral, "changed", error);
}

/* ---- The plan ---- */

static bool next_transfer(struct plan *base, size_t block_bytes, struct transfer *transfer) {
    (void)block_bytes;
    struct snapshot_plan *plan = (struct snapshot_plan *)base;
    const struct run *run = &plan->runs[plan->next_run++];
    struct snapshot_copy *copies = &plan->copies[run->first];
    transfer->range = (struct range_end){0};
    transfer->memory.channel = copies->channel;
    transfer->memory.count = run->count;
    for (size_t index = 0; index < run->count; index++)
        transfer->memory.pieces[index] =
            (struct piece){.row_bytes = copies[index].nbytes, .rows = 1, .owner = &copies[index]};
    return plan->next_run < plan->run_count;
}

static void ignore_arrival(struct plan *plan, const struct transfer *transfer) {
    (void)plan, (void)transfer;
}

static void destroy_plan(struct plan *base) {
    struct snapshot_plan *plan = (struct snapshot_plan *)base;
    free(plan->copies);
    free(plan->runs);
    free(plan);
}

struct plan *snapshot_plan_create(void) {
    struct snapshot_plan *plan = calloc(1, sizeof *plan);
    if (plan)
        plan->base = (struct plan){
            .next = next_transfer, .arrived = ignore_arrival, .destroy = destroy_plan};
    return (struct plan *)plan;
}

/* A large copy to the host is cut, so that several workers can share it. */
duct_status snapshot_plan_add(struct plan *base, struct snapshot_copy copy, duct_error *error) {
    struct snapshot_plan *plan = (struct snapshot_plan *)base;
    for (uint64_t left = copy.nbytes; left; left -= copy.nbytes) {
        if (!array_reserve(&plan->copies, &plan->capacity, plan->count + 1, sizeof copy))
            return fail_memory(error);
        copy.nbytes = smaller(left, !copy.to          ? MOST_SUMMED_BYTES
                                    : is_paced(&copy) ? PACED_TRANSFER_BYTES
                                    : copy.slab       ? SLAB_BYTES
                                                      : left);
        copy.bytes_after = left - copy.nbytes;
        plan->copies[plan->count++] = copy;
        base->nbytes += copy.nbytes;
        copy.data = copy.data ? copy.data + copy.nbytes : NULL;
        copy.position += copy.nbytes;
        copy.to = copy.to ? copy.to + copy.nbytes : NULL;
    }
    return DUCT_OK;
}

/* Copies may share a transfer if this gives 0. */
static int compare_kinds(const struct snapshot_copy *first, const struct snapshot_copy *second) {
    int order = compare_numbers(first->channel->serial, second->channel->serial);
    order = order ? order : compare_numbers(!first->object, !second->object);
    return order ? order : compare_numbers(!first->to, !second->to);
}

static int compare_copies(const void *left, const void *right) {
    const struct snapshot_copy *first = left, *second = right;
    int order = compare_kinds(first, second);
    return order ? order : compare_numbers((uintptr_t)first->to, (uintptr_t)second->to);
}

static int compare_runs(const void *left, const void *right) {
    const struct run *first = left, *second = right;
    int order = compare_numbers(first->ordinal, second->ordinal);
    return order ? order : compare_numbers(first->first, second->first);
}

/* Copying host memory and pinning a new slab take a CPU, so all the workers should share them. */
static bool needs_cpu(const struct snapshot_copy *copy) {
    return is_from_host(copy) || (copy->slab && !copy->slab->is_touched);
}

/* Takes copies from `run->first` on. Returns whether any of them needs a CPU. */
static bool fill_run(const struct snapshot_plan *plan, struct run *run) {
    const struct snapshot_copy *first = &plan->copies[run->first],
                               *end = plan->copies + plan->count;
    bool has_cpu_work = false;
    uint64_t nbytes = 0; /* copies within a GPU are too fast to count */
    for (const struct snapshot_copy *copy = first;
         copy < end && run->count < MOST_PIECES && !compare_kinds(first, copy); copy++) {
        bool is_for_cpu = has_cpu_work || needs_cpu(copy);
        nbytes += copy->slab ? copy->nbytes : 0;
        uint64_t most = is_for_cpu       ? SLAB_BYTES
                        : is_paced(copy) ? PACED_TRANSFER_BYTES
                                         : LINK_TRANSFER_BYTES;
        if (copy > first && (nbytes > most || copy->object))
            break;
        has_cpu_work = is_for_cpu;
        run->count++;
    }
    return has_cpu_work;
}

/* The channels take turns, so that several GPUs copy at once. */
duct_status snapshot_plan_seal(struct plan *base, struct job *job, duct_error *error) {
    struct snapshot_plan *plan = (struct snapshot_plan *)base;
    if (!plan->count)
        return DUCT_OK;
    if (!(plan->runs = calloc(plan->count, sizeof *plan->runs)))
        return fail_memory(error);
    qsort(plan->copies, plan->count, sizeof *plan->copies, compare_copies);
    for (size_t first = 0, ordinal = 0; first < plan->count; ordinal++) {
        const struct snapshot_copy *copy = &plan->copies[first];
        if (!first || copy->channel != copy[-1].channel) {
            ordinal = 0;
            job->snapshot_depth += is_from_host(copy) ? 0 : is_paced(copy) ? 1 : DEPTH_PER_GPU;
        }
        struct run *run = &plan->runs[plan->run_count++];
        *run = (struct run){.first = first, .ordinal = ordinal};
        job->snapshot_depth += fill_run(plan, run);
        first += run->count;
    }
    qsort(plan->runs, plan->run_count, sizeof *plan->runs, compare_runs);
    job->future->report.summary.snapshot_bytes = base->nbytes;
    return DUCT_OK;
}

/* ---- The route ---- */

/* Returns whether the destination is pinned, or needs no pinning. */
static bool pin(struct job *job, const struct snapshot_copy *copy) {
    duct_error error;
    error.status = DUCT_OK;
    bool is_pinned = !copy->slab || !copy->pinner || slab_pin(copy->slab, copy->pinner, &error);
    if (error.status)
        job_warn_of_pinning(job, &error);
    return is_pinned;
}

/* Not on a worker: a view may wait for memory that other jobs hold. */
static void read_object(struct task *task) {
    const struct snapshot_copy *copy = task->transfer.memory.pieces[0].owner;
    duct_error error;
    pin(task->job, copy);
    if (store_read(copy->object, copy->position, copy->to, copy->nbytes, &error))
        task_fail(task, &error);
}

/* It waits here. A worker that collected several of these transfers would finish them together, and
 * the link would stand idle until it had sent the next. */
static duct_status copy_all(const struct task *task, duct_error *error) {
    const struct memory_end *source = &task->transfer.memory;
    const struct memory *memory = source->channel->place.memory;
    struct copy copies[MOST_PIECES];
    bool is_pinned = true;
    for (size_t index = 0; index < source->count; index++) {
        const struct snapshot_copy *copy = source->pieces[index].owner;
        copies[index] = (struct copy){.to = copy->to,
                                      .from = copy->data,
                                      .length = copy->nbytes,
                                      .may_be_freed = is_paced(copy)};
        is_pinned &= pin(task->job, copy);
    }
    struct fence *fence = NULL;
    duct_status status =
        memory->send(source->channel, copies, source->count, is_pinned, &fence, error);
    if (status || !fence)
        return status;
    status = memory->wait(fence, false, error);
    memory->release(fence);
    return status;
}

/* Replaces the driver's error if a deferred source has been freed. */
static void explain(const struct task *task, duct_error *error) {
    const struct memory_end *source = &task->transfer.memory;
    for (size_t index = 0; index < source->count; index++) {
        const struct snapshot_copy *copy = source->pieces[index].owner;
        struct location location;
        if (is_paced(copy) && !memory_locate(DUCT_MEMORY_AUTO, copy->data, NULL, &location, NULL) &&
            location.place.memory->is_addressable)
            fail_changed(copy->deferral, "was freed", error);
    }
}

static enum task_state take_sums(struct task *task) {
    const struct memory_end *source = &task->transfer.memory;
    for (size_t index = 0; index < source->count; index++) {
        const struct snapshot_copy *copy = source->pieces[index].owner;
        if (task->share)
            checksum_add(&copy->deferral->at_call, task->share->work.sums[index].value,
                         copy->bytes_after);
        else
            copy->deferral->is_unsummed = true;
    }
    return TASK_DONE;
}

static enum task_state run_sums(struct task *task) {
    const struct memory_end *source = &task->transfer.memory;
    for (size_t index = 0; task->share && index < source->count; index++) {
        const struct snapshot_copy *copy = source->pieces[index].owner;
        task->share->work.sums[index] = (struct gpu_sum){
            .data = copy->data, .length = (uint32_t)copy->nbytes, .kind = GPU_CRC32};
    }
    return task->share ? gpu_batches_run(task, take_sums) : take_sums(task);
}

static enum task_state sum_all(struct task *task) {
    bool has_share =
        side_choose(task, &(struct side_question){.has_kernels = true, .needs_gpu = true}) &&
        gpu_share_create(task, task->transfer.memory.count, 0, 0);
    return has_share ? gpu_batches_reserve(task, run_sums) : take_sums(task);
}

enum task_state route_snapshot(struct task *task) {
    const struct snapshot_copy *first = task->transfer.memory.pieces[0].owner;
    if (!first->to)
        return sum_all(task);
    if (first->object)
        return task_wait_for_disk(task, read_object);
    duct_error error;
    if (!copy_all(task, &error))
        return TASK_DONE;
    explain(task, &error);
    return task_fail_naming_file(task, &error);
}
