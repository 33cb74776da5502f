/* Decodes the sequences of four zstd blocks (RFC 8878, 3.1.1.3.2).
 *
 * Each state depends on the one before, and that chain is the longest wait in decoding a frame. So
 * a warp does nothing else, and three others work around it, in rounds of 32 sequences:
 *
 *   fetch     loads the bits that the next round may read into a ring
 *   follow    steps through the states, and notes their entries and the position of the bits
 *   extract   reads the lengths and offsets of the round before, in parallel
 *   finish    sums the lengths of the round before that, resolves repeated offsets, and stores */
#pragma once

#include "transform/gpu/kernels/decoding.h"
#include "transform/gpu/kernels/fse.h"

enum {
    SEQUENCE_BLOCKS = 4,
    ROUND_SEQUENCES = 32,
    KEPT_ROUNDS = 4,
    MOST_ROUND_BITS = ROUND_SEQUENCES * (9 + 8 + 9 + 16 + 31 + 16),
    RING_GRAINS = 128, /* over three rounds' bits */
    BLOCK_FETCHERS = 32 / SEQUENCE_BLOCKS,
    REPEAT_CODES = 4, /* the three recent offsets, and the latest less 1 */
};

enum sequence_stage { FOLLOW_STAGE, EXTRACT_STAGE, FINISH_STAGE, FETCH_STAGE };

struct sequence_codes {
    uint32_t symbol_count, most_log, table_start;
    uint32_t predefined_count, predefined_log;
    int8_t predefined[MOST_FSE_SYMBOLS];
    uint8_t extra_bits[MOST_FSE_SYMBOLS];
    uint32_t bases[MOST_FSE_SYMBOLS];
};

enum { LITERAL_CODES = 36, MATCH_CODES = 53 };
enum { OFFSET_TABLE = 512, MATCH_TABLE = 768, TABLE_ENTRIES = 1280 };

/* clang-format off */
DEVICE_TABLE struct sequence_codes sequence_codes[SEQUENCE_FIELDS] = {
    {LITERAL_CODES, 9, 0, LITERAL_CODES, 6,
     {4, 3, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 1, 1, 1, 2, 2, 2, 2, 2, 2, 2, 2, 2, 3, 2, 1, 1, 1, 1, 1,
      -1, -1, -1, -1},
     {0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1, 1, 1, 1, 2, 2, 3, 3, 4, 6, 7, 8, 9, 10, 11,
      12, 13, 14, 15, 16},
     {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 18, 20, 22, 24, 28, 32, 40, 48, 64,
      128, 256, 512, 1024, 2048, 4096, 8192, 16384, 32768, 65536}},
    {32, 8, OFFSET_TABLE, 29, 5,
     {1, 1, 1, 1, 1, 1, 2, 2, 2, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, -1, -1, -1, -1, -1},
     {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18, 19, 20, 21, 22, 23, 24, 25,
      26, 27, 28, 29, 30, 31},
     {0}},
    {MATCH_CODES, 9, MATCH_TABLE, MATCH_CODES, 6,
     {1, 4, 3, 2, 2, 2, 2, 2, 2, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1,
      1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, -1, -1, -1, -1, -1, -1, -1},
     {0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0,
      1, 1, 1, 1, 2, 2, 3, 3, 4, 4, 5, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16},
     {3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18, 19, 20, 21, 22, 23, 24, 25, 26, 27,
      28, 29, 30, 31, 32, 33, 34, 35, 37, 39, 41, 43, 47, 51, 59, 67, 83, 99, 131, 259, 515, 1027,
      2051, 4099, 8195, 16387, 32771, 65539}},
};
/* clang-format on */

struct fse_walk {
    uint32_t states[SEQUENCE_FIELDS];
    int32_t position;
};

struct sequence_totals {
    uint32_t literals, output, recent[3];
};

struct sequence_lane {
    uint32_t count; /* 0 if there is nothing to decode */
    uint32_t chunk, most_bytes;
    uint64_t *to;
    struct backward_bits bits;
    uint32_t logs[SEQUENCE_FIELDS];
    struct fse_walk walks[KEPT_ROUNDS]; /* at the start of each round */
    struct sequence_totals totals;
};

