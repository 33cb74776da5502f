#include "engine/gpu_chunks.h"

#include "catalog/grid_lists.h"
#include "decode/stored_chunks.h"
#include "engine/gpu_batches.h"
#include "engine/route_dma.h"
#include "engine/side.h"
#include "transform/gpu/launches.h"
#include "transform/gpu/recipe.h"

#include <stdlib.h>
#include <unistd.h>

_Static_assert((size_t)MOST_PIECES <= (size_t)MOST_STORED_CHUNKS, "every piece may be a chunk");

/* Seconds per decoded byte, for typical data: on one CPU, and for one chunk alone on the GPU. */
static const struct {
    double host, gpu;
} codec_seconds[] = {[GPU_RAW] = {0, 0},
                     [GPU_ZSTD] = {1 / 0.7e9, 1 / 1e9},
                     [GPU_LZ4] = {1 / 2e9, 1 / 1e9},
                     [GPU_BLOSC] = {1 / 1.5e9, 1 / 2e9}};
/* Of one CPU, for a pass over the values. */
#define PASS_SECONDS (1 / 10e9)
/* What is left of typical data after compression. */
#define COMPRESSED_CROSSING 0.7

struct gpu_chunks {
    struct gpu_recipe recipe;
    size_t move_count;
    bool is_dma, needs_host;
    /* The next byte to fetch. */
    size_t run;
    uint64_t within;
    /* Of what the slot holds. Until they are sent, `to` is not set, and the places are in `ats`. */
    size_t copy_count;
    struct copy copies[MOST_COPIES];
    uint64_t ats[MOST_COPIES];
    struct stored_chunks stored;
};

static const struct coding *coding_of(const struct task *task) {
    return task->chunks->read.coding;
}

/* False if one has too many axes. */
static bool count_moves(const struct task *task, const struct gpu_recipe *recipe, size_t *count) {
    const struct chunk_use *uses = task->chunks->uses;
    for (const struct chunk_use *use = uses; use < uses + task->transfer.memory.count; use++) {
        struct overlap_walk walk;
        struct gpu_move move;
        overlap_walk_begin(&walk, use, coding_of(task)->strides, NULL);
        do {
            if (!gpu_recipe_move(recipe, &walk.overlap.box, 0, use->selection->cast, &move))
                return false;
            ++*count;
        } while (overlap_walk_advance(&walk));
    }
    return true;
}

static void survey_uses(const struct task *task, const struct gpu_recipe *recipe,
                        struct side_question *question) {
    const struct coding *coding = coding_of(task);
    const struct chunk_use *uses = task->chunks->uses;
    uint64_t decoded = 0, delivered = 0;
    bool has_partial_use = false;
    for (const struct chunk_use *use = uses; use < uses + task->transfer.memory.count; use++) {
        struct cast cast = use->selection->cast;
        struct used_part used = chunk_used_part(use, 1, coding->strides);
        if (!coding->stage_count)
            decoded += used.length;
        else if (use == uses || use->number != use[-1].number)
            decoded += recipe->chunk.decoded_bytes;
        delivered += cast_bytes(cast, used.selected_bytes);
        has_partial_use |= !used.is_all;
        question->growth = larger(question->growth, cast_growth(cast));
        question->host_seconds += side_cast_seconds(cast) * (double)used.selected_bytes;
    }
    double nbytes = (double)task_bytes(task);
    bool is_compressed = recipe->chunk.codec != GPU_RAW;
    question->host_seconds += (double)decoded * (codec_seconds[recipe->chunk.codec].host +
                                                 (coding->stage_count ? PASS_SECONDS : 0));
    question->host_seconds /= nbytes;
    question->host_crossing = (double)delivered / nbytes;
    question->gpu_crossing = (double)decoded / nbytes * (is_compressed ? COMPRESSED_CROSSING : 1);
    question->latency = codec_seconds[recipe->chunk.codec].gpu * recipe->chunk.decoded_bytes;
    question->decoded_bytes = coding->stage_count ? decoded : 0;
    question->scratch_bytes = decoded * (is_compressed ? 4 : 1);
    question->suits_host = has_partial_use && chunk_read_may_cache(&task->chunks->read);
}

static bool has_cast(const struct task *task) {
    for (size_t index = 0; index < task->transfer.memory.count; index++)
        if (task->chunks->uses[index].selection->cast.to)
            return true;
    return false;
}

