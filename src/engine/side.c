#include "engine/side.h"

#include "engine/gpu_batches.h"
#include "engine/io_queues.h"
#include "memory/cuda/scratch.h"
#include "transform/mask_scale.h"

#include <inttypes.h>
#include <math.h>

/* A model of the machine, in seconds per byte. It only has to tell clear gains from the rest. */
#define COPY_SECONDS (1 / 5e9)  /* of one CPU, out of the page cache */
#define LINK_SECONDS (1 / 50e9) /* PCIe 5; a slower link only adds to the gain from fewer bytes */
/* Assumed where the GPU's side sends more: PCIe 3, or for a recent GPU half of PCIe 5. */
#define SLOW_LINK_SECONDS (1 / 12e9)
#define RECENT_SLOW_LINK_SECONDS (1 / 25e9)
#define SERVER_SECONDS (1 / 2e9)
#define CAST_SECONDS (1 / 14e9)
#define MASK_SCALE_SECONDS (1 / 1.5e9) /* per element */
/* Making and freeing scratch memory, and the first loading of the kernels. */
#define JOB_SECONDS 1e-3
#define LOADING_SECONDS 30e-3
/* Launching a batch and hearing of its end, for a job that finds another's scratch memory. */
#define BATCH_SECONDS 0.5e-3
/* For less, handing a task to a batch costs more than its stages. */
#define LEAST_TASK_BYTES (128 * KIB)
#define LEAST_TASK_SECONDS 80e-6 /* of the host's, where it decodes more than it delivers */
/* In units of what the host would take for a task. */
#define LONG_WAITS 2.0
#define STALLED_WAITS 6.0
/* So many wait for the kernels to be loaded. */
enum { FIRST_TASKS = 8 };

double side_cast_seconds(struct cast cast) {
    struct mask_scale step;
    if (cast_find_mask_scale(cast, &step))
        return MASK_SCALE_SECONDS / (double)duct_dtype_size(cast.from);
    return cast.to ? CAST_SECONDS : 0;
}

static double seconds_saved(const struct task *task, const struct side_question *question) {
    double cpus = task->job->settings->threads;
    double slow_link =
        task->transfer.memory.channel->has_pcie_5 ? RECENT_SLOW_LINK_SECONDS : SLOW_LINK_SECONDS;
    double link = question->gpu_crossing > question->host_crossing ? slow_link : LINK_SECONDS;
    double fetch = fmax(COPY_SECONDS * question->gpu_crossing / cpus,
                        task->transfer.range.object->is_from_server ? SERVER_SECONDS : 0);
    double on_host = fmax(fmax(fetch, link * question->host_crossing),
                          (COPY_SECONDS * question->gpu_crossing + question->host_seconds) / cpus);
    return on_host - fmax(fetch, link * question->gpu_crossing);
}

/* Scratch memory must not take what the caller is about to allocate for the job's later tensors. */
static enum side side_by_free_memory(const struct task *task,
                                     const struct side_question *question) {
    const struct job *job = task->job;
    uint64_t all = job->options.stored_bytes, known = job->future->total_bytes;
    uint64_t later = job->is_closed || all < known ? 0 : (all - known) * question->growth;
    size_t free_bytes = 0;
    duct_error error;
    uint64_t needed = later + 2 * job->settings->gpu_scratch_bytes;
    if (!gpu_free_bytes(task->transfer.memory.channel, &free_bytes, &error) && free_bytes >= needed)
        return SIDE_GPU;
    return task_explain_side(task, SIDE_HOST_NO_ROOM,
                             "the GPU has %zu MiB free, but twice gpu_scratch_bytes and the job's "
                             "later tensors take %" PRIu64,
                             free_bytes >> 20, needed >> 20);
}