struct sequences_memory {
    /* The first grain is also at the end, so that no read needs to wrap. */
    quad rings[SEQUENCE_BLOCKS][RING_GRAINS + 1];
    uint32_t tables[SEQUENCE_BLOCKS][TABLE_ENTRIES];
    union {
        struct fse_distribution distributions[SEQUENCE_BLOCKS][SEQUENCE_FIELDS + 1];
        /* Three entries and a position, which become a literal length, an offset's code and the
         * sequence's length. */
        quad notes[KEPT_ROUNDS][ROUND_SEQUENCES][SEQUENCE_BLOCKS];
    };
    struct sequence_lane lanes[SEQUENCE_BLOCKS];
    /* Constant memory would serve a warp one symbol at a time. */
    uint32_t literal_bases[LITERAL_CODES], match_bases[MATCH_CODES];
    bool is_sound[SEQUENCE_BLOCKS][SEQUENCE_FIELDS + 1];
};

/* Reads the descriptions after the modes at `at`, up to that of `last_field`. Returns where that
 * one ends, or 0. */
DEVICE uint32_t read_distributions(const struct coded_block *block, uint32_t at,
                                   uint32_t last_field, struct fse_distribution *to) {
    const unsigned char *stored = IN_GLOBAL(const unsigned char, block->stored);
    uint32_t modes = stored[at++], end = block->end;
    for (uint32_t field = 0; field <= last_field; field++) {
        const struct sequence_codes *codes = &sequence_codes[field];
        uint32_t mode = mode_of_table(modes, field);
        if (mode == DESCRIBED_TABLE) {
            uint32_t used =
                fse_read(stored + at, end - at, codes->symbol_count, codes->most_log, to);
            if (!used)
                return 0;
            at += used;
        } else if (mode == RLE_TABLE) {
            if (at == end || stored[at] >= codes->symbol_count)
                return 0;
            to->log = 0;
            to->symbol_count = stored[at++] + 1u;
            for (uint32_t symbol = 0; symbol < to->symbol_count; symbol++)
                to->counts[symbol] = (int16_t)(symbol + 1 == to->symbol_count);
        } else if (mode == PREDEFINED_TABLE && field == last_field) {
            to->log = codes->predefined_log;
            to->symbol_count = codes->predefined_count;
            for (uint32_t symbol = 0; symbol < codes->predefined_count; symbol++)
                to->counts[symbol] = (int16_t)codes->predefined[symbol];
        }
    }
    return at;
}

DEVICE bool build_sequence_table(const struct coded_block *block, uint32_t index, uint32_t field,
                                 struct sequences_memory *memory) {
    struct fse_distribution *distribution = &memory->distributions[index][field];
    if (!read_distributions(block, block->tables_at[field], field, distribution))
        return false;
    memory->lanes[index].logs[field] = distribution->log;
    fse_build(distribution, memory->tables[index] + sequence_codes[field].table_start);
    return true;
}

DEVICE bool find_sequence_bits(const struct coded_block *block, uint32_t index,
                               struct sequences_memory *memory) {
    uint32_t at = read_distributions(block, block->modes_at, MATCH_LENGTHS,
                                     &memory->distributions[index][SEQUENCE_FIELDS]);
    return at && open_backward(block->stored + at, block->end - at, &memory->lanes[index].bits);
}

DEVICE void add_extra_bits(struct sequences_memory *memory, uint32_t index, uint32_t lane) {
    for (uint32_t field = 0; field < SEQUENCE_FIELDS; field++) {
        const struct sequence_codes *codes = &sequence_codes[field];
        uint32_t *table = memory->tables[index] + codes->table_start;
        for (uint32_t state = lane; state < 1u << memory->lanes[index].logs[field]; state += 32)
            table[state] |= (uint32_t)codes->extra_bits[fse_symbol(table[state])]
                            << FSE_EXTRA_SHIFT;
    }
}

/* The lowest grain that must be in the ring after a round that starts at `position`. */
DEVICE int32_t lowest_needed(int32_t position) {
    return (position - 2 * MOST_ROUND_BITS - 128) >> 7;
}

