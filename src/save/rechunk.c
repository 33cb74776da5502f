#include "save/rechunk.h"

#include "base/arithmetic.h"
#include "base/error.h"
#include "base/machine.h"
#include "base/thread.h"
#include "decode/array_reader.h"
#include "engine/scheduler.h"
#include "format/zarr/cut.h"
#include "save/rechunk_steps.h"
#include "save/scratch_file.h"
#include "save/stored_files.h"
#include "save/tile_shapes.h"

#include <stdlib.h>
#include <string.h>

/* Half of the budget is for tiles, and half for scratch files that are small enough. */
#define DEFAULT_BUDGET_BYTES (4 * GIB)
#define MOST_TILE_BYTES (64 * MIB)
#define FAIR_TILE_BYTES (2 * MIB)
/* Of values in C order: what is worth a read from a file, and a request to a server. */
#define RUN_BYTES (16 * KIB)
#define REQUEST_BYTES (2 * MIB)
/* With fewer of its files stored than one in this many, an array counts as sparse. */
enum { SPARSE_RATIO = 4, LISTING_THREADS = 16 };

struct rechunk {
    struct plan plan;
    struct save *save;
    struct batch *batch; /* until it is submitted */
    uint64_t budget_bytes;
    struct rechunked *arrays;
    size_t count;
    struct store_object *scratch; /* for one array's two passes at a time */

    /* Where the plan has got to. */
    struct rechunked *next;
    uint64_t step, unreported_bytes;
};

/* ---- The plan ---- */

static uint64_t step_count(const struct rechunked *array) {
    return array->first_pass_steps + array->last_pass_steps;
}

/* A pass starts alone if it needs the end of the one before: for its values, for the scratch file,
 * or because those steps are larger. */
static void limit_next_step(struct rechunk *rechunk) {
    const struct rechunked *array = rechunk->next;
    bool starts_pass = !rechunk->step || rechunk->step == array->first_pass_steps;
    bool must_wait = array->first_pass_steps || array == rechunk->arrays ||
                     array[-1].most_in_flight < array->most_in_flight;
    rechunk->plan.most_in_flight = starts_pass && must_wait ? 1 : array->most_in_flight;
    if (!rechunk->step)
        rechunk->unreported_bytes = array->source.info->nbytes;
}

static bool next_step(struct plan *plan, size_t block_bytes, struct transfer *transfer) {
    (void)block_bytes;
    struct rechunk *rechunk = (struct rechunk *)plan;
    struct rechunked *array = rechunk->next;
    uint64_t share = rechunk->unreported_bytes / (step_count(array) - rechunk->step);
    rechunk->unreported_bytes -= share;
    transfer->range = (struct range_end){rechunk->save->files->target.object, 0, 1};
    transfer->memory.channel = rechunk->save->host;
    transfer->memory.count = 1;
    transfer->memory.pieces[0] =
        (struct piece){.offset = rechunk->step++,
                       .row_bytes = share,
                       .rows = 1,
                       .source = rechunk->save->origins[array->index].object,
                       .owner = array};
    if (rechunk->step == step_count(array))
        rechunk->next++, rechunk->step = 0;
    if (rechunk->next == rechunk->arrays + rechunk->count)
        return false;
    limit_next_step(rechunk);
    return true;
}

static duct_status run_step(struct plan *plan, const struct transfer *transfer, duct_error *error) {
    const struct rechunk *rechunk = (struct rechunk *)plan;
    const struct piece *step = transfer->memory.pieces;
    duct_status status =
        rechunked_run(step->owner, step->offset, transfer->range.object, rechunk->scratch, error);
    return status == DUCT_ERROR_CANCELLED
               ? FAIL(error, status, "%s: the save was cancelled", rechunk->save->destination.path)
               : status;
}

static void note_arrival(struct plan *plan, const struct transfer *transfer) {
    (void)plan, (void)transfer;
}

/* The save frees it. */
static void leave_plan(struct plan *plan) {
    (void)plan;
}

