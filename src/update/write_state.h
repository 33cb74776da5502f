/* A write in progress, as its plan (write.c) and its steps (write_steps.c) share it.
 *
 * Pieces of the source are fetched into blocks. A full block's chunks are encoded, and collected by
 * file. A file that has all its chunks is committed. */
#pragma once

#include "engine/task.h"
#include "update/file_change.h"
#include "update/order.h"
#include "update/source_layout.h"
#include "update/values.h"

/* The selected elements of some chunks, in the array's dtype. Each chunk's are dense. */
struct block {
    struct link link;
    struct block *next; /* of all that the write has */
    struct region_part part;
    uint64_t nbytes;
    pthread_mutex_t mutex; /* the first piece allocates the memory */
    struct pooled_buffer memory;
    uint64_t piece_count, started_pieces, fetched_pieces;
    uint64_t chunk_count, started_chunks, encoded_chunks;
};

/* What one transfer does. */
struct write_step {
    struct write_step *next; /* of all that the write has */
    enum { STEP_CHECK, STEP_FETCH, STEP_ENCODE, STEP_COMMIT } kind;
    struct block *block;
    uint64_t first, count; /* its piece, or its chunks */
    uint64_t nbytes;       /* in the slot, or committed */
    uint64_t merged_bytes; /* of the old files that it reads, if they were not compressed */
    struct queue files;    /* that it has completed, or commits */
};

struct write {
    struct plan plan;
    struct store_object object; /* stands for the array in transfers */
    struct target *target;
    struct region region;
    struct source_layout layout;
    struct value_conversion conversion;
    struct turn turn;
    struct mutable_folder folder;
    duct_memory memory;
    void *stream;
    struct job *job;
    struct channel *channel;
    unsigned merging_threads;
    duct_future *copied; /* resolves once the source is free; NULL unless a caller waits for that */
    void (*on_end)(void *owner);
    void *owner;

    /* It is taken under the scheduler's lock, so nothing that takes the process lock, such as the
     * buffer pool, may be called with it. */
    pthread_mutex_t mutex;
    struct region_part whole, tile;
    uint64_t tile_count, next_tile, block_count, next_block;
    struct block *blocks, *fetching;
    struct queue full_blocks, complete_files;
    void *open_files; /* a search tree of those that lack chunks */
    struct write_step *steps, *chosen;
    enum { UNCHECKED, CHECKING, CHECKED } check;
    uint64_t unfetched_bytes, uncommitted_bytes;
    uint64_t held_bytes; /* its share of order_held_bytes */
    uint64_t busy_bytes; /* those of them that will be freed without a further block */
    uint64_t merged_bytes;
    unsigned commits;
};

static inline const struct grid *write_grid(const struct write *write) {
    return &write->target->array->grid;
}

static inline const uint64_t *write_chunk_shape(const struct write *write) {
    return chunked_array_coding(write->target->array)->shape;
}

/* Needs the lock. */
static inline void write_hold(struct write *write, uint64_t nbytes) {
    write->held_bytes += nbytes;
    order_held_bytes += nbytes;
}

/* The first step of each task. */
enum task_state write_step_begin(struct task *task);
