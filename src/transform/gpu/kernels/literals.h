/* Huffman-coded literals (RFC 8878, 4.2). A thread block builds the tables of eight zstd blocks,
 * and then one warp decodes their 32 streams. */
#pragma once

#include "transform/gpu/kernels/decoding.h"
#include "transform/gpu/kernels/fse.h"

enum {
    LITERAL_BLOCKS = 8,
    HUFFMAN_BITS = 11, /* the longest code. Every table is indexed by this many bits */
    WEIGHT_LOG = 6,
    TABLE_FILLERS = ENTROPY_THREADS / LITERAL_BLOCKS,
    /* Each lane reads from a buffer. If it read global memory, some lane would stall the warp at
     * nearly every symbol. */
    LANE_GRAINS = 8,
    GRAIN_MARGIN_BITS = GPU_GRAIN * HUFFMAN_BITS + 64, /* what decoding one grain may read */
};

struct huffman_tree {
    uint32_t log; /* 0 if there is nothing to decode */
    uint32_t symbol_count;
    uint16_t starts[HUFFMAN_BITS + 1]; /* of each weight's entries. At first, its symbols' count */
};

union huffman_table {
    uint16_t entries[1 << HUFFMAN_BITS]; /* the code's length, and in the high byte its symbol */
    quad alignment;
    struct {
        struct fse_distribution distribution;
        uint32_t table[1 << WEIGHT_LOG];
    } weights;
};

struct literals_memory {
    union huffman_table tables[LITERAL_BLOCKS];
    struct huffman_tree trees[LITERAL_BLOCKS];
    union {
        /* The weight, and above its 4 bits how many earlier symbols have that weight. */
        uint16_t symbols[LITERAL_BLOCKS][256 + 2];
        uint32_t buffers[4 * LANE_GRAINS][32]; /* a lane's words are in one bank */
    };
};

DEVICE void add_weight(struct huffman_tree *tree, uint16_t *symbols, uint32_t symbol,
                       uint32_t weight) {
    symbols[symbol] = (uint16_t)(weight | (uint32_t)tree->starts[weight]++ << 4);
}

/* These two return the number of weights, or 0. */
DEVICE uint32_t read_direct_weights(const unsigned char *bytes, uint32_t count,
                                    struct huffman_tree *tree, uint16_t *symbols) {
    for (uint32_t symbol = 0; symbol < count; symbol++) {
        uint32_t weight = bytes[symbol / 2] >> (symbol % 2 ? 0 : 4) & 15;
        if (weight > HUFFMAN_BITS)
            return 0;
        add_weight(tree, symbols, symbol, weight);
    }
    return count;
}

/* The 8 bits below `position`, as the top of a word. */
DEVICE uint32_t weight_bits(const unsigned char *bytes, uint32_t position) {
    uint32_t at = position / 8, below = at ? bytes[at - 1] : 0;
    return ((uint32_t)bytes[at] << 8 | below) << (24 - position % 8);
}

DEVICE uint32_t read_coded_weights(const unsigned char *bytes, uint32_t length,
                                   union huffman_table *room, struct huffman_tree *tree,
                                   uint16_t *symbols) {
    struct fse_distribution *distribution = &room->weights.distribution;
    uint32_t used = fse_read(bytes, length, HUFFMAN_BITS + 1, WEIGHT_LOG, distribution);
    if (!used || !bytes[length - 1])
        return 0;
    fse_build(distribution, room->weights.table);
    uint32_t log = distribution->log, size = 1u << log;
    uint32_t position = 8 * (length - used - 1) + highest_bit(bytes[length - 1]);
    if (position < 2 * log)
        return 0;
    bytes += used;
    uint32_t state = funnel_left(1, weight_bits(bytes, position), log);
    uint32_t other = funnel_left(1, weight_bits(bytes, position - log), log);
    position -= 2 * log;
    /* Two states take turns, until one lacks the bits to go on. */
    for (uint32_t symbol = 0; symbol < 254; symbol++) {
        uint32_t entry = room->weights.table[state - size], bits = weight_bits(bytes, position);
        add_weight(tree, symbols, symbol, fse_symbol(entry));
        if (entry % 256 > position) {
            add_weight(tree, symbols, symbol + 1, fse_symbol(room->weights.table[other - size]));
            return symbol + 2;
        }
        position -= entry % 256;
        state = other;
        other = fse_next_state(entry, bits);
    }
    return 0;
}

