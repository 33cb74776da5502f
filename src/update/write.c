/* The plan of a write: which step comes next, within the bounds on memory. */
#include "update/write.h"

#include "base/error.h"
#include "base/thread.h"
#include "engine/batch_builder.h"
#include "engine/engine.h"
#include "engine/route.h"
#include "update/write_state.h"

#include <inttypes.h>
#include <search.h>

/* What one write needs to keep the workers and the storage busy. The buffer pool keeps as much. */
#define WINDOW_BYTES (256 * MIB)
/* For all the process's writes, which take more than their windows only to free their sources. */
#define BUDGET_BYTES GIB
/* What a write costs beyond its data, so that tiny ones cannot pile up without bound. */
#define WRITE_OVERHEAD_BYTES (2 * MIB)
#define ENCODE_STEP_BYTES MIB
#define COMMIT_STEP_BYTES (4 * MIB)
#define STOP_POLL_SECONDS 0.02
/* A file that is merged keeps a descriptor open. */
enum { MOST_CHUNKS_IN_STEP = 256, MOST_MERGES_IN_COMMIT = 4, LEAST_COMMITS = 64 };

static struct write *write_of(struct plan *plan) {
    return CONTAINER_OF(plan, struct write, plan);
}

/* ---- Choosing steps. These need the lock, and fill in the step if they return true ---- */

static bool choose_check(struct write *write, struct write_step *step) {
    if (write->check != UNCHECKED || write->turn.earlier)
        return false;
    write->check = CHECKING;
    step->kind = STEP_CHECK;
    return true;
}

static bool choose_commit(struct write *write, struct write_step *step) {
    if (write->check != CHECKED ||
        write->commits >= larger(write->job->settings->queue_depth, LEAST_COMMITS))
        return false;
    uint64_t file_bytes = write->target->array->codings[0]->nbytes, held_bytes = 0;
    size_t most = write->object.is_from_server ? 1 : MOST_FILES_IN_COMMIT;
    for (size_t count = 0, merges = 0;
         write->complete_files.first && count < most && merges < MOST_MERGES_IN_COMMIT &&
         held_bytes + step->merged_bytes < COMMIT_STEP_BYTES;
         count++) {
        struct file_change *file =
            CONTAINER_OF(write->complete_files.first, struct file_change, link);
        if (!file->is_whole && write->merged_bytes &&
            write->merged_bytes + file_bytes > BUDGET_BYTES)
            break;
        queue_push(&step->files, queue_pop(&write->complete_files));
        step->nbytes += file->selected_bytes;
        held_bytes += file->held_bytes;
        merges += !file->is_whole;
        step->merged_bytes += file->is_whole ? 0 : file_bytes;
        write->merged_bytes += file->is_whole ? 0 : file_bytes;
    }
    step->kind = STEP_COMMIT;
    write->commits += step->files.first != NULL;
    return step->files.first != NULL;
}

static bool choose_encoding(struct write *write, struct write_step *step) {
    if (!write->full_blocks.first)
        return false;
    struct block *block = CONTAINER_OF(write->full_blocks.first, struct block, link);
    uint64_t most = larger(ENCODE_STEP_BYTES / write_grid(write)->chunk_bytes, 1);
    step->kind = STEP_ENCODE;
    step->block = block;
    step->first = block->started_chunks;
    step->count = smaller(smaller(most, MOST_CHUNKS_IN_STEP), block->chunk_count - step->first);
    if ((block->started_chunks += step->count) == block->chunk_count)
        queue_pop(&write->full_blocks);
    return true;
}

/* The process's oldest write waits for no other, and always gets its window. So all of them end. */
static bool may_hold(const struct write *write, uint64_t nbytes) {
    uint64_t window =
        larger(WINDOW_BYTES, smaller(nbytes * write->job->settings->threads, BUDGET_BYTES));
    bool is_in_window = !write->busy_bytes || write->busy_bytes + nbytes <= window;
    bool is_in_budget = order_held_bytes + nbytes <= BUDGET_BYTES;
    return (is_in_window && write->turn.is_senior) ||
           (is_in_budget && (is_in_window || write->copied));
}

static void fail_for_memory(const struct write *write) {
    duct_error error;
    error_set(&error, DUCT_ERROR_MEMORY, 0, "%s: out of host memory", write->object.path);
    future_fail(write->job->future, &error);
}