/* Of the grains from `low` to before `high`, those of one of `fetchers` threads. */
DEVICE void fetch_bits(const struct sequence_lane *lane, quad *ring, int32_t low, int32_t high,
                       uint32_t fetcher, int32_t fetchers) {
    for (int32_t index = low + (int32_t)fetcher; index < high; index += fetchers) {
        quad grain = backward_grain(lane->bits.grains, index);
        uint32_t slot = (uint32_t)index % RING_GRAINS;
        put_grain(&ring[slot], grain);
        if (!slot)
            put_grain(&ring[RING_GRAINS], grain);
    }
}

/* The 64 bits below `position`. */
DEVICE uint64_t ring_bits(const quad *ring, int32_t position) {
    uint32_t start = (uint32_t)position - 64;
    const uint32_t *words = (const uint32_t *)ring + start / 32 % (4 * RING_GRAINS);
    return (uint64_t)funnel_right(words[2], words[1], start) << 32 |
           funnel_right(words[1], words[0], start);
}

DEVICE void start_walk(struct sequence_lane *lane, const quad *ring) {
    int32_t position = lane->bits.end;
    for (uint32_t field = 0; field < SEQUENCE_FIELDS; field++) {
        uint32_t bits = (uint32_t)(ring_bits(ring, position) >> 32);
        lane->walks[0].states[field] = funnel_left(1, bits, lane->logs[field]);
        position -= (int32_t)lane->logs[field];
        lane->totals.recent[field] = inherited_offset(field);
    }
    lane->walks[0].position = position;
    lane->walks[KEPT_ROUNDS - 1].position = lane->bits.end;
    lane->totals.literals = lane->totals.output = 0;
}

/* Loading 64 bits beside the entries shortens the chain. If a sequence has more, this fails, and
 * the round must be repeated with care. Any bits give valid states, so it may pass the last. */
DEVICE bool follow_states(struct sequences_memory *memory, uint32_t index, uint32_t round,
                          bool is_careful) {
    struct sequence_lane *lane = &memory->lanes[index];
    const quad *ring = memory->rings[index];
    const uint32_t *tables = memory->tables[index];
    const uint32_t *literal_table = tables - (1 << lane->logs[LITERAL_LENGTHS]);
    const uint32_t *offset_table = tables + OFFSET_TABLE - (1 << lane->logs[OFFSETS]);
    const uint32_t *match_table = tables + MATCH_TABLE - (1 << lane->logs[MATCH_LENGTHS]);
    struct fse_walk walk = lane->walks[round % KEPT_ROUNDS];
    uint32_t most_bits = 0;
    UNROLLED_BY_4
    for (uint32_t step = 0; step < ROUND_SEQUENCES; step++) {
        uint32_t literal = literal_table[walk.states[LITERAL_LENGTHS]];
        uint32_t offset = offset_table[walk.states[OFFSETS]];
        uint32_t match = match_table[walk.states[MATCH_LENGTHS]];
        uint32_t sum = literal + offset + match, extra = sum >> FSE_EXTRA_SHIFT & 63;
        uint64_t window = is_careful ? ring_bits(ring, walk.position - (int32_t)extra)
                                     : ring_bits(ring, walk.position) << extra;
        uint32_t bits = (uint32_t)(window >> 32), total = extra + sum % 256;
        put_grain(&memory->notes[round % KEPT_ROUNDS][step][index],
                  grain_of(literal, offset, match, (uint32_t)walk.position));
        walk.states[LITERAL_LENGTHS] = fse_next_state(literal, bits);
        walk.states[MATCH_LENGTHS] = fse_next_state(match, funnel_left(bits, 0, literal));
        walk.states[OFFSETS] = fse_next_state(offset, funnel_left(bits, 0, literal + match));
        walk.position -= (int32_t)total;
        most_bits = greater_of(most_bits, total);
    }
    lane->walks[(round + 1) % KEPT_ROUNDS] = walk;
    return most_bits <= 64;
}

/* Takes the entry's extra bits from the top of `bits`, and returns them below `high`. */
DEVICE uint32_t take_extra_bits(uint64_t *bits, uint32_t entry, uint32_t high) {
    uint32_t count = entry >> FSE_EXTRA_SHIFT & 31, top = (uint32_t)(*bits >> 32);
    *bits <<= count;
    return funnel_left(high, top, count);
}