/* Small jobs that would each have gained a little add up to the loading of the kernels. */
static enum side begin_if_worthwhile(struct task *task, const struct side_question *question,
                                     struct gpu_state state, double saving) {
    struct job *job = task->job;
    double left = 1 - (double)job->future->done_bytes / (double)job->future->total_bytes;
    /* Tasks take very different parts of their chunks, so those are the measure of the work. */
    double tasks = question->decoded_bytes
                       ? (double)job->chunk_bytes / (double)question->decoded_bytes
                       : (double)job->transformed_bytes / (double)task_bytes(task);
    double gain = saving * (double)task_bytes(task) * tasks * left -
                  (state.has_scratch ? BATCH_SECONDS : JOB_SECONDS) - question->latency;
    if (gain <= 0)
        return SIDE_HOST_CHOSEN;
    uint64_t missed = atomic_fetch_add(&task->io->missed_nanoseconds,
                                       (uint64_t)(saving * (double)task_bytes(task) * 1e9));
    if (!state.has_kernels_loaded && gain + (double)missed / 1e9 < LOADING_SECONDS)
        return SIDE_HOST_CHOSEN;
    if (!state.has_scratch && side_by_free_memory(task, question) != SIDE_GPU)
        return SIDE_HOST_NO_ROOM;
    job->has_chosen_gpu = true;
    return SIDE_GPU;
}

/* Workers decode too while the kernels are being loaded, or if tasks wait longer for the GPU than
 * the host would take. Unless they wait far longer, half the workers keep the GPU supplied. */
static bool should_help(struct task *task, const struct side_question *question,
                        struct gpu_state state) {
    double host_seconds = question->host_seconds * (double)task_bytes(task);
    bool is_stalled = state.has_kernels_loaded
                          ? state.longest_wait > STALLED_WAITS * host_seconds + JOB_SECONDS
                          : state.waiting_count >= FIRST_TASKS;
    if (!is_stalled && state.longest_wait < LONG_WAITS * host_seconds + JOB_SECONDS)
        return false;
    task->is_helping = 2 * ++task->io->helping_tasks <= task->job->settings->threads || is_stalled;
    task->io->helping_tasks -= !task->is_helping;
    return task->is_helping;
}

static enum side weigh(struct task *task, const struct side_question *question) {
    double saving = seconds_saved(task, question);
    bool is_small = task_bytes(task) < LEAST_TASK_BYTES &&
                    question->host_seconds * (double)task_bytes(task) < LEAST_TASK_SECONDS;
    if (question->suits_host || saving <= 0 || is_small)
        return SIDE_HOST_CHOSEN;
    if (question->scratch_bytes > task->job->settings->gpu_scratch_bytes / 4)
        return task_explain_side(
            task, SIDE_HOST_NO_ROOM,
            "%s: gpu_scratch_bytes cannot hold four of its chunks with their work space",
            task->transfer.range.object->path);
    struct gpu_state state = gpu_batches_look(task);
    if (!task->job->has_chosen_gpu)
        return begin_if_worthwhile(task, question, state, saving);
    return should_help(task, question, state) ? SIDE_HOST_CHOSEN : SIDE_GPU;
}

static enum side find_side(struct task *task, const struct side_question *question) {
    duct_decode_on wanted = task->job->settings->decode_on;
    if (task_is_on_host(task))
        return SIDE_HOST_MEMORY;
    if (wanted == DUCT_DECODE_HOST)
        return SIDE_HOST_FORCED;
    if (!question->has_kernels)
        return task_explain_side(
            task, SIDE_HOST_NO_KERNEL, "%s: no kernel takes %s", task->transfer.range.object->path,
            question->lack ? question->lack : "this layout, or a coalesced request");
    return wanted == DUCT_DECODE_GPU || question->needs_gpu || task->needs_whole_heap
               ? SIDE_GPU
               : weigh(task, question);
}

bool side_choose(struct task *task, const struct side_question *question) {
    if (task->way.side == SIDE_NONE)
        task->way.side = find_side(task, question);
    if (task->way.side == SIDE_GPU || task->is_helping)
        task->release_side = side_release;
    return task->way.side == SIDE_GPU;
}

void side_keep_on_host(struct task *task) {
    side_choose(task, &(struct side_question){.lack = "a tensor that needs decoding"});
}

void side_release(struct task *task) {
    gpu_batches_withdraw(task);
    task->io->helping_tasks -= task->is_helping;
    task->is_helping = false;
}

enum task_state side_start_over(struct task *task, enum side side) {
    task_clean_up(task);
    task_drop_hold(task);
    task->way = (struct way){.side = side};
    task->step = task->first_step;
    task->wants_slot = !task->slot_range.nbytes;
    task->on_return(task);
    return TASK_WAITING;
}
