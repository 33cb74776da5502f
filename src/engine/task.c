#include "engine/task.h"

#include "base/error.h"
#include "base/settings.h"
#include "base/thread.h"
#include "engine/io_queues.h"
#include "transform/crc_check.h"
#include "transform/isal.h"

#include <stdarg.h>
#include <stdio.h>

_Static_assert((size_t)MOST_PIECES <= (size_t)MOST_COPIES, "every piece may become a copy");

bool task_is_verbatim(const struct task *task) {
    const struct memory_end *memory = &task->transfer.memory;
    for (size_t index = 0; index < memory->count; index++)
        if (memory->pieces[index].rows > 1 || memory->pieces[index].scatter)
            return false;
    return !task->transfer.cast.to && !memory->pieces[0].listed_bytes;
}

bool task_can_skip_slot(const struct task *task) {
    return task_has_host_pieces(task) && task_is_verbatim(task) &&
           task_bytes(task) == task->transfer.range.length;
}

uint64_t task_bytes(const struct task *task) {
    const struct memory_end *memory = &task->transfer.memory;
    uint64_t nbytes = 0;
    for (size_t index = 0; index < memory->count; index++)
        nbytes += piece_bytes(&memory->pieces[index]);
    return nbytes;
}

size_t task_slot_bytes(const struct task *task) {
    const struct transfer *transfer = &task->transfer;
    if (transfer->range.object->kind != STORE_CHUNKS)
        return transfer->range.length * cast_growth(transfer->cast);
    /* The GPU gets whole chunks, however little is wanted of them. */
    bool sends_chunks =
        !task_is_on_host(task) &&
        (task->job->has_chosen_gpu || task->job->settings->decode_on == DUCT_DECODE_GPU);
    uint64_t nbytes = 0;
    for (size_t index = 0; index < transfer->memory.count; index++) {
        const struct piece *piece = &transfer->memory.pieces[index];
        const struct grid_selection *selection = piece->chunk.selection;
        nbytes += larger(piece->row_bytes * cast_growth(selection->cast),
                         sends_chunks ? smaller(selection->grid->chunk_bytes, GIB) : 0);
    }
    return smaller(nbytes, task->job->settings->block_bytes);
}

unsigned char *task_staged(const struct task *task) {
    return staging_slot(task->staging, task->slot_range.slot) + task->slot_range.offset;
}

bool task_hold(struct task *task) {
    duct_future *future = task->job->future;
    if (!task->is_holding)
        future->holders++;
    task->is_holding = true;
    task->is_lost |= future->stopping;
    return !task->is_lost;
}

void task_drop_hold(struct task *task) {
    if (task->is_holding)
        task->job->future->holders--;
    task->is_holding = false;
}

enum side task_explain_side(const struct task *task, enum side side, const char *format, ...) {
    duct_error *cause = report_first_cause(&task->job->future->report, side);
    if (!cause)
        return side;
    char text[sizeof cause->message];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    error_set(cause, DUCT_ERROR_UNSUPPORTED, 0, "%s", text);
    if (task->job->settings->decode_on == DUCT_DECODE_GPU)
        settings_log(task->job->settings, DUCT_LOG_WARNING, "%s; the host does the work",
                     cause->message);
    return side;
}

enum task_state task_fail(struct task *task, const duct_error *error) {
    task->is_lost = true;
    future_fail(task->job->future, error);
    return TASK_DONE;
}

enum task_state task_fail_naming_file(struct task *task, duct_error *error) {
    const struct store_object *object = task->transfer.range.object; /* a snapshot has none */
    error_prefix(error, "%s", object ? object->path : task->job->options.path);
    return task_fail(task, error);
}

static void run_blocking_step(struct pool_work *work) {
    struct task *task = CONTAINER_OF(work, struct task, work);
    thread_set_stop_flag(&task->job->future->stopping);
    if (task_hold(task))
        task->blocking_step(task);
    thread_set_stop_flag(NULL);
    task->hand_on(task);
}

static enum task_state send_to(struct thread_pool *pool, struct task *task,
                               void (*blocking_step)(struct task *task)) {
    task->blocking_step = blocking_step;
    task->hand_on = task->on_return;
    task->step = NULL;
    task->work.run = run_blocking_step;
    task_drop_hold(task);
    thread_pool_submit(pool, &task->work);
    return TASK_WAITING;
}

enum task_state task_wait_for_disk(struct task *task, void (*blocking_step)(struct task *task)) {
    return send_to(task->io->disk_threads, task, blocking_step);
}