/* Unless DMA is forced, it is for what is read in full, and past the page cache. */
static bool wants_dma(struct task *task, bool wants_cache) {
    const struct chunk_request *request = &task->chunks->read.request;
    if (task_is_remote(task) || !request->should_bypass)
        return false;
    return (task->job->options.route != DUCT_ROUTE_AUTO ||
            (!wants_cache && task_bytes(task) >= LEAST_BYPASS_BYTES)) &&
           route_dma_choose(task);
}

bool gpu_chunks_choose(struct task *task) {
    struct chunk_task *chunks = task->chunks;
    struct gpu_recipe recipe;
    size_t move_count = 0;
    struct side_question question = {.lack = "its codecs, or chunks of its size"};
    bool may_use_gpu = task->way.side == SIDE_NONE && !task_is_on_host(task) &&
                       task->job->settings->decode_on != DUCT_DECODE_HOST;
    if (may_use_gpu && gpu_recipe_find(coding_of(task), &recipe)) {
        survey_uses(task, &recipe, &question);
        question.has_kernels = count_moves(task, &recipe, &move_count);
        question.lack = "so many axes";
        question.needs_gpu = question.has_kernels && wants_dma(task, question.suits_host);
    }
    if (side_choose(task, &question) && !(chunks->gpu = malloc(sizeof *chunks->gpu)))
        task->way.side = SIDE_HOST_NO_ROOM;
    if (!question.needs_gpu || !chunks->gpu)
        task->way.route = DUCT_ROUTE_AUTO;
    if (!chunks->gpu) {
        if (!coding_of(task)->stage_count && !has_cast(task))
            task->way.side = SIDE_NONE;
        return false;
    }
    chunks->gpu->recipe = recipe;
    chunks->gpu->move_count = move_count;
    chunks->gpu->is_dma = question.needs_gpu;
    chunks->gpu->needs_host = false;
    chunks->gpu->run = chunks->gpu->within = chunks->gpu->copy_count = 0;
    return true;
}

/* Says whether the task goes on as it is. A failure of the storage would only happen again. */
static bool take_status(struct task *task, duct_status status) {
    struct chunk_task *chunks = task->chunks;
    const struct chunk_file *file = &chunks->read.file;
    chunks->failure.status = status;
    chunks->gpu->needs_host |= status == DUCT_ERROR_FORMAT || file->version.is_outdated ||
                               (!status && !stored_chunks_confirm(&chunks->gpu->stored, file));
    return !status && !chunks->gpu->needs_host;
}

/* Fetches as much as the slot takes. A direct read needs room to be widened. */
static void fill_slot(struct task *task) {
    struct chunk_task *chunks = task->chunks;
    struct gpu_chunks *gpu = chunks->gpu;
    const struct chunk_request *request = &chunks->read.request;
    size_t slack = request->should_bypass ? FETCH_SLACK : 0, used = 0;
    drop_hold_if_local(task);
    while (gpu->run < gpu->stored.run_count && used + slack < task->slot_range.nbytes) {
        const struct stored_span *run = &gpu->stored.runs[gpu->run];
        struct store_fetch fetch = {
            .offset = run->offset + gpu->within,
            .length = smaller(run->length - gpu->within, task->slot_range.nbytes - used - slack),
            .data = task_staged(task) + used,
            .is_likely_cold = request->is_likely_cold};
        fetch.should_bypass = request->should_bypass && run->length >= LEAST_BYPASS_BYTES;
        if (!take_status(task, chunk_file_fetch(&chunks->read.file, &fetch, &chunks->failure)))
            return;
        size_t length = smaller(fetch.length, run->length - gpu->within);
        gpu->ats[gpu->copy_count] = run->at + gpu->within;
        gpu->copies[gpu->copy_count++] = (struct copy){.from = fetch.data, .length = length};
        used += slack ? round_up(length + slack, LEAST_DIRECT_ALIGNMENT) : length;
        gpu->within = (gpu->within + length) % run->length;
        gpu->run += !gpu->within;
    }
}

/* Opens the file for a direct read, which stays pending unless the page cache has the bytes. */
static bool open_run(struct task *task, const struct stored_span *run, bool must_bypass,
                     struct store_fetch *fetch) {
    struct chunk_task *chunks = task->chunks;
    *fetch = (struct store_fetch){.offset = run->offset,
                                  .length = run->length,
                                  .should_bypass = true,
                                  .must_bypass = must_bypass,
                                  .may_queue = true};
    return take_status(task, chunk_file_fetch(&chunks->read.file, fetch, &chunks->failure));
}