/* Memory that is on a GPU, or may change once the call returns, takes the save's usual way. */
static enum zarr_way way_of(const struct save *save, size_t index) {
    const struct zarr_array *array = &save->tree.arrays[index];
    const struct origin *origin = &save->origins[index];
    if (!array->info->nbytes || (array->has_runs && !origin->array))
        return ZARR_IN_RUNS;
    bool is_at_hand = origin->object || origin->channel->place.memory->is_addressable;
    return is_at_hand && save->options.snapshot == DUCT_OFF ? ZARR_IN_TILES : ZARR_STAGED;
}

duct_status rechunk_plan(struct save *save, duct_error *error) {
    size_t count = 0;
    for (size_t index = 0; index < save->count; index++)
        count += (save->tree.arrays[index].way = way_of(save, index)) != ZARR_IN_RUNS;
    if (!count)
        return DUCT_OK;
    struct rechunk *rechunk = save->rechunk = calloc(1, sizeof *rechunk);
    if (!rechunk || !(rechunk->arrays = calloc(count, sizeof *rechunk->arrays)))
        return fail_memory(error);
    rechunk->plan = (struct plan){
        .next = next_step, .run = run_step, .arrived = note_arrival, .destroy = leave_plan};
    rechunk->save = save;
    rechunk->budget_bytes = save->source && save->options.budget_bytes
                                ? save->options.budget_bytes
                                : smaller(DEFAULT_BUDGET_BYTES, machine_free_memory("") / 4);
    for (size_t index = 0; index < save->count; index++) {
        const struct zarr_array *target = &save->tree.arrays[index];
        if (target->way == ZARR_IN_RUNS)
            continue;
        rechunk->arrays[rechunk->count++] = (struct rechunked){.index = index, .target = target};
        rechunk->plan.nbytes += target->info->nbytes;
    }
    struct batch_builder builder;
    duct_status status = batch_begin(&builder, save->job, &rechunk->plan, error);
    rechunk->batch = builder.batch;
    return status ? status : batch_wait_like(rechunk->batch, save->builder.batch, error);
}

void rechunk_submit(struct save *save) {
    struct batch *batch = save->rechunk ? save->rechunk->batch : NULL;
    if (!batch)
        return;
    save->rechunk->batch = NULL;
    scheduler_add_batch(save->job, batch);
}

void rechunk_free(struct save *save) {
    struct rechunk *rechunk = save->rechunk;
    if (!rechunk)
        return;
    for (struct rechunked *array = rechunk->arrays; array && rechunk->count--; array++) {
        number_set_free(&array->source.files);
        number_set_free(&array->groups);
        number_set_free(&array->source_tiles);
        free(array->places);
        free(array->shapes);
    }
    store_close(rechunk->scratch);
    store_close(save->staged);
    free(rechunk->arrays);
    free(rechunk);
}

void rechunk_abandon(struct save *save) {
    if (save->rechunk)
        batch_destroy(save->rechunk->batch);
}

/* ---- Before the first step ---- */

static void find_source(const struct save *save, struct rechunked *array) {
    const struct origin *origin = &save->origins[array->index];
    struct tile_source *source = &array->source;
    source->info = array->target->info;
    if (array->target->way == ZARR_STAGED) {
        source->object = save->staged;
        source->position = array->target->staged_at;
    } else if ((source->array = origin->array)) {
        source->cast = origin->object == &origin->array->object ? NULL : origin->object;
    } else {
        source->data = origin->data;
        source->object = origin->object;
        source->position = origin->position;
    }
}

/* What is worth reading at once. A large raw chunk can be read in parts, like values in C order. */
static void find_source_chunk(const struct tile_source *source, size_t item_bytes,
                              uint64_t tile_bytes, uint64_t *chunk) {
    const duct_tensor *info = source->info;
    const struct coding *coding = source->array ? chunked_array_coding(source->array) : NULL;
    if (coding && (coding->stage_count || coding->nbytes <= tile_bytes ||
                   coding->strides[0] < coding->strides[info->rank - 1])) {
        memcpy(chunk, coding->shape, info->rank * sizeof *chunk);
        return;
    }
    bool is_request = coding || (source->object && source->object->is_from_server);
    zarr_cut_runs(info->rank, coding ? coding->shape : info->shape, item_bytes,
                  smaller(is_request ? REQUEST_BYTES : RUN_BYTES, tile_bytes), chunk);
}

