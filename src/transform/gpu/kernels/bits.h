/* Bits and words, as the decoders read them. */
#pragma once

#include "transform/gpu/kernels/quads.h"
#include "transform/gpu/work.h"

#ifdef __CUDA_ARCH__

/* Tells the compiler that a pointer is not to shared memory, which makes its accesses cheaper. */
#define IN_GLOBAL(type, pointer)                                                                   \
    ((type *)(__attribute__((address_space(1))) type *)(uintptr_t)(pointer))

DEVICE uint32_t funnel_left(uint32_t high, uint32_t low, uint32_t count) {
    uint32_t result;
    asm("shf.l.wrap.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(count));
    return result;
}

DEVICE uint32_t funnel_right(uint32_t high, uint32_t low, uint32_t count) {
    uint32_t result;
    asm("shf.r.wrap.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(count));
    return result;
}

DEVICE void prefetch_global(const void *place) {
    asm volatile("prefetch.L2 [%0];" : : "l"(place));
}

#else

#define IN_GLOBAL(type, pointer) ((type *)(pointer))

/* The high word of both, shifted left by the low 5 bits of `count`. */
DEVICE uint32_t funnel_left(uint32_t high, uint32_t low, uint32_t count) {
    return (uint32_t)(((uint64_t)high << 32 | low) << count % 32 >> 32);
}

/* The low word of both, shifted right by the low 5 bits of `count`. */
DEVICE uint32_t funnel_right(uint32_t high, uint32_t low, uint32_t count) {
    return (uint32_t)(((uint64_t)high << 32 | low) >> count % 32);
}

/* Reads, so that the sanitizers check the address. */
DEVICE void prefetch_global(const void *place) {
    (void)*(const volatile unsigned char *)place;
}

#endif

DEVICE quad grain_at(const void *place) {
    return *(const quad *)place;
}

DEVICE void put_grain(void *place, quad grain) {
    *(quad *)place = grain;
}

DEVICE quad grain_of(uint32_t first, uint32_t second, uint32_t third, uint32_t fourth) {
    quad grain = {first, second, third, fourth};
    return grain;
}

DEVICE uint32_t lesser_of(uint32_t left, uint32_t right) {
    return left < right ? left : right;
}

DEVICE uint32_t greater_of(uint32_t left, uint32_t right) {
    return left > right ? left : right;
}

DEVICE uint32_t bytes_to_grain(const unsigned char *place, uint32_t most) {
    return lesser_of((uint32_t)(-(uintptr_t)place % GPU_GRAIN), most);
}

/* Of a value that is not 0. */
DEVICE uint32_t highest_bit(uint32_t value) {
    return 31 - (uint32_t)__builtin_clz(value);
}

/* Fewer than 32. */
DEVICE uint32_t low_bits(uint32_t value, uint32_t count) {
    return value & ((1u << count) - 1);
}

/* Of up to 4 bytes, at any alignment. */
DEVICE uint32_t little_endian(const unsigned char *bytes, uint32_t count) {
    uint32_t value = 0;
    UNROLLED
    for (uint32_t index = 0; index < 4; index++)
        if (index < count)
            value |= (uint32_t)bytes[index] << 8 * index;
    return value;
}

/* Bits that zstd reads from the last to the first. Positions count from `grains`. */
struct backward_bits {
    const unsigned char *grains;
    int32_t start, end;
};

/* Fails unless the last byte has the bit that marks the end. */
DEVICE bool open_backward(const unsigned char *bytes, uint32_t length, struct backward_bits *bits) {
    if (!length || !bytes[length - 1])
        return false;
    uint32_t skipped = (uint32_t)((uintptr_t)bytes % GPU_GRAIN);
    bits->grains = bytes - skipped;
    bits->start = (int32_t)(8 * skipped);
    bits->end = (int32_t)(8 * (skipped + length - 1) + highest_bit(bytes[length - 1]));
    return true;
}

/* Damaged bits are read past their start, and are zeros there. */
DEVICE quad backward_grain(const unsigned char *grains, int32_t index) {
    if (index < 0)
        return grain_of(0, 0, 0, 0);
    return grain_at(IN_GLOBAL(const quad, grains) + index);
}