enum task_state task_wait_for_server(struct task *task, void (*blocking_step)(struct task *task)) {
    return send_to(task->io->network_threads, task, blocking_step);
}

static bool pin_slot(struct task *task) {
    duct_error error;
    error.status = DUCT_OK;
    bool pinned =
        staging_pin(task->staging, task->slot_range.slot, task->transfer.memory.channel, &error);
    if (error.status)
        job_warn_of_pinning(task->job, &error);
    return pinned;
}

enum task_state task_start_copies(struct task *task, const struct copy *copies, size_t count,
                                  task_step *then) {
    struct channel *channel = task->transfer.memory.channel;
    const struct memory *memory = channel->place.memory;
    duct_error error;
    if (!task_hold(task))
        return TASK_DONE;
    if (memory->send(channel, copies, count, memory->pin && pin_slot(task), &task->fence, &error))
        return task_fail_naming_file(task, &error);
    if (!task->fence)
        return then ? then(task) : TASK_DONE;
    task->step = then;
    return TASK_COPYING;
}

/* A write that changes its route is fetched again, but must not be counted again. */
void task_sum(struct task *task) {
    const struct memory_end *memory = &task->transfer.memory;
    for (size_t index = 0; task->plan->add_crc && !task->is_summed && index < memory->count;
         index++) {
        const struct piece *piece = &memory->pieces[index];
        const unsigned char *bytes =
            task->in_place ? piece->data : task_staged(task) + piece->offset;
        task->plan->add_crc(task->plan, &task->transfer, piece, crc32_of(bytes, piece->row_bytes));
    }
    task->is_summed = true;
}

bool task_wants_checks(const struct task *task) {
    return task->job->settings->checksums != DUCT_OFF && crc_check_is_possible();
}

static enum task_state end_fetch(struct task *task) {
    task_sum(task);
    return task->after_fetch(task);
}

static void read_source_objects(struct task *task) {
    const struct memory_end *source = &task->transfer.memory;
    duct_error error;
    for (size_t index = 0; !task->is_lost && index < source->count; index++) {
        const struct piece *piece = &source->pieces[index];
        if (store_read(piece->source, piece->source_offset, task_staged(task) + piece->offset,
                       piece->row_bytes, &error))
            task_fail(task, &error);
    }
    task->step = end_fetch;
}

enum task_state task_fetch(struct task *task, task_step *then) {
    const struct memory_end *source = &task->transfer.memory;
    task->after_fetch = then;
    if (task->in_place)
        return end_fetch(task);
    if (source->pieces[0].source && source->pieces[0].source->is_from_server)
        return task_wait_for_server(task, read_source_objects);
    if (source->pieces[0].source)
        return task_wait_for_disk(task, read_source_objects);
    struct copy copies[MOST_PIECES];
    for (size_t index = 0; index < source->count; index++) {
        const struct piece *piece = &source->pieces[index];
        copies[index] = (struct copy){.to = task_staged(task) + piece->offset,
                                      .from = piece->data,
                                      .length = piece->row_bytes,
                                      .may_be_freed = task->plan->may_change};
    }
    return task_start_copies(task, copies, source->count, end_fetch);
}

bool task_has_arrived(const struct task *task) {
    return task->fence->channel->place.memory->has_arrived(task->fence);
}

static void await_copies(struct task *task) {
    const struct memory *memory = task->fence->channel->place.memory;
    duct_error error;
    if (memory->wait(task->fence, task->job->is_brief, &error))
        task_fail_naming_file(task, &error);
    memory->release(task->fence);
    task->fence = NULL;
}

bool task_copy_now(struct task *task, const struct copy *copies, size_t count) {
    if (task_start_copies(task, copies, count, NULL) == TASK_COPYING)
        await_copies(task);
    task->is_lost |= task->job->future->stopping;
    return !task->is_lost;
}

void task_clean_up(struct task *task) {
    if (task->release_side)
        task->release_side(task);
    if (task->clean_up)
        task->clean_up(task);
    task->release_side = task->clean_up = NULL;
}

enum task_state task_advance(struct task *task) {
    if (task->fence)
        await_copies(task);
    task_step *step = task->step;
    task->step = NULL;
    enum task_state state = step && task_hold(task) ? step(task) : TASK_DONE;
    if (state == TASK_DONE) {
        task_drop_hold(task);
        task_clean_up(task);
    }
    if (state == TASK_DONE && !task->is_lost) {
        task->job->future->done_bytes += task_bytes(task);
        task->plan->arrived(task->plan, &task->transfer);
    }
    return state;
}