/* An offset's code is one of the REPEAT_CODES, or else the offset plus 3. */
DEVICE bool extract_sequence(const struct sequences_memory *memory, uint32_t index, quad *place,
                             uint32_t number) {
    const struct sequence_lane *lane = &memory->lanes[index];
    quad note = grain_at(place);
    uint32_t literal = note[0], offset = note[1], match = note[2];
    int32_t position = (int32_t)note[3];
    uint64_t bits = ring_bits(memory->rings[index], position);
    uint32_t code = take_extra_bits(&bits, offset, 1);
    uint32_t match_length = take_extra_bits(&bits, match, 0);
    uint32_t literal_length = take_extra_bits(&bits, literal, 0);
    match_length += memory->match_bases[fse_symbol(match)];
    literal_length += memory->literal_bases[fse_symbol(literal)];
    code -= code < REPEAT_CODES && literal_length;
    put_grain(place, grain_of(literal_length, code, literal_length + match_length, 0));
    /* The last sequence has no next states, and must use up the bits. */
    position -= (int32_t)((literal + offset + match) >> FSE_EXTRA_SHIFT & 63);
    return number >= lane->count || (code < GPU_MOST_CHUNK_BYTES + 3 &&
                                     (number + 1 < lane->count || position == lane->bits.start));
}

DEVICE bool extract_sequences(struct sequences_memory *memory, uint32_t index, uint32_t round,
                              uint32_t first) {
    bool is_sound = true;
    UNROLLED
    for (uint32_t each = 0; each < ROUND_SEQUENCES; each += BLOCK_FETCHERS)
        is_sound &= extract_sequence(memory, index,
                                     &memory->notes[round % KEPT_ROUNDS][first + each][index],
                                     round * ROUND_SEQUENCES + first + each);
    return is_sound;
}

DEVICE uint64_t finish_sequence(struct sequence_totals *totals, quad note) {
    uint32_t *recent = totals->recent, code = note[1];
    uint32_t offset = code == 3 ? recent[0] - 1 : code - 3;
    offset = code == 2 ? recent[2] : offset;
    offset = code == 1 ? recent[1] : offset;
    offset = code == 0 ? recent[0] : offset;
    recent[2] = code >= 2 ? recent[1] : recent[2];
    recent[1] = code >= 1 ? recent[0] : recent[1];
    recent[0] = offset;
    totals->literals += note[0];
    totals->output += note[2];
    return pack_sequence(totals->literals, totals->output, offset);
}

/* Checks the length in each round, so that it cannot wrap unnoticed. */
DEVICE bool finish_sequences(struct sequences_memory *memory, uint32_t index, uint32_t round) {
    struct sequence_lane *lane = &memory->lanes[index];
    quad(*notes)[SEQUENCE_BLOCKS] = memory->notes[round % KEPT_ROUNDS];
    struct sequence_totals totals = lane->totals;
    uint32_t first = round * ROUND_SEQUENCES;
    uint32_t count = lesser_of(lane->count - first, ROUND_SEQUENCES);
    uint64_t *to = IN_GLOBAL(uint64_t, lane->to + first);
    UNROLLED_BY_4
    for (uint32_t step = 0; step < count; step++)
        to[step] = finish_sequence(&totals, grain_at(&notes[step][index]));
    lane->totals = totals;
    return totals.output <= lane->most_bytes;
}

/* Returns false if the block is damaged. */
DEVICE bool run_stage(struct sequences_memory *memory, uint32_t stage, uint32_t turn,
                      uint32_t index, uint32_t helper) {
    const struct sequence_lane *lane = &memory->lanes[index];
    uint32_t round = stage == FETCH_STAGE ? turn : turn - stage;
    if (round >= (lane->count + ROUND_SEQUENCES - 1) / ROUND_SEQUENCES)
        return true;
    if (stage == EXTRACT_STAGE)
        return extract_sequences(memory, index, round, helper);
    if (stage == FINISH_STAGE)
        return helper || finish_sequences(memory, index, round);
    if (stage == FETCH_STAGE)
        fetch_bits(
            lane, memory->rings[index], lowest_needed(lane->walks[round % KEPT_ROUNDS].position),
            lowest_needed(lane->walks[(round - 1) % KEPT_ROUNDS].position), helper, BLOCK_FETCHERS);
    else if (!helper && !follow_states(memory, index, round, false))
        follow_states(memory, index, round, true);
    return true;
}

