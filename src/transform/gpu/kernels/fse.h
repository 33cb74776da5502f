/* zstd's finite state entropy tables (RFC 8878, 4.1). One thread reads and builds each. */
#pragma once

#include "transform/gpu/kernels/bits.h"

enum { MOST_FSE_SYMBOLS = 53 };

struct fse_distribution {
    uint32_t log, symbol_count;
    int16_t counts[MOST_FSE_SYMBOLS]; /* -1 is less than one */
};

/* A state is its entry's index plus the table's size. Then the next state is the entry's top bits
 * with the bits read after them, which is one funnel shift. The low byte is the number of bits to
 * read, and the second is free for the symbol's extra bits, so entries can be added up. */
enum { FSE_EXTRA_SHIFT = 8, FSE_SYMBOL_SHIFT = 16, FSE_NEXT_SHIFT = 22 };

DEVICE uint32_t fse_symbol(uint32_t entry) {
    return entry >> FSE_SYMBOL_SHIFT & 63;
}

/* Takes the top bits of `bits`. */
DEVICE uint32_t fse_next_state(uint32_t entry, uint32_t bits) {
    return funnel_left(entry >> FSE_NEXT_SHIFT, bits, entry);
}

/* At least 17 bits, which are zeros past the end. */
DEVICE uint32_t forward_bits(const unsigned char *bytes, uint32_t length, uint32_t position) {
    uint32_t at = lesser_of(position / 8, length);
    return little_endian(bytes + at, lesser_of(length - at, 3)) >> position % 8;
}

/* Returns the description's length, or 0 if it is damaged or nothing follows it. */
DEVICE uint32_t fse_read(const unsigned char *bytes, uint32_t length, uint32_t most_symbols,
                         uint32_t most_log, struct fse_distribution *to) {
    uint32_t log = 5 + forward_bits(bytes, length, 0) % 16, position = 4, symbol = 0;
    if (log > most_log)
        return 0;
    for (uint32_t left = 1u << log; left;) {
        if (symbol >= most_symbols)
            return 0;
        /* Values run from 0 to left + 1, and the smallest take one bit less. */
        uint32_t width = highest_bit(left + 1), shorter = (2u << width) - left - 2;
        uint32_t bits = forward_bits(bytes, length, position), value = low_bits(bits, width);
        position += width + (value >= shorter);
        if (value >= shorter && bits >> width & 1)
            value += (1u << width) - shorter;
        to->counts[symbol++] = (int16_t)((int32_t)value - 1);
        left -= value ? value - 1 : 1;
        for (uint32_t zeros = value == 1 ? 3 : 0; zeros == 3; position += 2) {
            zeros = forward_bits(bytes, length, position) % 4;
            if (symbol + zeros >= most_symbols)
                return 0;
            for (uint32_t each = 0; each < zeros; each++)
                to->counts[symbol++] = 0;
        }
    }
    to->log = log;
    to->symbol_count = symbol;
    return (position + 7) / 8 < length ? (position + 7) / 8 : 0;
}

/* Uses up the counts. */
DEVICE void fse_build(struct fse_distribution *from, uint32_t *table) {
    uint32_t log = from->log, size = 1u << log, usual = size, symbol_count = from->symbol_count;
    for (uint32_t symbol = 0; symbol < symbol_count; symbol++)
        if (from->counts[symbol] < 0)
            table[--usual] = symbol;
    uint32_t step = size / 2 + size / 8 + 3, index = 0;
    for (uint32_t symbol = 0; symbol < symbol_count; symbol++) {
        int32_t count = from->counts[symbol];
        if (count < 0)
            from->counts[symbol] = 1;
        for (; count > 0; count--) {
            table[index] = symbol;
            do
                index = (index + step) & (size - 1);
            while (index >= usual);
        }
    }
    for (index = 0; index < size; index++) {
        uint32_t symbol = table[index], next = (uint32_t)from->counts[symbol]++;
        table[index] =
            next << FSE_NEXT_SHIFT | symbol << FSE_SYMBOL_SHIFT | (log - highest_bit(next));
    }
}
