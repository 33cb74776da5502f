/* The work of a write's transfers. */
#include "base/error.h"
#include "update/write_state.h"

#include <search.h>

/* What a chunk costs beyond its bytes, so that tiny ones cannot pile up without bound. */
enum { CHUNK_OVERHEAD_BYTES = 1024 };

static struct write *write_of(const struct task *task) {
    return CONTAINER_OF(task->plan, struct write, plan);
}

static struct write_step *step_of(const struct task *task) {
    return task->transfer.memory.pieces->owner;
}

static enum task_state fail_for_memory(struct task *task) {
    duct_error error;
    fail_memory(&error);
    return task_fail_naming_file(task, &error);
}

/* ---- Fetching ---- */

/* Leaves the piece's elements dense in `converted`, and makes the view theirs. */
static duct_status convert(const struct write *write, const struct region_part *piece,
                           struct piece_view *view, struct pooled_buffer *converted,
                           duct_error *error) {
    const struct region *region = &write->region;
    size_t count = region_elements(region, piece), from_bytes = write->layout.item_bytes;
    int64_t dense[LIMIT_RANK];
    region_strides(region, piece, from_bytes, dense);
    struct box box;
    box.rank = 0;
    for (uint32_t axis = 0; axis < region->rank; axis++)
        box_add_axis(&box, piece->high[axis] - piece->low[axis], view->strides[axis], dense[axis]);
    bool is_dense = box_is_dense(&box, box.from_strides, from_bytes);
    struct pooled_buffer gathered = {0};
    if (!buffer_pool_take(converted, count * write_grid(write)->item_bytes) ||
        (!is_dense && !buffer_pool_take(&gathered, count * from_bytes)))
        return fail_memory(error);
    if (!is_dense)
        box_copy(&box, from_bytes, gathered.data, view->first);
    duct_status status = values_convert(&write->conversion, converted->data,
                                        is_dense ? view->first : gathered.data, count, error);
    buffer_pool_return(&gathered);
    view->first = converted->data;
    region_strides(region, piece, write_grid(write)->item_bytes, view->strides);
    return status;
}

static unsigned char *place_in_block(const struct write *write, const struct block *block,
                                     const struct region_part *chunk) {
    return block->memory.data +
           region_cell_offset(&write->region, &block->part, chunk) * write_grid(write)->item_bytes;
}

static void scatter(const struct write *write, const struct block *block,
                    const struct region_part *piece, const struct piece_view *view) {
    const struct region *region = &write->region;
    const uint64_t *unit = write_chunk_shape(write);
    size_t item_bytes = write_grid(write)->item_bytes;
    for (uint64_t number = 0, count = region_count_cells(region, piece, unit); number < count;
         number++) {
        struct region_part shared, chunk;
        int64_t strides[LIMIT_RANK];
        region_cell(region, piece, unit, number, &shared);
        region_cell_around(region, &shared, unit, &chunk);
        region_strides(region, &chunk, item_bytes, strides);
        const unsigned char *from = view->first;
        unsigned char *to = place_in_block(write, block, &chunk);
        struct box box;
        box.rank = 0;
        for (uint32_t axis = 0; axis < region->rank; axis++) {
            box_add_axis(&box, shared.high[axis] - shared.low[axis], view->strides[axis],
                         strides[axis]);
            from += (int64_t)(shared.low[axis] - piece->low[axis]) * view->strides[axis];
            to += (int64_t)(shared.low[axis] - chunk.low[axis]) * strides[axis];
        }
        box_copy(&box, item_bytes, to, from);
    }
}

static enum task_state gather(struct task *task) {
    const struct write *write = write_of(task);
    struct block *block = step_of(task)->block;
    pthread_mutex_lock(&block->mutex);
    bool has_memory = buffer_pool_take(&block->memory, block->nbytes);
    pthread_mutex_unlock(&block->mutex);
    if (!has_memory)
        return fail_for_memory(task);
    struct region_part piece;
    struct piece_view view;
    source_layout_piece(&write->layout, &block->part, step_of(task)->first, &piece);
    source_layout_view(&write->layout, &piece, write->layout.slot_bytes ? task_staged(task) : NULL,
                       &view, NULL);
    struct pooled_buffer converted = {0};
    duct_error error;
    duct_status status =
        write->conversion.is_needed ? convert(write, &piece, &view, &converted, &error) : DUCT_OK;
    if (!status)
        scatter(write, block, &piece, &view);
    buffer_pool_return(&converted);
    return status ? task_fail_naming_file(task, &error) : TASK_DONE;
}