DEVICE void open_lane(const struct gpu_work *work, const struct coded_block *block, uint32_t index,
                      struct sequences_memory *memory) {
    struct sequence_lane *lane = &memory->lanes[index];
    lane->count = block->sequence_count;
    lane->chunk = block->chunk;
    lane->most_bytes = block->most_bytes;
    lane->to = block->sequences;
    for (uint32_t part = 0; lane->count && part <= SEQUENCE_FIELDS; part++)
        if (!memory->is_sound[index][part]) {
            lane->count = 0;
            refuse_chunk(work, block->chunk);
        }
}

DEVICE void prepare_sequences(const struct gpu_work *work, const struct coded_block *blocks,
                              uint32_t count, struct sequences_memory *memory) {
    EACH_THREAD(thread) {
        uint32_t index = thread % 32, field = thread / 32;
        if (index < count && blocks[index].sequence_count)
            memory->is_sound[index][field] =
                field < SEQUENCE_FIELDS ? build_sequence_table(&blocks[index], index, field, memory)
                                        : find_sequence_bits(&blocks[index], index, memory);
    }
    BARRIER();
    EACH_THREAD(thread) {
        if (thread < count)
            open_lane(work, &blocks[thread], thread, memory);
        else if (thread < SEQUENCE_BLOCKS)
            memory->lanes[thread].count = 0;
        if (thread < LITERAL_CODES)
            memory->literal_bases[thread] = sequence_codes[LITERAL_LENGTHS].bases[thread];
        if (thread < MATCH_CODES)
            memory->match_bases[thread] = sequence_codes[MATCH_LENGTHS].bases[thread];
    }
    BARRIER();
    EACH_THREAD(thread) {
        uint32_t index = thread / 32;
        const struct sequence_lane *lane = &memory->lanes[index];
        if (!lane->count)
            continue;
        fetch_bits(lane, memory->rings[index], lowest_needed(lane->bits.end),
                   (lane->bits.end >> 7) + 1, thread % 32, 32);
        add_extra_bits(memory, index, thread % 32);
    }
    BARRIER();
    EACH_THREAD(thread) {
        if (thread < count && memory->lanes[thread].count)
            start_walk(&memory->lanes[thread], memory->rings[thread]);
    }
    BARRIER();
}

/* The literals that are left come last. */
DEVICE bool close_lane(const struct sequence_totals *totals, struct coded_block *block) {
    block->decoded_bytes = totals->output + block->literal_count - totals->literals;
    for (uint32_t slot = 0; slot < 3; slot++)
        block->recent_offsets[slot] = totals->recent[slot];
    return totals->literals <= block->literal_count && block->decoded_bytes <= block->most_bytes;
}

/* Of up to SEQUENCE_BLOCKS blocks. `first_warp` follows the states. */
DEVICE void decode_sequences(const struct gpu_work *work, struct coded_block *blocks,
                             uint32_t count, uint32_t first_warp, struct sequences_memory *memory) {
    prepare_sequences(work, blocks, count, memory);
    uint32_t most = 0;
    for (uint32_t index = 0; index < count; index++)
        most = greater_of(most, memory->lanes[index].count);
    uint32_t end = (most + ROUND_SEQUENCES - 1) / ROUND_SEQUENCES + FINISH_STAGE;
    for (uint32_t now = 0; now < end; now++) {
        EACH_THREAD(thread) {
            uint32_t stage = (thread / 32 - first_warp) % 4, index = thread % SEQUENCE_BLOCKS;
            if (!run_stage(memory, stage, now, index, thread % 32 / SEQUENCE_BLOCKS))
                refuse_chunk(work, memory->lanes[index].chunk);
        }
        BARRIER();
    }
    EACH_THREAD(thread) {
        if (thread < count && memory->lanes[thread].count &&
            !close_lane(&memory->lanes[thread].totals, &blocks[thread]))
            refuse_chunk(work, blocks[thread].chunk);
    }
}
