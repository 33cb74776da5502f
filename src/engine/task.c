#include "engine/task.h"

#include "base/error.h"
#include "base/settings.h"
#include "codec/strided.h"
#include "store/store.h"

_Static_assert((size_t)MOST_PIECES <= (size_t)MOST_COPIES, "every piece may become a copy");

unsigned char *task_staged(const struct task *task) {
    return staging_slot(task->staging, task->slot) +
           task->transfer.source.offset % task->block_bytes;
}

void task_fail(struct task *task, const duct_error *error) {
    task->is_read = false;
    future_fail(task->job->future, error);
}

static void fail_naming_file(struct task *task, duct_error *error) {
    error_prefix(error, "%s", task->transfer.source.object->path);
    task_fail(task, error);
}

/* Packs each owner's rows within the slot, so that a slice costs one copy and not one a row. */
static size_t gather_copies(struct task *task, struct copy *copies) {
    const struct memory_end *sink = &task->transfer.sink;
    unsigned char *staged = task_staged(task), *packed_end = NULL;
    size_t count = 0;
    for (size_t index = 0; index < sink->count; index++) {
        const struct piece *piece = &sink->pieces[index];
        if (!index || piece->owner != piece[-1].owner ||
            piece->data != piece[-1].data + piece[-1].rows * piece[-1].row_bytes) {
            packed_end = staged + piece->offset;
            copies[count++] = (struct copy){piece->data, packed_end, 0};
        }
        strided_gather(packed_end, staged + piece->offset, piece->row_bytes, piece->rows,
                       piece->row_stride);
        packed_end += piece->rows * piece->row_bytes;
        copies[count - 1].length += piece->rows * piece->row_bytes;
    }
    return count;
}

static bool pin_slot(struct task *task) {
    duct_error error;
    error.status = DUCT_OK;
    bool pinned = staging_pin(task->staging, task->slot, task->transfer.sink.channel, &error);
    if (error.status && !atomic_exchange(&task->job->has_warned, true))
        settings_log(task->job->settings, DUCT_LOG_WARNING, "%s: %s; copies will be slower",
                     task->job->options.path, error.message);
    return pinned;
}

void task_send(struct task *task) {
    task->fence = NULL;
    if (task->finish_read && !task->job->future->stopping)
        task->finish_read(task);
    if (!task->is_read || task->in_place)
        return;
    if (task->job->future->stopping) {
        task->is_read = false;
        return;
    }
    struct channel *channel = task->transfer.sink.channel;
    const struct memory *memory = channel->place.memory;
    struct copy copies[MOST_PIECES];
    size_t count = gather_copies(task, copies);
    duct_error error;
    if (memory->send(channel, copies, count, memory->pin && pin_slot(task), &task->fence, &error))
        fail_naming_file(task, &error);
}

void task_settle(struct task *task) {
    const struct memory_end *sink = &task->transfer.sink;
    if (task->fence) {
        duct_error error;
        if (sink->channel->place.memory->wait(task->fence, &error))
            fail_naming_file(task, &error);
        sink->channel->place.memory->release(task->fence);
    }
    if (!task->is_read)
        return;
    uint64_t nbytes = 0;
    for (size_t index = 0; index < sink->count; index++)
        nbytes += sink->pieces[index].rows * sink->pieces[index].row_bytes;
    task->job->future->report.tallies[task->lane][task->reason] += nbytes;
    task->job->future->done_bytes += nbytes;
    task->plan->arrived(task->plan, &task->transfer);
}
