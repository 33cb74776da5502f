#include "engine/gpu_range.h"

#include "engine/gpu_batches.h"
#include "engine/side.h"
#include "transform/crc_check.h"
#include "transform/gpu/recipe.h"

/* Rows that go to separate places take the link this much longer. */
#define SPREAD_CROSSING 1.2

static bool is_summed(const struct task *task, const struct piece *piece) {
    return task->plan->add_crc || (piece->adds_to_check && task_wants_checks(task));
}

size_t gpu_range_sum_count(const struct task *task) {
    size_t count = 0;
    for (size_t index = 0; index < task->transfer.memory.count; index++)
        count += is_summed(task, &task->transfer.memory.pieces[index]);
    return count;
}

/* Without a cast a piece may end within an element, and is then moved byte by byte. */
static bool describe_move(const struct piece *piece, struct cast cast, struct gpu_move *move) {
    const struct arrangement *scatter = piece->scatter;
    size_t width = cast.to   ? duct_dtype_size(cast.to)
                   : scatter ? duct_dtype_size(scatter->dtype)
                             : 1;
    bool is_cut = !cast.to && (piece->scatter_offset | piece->row_bytes) % width;
    size_t to_bytes = is_cut ? 1 : width,
           from_bytes = cast.to ? duct_dtype_size(cast.from) : to_bytes;
    uint64_t row_length = piece->row_bytes / from_bytes;
    *move = (struct gpu_move){.chunk = GPU_NO_CHUNK,
                              .count = (uint32_t)(piece->rows * row_length),
                              .to = piece->data,
                              .from_layout = GPU_ONE_ELEMENT,
                              .to_layout = GPU_ONE_ELEMENT,
                              .conversion.item_bytes = (uint32_t)from_bytes};
    gpu_conversion_add_cast(&move->conversion, cast);
    gpu_layout_add_axis(&move->from_layout, piece->rows, (int64_t)piece->row_stride);
    gpu_layout_add_axis(&move->from_layout, row_length, (int64_t)from_bytes);
    if (!scatter)
        return gpu_layout_add_axis(&move->to_layout, move->count, (int64_t)to_bytes);
    move->to_layout.start = piece->scatter_offset / to_bytes;
    for (uint32_t axis = 0; axis < scatter->rank; axis++)
        if (!gpu_layout_add_axis(&move->to_layout, scatter->shape[axis], scatter->strides[axis]))
            return false;
    return gpu_layout_add_axis(&move->to_layout, width / to_bytes, 1);
}

static struct side_question question_for(const struct task *task, bool is_dma) {
    const struct transfer *transfer = &task->transfer;
    struct cast cast = transfer->cast;
    double nbytes = (double)task_bytes(task);
    struct side_question question = {
        /* The parts of a coalesced request use one slot in turn, so they cannot wait. */
        .has_kernels = task->first_part == task && !task->next_part && !task->plan->may_change,
        .needs_gpu = is_dma,
        .host_seconds = side_cast_seconds(cast),
        .host_crossing = (double)cast_bytes(cast, task_bytes(task)) / nbytes,
        .gpu_crossing = (double)transfer->range.length / nbytes,
        .scratch_bytes = transfer->range.length,
        .growth = cast_growth(cast),
    };
    bool is_spread = false;
    for (size_t index = 0; index < transfer->memory.count; index++) {
        struct gpu_move move;
        const struct piece *piece = &transfer->memory.pieces[index];
        is_spread |= piece->scatter != NULL;
        question.has_kernels &= !piece->scatter || describe_move(piece, cast, &move);
    }
    question.host_crossing *= is_spread ? SPREAD_CROSSING : 1;
    return question;
}

bool gpu_range_choose(struct task *task, bool is_dma) {
    const struct memory_end *memory = &task->transfer.memory;
    size_t sums = gpu_range_sum_count(task);
    if (!sums && task_is_verbatim(task))
        return false;
    struct side_question question = question_for(task, is_dma);
    if (!side_choose(task, &question))
        return false;
    /* Bytes that a CPU has just copied are summed there at next to no cost. */
    if (!is_dma && task->job->settings->decode_on != DUCT_DECODE_GPU)
        sums = 0;
    bool is_in_place = is_dma && task_is_verbatim(task);
    if (!gpu_share_create(task, sums, 0, is_in_place ? 0 : memory->count)) {
        task->way.side = SIDE_HOST_NO_ROOM;
        return false;
    }
    task->share->data_bytes = is_in_place ? 0 : task->transfer.range.length;
    return true;
}

bool gpu_range_has_sums(const struct task *task) {
    return task->share && task->share->work.sum_count;
}

static enum task_state take_results(struct task *task) {
    const struct transfer *transfer = &task->transfer;
    const struct gpu_sum *sum = task->share->work.sums;
    duct_error error;
    for (size_t index = 0; index < transfer->memory.count; index++) {
        const struct piece *piece = &transfer->memory.pieces[index];
        bool has_sum = gpu_range_has_sums(task) && is_summed(task, piece);
        if (has_sum && task->plan->add_crc)
            task->plan->add_crc(task->plan, transfer, piece, sum->value);
        else if (has_sum && !crc_check_add_sum(piece->check, transfer->range.offset + piece->offset,
                                               sum->value, sum->length))
            return side_start_over(task, SIDE_HOST_NO_KERNEL);
        sum += has_sum;
        if (piece->check && task_wants_checks(task) && crc_check_verdict(piece->check, &error))
            return task_fail(task, &error);
    }
    return TASK_DONE;
}

enum task_state gpu_range_run(struct task *task) {
    const struct memory_end *memory = &task->transfer.memory;
    struct gpu_share *share = task->share;
    struct gpu_sum *sum = share->work.sums;
    for (size_t index = 0; index < memory->count; index++) {
        const struct piece *piece = &memory->pieces[index];
        const unsigned char *from = share->data_bytes ? share->data + piece->offset : piece->data;
        if (gpu_range_has_sums(task) && is_summed(task, piece))
            *sum++ = (struct gpu_sum){from, (uint32_t)piece->row_bytes, GPU_CRC32, 0, 0, NULL};
        if (share->data_bytes) {
            describe_move(piece, task->transfer.cast, &share->moves[index]);
            share->moves[index].from = (uintptr_t)from;
        }
    }
    return gpu_batches_run(task, take_results);
}