DEVICE bool read_tree(const unsigned char *bytes, union huffman_table *room,
                      struct huffman_tree *tree, uint16_t *symbols) {
    for (uint32_t weight = 0; weight <= HUFFMAN_BITS; weight++)
        tree->starts[weight] = 0;
    uint32_t count = *bytes < 128 ? read_coded_weights(bytes + 1, *bytes, room, tree, symbols)
                                  : read_direct_weights(bytes + 1, *bytes - 127u, tree, symbols);
    uint32_t total = 0;
    for (uint32_t weight = 1; weight <= HUFFMAN_BITS; weight++)
        total += (uint32_t)tree->starts[weight] << (weight - 1);
    if (!count || !total || total >= 1 << HUFFMAN_BITS)
        return false;
    /* The last symbol has the weight that fills the table. */
    uint32_t log = highest_bit(total) + 1, rest = (1u << log) - total;
    add_weight(tree, symbols, count, highest_bit(rest) + 1);
    if (rest & (rest - 1) || !tree->starts[1])
        return false;
    for (uint32_t weight = 1, start = 0; weight <= log; weight++) {
        uint32_t entries = (uint32_t)tree->starts[weight] << (weight - 1 + HUFFMAN_BITS - log);
        tree->starts[weight] = (uint16_t)start;
        start += entries;
    }
    tree->log = log;
    tree->symbol_count = count + 1;
    return true;
}

DEVICE void fill_huffman_table(const struct huffman_tree *tree, const uint16_t *symbols,
                               uint16_t *entries, uint32_t filler) {
    for (uint32_t symbol = filler; symbol < tree->symbol_count; symbol += TABLE_FILLERS) {
        uint32_t weight = symbols[symbol] % 16u, length = tree->log + 1 - weight;
        if (!weight)
            continue;
        uint32_t count = 1u << (HUFFMAN_BITS - length), pair = (symbol << 8 | length) * 0x10001;
        uint32_t start = tree->starts[weight] + symbols[symbol] / 16u * count;
        if (count >= 8)
            for (uint32_t index = start; index < start + count; index += 8)
                put_grain(&entries[index], grain_of(pair, pair, pair, pair));
        else
            for (uint32_t index = start; index < start + count; index++)
                entries[index] = (uint16_t)pair;
    }
}

struct huffman_reader {
    const uint16_t *entries;
    uint32_t (*buffer)[32];
    uint32_t lane;
    const unsigned char *grains;
    int32_t buffer_start; /* the position of the buffer's first bit */
    uint32_t unread;      /* bits in the buffer */
};

DEVICE void refill_lane(struct huffman_reader *reader) {
    int32_t position = reader->buffer_start + (int32_t)reader->unread;
    int32_t first = (position >> 7) - (LANE_GRAINS - 1);
    quad grains[LANE_GRAINS];
    UNROLLED
    for (int32_t index = 0; index < LANE_GRAINS; index++)
        grains[index] = backward_grain(reader->grains, first + index);
    UNROLLED
    for (uint32_t word = 0; word < 4 * LANE_GRAINS; word++)
        reader->buffer[word][reader->lane] = grains[word / 4][word % 4];
    reader->buffer_start = first * 128;
    reader->unread = (uint32_t)(position - reader->buffer_start);
}

/* The 32 bits that come after `skipped_words` more have been read. */
DEVICE uint32_t peek_lane(const struct huffman_reader *reader, uint32_t skipped_words) {
    uint32_t (*words)[32] = reader->buffer + reader->unread / 32 - skipped_words - 1;
    return funnel_right(words[1][reader->lane], words[0][reader->lane], reader->unread);
}

DEVICE void decode_few_literals(struct huffman_reader *reader, unsigned char *to, uint32_t count) {
    for (uint32_t index = 0; index < count; index++) {
        uint32_t entry = reader->entries[peek_lane(reader, 0) >> (32 - HUFFMAN_BITS)];
        to[index] = (unsigned char)(entry >> 8);
        reader->unread -= entry % 256;
    }
}

