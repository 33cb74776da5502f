/* Copies and fills at any alignment. Each of `threads` threads calls them in one step. */
#pragma once

#include "transform/gpu/kernels/bits.h"

enum { GRAINS_IN_FLIGHT = 2 };

/* The 16 bytes that start `skipped` bytes into `low`. */
DEVICE quad straddling_grain(quad low, quad high, uint32_t skipped) {
    if (skipped & 8) {
        low = grain_of(low[2], low[3], high[0], high[1]);
        high = grain_of(high[2], high[3], 0, 0);
    }
    if (skipped & 4) {
        low = grain_of(low[1], low[2], low[3], high[0]);
        high[0] = high[1];
    }
    uint32_t bits = 8 * skipped;
    return grain_of(funnel_right(low[1], low[0], bits), funnel_right(low[2], low[1], bits),
                    funnel_right(low[3], low[2], bits), funnel_right(high[0], low[3], bits));
}

/* Reads all of each grain that the source touches. */
DEVICE void copy_together(unsigned char *to, const unsigned char *from, uint32_t length,
                          uint32_t thread, uint32_t threads) {
    uint32_t head = bytes_to_grain(to, length), count = (length - head) / GPU_GRAIN;
    uint32_t skipped = (uint32_t)((uintptr_t)(from + head) % GPU_GRAIN);
    const quad *source = IN_GLOBAL(const quad, from + head - skipped);
    quad *target = IN_GLOBAL(quad, to + head);
    for (uint32_t first = thread; first < count; first += GRAINS_IN_FLIGHT * threads) {
        quad low[GRAINS_IN_FLIGHT], high[GRAINS_IN_FLIGHT];
        UNROLLED
        for (uint32_t each = 0; each < GRAINS_IN_FLIGHT; each++) {
            uint32_t index = lesser_of(first + each * threads, count - 1);
            low[each] = grain_at(source + index);
            high[each] = grain_at(source + index + (skipped != 0));
        }
        UNROLLED
        for (uint32_t each = 0; each < GRAINS_IN_FLIGHT; each++)
            if (first + each * threads < count)
                put_grain(&target[first + each * threads],
                          straddling_grain(low[each], high[each], skipped));
    }
    uint32_t edge = thread < head ? thread : thread + count * GPU_GRAIN;
    if (edge < length)
        to[edge] = from[edge];
}

DEVICE void fill_together(unsigned char *to, unsigned char byte, uint32_t length, uint32_t thread,
                          uint32_t threads) {
    uint32_t head = bytes_to_grain(to, length), count = (length - head) / GPU_GRAIN;
    uint32_t word = byte * 0x01010101u;
    for (uint32_t index = thread; index < count; index += threads)
        put_grain(IN_GLOBAL(quad, to + head) + index, grain_of(word, word, word, word));
    uint32_t edge = thread < head ? thread : thread + count * GPU_GRAIN;
    if (edge < length)
        to[edge] = byte;
}