static struct block *open_block(struct write *write) {
    const struct region *region = &write->region;
    if (write->next_block == write->block_count) {
        if (write->next_tile == write->tile_count)
            return NULL;
        region_cell(region, &write->whole, write->layout.tile, write->next_tile++, &write->tile);
        write->block_count = region_count_cells(region, &write->tile, write->layout.block);
        write->next_block = 0;
    }
    struct region_part part;
    region_cell(region, &write->tile, write->layout.block, write->next_block, &part);
    uint64_t nbytes = region_elements(region, &part) * write_grid(write)->item_bytes;
    if (!may_hold(write, nbytes))
        return NULL;
    struct block *block = malloc(sizeof *block);
    if (!block) {
        fail_for_memory(write);
        return NULL;
    }
    *block =
        (struct block){.next = write->blocks,
                       .part = part,
                       .nbytes = nbytes,
                       .piece_count = source_layout_count_pieces(&write->layout, &part),
                       .chunk_count = region_count_cells(region, &part, write_chunk_shape(write))};
    pthread_mutex_init(&block->mutex, NULL);
    write->next_block++;
    write->busy_bytes += nbytes;
    write_hold(write, nbytes + (write->held_bytes ? 0 : WRITE_OVERHEAD_BYTES));
    return write->blocks = block;
}

static bool choose_fetch(struct write *write, struct write_step *step) {
    struct block *block = write->fetching ? write->fetching : open_block(write);
    if (!block)
        return false;
    step->kind = STEP_FETCH;
    step->block = block;
    step->first = block->started_pieces++;
    write->fetching = block->started_pieces < block->piece_count ? block : NULL;
    if (write->layout.slot_bytes) {
        struct region_part piece;
        source_layout_piece(&write->layout, &block->part, step->first, &piece);
        step->nbytes = source_layout_slot_bytes(&write->layout, &piece);
    }
    return true;
}

/* Later steps come first, since they free memory, unless a caller is waiting for the source. */
static bool has_transfer(struct job *job) {
    struct write *write = job->options.context;
    pthread_mutex_lock(&write->mutex);
    if (!write->chosen && !(write->chosen = calloc(1, sizeof *write->chosen)))
        fail_for_memory(write);
    struct write_step *step = write->chosen;
    bool is_chosen =
        step && (step == write->steps || choose_check(write, step) || choose_commit(write, step) ||
                 (write->copied && choose_fetch(write, step)) || choose_encoding(write, step) ||
                 choose_fetch(write, step));
    if (is_chosen && step != write->steps) {
        step->next = write->steps;
        write->steps = step;
    }
    pthread_mutex_unlock(&write->mutex);
    return is_chosen;
}

static bool next(struct plan *plan, size_t block_bytes, struct transfer *transfer) {
    (void)block_bytes;
    struct write *write = write_of(plan);
    struct write_step *step = write->chosen;
    uint64_t committed = step->kind == STEP_COMMIT ? step->nbytes : 0;
    write->chosen = NULL;
    transfer->range =
        (struct range_end){.object = &write->object, .length = larger(step->nbytes - committed, 1)};
    transfer->memory.channel = write->channel;
    transfer->memory.count = 1;
    transfer->memory.pieces[0] = (struct piece){.rows = 1, .row_bytes = committed, .owner = step};
    return (write->uncommitted_bytes -= committed) != 0;
}

/* ---- Ending steps ---- */

static void free_block(struct block *block) {
    buffer_pool_return(&block->memory);
    pthread_mutex_destroy(&block->mutex);
    free(block);
}

static void free_files(struct queue *files) {
    for (struct link *link; (link = queue_pop(files));)
        file_change_free(CONTAINER_OF(link, struct file_change, link));
}

static void let_go(struct write *write, uint64_t nbytes) {
    write->busy_bytes -= nbytes;
    write_hold(write, -nbytes);
}

/* Returns the block if that was its last step. */
static struct block *end_encoding(struct write *write, struct write_step *step) {
    for (struct link *link; (link = queue_pop(&step->files));)
        queue_push(&write->complete_files, link);
    struct block *block = step->block, **place = &write->blocks;
    if ((block->encoded_chunks += step->count) < block->chunk_count)
        return NULL;
    while (*place != block)
        place = &(*place)->next;
    *place = block->next;
    let_go(write, block->nbytes);
    return block;
}

static void end_commit(struct write *write, const struct write_step *step) {
    for (struct link *link = step->files.first; link; link = link->next)
        let_go(write, CONTAINER_OF(link, struct file_change, link)->held_bytes);
    write->merged_bytes -= step->merged_bytes;
    write->commits--;
}

