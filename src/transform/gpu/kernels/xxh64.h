/* XXH64 with a seed of 0, which is zstd's checksum. It has only four independent sums, so the other
 * threads of the block just load and multiply their input. */
#pragma once

#include "transform/gpu/decode_shapes.h"
#include "transform/gpu/kernels/bits.h"

#define XXH_PRIME_1 UINT64_C(0x9e3779b185ebca87)
#define XXH_PRIME_2 UINT64_C(0xc2b2ae3d27d4eb4f)
#define XXH_PRIME_3 UINT64_C(0x165667b19e3779f9)
#define XXH_PRIME_4 UINT64_C(0x85ebca77c2b2ae63)
#define XXH_PRIME_5 UINT64_C(0x27d4eb2f165667c5)

enum { XXH_STAGED_WORDS = 4096 };

struct xxh_memory {
    uint64_t products[XXH_STAGED_WORDS], sums[4];
};

DEVICE uint64_t xxh_rotate(uint64_t value, uint32_t count) {
    return value << count | value >> (64 - count);
}

DEVICE uint64_t xxh_product(const unsigned char *bytes) {
    return (little_endian(bytes, 4) | (uint64_t)little_endian(bytes + 4, 4) << 32) * XXH_PRIME_2;
}

DEVICE uint64_t xxh_mix(uint64_t value) {
    return xxh_rotate(value, 31) * XXH_PRIME_1;
}

DEVICE uint32_t xxh_finish(const uint64_t *sums, const unsigned char *bytes, uint32_t length) {
    uint64_t hash = XXH_PRIME_5;
    if (length >= 32) {
        hash = xxh_rotate(sums[0], 1) + xxh_rotate(sums[1], 7) + xxh_rotate(sums[2], 12) +
               xxh_rotate(sums[3], 18);
        for (uint32_t lane = 0; lane < 4; lane++)
            hash = (hash ^ xxh_mix(sums[lane] * XXH_PRIME_2)) * XXH_PRIME_1 + XXH_PRIME_4;
    }
    hash += length;
    uint32_t at = length / 32 * 32;
    for (; at + 8 <= length; at += 8)
        hash = xxh_rotate(hash ^ xxh_mix(xxh_product(bytes + at)), 27) * XXH_PRIME_1 + XXH_PRIME_4;
    for (; at + 4 <= length; at += 4)
        hash = xxh_rotate(hash ^ little_endian(bytes + at, 4) * XXH_PRIME_1, 23) * XXH_PRIME_2 +
               XXH_PRIME_3;
    for (; at < length; at++)
        hash = xxh_rotate(hash ^ bytes[at] * XXH_PRIME_5, 11) * XXH_PRIME_1;
    hash = (hash ^ hash >> 33) * XXH_PRIME_2;
    hash = (hash ^ hash >> 29) * XXH_PRIME_3;
    return (uint32_t)(hash ^ hash >> 32);
}

/* Leaves the sums for xxh_finish. */
DEVICE void xxh_sum(const unsigned char *bytes, uint32_t length, struct xxh_memory *memory) {
    for (uint32_t first = 0, words = length / 32 * 4; first < words; first += XXH_STAGED_WORDS) {
        uint32_t count = lesser_of(words - first, XXH_STAGED_WORDS);
        EACH_THREAD(thread) {
            for (uint32_t word = thread; word < count; word += TILE_THREADS)
                memory->products[word] = xxh_product(bytes + (uint64_t)8 * (first + word));
        }
        BARRIER();
        EACH_THREAD(thread) {
            if (thread >= 4)
                continue;
            uint64_t sum = first         ? memory->sums[thread]
                           : thread == 0 ? XXH_PRIME_1 + XXH_PRIME_2
                           : thread == 1 ? XXH_PRIME_2
                           : thread == 2 ? 0
                                         : -XXH_PRIME_1;
            for (uint32_t word = thread; word < count; word += 4)
                sum = xxh_mix(sum + memory->products[word]);
            memory->sums[thread] = sum;
        }
        BARRIER();
    }
}