static enum task_state cross_link(struct task *task) {
    const struct source_layout *layout = &write_of(task)->layout;
    struct region_part piece;
    struct piece_view view;
    struct copy copies[MOST_COPIES];
    source_layout_piece(layout, &step_of(task)->block->part, step_of(task)->first, &piece);
    size_t count = source_layout_view(layout, &piece, task_staged(task), &view, copies);
    return task_start_copies(task, copies, count, gather);
}

/* ---- Encoding ---- */

static duct_status encode_whole_chunk(const struct write *write, const struct patch *patch,
                                      struct chunk_change *change, struct pooled_buffer *room,
                                      duct_error *error) {
    const struct coding *coding = chunked_array_coding(write->target->array);
    uint64_t stride = coding->item_bytes;
    bool is_laid_out = true;
    for (uint32_t axis = coding->rank; axis-- > 0; stride *= patch->count[axis])
        is_laid_out &= coding->shape[axis] == 1 || (uint64_t)coding->strides[axis] == stride;
    bool is_complete = stride == coding->nbytes;
    if (is_laid_out && is_complete)
        return chunk_encode(write->target, patch->data, patch, &change->memory, &change->nbytes,
                            error);
    if (!buffer_pool_take(room, coding->nbytes))
        return fail_memory(error);
    if (!is_complete)
        chunk_clear(coding, room->data);
    patch_apply(patch, coding, room->data);
    return chunk_encode(write->target, room->data, patch, &change->memory, &change->nbytes, error);
}

/* A chunk that is selected in part stays a patch, since its old elements are read only when its
 * file's turn has come. */
static duct_status make_change(const struct write *write, const struct block *block,
                               const struct region_part *chunk, struct chunk_change *change,
                               struct pooled_buffer *room, duct_error *error) {
    const struct region *region = &write->region;
    const struct grid *grid = write_grid(write);
    const uint64_t *unit = write_chunk_shape(write);
    uint64_t *first = change->bounds, *count = first + region->rank;
    for (uint32_t axis = 0; axis < region->rank; axis++) {
        uint64_t position = region_position(region, axis, chunk->low[axis]);
        uint64_t file = grid->cells[0][axis];
        change->place = change->place * (file / unit[axis]) + position % file / unit[axis];
        first[axis] = position % unit[axis];
        count[axis] = chunk->high[axis] - chunk->low[axis];
    }
    struct patch patch = {first, count, region->step, place_in_block(write, block, chunk)};
    change->is_patch = !region_fills_cell(region, chunk, unit, grid->shape);
    if (!change->is_patch)
        return encode_whole_chunk(write, &patch, change, room, error);
    change->nbytes = region_elements(region, chunk) * grid->item_bytes;
    if (!buffer_pool_take(&change->memory, change->nbytes))
        return fail_memory(error);
    memcpy(change->memory.data, patch.data, change->nbytes);
    return DUCT_OK;
}

/* With no chunks but this one. */
static struct file_change *file_around(const struct write *write, const struct region_part *chunk) {
    const struct region *region = &write->region;
    const struct grid *grid = write_grid(write);
    struct file_change *file = file_change_create(region->rank);
    if (!file)
        return NULL;
    if (!(file->chunks = calloc(1, sizeof *file->chunks + 2 * sizeof(uint64_t) * region->rank))) {
        free(file);
        return NULL;
    }
    struct region_part part;
    region_cell_around(region, chunk, grid->cells[0], &part);
    for (uint32_t axis = 0; axis < region->rank; axis++) {
        uint64_t length = grid->cells[0][axis];
        file->origin[axis] = round_down(region_position(region, axis, part.low[axis]), length);
        file->number =
            file->number * divide_up(grid->shape[axis], length) + file->origin[axis] / length;
    }
    file->is_whole = region_fills_cell(region, &part, grid->cells[0], grid->shape);
    file->steps = region->step;
    file->missing_bytes = file->selected_bytes = region_elements(region, &part) * grid->item_bytes;
    return file;
}

