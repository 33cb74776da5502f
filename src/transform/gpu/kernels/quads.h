/* Sixteen bytes, which is the most that a thread loads or stores at once. */
#pragma once

#include "transform/gpu/kernels/threads.h"

typedef uint32_t quad __attribute__((vector_size(16)));

enum { QUAD_BYTES = 16, QUAD_WORDS = 4 };

/* What lies at an aligned address. The GPU need not find out then which memory that is in. */
#ifdef __CUDA_ARCH__
#define AT_ADDRESS(type, address) (*(type __attribute__((address_space(1))) *)(type *)(address))
#else
#define AT_ADDRESS(type, address) (*(type *)(uintptr_t)(address))
#endif

DEVICE quad quad_of(uint64_t low, uint64_t high) {
    quad joined = {(uint32_t)low, (uint32_t)(low >> 32), (uint32_t)high, (uint32_t)(high >> 32)};
    return joined;
}

DEVICE uint64_t quad_low(quad bytes) {
    return bytes[0] | (uint64_t)bytes[1] << 32;
}

DEVICE uint64_t quad_high(quad bytes) {
    return bytes[2] | (uint64_t)bytes[3] << 32;
}