/* The groups of `tiling` that overlap a file that is stored. */
static bool find_wanted(const struct tile_source *source, bool is_sparse, struct tiling tiling,
                        struct number_set *wanted) {
    if (!is_sparse) {
        *wanted = (struct number_set){.has_all = true, .count = tiling_group_count(&tiling)};
        return true;
    }
    struct tiling files = stored_files_tiling(source->array);
    tiling.tile = tiling.group;
    for (size_t index = 0; index < source->files.count; index++) {
        struct region file, piece;
        tiling_region(&files, number_set_at(&source->files, index), 0, &file);
        tiling_first_piece(&tiling, &file, &piece);
        do {
            if (!number_set_add(wanted, tiling_group_at(&tiling, piece.start)))
                return false;
        } while (tiling_next_piece(&tiling, &file, &piece));
    }
    number_set_sort(wanted);
    return true;
}

static uint64_t clipped_elements(const duct_tensor *info, const uint64_t *shape) {
    uint64_t count = 1;
    for (uint32_t axis = 0; axis < info->rank; axis++)
        count *= smaller(shape[axis], info->shape[axis]);
    return count;
}

static bool choose_tiles(const struct rechunk *rechunk, struct rechunked *array, bool is_sparse) {
    const struct tile_source *source = &array->source;
    const duct_tensor *info = source->info;
    const duct_engine_options *settings = rechunk->save->job->settings;
    size_t rank = info->rank, item_bytes = duct_dtype_size(info->dtype);
    item_bytes = larger(item_bytes, source->array ? source->array->grid.item_bytes : 1);
    /* A step holds a tile twice, and there are steps for each worker. */
    uint64_t tile_bytes = smaller(rechunk->budget_bytes / 4 / settings->threads, MOST_TILE_BYTES);
    uint64_t source_chunk[LIMIT_RANK];
    if (!(array->shapes = calloc(3 * rank + 1, sizeof *array->shapes)))
        return false;
    find_source_chunk(source, item_bytes, larger(tile_bytes, item_bytes), source_chunk);
    struct tile_problem problem = {.rank = info->rank,
                                   .shape = info->shape,
                                   .source_chunk = source_chunk,
                                   .chunk = array->target->chunk_shape,
                                   .shard = array->target->shard_shape,
                                   .most_elements = tile_bytes / item_bytes,
                                   .fair_elements = FAIR_TILE_BYTES / item_bytes,
                                   .is_sparse = is_sparse};
    struct tile_shapes shapes = {array->shapes, array->shapes + rank, array->shapes + 2 * rank};
    bool is_one_pass = tile_shapes_choose(&problem, &shapes);
    /* Memory is better read in short runs than copied. */
    for (uint64_t run_bytes = RUN_BYTES; !is_one_pass && source->data && run_bytes;) {
        zarr_cut_runs(info->rank, info->shape, item_bytes, run_bytes /= 4, source_chunk);
        is_one_pass = tile_shapes_choose(&problem, &shapes);
    }
    array->tiling = (struct tiling){info->rank, info->shape, shapes.group, shapes.tile};
    array->source_tiling =
        (struct tiling){info->rank, info->shape, shapes.source_tile, shapes.source_tile};
    uint64_t elements = larger(clipped_elements(info, shapes.tile),
                               is_one_pass ? 0 : clipped_elements(info, shapes.source_tile));
    uint64_t step_bytes = 2 * (elements + shape_elements(info->rank, source_chunk)) * item_bytes +
                          2 * array->target->chunk_bytes;
    /* Large tiles from a disk keep the CPUs busy, and more of them would only take memory. */
    bool is_cpu_bound = elements * item_bytes > 4 * FAIR_TILE_BYTES &&
                        !(source->array ? source->array->object.is_from_server
                                        : source->object && source->object->is_from_server);
    uint64_t useful =
        settings->threads + (is_cpu_bound ? settings->threads : settings->queue_depth);
    array->most_in_flight = larger(smaller(rechunk->budget_bytes / 2 / step_bytes, useful), 1);
    return is_one_pass ||
           find_wanted(source, is_sparse, array->source_tiling, &array->source_tiles);
}