static int compare_files(const void *left, const void *right) {
    return compare_numbers(((const struct file_change *)left)->number,
                           ((const struct file_change *)right)->number);
}

/* Moves the chunk to the open file of that number, or else makes `file` that one. Returns the file
 * that has it, or NULL when out of memory. Needs the lock. */
static struct file_change *collect(struct write *write, struct write_step *step,
                                   struct file_change *file, uint64_t selected_bytes) {
    struct chunk_change *chunk = file->chunks;
    bool is_alone = selected_bytes == file->selected_bytes;
    struct file_change **found =
        is_alone ? &file : tsearch(file, &write->open_files, compare_files);
    if (!found)
        return NULL;
    struct file_change *open = *found;
    if (open != file) {
        file->chunks = NULL;
        chunk->next = open->chunks;
        open->chunks = chunk;
    }
    open->held_bytes += chunk->memory.capacity + CHUNK_OVERHEAD_BYTES;
    write_hold(write, chunk->memory.capacity + CHUNK_OVERHEAD_BYTES);
    if ((open->missing_bytes -= selected_bytes))
        return open;
    if (!is_alone)
        tdelete(open, &write->open_files, compare_files);
    write->busy_bytes += open->held_bytes;
    queue_push(&step->files, &open->link);
    return open;
}

static duct_status add_chunk(struct write *write, struct write_step *step, uint64_t number,
                             struct pooled_buffer *room, duct_error *error) {
    struct region_part chunk;
    region_cell(&write->region, &step->block->part, write_chunk_shape(write), number, &chunk);
    struct file_change *file = file_around(write, &chunk), *holder = NULL;
    duct_status status = file ? make_change(write, step->block, &chunk, file->chunks, room, error)
                              : fail_memory(error);
    if (!status) {
        uint64_t nbytes = region_elements(&write->region, &chunk) * write_grid(write)->item_bytes;
        pthread_mutex_lock(&write->mutex);
        holder = collect(write, step, file, nbytes);
        pthread_mutex_unlock(&write->mutex);
        status = holder ? DUCT_OK : fail_memory(error);
    }
    if (holder != file)
        file_change_free(file);
    return status;
}

static enum task_state encode(struct task *task) {
    struct write_step *step = step_of(task);
    struct pooled_buffer room = {0};
    duct_error error;
    duct_status status = DUCT_OK;
    for (uint64_t number = step->first; !status && number < step->first + step->count; number++)
        status = add_chunk(write_of(task), step, number, &room, &error);
    buffer_pool_return(&room);
    return status ? task_fail_naming_file(task, &error) : TASK_DONE;
}

/* ---- Steps that wait for storage ---- */

static void check(struct task *task) {
    struct write *write = write_of(task);
    struct target *target = write->target;
    duct_error error;
    if (site_open(target->site, target->path, &write->folder, &error) ||
        target_check_for_write(target, &write->folder, write->conversion.encodes, &error) ||
        mutable_folder_prepare(&write->folder, !atomic_exchange(&target->is_swept, true), &error))
        task_fail(task, &error);
}

static void commit(struct task *task) {
    struct write *write = write_of(task);
    struct file_change *files[MOST_FILES_IN_COMMIT];
    size_t count = 0;
    for (struct link *link = step_of(task)->files.first; link; link = link->next)
        files[count++] = CONTAINER_OF(link, struct file_change, link);
    duct_error error;
    if (file_changes_commit(write->target, &write->folder, files, count, write->merging_threads,
                            &error))
        task_fail(task, &error);
}

enum task_state write_step_begin(struct task *task) {
    const struct write *write = write_of(task);
    bool is_remote = write->object.is_from_server;
    task->way = (struct way){.route = is_remote ? DUCT_ROUTE_REMOTE : DUCT_ROUTE_CACHED,
                             .reason = REASON_ENCODED,
                             .via = VIA_THREADS};
    if (step_of(task)->kind == STEP_FETCH && write->layout.slot_bytes)
        return cross_link(task);
    task->give_up_slot(task);
    if (step_of(task)->kind == STEP_FETCH)
        return gather(task);
    if (step_of(task)->kind == STEP_ENCODE) {
        task->step = encode;
        return TASK_LONG;
    }
    return (is_remote ? task_wait_for_server : task_wait_for_disk)(
        task, step_of(task)->kind == STEP_CHECK ? check : commit);
}
