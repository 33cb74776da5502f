#include "engine/route_dma.h"

#include "base/error.h"
#include "base/settings.h"
#include "engine/delivery.h"
#include "engine/dma_file.h"
#include "engine/gpu_batches.h"
#include "engine/gpu_range.h"
#include "engine/route_uncached.h"
#include "engine/side.h"
#include "gds/move.h"
#include "memory/cuda/driver.h"
#include "store/local/io.h"
#include "transform/crc_check.h"

static struct dma_use use_of(const struct task *task) {
    struct local_file *file =
        task->transfer.range.object->kind == STORE_CHUNKS ? NULL : task_file(task);
    return (struct dma_use){.client = task->gds,
                            .driver = gds_driver_of(task->way.route),
                            .file = file,
                            .attachment = file ? &file->attachment : &task->job->chunk_dma,
                            .is_forced = task->job->options.route != DUCT_ROUTE_AUTO};
}

static duct_status describe(const struct task *task, duct_route route,
                            const struct refusal *refusal, duct_error *error) {
    duct_status status =
        refusal->code == REFUSAL_IO_FAILED ? DUCT_ERROR_IO : DUCT_ERROR_UNSUPPORTED;
    error_set(error, status, refusal->system_error, "%s: route '%s': %s (%s)",
              task->transfer.range.object->path, duct_route_name(route), refusal->text,
              refusal_code_name(refusal->code));
    return status;
}

duct_status route_dma_check(const struct task *task, duct_error *error) {
    const struct gds_driver *driver = gds_driver_of(task->job->options.route);
    struct refusal refusal;
    return !driver || gds_load(driver, &refusal) ? DUCT_OK
                                                 : describe(task, driver->route, &refusal, error);
}

static void note_refusal(struct task *task, const struct refusal *refusal) {
    struct report *report = &task->job->future->report;
    task->way.reason = REASON_GDS_REFUSED;
    if (report->has_refusal)
        return;
    duct_error words;
    describe(task, task->way.route, refusal, &words);
    if (report_note_refusal(report, &words))
        settings_log(task->job->settings, DUCT_LOG_WARNING, "%s; going on without it",
                     words.message);
}

static void give_up(struct task *task, const struct dma_use *use, const struct refusal *refusal) {
    const struct range_end *range = &task->transfer.range;
    duct_error error;
    if (use->is_forced) {
        if (task_is_write(task) || !use->file ||
            !local_explain_read(use->file, range->offset + range->length, &error))
            describe(task, use->driver->route, refusal, &error);
        task_fail(task, &error);
        return;
    }
    /* A full disk is no fault of the driver's, and the other route will name it. */
    if (!refusal->system_error)
        dma_file_exclude(use, refusal);
    note_refusal(task, refusal);
}

static bool move_block(struct task *task, const struct dma_use *use, struct gds_block block,
                       struct refusal *refusal) {
    struct gds_handle handle;
    if (!dma_file_borrow(use, &handle, refusal))
        return false;
    block.driver = use->driver;
    block.handle = &handle;
    block.is_write = task_is_write(task);
    block.channel = task->transfer.memory.channel;
    enum gds_move_result result = gds_move(gds_client_ring(task->gds), &block, refusal);
    task->way.dma = handle.dma;
    task->way.via = result == GDS_IN_PLACE ? VIA_THREADS : VIA_GPU_RING;
    dma_file_give_back(use, &handle);
    return result != GDS_FAILED;
}

static bool move(struct task *task, const struct dma_use *use, struct gds_block block) {
    duct_error error;
    if (cuda_enter(task->transfer.memory.channel->place.context, &error)) {
        task_fail_naming_file(task, &error);
        return false;
    }
    struct refusal refusal;
    bool has_moved = move_block(task, use, block, &refusal);
    cuda_leave();
    if (!has_moved)
        give_up(task, use, &refusal);
    return has_moved;
}

bool route_dma_read(struct task *task, int descriptor, uint64_t offset, size_t length, void *to) {
    struct dma_use use = use_of(task);
    use.descriptor = descriptor;
    return move(task, &use,
                (struct gds_block){.offset = offset,
                                   .length = length,
                                   .alignment = LEAST_DIRECT_ALIGNMENT,
                                   .pieces = &(struct gds_piece){0, length, to},
                                   .piece_count = 1});
}

static void move_range(struct task *task) {
    const struct transfer *transfer = &task->transfer;
    struct dma_use use = use_of(task);
    struct gds_piece pieces[MOST_PIECES];
    struct gds_block block = {.offset = transfer->range.offset,
                              .length = transfer->range.length,
                              .alignment = local_alignment(use.file, task_is_write(task)),
                              .pieces = pieces};
    if (task->share && task->share->data_bytes)
        pieces[block.piece_count++] = (struct gds_piece){0, block.length, task->share->data};
    else
        for (; block.piece_count < transfer->memory.count; block.piece_count++) {
            const struct piece *piece = &transfer->memory.pieces[block.piece_count];
            pieces[block.piece_count] =
                (struct gds_piece){piece->offset, piece->row_bytes, piece->data};
        }
    if (!move(task, &use, block)) {
        side_release(task);
        task->way.side = SIDE_NONE;
        task->step = route_uncached;
    } else if (task->share) {
        task->step = gpu_range_run;
    } else if (!crc_check_is_possible()) {
        task_skip_checks(task);
    }
}

static enum task_state pass_over(struct task *task, enum reason reason) {
    task->way.reason = reason;
    return route_uncached(task);
}

static enum task_state take_if_possible(struct task *task) {
    if (!task->share && !task_is_verbatim(task))
        return pass_over(task, task->transfer.cast.to ? REASON_NEEDS_CAST : REASON_NEEDS_GATHER);
    if (!task->share && gpu_range_sum_count(task))
        return pass_over(task, REASON_NEEDS_CHECKSUM);
    return task_wait_for_disk(task, move_range);
}

static enum task_state take(struct task *task) {
    return gpu_range_choose(task, true) ? gpu_batches_reserve(task, take_if_possible)
                                        : take_if_possible(task);
}

bool route_dma_choose(struct task *task) {
    const struct job_options *options = &task->job->options;
    if (gds_driver_of(options->route)) {
        task->way.route = options->route;
        return true;
    }
    /* A thread a request cannot match io_uring's queue for small ones. */
    if (options->route != DUCT_ROUTE_AUTO || task_is_on_host(task) || options->is_scattered)
        return false;
    const duct_future *future = task->job->future;
    const struct gds_driver *driver = NULL;
    struct refusal refusal;
    uint64_t nbytes = task_bytes(task), done = future->done_bytes,
             left = future->total_bytes - done;
    enum gds_decision decision =
        gds_client_decide(task->gds, options->gds, nbytes, left - nbytes, &driver, &refusal);
    if (decision == GDS_NOT_WORTH_IT)
        task->way.reason = REASON_TOO_SMALL_FOR_GDS;
    if (decision == GDS_UNWANTED || decision == GDS_NOT_WORTH_IT)
        return false;
    task->way.route = driver->route;
    struct dma_use use = use_of(task);
    if (decision == GDS_WORTH_TRYING && !dma_file_is_excluded(&use, &refusal))
        return true;
    note_refusal(task, &refusal);
    return false;
}

enum task_state route_dma(struct task *task) {
    if (!route_dma_choose(task))
        return route_uncached(task);
    return task_is_on_host(task) ? pass_over(task, REASON_HOST_MEMORY) : take(task);
}