static duct_status prepare_array(void *context, size_t index, duct_error *error) {
    const struct rechunk *rechunk = context;
    struct rechunked *array = &rechunk->arrays[index];
    struct tile_source *source = &array->source;
    find_source(rechunk->save, array);
    bool is_sparse = false;
    if (source->array) {
        struct tiling files = stored_files_tiling(source->array);
        duct_status status =
            stored_files_list(rechunk->save->source, source->array, &source->files, error);
        array->has_gaps = source->files.count < tiling_group_count(&files);
        is_sparse = source->files.count < tiling_group_count(&files) / SPARSE_RATIO;
        chunked_array_note_converted(source->array);
        if (status || (array->has_gaps && (status = tile_source_check_fill(source, error))))
            return status;
    }
    if (!choose_tiles(rechunk, array, is_sparse) ||
        !find_wanted(source, is_sparse, array->tiling, &array->groups) ||
        !(array->places = calloc(array->source_tiles.count + 1, sizeof *array->places)))
        return FAIL_MEMORY(error, rechunk->save->destination.path);
    array->first_pass_steps = array->source_tiles.count;
    /* An array with nothing stored still has bytes to report. */
    array->last_pass_steps = larger(array->groups.count * tiling_tiles_in_group(&array->tiling), 1);
    return DUCT_OK;
}

/* A mount that only appends cannot hold one. */
static const char *scratch_folder(const struct save *save) {
    const char *folder = getenv("TMPDIR");
    return !save->uploads.queue ? save->temp_dir.path : folder && *folder ? folder : "/tmp";
}

static duct_status open_scratch(const struct save *save, uint64_t nbytes, uint64_t *memory_bytes,
                                struct store_object **object, duct_error *error) {
    bool is_in_memory = nbytes <= *memory_bytes;
    *memory_bytes -= is_in_memory ? nbytes : 0;
    return nbytes ? scratch_file_open(is_in_memory ? NULL : scratch_folder(save),
                                      save->destination.path, object, error)
                  : DUCT_OK;
}

duct_status rechunk_begin(struct save *save, duct_error *error) {
    struct rechunk *rechunk = save->rechunk;
    if (!rechunk)
        return DUCT_OK;
    uint64_t staged_bytes = 0, scratch_bytes = 0, memory_bytes = rechunk->budget_bytes / 2;
    for (size_t index = 0; index < save->count; index++) {
        struct zarr_array *array = &save->tree.arrays[index];
        array->staged_at = staged_bytes;
        staged_bytes += array->way == ZARR_STAGED ? array->info->nbytes : 0;
    }
    duct_status status = open_scratch(save, staged_bytes, &memory_bytes, &save->staged, error);
    thread_set_stop_flag(&save->job->future->stopping);
    if (!status)
        status = thread_for_each(rechunk->count, LISTING_THREADS, prepare_array, rechunk, error);
    for (size_t index = 0; !status && index < rechunk->count; index++) {
        const struct rechunked *array = &rechunk->arrays[index];
        const duct_tensor *info = array->source.info;
        uint64_t tile_bytes =
            clipped_elements(info, array->source_tiling.tile) * duct_dtype_size(info->dtype);
        scratch_bytes =
            larger(scratch_bytes, smaller(array->first_pass_steps * tile_bytes, info->nbytes));
    }
    if (status)
        return status;
    rechunk->next = rechunk->arrays;
    limit_next_step(rechunk);
    return open_scratch(save, scratch_bytes, &memory_bytes, &rechunk->scratch, error);
}
