#include "engine/delivery.h"

#include "base/arithmetic.h"
#include "engine/gpu_batches.h"
#include "engine/gpu_range.h"
#include "engine/listed_range.h"
#include "transform/crc_check.h"
#include "transform/flip.h"
#include "transform/strided.h"

bool delivery_flush(struct delivery *delivery) {
    size_t count = delivery->count;
    delivery->count = 0;
    return !delivery->task->is_lost && task_copy_now(delivery->task, delivery->copies, count);
}

/* As much of the run, from byte `done` on, as one copy can move. */
static struct copy next_copy(const struct packed_run *run, size_t done) {
    if (!run->scatter)
        return (struct copy){.to = run->data, .from = run->bytes, .length = run->length};
    struct rectangle rows =
        arrangement_rectangle(run->scatter, run->scatter_offset + done, run->length - done);
    return (struct copy){.to = run->data + rows.place,
                         .from = run->bytes + done,
                         .length = rows.row_bytes,
                         .more_rows = rows.count - 1,
                         .to_stride = rows.stride};
}

static bool add_copies(struct delivery *delivery, const struct packed_run *run) {
    for (size_t done = 0; done < run->length;) {
        if (delivery->count == MOST_COPIES && !delivery_flush(delivery))
            return false;
        struct copy copy = delivery->copies[delivery->count++] = next_copy(run, done);
        done += copy.length * (copy.more_rows + 1);
    }
    return true;
}

static bool add_flipped(struct delivery *delivery, const struct packed_run *run) {
    struct flipped box;
    for (size_t done = 0; done < run->length; done += box.length) {
        flip_box(run->scatter, run->scatter_offset + done, run->bytes + done, run->length - done,
                 &box);
        struct packed_run forwards = {.bytes = run->bytes + done,
                                      .length = box.length,
                                      .data = run->data + box.place,
                                      .scatter = &box.arrangement};
        if (!add_copies(delivery, &forwards))
            return false;
    }
    return true;
}

bool delivery_add(struct delivery *delivery, struct packed_run run) {
    if (run.cast.to) {
        cast_elements(run.cast, run.cast_to, run.bytes,
                      run.length / duct_dtype_size(run.cast.from));
        run.bytes = run.cast_to;
        run.length = cast_bytes(run.cast, run.length);
    }
    return run.scatter && flip_is_needed(run.scatter) ? add_flipped(delivery, &run)
                                                      : add_copies(delivery, &run);
}

enum task_state delivery_end(struct delivery *delivery) {
    return delivery->count && !delivery->task->is_lost
               ? task_start_copies(delivery->task, delivery->copies, delivery->count, NULL)
               : TASK_DONE;
}

/* Closes the gaps between a destination's rows, so that a slice costs one copy and not many. */
static size_t gather(const struct task *task, struct packed_run *runs) {
    const struct memory_end *sink = &task->transfer.memory;
    struct cast cast = task->transfer.cast;
    unsigned char *staged = task_staged(task), *start = staged;
    size_t count = 0;
    for (const struct piece *piece = sink->pieces; piece < sink->pieces + sink->count; piece++) {
        if (!count || piece->owner != piece[-1].owner) {
            start = staged + piece->offset;
            runs[count++] =
                (struct packed_run){.bytes = start,
                                    .cast = cast,
                                    .cast_to = staged + piece->offset * cast_growth(cast),
                                    .data = piece->data,
                                    .scatter = piece->scatter,
                                    .scatter_offset = piece->scatter_offset};
        }
        struct packed_run *run = &runs[count - 1];
        strided_gather(start + run->length, staged + piece->offset, piece->row_bytes, piece->rows,
                       (ptrdiff_t)piece->row_stride);
        run->length += piece->rows * piece->row_bytes;
    }
    return count;
}

void task_skip_checks(const struct task *task) {
    const struct memory_end *sink = &task->transfer.memory;
    for (const struct piece *piece = sink->pieces; piece < sink->pieces + sink->count; piece++)
        if (piece->adds_to_check && task->job->settings->checksums != DUCT_OFF)
            task->job->future->report.unchecked_bytes += piece->row_bytes;
}

/* Here the bytes are still as stored, and if this thread has read them, in its CPU's cache. */
static duct_status check_crcs(const struct task *task, duct_error *error) {
    const struct memory_end *sink = &task->transfer.memory;
    duct_status status = DUCT_OK;
    for (size_t index = 0; !status && index < sink->count; index++) {
        const struct piece *piece = &sink->pieces[index];
        if (piece->adds_to_check)
            crc_check_add(piece->check, task->transfer.range.offset + piece->offset,
                          task->in_place ? piece->data : task_staged(task) + piece->offset,
                          piece->row_bytes);
        if (piece->check)
            status = crc_check_verdict(piece->check, error);
    }
    return status;
}

static enum task_state check_and_deliver(struct task *task) {
    duct_error error;
    if (!crc_check_is_possible())
        task_skip_checks(task);
    else if (task_wants_checks(task) && !gpu_range_has_sums(task) && check_crcs(task, &error))
        return task_fail(task, &error);
    task_sum(task);
    if (task->share) {
        struct copy copy = {.to = task->share->data,
                            .from = task_staged(task),
                            .length = task->transfer.range.length};
        return task_start_copies(task, &copy, 1, gpu_range_run);
    }
    if (task->in_place || !task->transfer.memory.pieces[0].data)
        return TASK_DONE;
    if (task->transfer.memory.pieces[0].listed_bytes) {
        listed_range_deliver(task);
        return TASK_DONE;
    }
    struct packed_run runs[MOST_PIECES];
    struct delivery delivery; /* too large to be cleared for each transfer */
    delivery.task = task;
    delivery.count = 0;
    /* A run that grows moves over those after it, so then the last goes first. */
    bool grows = cast_growth(task->transfer.cast) > 1;
    for (size_t index = 0, count = gather(task, runs); index < count; index++)
        if (!delivery_add(&delivery, runs[grows ? count - 1 - index : index]))
            return TASK_DONE;
    return delivery_end(&delivery);
}

enum task_state task_deliver(struct task *task) {
    return gpu_range_choose(task, false) ? gpu_batches_reserve(task, check_and_deliver)
                                         : check_and_deliver(task);
}