/* Learns a file's size, and whether DMA is the way to read it. */
static void look_before_dma(struct task *task) {
    struct gpu_chunks *gpu = task->chunks->gpu;
    struct store_fetch fetch;
    bool goes_on =
        open_run(task, gpu->stored.runs, task->job->options.route != DUCT_ROUTE_AUTO, &fetch);
    if (fetch.direct.is_pending)
        close(fetch.direct.descriptor);
    else if (goes_on)
        gpu->is_dma = false;
}

static enum task_state send_slot(struct task *task);

static void refill_slot(struct task *task) {
    fill_slot(task);
    task->step = send_slot;
}

static void read_by_dma(struct task *task) {
    struct chunk_task *chunks = task->chunks;
    struct gpu_chunks *gpu = chunks->gpu;
    drop_hold_if_local(task);
    for (bool goes_on = true; goes_on && gpu->run < gpu->stored.run_count; gpu->run += goes_on) {
        const struct stored_span *run = &gpu->stored.runs[gpu->run];
        struct store_fetch fetch;
        goes_on = open_run(task, run, true, &fetch);
        if (goes_on)
            goes_on = gpu->is_dma = fetch.direct.is_pending &&
                                    route_dma_read(task, fetch.direct.descriptor, run->offset,
                                                   run->length, task->share->data + run->at);
        fetch.direct.result = (int)fetch.direct.needed;
        if (goes_on)
            goes_on = take_status(
                task, chunk_file_finish_fetch(&chunks->read.file, &fetch, &chunks->failure));
        else if (fetch.direct.is_pending)
            close(fetch.direct.descriptor);
    }
    task->step = send_slot;
}

static bool has_trouble(const struct task *task) {
    return task->chunks->gpu->needs_host || task->chunks->failure.status;
}

static enum task_state give_up(struct task *task) {
    if (task->chunks->gpu->needs_host)
        return side_start_over(task,
                               task->chunks->read.file.is_absent || !task->chunks->gpu->stored.count
                                   ? SIDE_HOST_NOT_STORED
                                   : SIDE_HOST_NO_KERNEL);
    side_release(task);
    chunk_task_end_read(task->chunks);
    return chunk_task_finish(task);
}

static enum task_state take_verdicts(struct task *task) {
    const struct gpu_work *work = &task->share->work;
    uint32_t verdict = GPU_DECODED;
    for (uint32_t index = 0; index < work->chunk_count; index++)
        verdict = (uint32_t)larger(verdict, work->chunks[index].verdict);
    if (verdict == GPU_DECODED)
        return chunk_task_finish(task);
    if (verdict == GPU_REFUSED)
        task_explain_side(task, SIDE_HOST_NO_KERNEL,
                          "%s: the kernels declined a chunk, as they do blosc with other codecs "
                          "than zstd and lz4",
                          task->transfer.range.object->path);
    if (verdict == GPU_REFUSED || task->needs_whole_heap)
        return side_start_over(task,
                               verdict == GPU_REFUSED ? SIDE_HOST_NO_KERNEL : SIDE_HOST_NO_ROOM);
    task->needs_whole_heap = true;
    return side_start_over(task, SIDE_NONE);
}

static size_t decoded_room(const struct gpu_recipe *recipe) {
    return recipe->chunk.codec == GPU_RAW ? 0
                                          : round_up(recipe->chunk.decoded_bytes, GPU_SHARE_GRAIN);
}

/* `chunk` and `start` are as in a move of the chunk's first element. */
static void add_moves(struct task *task, const struct chunk_use *use, int32_t chunk,
                      uint64_t start) {
    struct overlap_walk walk;
    overlap_walk_begin(&walk, use, coding_of(task)->strides, NULL);
    do {
        struct gpu_move *move = &task->share->moves[task->share->work.move_count++];
        gpu_recipe_move(&task->chunks->gpu->recipe, &walk.overlap.box, walk.overlap.from,
                        use->selection->cast, move);
        move->to = use->selection->data + walk.overlap.to;
        move->chunk = chunk;
        move->from += start;
    } while (overlap_walk_advance(&walk));
}