/* `high` and `low` are the next 64 bits. Reloading `low` overlaps the next symbol's look-up. */
DEVICE uint32_t decode_two_literals(struct huffman_reader *reader, uint32_t *high, uint32_t *low) {
    uint32_t first = reader->entries[*high >> (32 - HUFFMAN_BITS)];
    *high = funnel_left(*high, *low, first);
    uint32_t second = reader->entries[*high >> (32 - HUFFMAN_BITS)];
    *high = funnel_left(*high, funnel_left(*low, 0, first), second);
    reader->unread -= (first + second) % 256;
    *low = peek_lane(reader, 1);
    return first >> 8 | (second & 0xff00);
}

DEVICE bool decode_huffman_stream(struct huffman_reader *reader, const unsigned char *bytes,
                                  uint32_t length, unsigned char *to, uint32_t count) {
    struct backward_bits bits;
    if (!count || !open_backward(bytes, length, &bits))
        return false;
    reader->grains = bits.grains;
    reader->buffer_start = bits.end;
    reader->unread = 0;
    refill_lane(reader);
    uint32_t head = bytes_to_grain(to, count), grains = (count - head) / GPU_GRAIN;
    decode_few_literals(reader, to, head);
    for (to += head; grains; refill_lane(reader)) {
        uint32_t high = peek_lane(reader, 0), low = peek_lane(reader, 1);
        do {
            quad grain;
            UNROLLED
            for (uint32_t word = 0; word < 4; word++) {
                uint32_t first = decode_two_literals(reader, &high, &low);
                grain[word] = first | decode_two_literals(reader, &high, &low) << 16;
            }
            put_grain(to, grain);
            to += GPU_GRAIN;
        } while (--grains && reader->unread >= GRAIN_MARGIN_BITS);
    }
    decode_few_literals(reader, to, (count - head) % GPU_GRAIN);
    return reader->buffer_start + (int32_t)reader->unread == bits.start;
}

/* Four streams follow the lengths of the first three. */
DEVICE bool decode_literals_part(struct huffman_reader *reader, const struct coded_block *block,
                                 uint32_t part) {
    const unsigned char *bytes = IN_GLOBAL(const unsigned char, block->stored + block->literals_at);
    uint32_t start = 0, end = block->literals_end - block->literals_at;
    uint32_t first = 0, count = block->literal_count;
    if (block->literals_kind == FOUR_HUFFMAN) {
        uint32_t each = (count + 3) / 4;
        if (end < 10 || 3 * each >= count)
            return false;
        uint32_t second = 6 + little_endian(bytes, 2), third = second + little_endian(bytes + 2, 2);
        uint32_t fourth = third + little_endian(bytes + 4, 2);
        if (fourth >= end)
            return false;
        start = part == 0 ? 6 : part == 1 ? second : part == 2 ? third : fourth;
        end = part == 0 ? second : part == 1 ? third : part == 2 ? fourth : end;
        first = part * each;
        count = lesser_of(each, count - first);
    } else if (part) {
        return true;
    }
    return decode_huffman_stream(reader, bytes + start, end - start,
                                 IN_GLOBAL(unsigned char, block->literals + first), count);
}

/* Of up to LITERAL_BLOCKS blocks. `first_warp` does the serial work. */
DEVICE void decode_literals(const struct gpu_work *work, const struct coded_block *blocks,
                            uint32_t count, uint32_t first_warp, struct literals_memory *memory) {
    EACH_THREAD(thread) {
        uint32_t index = thread - 32 * first_warp;
        if (index >= LITERAL_BLOCKS)
            continue;
        memory->trees[index].log = memory->trees[index].symbol_count = 0;
        if (index < count && blocks[index].literals_kind >= ONE_HUFFMAN &&
            !read_tree(IN_GLOBAL(const unsigned char, blocks[index].stored + blocks[index].tree_at),
                       &memory->tables[index], &memory->trees[index], memory->symbols[index]))
            refuse_chunk(work, blocks[index].chunk);
    }
    BARRIER();
    EACH_THREAD(thread) {
        uint32_t index = thread / TABLE_FILLERS;
        fill_huffman_table(&memory->trees[index], memory->symbols[index],
                           memory->tables[index].entries, thread % TABLE_FILLERS);
    }
    BARRIER();
    EACH_THREAD(thread) {
        uint32_t lane = thread % 32, index = lane / 4;
        if (thread / 32 != first_warp || !memory->trees[index].log)
            continue;
        struct huffman_reader reader = {
            memory->tables[index].entries, memory->buffers, lane, 0, 0, 0};
        if (!decode_literals_part(&reader, &blocks[index], lane % 4))
            refuse_chunk(work, blocks[index].chunk);
    }
}
