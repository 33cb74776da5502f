/* Executes sequences, of zstd or LZ4, with all threads of a block.
 *
 * The output is made a tile at a time, with a cell for each byte. Literals, and matches from before
 * the tile, are loaded at once. Any other cell points to an earlier cell. It copies that cell until
 * it holds a byte, which halves every chain of matches each time. */
#pragma once

#include "transform/gpu/decode_shapes.h"
#include "transform/gpu/kernels/copying.h"

enum {
    TILE_BYTES = 8192,
    TILE_ROWS = TILE_BYTES / 32,
    THREAD_CELLS = TILE_BYTES / TILE_THREADS,
    CELL_GROUP = 4,      /* that a thread looks up together, to overlap the waits */
    FIRST_POINTER = 256, /* a smaller cell is a byte */
    JUMPS_PER_ROUND = 2,
    MOST_JUMP_ROUNDS = 16,
    LONG_RUN_BYTES = 2048, /* from which a plain copy or fill is faster than a tile */
};

/* Positions count from the chunk's first decoded byte. Each sequence starts where the one before
 * ends, and only the last may be empty. */
struct __attribute__((aligned(GPU_GRAIN))) tile_sequence {
    uint32_t match_start, end;
    uint32_t literal_shift; /* a literal's index less its position, modulo 2^32 */
    uint32_t offset;
};

/* Which sequence each of 32 bytes belongs to. */
struct __attribute__((aligned(8))) tile_row {
    uint32_t first;
    uint32_t starts; /* a bit where each later sequence starts. It is 0 between tiles */
};

struct tile_index {
    struct tile_row rows[TILE_ROWS];
    uint32_t next_sequence; /* the one at the tile's end */
    bool has_pointers[MOST_JUMP_ROUNDS];
};

struct __attribute__((aligned(GPU_GRAIN))) tile_cells {
    uint16_t cells[TILE_BYTES];
};

struct tile_batch {
    /* These three are shared. */
    const struct tile_sequence *sequences;
    struct tile_index *index;
    uint16_t *cells;
    const unsigned char *literals;
    unsigned char *output;
    uint32_t count;
    uint32_t current, position; /* how far it has been executed */
};

DEVICE void put_sequence(struct tile_sequence *to, uint32_t match_start, uint32_t end,
                         uint32_t literals_end, uint32_t offset) {
    put_grain(to, grain_of(match_start, end, literals_end - match_start, offset));
}

DEVICE struct tile_sequence sequence_at(const struct tile_sequence *place) {
    quad grain = grain_at(place);
    struct tile_sequence sequence = {grain[0], grain[1], grain[2], grain[3]};
    return sequence;
}

DEVICE void clear_rows(struct tile_index *index, uint32_t thread) {
    for (uint32_t row = thread; row < TILE_ROWS; row += TILE_THREADS)
        index->rows[row].starts = 0;
}

/* The tile's cell 0 is at `base`, and the bytes from the batch's position to `end` are made. */
DEVICE void index_sequences(const struct tile_batch *batch, uint32_t base, uint32_t end,
                            uint32_t thread) {
    struct tile_index *index = batch->index;
    if (thread < MOST_JUMP_ROUNDS)
        index->has_pointers[thread] = false;
    for (uint32_t each = batch->current + thread; each < batch->count; each += TILE_THREADS) {
        uint32_t start = each == batch->current ? base : batch->sequences[each - 1].end;
        uint32_t after = batch->sequences[each].end;
        if (start <= end && end < after)
            index->next_sequence = each;
        if (start >= end)
            return;
        uint32_t low = start - base, high = lesser_of(after, end) - base;
        if (low % 32)
            atomic_xor(&index->rows[low / 32].starts, 1u << low % 32);
        for (uint32_t row = (low + 31) / 32; 32 * row < high; row++)
            index->rows[row].first = each;
    }
}

DEVICE struct tile_sequence sequence_of_cell(const struct tile_batch *batch, uint32_t cell) {
    uint64_t row = *(const uint64_t *)&batch->index->rows[cell / 32];
    uint32_t later = (uint32_t)__builtin_popcount((uint32_t)(row >> 32) << (31 - cell % 32));
    return sequence_at(&batch->sequences[(uint32_t)row + later]);
}

/* To save branches, cells before the batch's position or after `last` copy the nearest one. */
DEVICE void load_group(const struct tile_batch *batch, uint32_t base, uint32_t first, uint32_t last,
                       uint32_t *own) {
    struct tile_sequence sequences[CELL_GROUP];
    uint32_t positions[CELL_GROUP], sources[CELL_GROUP];
    bool has_overlap = false;
    UNROLLED
    for (uint32_t each = 0; each < CELL_GROUP; each++) {
        uint32_t cell = lesser_of(first + each * TILE_THREADS, last);
        positions[each] = greater_of(base + cell, batch->position);
        sequences[each] = sequence_of_cell(batch, cell);
        sources[each] = positions[each] - sequences[each].offset;
        has_overlap |= positions[each] >= sequences[each].match_start + sequences[each].offset;
    }
    /* A match that overlaps itself repeats the bytes before it. */
    if (has_overlap) {
        UNROLLED
        for (uint32_t each = 0; each < CELL_GROUP; each++) {
            uint32_t start = sequences[each].match_start, offset = sequences[each].offset;
            sources[each] = start - offset + (positions[each] - start) % greater_of(offset, 1);
        }
    }
    UNROLLED
    for (uint32_t each = 0; each < CELL_GROUP; each++) {
        bool is_literal = positions[each] < sequences[each].match_start;
        const unsigned char *from = is_literal ? batch->literals : batch->output;
        uint32_t index =
            is_literal ? positions[each] + sequences[each].literal_shift : sources[each];
        own[each] = FIRST_POINTER + sources[each] - base;
        if (is_literal | (sources[each] < batch->position))
            own[each] = IN_GLOBAL(const unsigned char, from)[index];
    }
}