static void arrived(struct plan *plan, const struct transfer *transfer) {
    struct write *write = write_of(plan);
    struct write_step *step = transfer->memory.pieces->owner, **place = &write->steps;
    struct block *spent = NULL;
    bool is_copied = false;
    pthread_mutex_lock(&write->mutex);
    if (step->kind == STEP_CHECK) {
        write->check = CHECKED;
    } else if (step->kind == STEP_ENCODE) {
        spent = end_encoding(write, step);
    } else if (step->kind == STEP_COMMIT) {
        end_commit(write, step);
    } else if (++step->block->fetched_pieces == step->block->piece_count) {
        queue_push(&write->full_blocks, &step->block->link);
        is_copied = !(write->unfetched_bytes -= step->block->nbytes);
    }
    while (*place != step)
        place = &(*place)->next;
    *place = step->next;
    pthread_mutex_unlock(&write->mutex);
    if (is_copied && write->copied)
        future_resolve(write->copied);
    if (spent)
        free_block(spent);
    free_files(&step->files);
    free(step);
}

/* ---- The job ---- */

/* The write outlives its batch. */
static void keep_plan(struct plan *plan) {
    (void)plan;
}

static duct_status finish(void *context, duct_error *error) {
    struct write *write = context;
    duct_status status = mutable_folder_sync(&write->folder, error);
    return status ? status : target_check(write->target, error);
}

static duct_status close_folder(void *context, duct_error *error) {
    (void)error;
    mutable_folder_close(&((struct write *)context)->folder);
    return DUCT_OK;
}

static void free_open_file(void *file) {
    file_change_free(file);
}

void write_discard(struct write *write) {
    if (write->chosen != write->steps)
        free(write->chosen);
    for (struct write_step *step; (step = write->steps);) {
        write->steps = step->next;
        free_files(&step->files);
        free(step);
    }
    for (struct block *block; (block = write->blocks);) {
        write->blocks = block->next;
        free_block(block);
    }
    free_files(&write->complete_files);
    tdestroy(write->open_files, free_open_file);
    order_held_bytes -= write->held_bytes;
    turn_leave(&write->turn);
    if (write->copied)
        future_resolve(write->copied);
    duct_future_release(write->copied);
    target_release(write->target);
    if (write->on_end)
        write->on_end(write->owner);
    pthread_mutex_destroy(&write->mutex);
    free(write);
}

static void end_job(void *write) {
    write_discard(write);
}

static duct_status select_region(const duct_tensor *array, const duct_region *given,
                                 struct region *region, duct_error *error) {
    if (given->slice_count > array->rank || (given->slice_count && !given->slices))
        return FAIL(error, DUCT_ERROR_ARGUMENT, "it has %" PRIu32 " axes, but %zu slices are given",
                    array->rank, given->slices ? given->slice_count : 0);
    region->rank = array->rank;
    for (uint32_t axis = 0; axis < array->rank; axis++) {
        duct_slice slice = axis < given->slice_count ? given->slices[axis]
                                                     : (duct_slice){0, array->shape[axis], 1};
        if (!slice.step || slice.start > slice.stop || slice.stop > array->shape[axis])
            return FAIL(error, DUCT_ERROR_ARGUMENT,
                        "the slice %" PRIu64 ":%" PRIu64 ":%" PRIu64 " does not fit axis %" PRIu32
                        ", of length %" PRIu64,
                        slice.start, slice.stop, slice.step, axis, array->shape[axis]);
        region->start[axis] = slice.start;
        region->count[axis] = divide_up(slice.stop - slice.start, slice.step);
        region->step[axis] = region->count[axis] > 1 ? slice.step : 1;
    }
    return DUCT_OK;
}

static duct_status describe_source(struct write *write, const duct_region *given, duct_dtype dtype,
                                   duct_error *error) {
    const struct region *region = &write->region;
    struct source_layout *layout = &write->layout;
    *layout = (struct source_layout){
        .region = region, .data = given->data, .item_bytes = duct_dtype_size(dtype)};
    uint64_t elements = region_elements(region, &write->whole), nbytes;
    if (!checked_multiply(elements, layout->item_bytes, &nbytes) || nbytes != given->nbytes)
        return FAIL(error, DUCT_ERROR_ARGUMENT,
                    "the region has %" PRIu64 " elements, but the source has %" PRIu64
                    " bytes of %s",
                    elements, given->nbytes, duct_dtype_name(dtype));
    region_strides(region, &write->whole, layout->item_bytes, layout->strides);
    for (uint32_t axis = 0; given->strides && axis < region->rank; axis++)
        layout->strides[axis] = region->count[axis] > 1 ? given->strides[axis] : 0;
    struct arrangement source = {
        .dtype = dtype, .rank = region->rank, .shape = region->count, .strides = layout->strides};
    if (elements && !arrangement_reach(&source, &(struct reach){0}))
        return FAIL(error, DUCT_ERROR_ARGUMENT, "the source's strides overflow 64 bits");
    write->memory = given->memory;
    write->stream = given->stream;
    write->plan.nbytes = elements * write_grid(write)->item_bytes;
    return DUCT_OK;
}

