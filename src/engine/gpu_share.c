#include "engine/gpu_share.h"

#include "base/error.h"
#include "memory/cuda/scratch.h"

#include <stdlib.h>
#include <string.h>

/* Points the lists into `memory`, which has gpu_work_list_bytes(), and returns the moves. */
static struct gpu_move *place_lists(struct gpu_work *work, void *memory) {
    work->sums = memory;
    work->chunks = (struct gpu_chunk *)(work->sums + work->sum_count);
    struct gpu_move *moves = (struct gpu_move *)(work->chunks + work->chunk_count);
    work->moves = moves;
    return moves;
}

struct gpu_share *gpu_share_create(struct task *task, size_t sums, size_t chunks, size_t moves) {
    struct gpu_share *share = malloc(sizeof *share + gpu_work_list_bytes(sums, chunks, moves));
    if (!share)
        return NULL;
    *share = (struct gpu_share){.task = task,
                                .work = {.sum_count = (uint32_t)sums,
                                         .chunk_count = (uint32_t)chunks,
                                         .move_count = (uint32_t)moves}};
    share->moves = place_lists(&share->work, share + 1);
    return task->share = share;
}

/* NULL for a task that must no longer touch the caller's memory. */
static const struct gpu_work *work_of(const struct link *link) {
    const struct gpu_share *share = CONTAINER_OF(link, struct gpu_share, link);
    return share->task->is_lost ? NULL : &share->work;
}

static void add_counts(struct gpu_work *all, const struct gpu_work *part) {
    all->sum_count += part->sum_count;
    all->chunk_count += part->chunk_count;
    all->move_count += part->move_count;
}

static void clear_counts(struct gpu_work *all) {
    all->sum_count = all->chunk_count = all->move_count = 0;
}

static void append(struct gpu_work *all, struct gpu_move *moves, const struct gpu_work *part) {
    for (uint32_t index = 0; index < part->sum_count; index++) {
        struct gpu_sum *sum = &all->sums[all->sum_count + index];
        *sum = part->sums[index];
        sum->chunk += all->chunk_count;
    }
    memcpy(all->chunks + all->chunk_count, part->chunks, part->chunk_count * sizeof *part->chunks);
    for (uint32_t index = 0; index < part->move_count; index++) {
        struct gpu_move *move = &moves[all->move_count + index];
        *move = part->moves[index];
        move->chunk += move->chunk == GPU_NO_CHUNK ? 0 : (int32_t)all->chunk_count;
    }
    add_counts(all, part);
}

static void hand_out(struct gpu_work *all, const struct gpu_work *part) {
    memcpy(part->sums, all->sums + all->sum_count, part->sum_count * sizeof *part->sums);
    memcpy(part->chunks, all->chunks + all->chunk_count, part->chunk_count * sizeof *part->chunks);
    add_counts(all, part);
}

duct_status gpu_shares_run(const struct queue *shares, struct gpu_scratch *scratch,
                           struct gpu_work work, duct_error *error) {
    for (const struct link *link = shares->first; link; link = link->next)
        if (work_of(link))
            add_counts(&work, work_of(link));
    if (!work.sum_count && !work.move_count)
        return DUCT_OK;
    void *lists = malloc(gpu_work_list_bytes(work.sum_count, work.chunk_count, work.move_count));
    if (!lists)
        return fail_memory(error);
    struct gpu_move *moves = place_lists(&work, lists);
    clear_counts(&work);
    for (const struct link *link = shares->first; link; link = link->next)
        if (work_of(link))
            append(&work, moves, work_of(link));
    duct_status status = gpu_scratch_run(scratch, &work, error);
    clear_counts(&work);
    for (const struct link *link = shares->first; link; link = link->next)
        if (work_of(link))
            hand_out(&work, work_of(link));
    free(lists);
    return status;
}
