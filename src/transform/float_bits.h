/* Casts of single floats, on their bits. The GPU kernels use them too, so no NaN is left to the
 * processor: each becomes what x86-64 makes of it. */
#pragma once

#include "transform/cast_kernels.h"

#ifdef __CUDA_ARCH__
#define FLOAT_STEP __attribute__((device, always_inline)) static inline
#else
#define FLOAT_STEP static inline
#endif

#define FLOAT64_SIGN ((uint64_t)1 << 63)
#define FLOAT64_INFINITY ((uint64_t)0x7ff << 52)
#define FLOAT64_NAN ((uint64_t)0xfff << 51)
#define FLOAT32_SIGN 0x80000000U
#define FLOAT32_INFINITY 0x7f800000U
#define FLOAT32_QUIET 0x00400000U
#define FLOAT16_INFINITY 0x7c00U
#define FLOAT16_QUIET 0x0200U
#define FLOAT16_LEAST_NORMAL 0x0400U
#define FLOAT64_EXTRA_BITS 29
/* float32 has 13 more bits of fraction than float16, and an exponent biased by 112 more. */
#define FLOAT32_EXTRA_BITS 13
#define FLOAT32_EXTRA_BIAS (112U << 23)

#define REINTERPRET(name, to_type, from_type)                                                      \
    FLOAT_STEP to_type name(from_type from) {                                                      \
        to_type to;                                                                                \
        __builtin_memcpy(&to, &from, sizeof to);                                                   \
        return to;                                                                                 \
    }
REINTERPRET(float32_bits, uint32_t, float)
REINTERPRET(float32_value, float, uint32_t)
REINTERPRET(float64_bits, uint64_t, double)
REINTERPRET(float64_value, double, uint64_t)

FLOAT_STEP uint32_t shift_to_nearest_even(uint32_t bits, unsigned count) {
    return (bits + (1U << (count - 1)) - 1 + (bits >> count & 1)) >> count;
}

FLOAT_STEP bool float32_is_nan(uint32_t bits) {
    return (bits & ~FLOAT32_SIGN) > FLOAT32_INFINITY;
}

FLOAT_STEP bool float64_is_nan(uint64_t bits) {
    return (bits & ~FLOAT64_SIGN) > FLOAT64_INFINITY;
}

FLOAT_STEP uint32_t narrow_float64(uint64_t bits) {
    if (!float64_is_nan(bits))
        return float32_bits((float)float64_value(bits));
    return ((uint32_t)(bits >> 32) & FLOAT32_SIGN) | FLOAT32_QUIET |
           ((uint32_t)(bits >> FLOAT64_EXTRA_BITS) & ~FLOAT32_SIGN);
}

FLOAT_STEP uint32_t narrow_float64_to_odd(uint64_t bits) {
    return narrow_float64((bits | ((bits & CAST_STICKY_BITS) + CAST_STICKY_BITS)) &
                          ~CAST_STICKY_BITS);
}

FLOAT_STEP uint32_t widen_float16(uint16_t half) {
    uint32_t sign = (uint32_t)half << 16 & FLOAT32_SIGN, size = half & 0x7fffU;
    if (size < FLOAT16_LEAST_NORMAL)
        return sign | float32_bits((float)size * 0x1p-24F);
    if (size < FLOAT16_INFINITY)
        return sign | ((size << FLOAT32_EXTRA_BITS) + FLOAT32_EXTRA_BIAS);
    return sign | FLOAT32_INFINITY | size << FLOAT32_EXTRA_BITS |
           (size > FLOAT16_INFINITY ? FLOAT32_QUIET : 0);
}

FLOAT_STEP uint32_t widen_bfloat16(uint16_t half) {
    return (uint32_t)half << 16;
}

FLOAT_STEP uint64_t widen_float32(uint32_t bits) {
    if (!float32_is_nan(bits))
        return float64_bits(float32_value(bits));
    return (uint64_t)(bits & FLOAT32_SIGN) << 32 | FLOAT64_NAN |
           (uint64_t)bits << FLOAT64_EXTRA_BITS;
}

FLOAT_STEP uint32_t float16_size(uint32_t size) {
    if (float32_is_nan(size))
        return FLOAT16_QUIET | (size >> FLOAT32_EXTRA_BITS & 0x7fffU);
    if (size >= float32_bits(0x1p16F))
        return FLOAT16_INFINITY;
    /* The floats after 0.5 lie as far apart as float16's subnormals, so the sum rounds. */
    if (size < float32_bits(0x1p-14F))
        return float32_bits(float32_value(size) + 0.5F) - float32_bits(0.5F);
    return shift_to_nearest_even(size - FLOAT32_EXTRA_BIAS, FLOAT32_EXTRA_BITS);
}

FLOAT_STEP uint16_t narrow_to_float16(uint32_t bits) {
    return (uint16_t)((bits & FLOAT32_SIGN) >> 16 | float16_size(bits & ~FLOAT32_SIGN));
}

/* `nan` depends on the type that was widened to these bits. */
FLOAT_STEP uint16_t narrow_to_bfloat16(uint32_t bits, uint16_t nan) {
    return float32_is_nan(bits) ? nan : (uint16_t)shift_to_nearest_even(bits, 16);
}