static duct_status prepare(struct write *write, const duct_region *given, duct_switch encode,
                           duct_error *error) {
    const struct target *target = write->target;
    const struct region *region = &write->region;
    duct_dtype dtype = given->dtype ? given->dtype : target->info->dtype;
    if (!duct_dtype_size(dtype))
        return FAIL(error, DUCT_ERROR_ARGUMENT, "%d is no dtype", (int)dtype);
    duct_status status = select_region(target->info, given, &write->region, error);
    if (status)
        return status;
    region_whole(region, &write->whole);
    if ((status = describe_source(write, given, dtype, error)) ||
        (status = value_conversion_make(target->info, target->is_v2, dtype, encode,
                                        &write->conversion, error)))
        return status;
    write->turn.location = target->location;
    write->turn.rank = region->rank;
    for (uint32_t axis = 0; write->plan.nbytes && axis < region->rank; axis++) {
        uint64_t length = write_grid(write)->cells[0][axis];
        write->turn.first[axis] = region->start[axis] / length;
        write->turn.last[axis] = region_position(region, axis, region->count[axis] - 1) / length;
    }
    return turn_enter(&write->turn, error);
}

duct_status write_create(struct target *target, const duct_region *region, duct_switch encode,
                         struct write **result, duct_error *error) {
    duct_status status = target_check_writable(target, error);
    if (status)
        return status;
    struct write *write = calloc(1, sizeof *write);
    if (!write)
        return FAIL_MEMORY(error, target->path);
    write->plan = (struct plan){.next = next, .arrived = arrived, .destroy = keep_plan};
    write->object = (struct store_object){
        .kind = STORE_VIEW, .is_from_server = target->site.remote != NULL, .path = target->path};
    write->target = target;
    if ((status = prepare(write, region, encode, error))) {
        free(write);
        return WITH_PREFIX(status, error, "%s", target->path);
    }
    target_retain(target);
    brief_mutex_init(&write->mutex);
    *result = write;
    return DUCT_OK;
}

static duct_status add_batch(struct write *write, duct_error *error) {
    const duct_engine_options *settings = write->job->settings;
    struct batch_builder builder;
    duct_status status = batch_begin(&builder, write->job, &write->plan, error);
    if (!status)
        status = batch_add_memory(&builder, write->layout.data, write->memory, write->stream,
                                  &write->channel, error);
    if (!status) {
        write->layout.slot_bytes =
            write->channel->place.memory->is_addressable ? 0 : settings->block_bytes;
        source_layout_choose(&write->layout, write_grid(write));
        write->tile_count = region_count_cells(&write->region, &write->whole, write->layout.tile);
        write->unfetched_bytes = write->uncommitted_bytes = write->plan.nbytes;
        write->merging_threads =
            (unsigned)divide_up(settings->threads, region_count_cells(&write->region, &write->whole,
                                                                      write_grid(write)->cells[0]));
    }
    batch_submit(&builder, status);
    return WITH_PREFIX(status, error, "%s", write->object.path);
}

/* A write that is stopped has ended by the time this returns. */
static duct_status await_source(duct_future *copied, duct_future *future, duct_error *error) {
    bool should_stop = false;
    while (!should_stop && !duct_future_poll(copied, STOP_POLL_SECONDS))
        should_stop = thread_should_stop();
    if (!should_stop)
        return DUCT_OK;
    duct_future_cancel(future);
    duct_status status = await_and_release(DUCT_OK, future, error);
    return status ? status : FAIL(error, DUCT_ERROR_CANCELLED, "the write was cancelled");
}

duct_status write_start(struct write *write, const struct write_start *start, duct_future **result,
                        duct_error *error) {
    static const struct own_route route = {has_transfer, write_step_begin};
    write->on_end = start->on_end;
    write->owner = start->owner;
    struct job_options options = {.kind = JOB_WRITE,
                                  .path = write->object.path,
                                  .own_route = &route,
                                  .after = finish,
                                  .on_end = end_job,
                                  .context = write};
    bool waits = start->waits_for_source && write->plan.nbytes;
    duct_future *copied = write->copied = waits ? future_create() : NULL;
    duct_error failure;
    duct_status status = waits && !copied
                             ? FAIL_MEMORY(&failure, write->object.path)
                             : engine_start_job(start->engine, &options, &write->job, &failure);
    struct job *job = write->job;
    if (status) {
        write_discard(write);
    } else {
        job->clean_up = close_folder;
        if (write->plan.nbytes && (status = add_batch(write, &failure)))
            abandon_job(job, &failure);
    }
    if (!status) {
        duct_future *future = job->future;
        scheduler_close_job(job);
        if (!copied || !(status = await_source(copied, future, &failure)))
            *result = future;
    }
    duct_future_release(copied);
    return status ? fail_with(error, &failure) : DUCT_OK;
}