/* Returns all of the thread's cells, ORed. The loads come first, so that they overlap. */
DEVICE uint32_t load_cells(const struct tile_batch *batch, uint32_t base, uint32_t end,
                           uint32_t *own, uint32_t thread) {
    uint32_t all = 0;
    UNROLLED
    for (uint32_t each = 0; each < THREAD_CELLS; each++)
        own[each] = 0;
    UNROLLED
    for (uint32_t each = 0; each < THREAD_CELLS; each += CELL_GROUP)
        if (each * TILE_THREADS < end - base)
            load_group(batch, base, each * TILE_THREADS + thread, end - base - 1, own + each);
    UNROLLED
    for (uint32_t each = 0; each < THREAD_CELLS; each++) {
        batch->cells[each * TILE_THREADS + thread] = (uint16_t)own[each];
        all |= own[each];
    }
    return all;
}

/* Others write the cells meanwhile, but a cell's old and new values both lead to its byte. */
DEVICE uint32_t jump_cells(volatile uint16_t *cells, uint32_t *own, uint32_t thread) {
    uint32_t all = 0;
    UNROLLED
    for (uint32_t jump = 0; jump < JUMPS_PER_ROUND; jump++) {
        UNROLLED
        for (uint32_t each = 0; each < THREAD_CELLS; each++)
            if (own[each] >= FIRST_POINTER)
                own[each] = cells[own[each] - FIRST_POINTER];
    }
    UNROLLED
    for (uint32_t each = 0; each < THREAD_CELLS; each++) {
        cells[each * TILE_THREADS + thread] = (uint16_t)own[each];
        all |= own[each];
    }
    return all;
}

DEVICE uint32_t bytes_of_cells(uint32_t first_two, uint32_t last_two) {
    return ((first_two | first_two >> 8) & 0xffff) | (last_two | last_two >> 8) << 16;
}

DEVICE void store_cells(const struct tile_batch *batch, uint32_t base, uint32_t end,
                        uint32_t thread) {
    unsigned char *to = IN_GLOBAL(unsigned char, batch->output + base);
    uint32_t low = batch->position - base, high = end - base;
    for (uint32_t first = 8 * thread; first < high; first += 8 * TILE_THREADS) {
        if (first >= low && first + 8 <= high) {
            quad cells = grain_at(&batch->cells[first]);
            *(uint64_t *)(to + first) = bytes_of_cells(cells[0], cells[1]) |
                                        (uint64_t)bytes_of_cells(cells[2], cells[3]) << 32;
            continue;
        }
        for (uint32_t cell = greater_of(first, low); cell < lesser_of(first + 8, high); cell++)
            to[cell] = (unsigned char)batch->cells[cell];
    }
}

DEVICE void execute_tile(struct tile_batch *batch, uint32_t batch_end) {
    uint32_t base = batch->position / 32 * 32, end = lesser_of(base + TILE_BYTES, batch_end);
    uint32_t PER_THREAD(own, TILE_THREADS)[THREAD_CELLS], PER_THREAD(all, TILE_THREADS);
    bool *has_pointers = batch->index->has_pointers;
    EACH_THREAD(thread) {
        index_sequences(batch, base, end, thread);
    }
    BARRIER();
    uint32_t next = end < batch_end ? batch->index->next_sequence : batch->count;
    EACH_THREAD(thread) {
        OWN(all, thread) = load_cells(batch, base, end, OWN(own, thread), thread);
        if (OWN(all, thread) >= FIRST_POINTER)
            has_pointers[0] = true;
    }
    BARRIER();
    for (uint32_t round = 0; has_pointers[round]; round++) {
        EACH_THREAD(thread) {
            if (OWN(all, thread) >= FIRST_POINTER)
                OWN(all, thread) = jump_cells(batch->cells, OWN(own, thread), thread);
            if (OWN(all, thread) >= FIRST_POINTER)
                has_pointers[round + 1] = true;
        }
        BARRIER();
    }
    EACH_THREAD(thread) {
        store_cells(batch, base, end, thread);
        clear_rows(batch->index, thread);
    }
    BARRIER();
    batch->position = end;
    batch->current = next;
}

/* Returns false unless the batch goes on with one. */
DEVICE bool execute_long_run(struct tile_batch *batch) {
    struct tile_sequence sequence = sequence_at(&batch->sequences[batch->current]);
    uint32_t position = batch->position;
    bool is_literal = position < sequence.match_start;
    bool is_fill = !is_literal && sequence.offset == 1;
    uint32_t length = is_literal ? sequence.match_start - position
                      : is_fill  ? sequence.end - position
                                 : lesser_of(sequence.end - position, sequence.offset);
    if (length < LONG_RUN_BYTES)
        return false;
    unsigned char *to = batch->output + position;
    const unsigned char *from =
        is_literal ? batch->literals + (position + sequence.literal_shift) : to - sequence.offset;
    EACH_THREAD(thread) {
        if (is_fill)
            fill_together(to, *from, length, thread, TILE_THREADS);
        else
            copy_together(to, from, length, thread, TILE_THREADS);
    }
    BARRIER();
    batch->position += length;
    batch->current += batch->position == sequence.end;
    return true;
}

/* Of a batch with at least one byte left. It stops once no more than `slack` bytes are left. */
DEVICE void execute_batch(struct tile_batch *batch, uint32_t slack) {
    uint32_t end = batch->sequences[batch->count - 1].end;
    do {
        if (!execute_long_run(batch))
            execute_tile(batch, end);
    } while (end - batch->position > slack);
}