static enum task_state run_kernels(struct task *task) {
    struct gpu_chunks *gpu = task->chunks->gpu;
    const struct coding *coding = coding_of(task);
    struct gpu_share *share = task->share;
    struct gpu_work *work = &share->work;
    work->sum_count = work->chunk_count = work->move_count = 0;
    for (size_t index = 0; index < gpu->stored.count; index++) {
        const struct stored_chunk *chunk = &gpu->stored.each[index];
        const unsigned char *stored = share->data + chunk->span.at;
        if (coding->stage_count)
            gpu_recipe_add_chunk(
                &gpu->recipe, stored, chunk->span.length,
                share->data + gpu->stored.nbytes + index * decoded_room(&gpu->recipe), work);
        for (size_t use = 0; use < chunk->use_count; use++)
            add_moves(task, &chunk->uses[use], coding->stage_count ? (int32_t)index : GPU_NO_CHUNK,
                      coding->stage_count ? 0 : (uintptr_t)stored - chunk->skipped);
    }
    task->chunks->read.is_done = task->chunks->read.has_fetched = true;
    chunk_task_note_fetch(task);
    chunk_task_end_read(task->chunks);
    return gpu_batches_run(task, take_verdicts);
}

/* Runs a step that may wait for storage where the task's way says. */
static enum task_state fetch_by(struct task *task, void (*step)(struct task *task)) {
    if (task->way.via != VIA_WORKER)
        return chunk_task_hand_over(task, step);
    step(task);
    task_step *next = task->step;
    task->step = NULL;
    return next(task);
}

static enum task_state fetch_more(struct task *task) {
    struct gpu_chunks *gpu = task->chunks->gpu;
    gpu->copy_count = 0;
    if (gpu->run == gpu->stored.run_count)
        return run_kernels(task);
    if (gpu->is_dma)
        return task_wait_for_disk(task, read_by_dma);
    task->way.route = DUCT_ROUTE_AUTO;
    return fetch_by(task, refill_slot);
}

static enum task_state send_slot(struct task *task) {
    struct gpu_chunks *gpu = task->chunks->gpu;
    if (has_trouble(task))
        return give_up(task);
    if (!task->share)
        return side_start_over(task, task->way.side);
    for (size_t index = 0; index < gpu->copy_count; index++)
        gpu->copies[index].to = task->share->data + gpu->ats[index];
    return gpu->copy_count ? task_start_copies(task, gpu->copies, gpu->copy_count, fetch_more)
                           : fetch_more(task);
}

static enum task_state reserve(struct task *task) {
    struct gpu_chunks *gpu = task->chunks->gpu;
    if (has_trouble(task))
        return give_up(task);
    size_t count = gpu->stored.count;
    struct gpu_share *share = gpu_share_create(task, count, count, gpu->move_count);
    if (!share)
        return side_start_over(task, SIDE_HOST_NO_ROOM);
    share->data_bytes = gpu->stored.nbytes + count * decoded_room(&gpu->recipe);
    for (size_t index = 0; index < count; index++) {
        struct gpu_chunk chunk = gpu->recipe.chunk;
        chunk.stored_bytes = (uint32_t)gpu->stored.each[index].span.length;
        share->heap_bound += gpu_heap_bound(&chunk);
    }
    return gpu_batches_reserve(task, send_slot);
}

static void fetch_first(struct task *task) {
    struct chunk_task *chunks = task->chunks;
    struct gpu_chunks *gpu = chunks->gpu;
    duct_error *error = &chunks->failure;
    task->step = reserve;
    drop_hold_if_local(task);
    if ((error->status = chunk_task_check_before(task, error)))
        return;
    error->status = stored_chunks_locate(&gpu->stored, &chunks->read.file, chunks->uses,
                                         task->transfer.memory.count, error);
    gpu->needs_host =
        error->status ? error->status == DUCT_ERROR_FORMAT || chunks->read.file.version.is_outdated
                      : !gpu->stored.count;
    if (!has_trouble(task) && gpu->is_dma)
        look_before_dma(task);
    if (!has_trouble(task) && !gpu->is_dma) {
        task->way.route = DUCT_ROUTE_AUTO;
        fill_slot(task);
    }
}

enum task_state gpu_chunks_begin(struct task *task) {
    duct_error error;
    if (task->chunks->gpu->is_dma && route_dma_check(task, &error))
        return task_fail(task, &error);
    return fetch_by(task, fetch_first);
}
