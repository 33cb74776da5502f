#include "transform/float_bits.h"

#include <string.h>

static uint16_t bfloat16_of_float32(uint32_t bits) {
    return narrow_to_bfloat16(bits, CAST_NAN_OF_FLOAT32);
}

static uint16_t bfloat16_of_float16(uint16_t half) {
    return narrow_to_bfloat16(widen_float16(half), CAST_NAN_OF_FLOAT16);
}

#define KERNEL(name, convert, source_type)                                                         \
    static void name(unsigned char *to, const unsigned char *from, size_t count) {                 \
        for (size_t index = 0; index < count; index++) {                                           \
            source_type source;                                                                    \
            memcpy(&source, from + index * sizeof source, sizeof source);                          \
            __auto_type result = convert(source);                                                  \
            memcpy(to + index * sizeof result, &result, sizeof result);                            \
        }                                                                                          \
    }
KERNEL(from_float64, narrow_float64, uint64_t)
KERNEL(from_float16, widen_float16, uint16_t)
KERNEL(from_bfloat16, widen_bfloat16, uint16_t)
KERNEL(to_float64, widen_float32, uint32_t)
KERNEL(to_float16, narrow_to_float16, uint32_t)
KERNEL(to_bfloat16, bfloat16_of_float32, uint32_t)
KERNEL(from_float64_to_odd, narrow_float64_to_odd, uint64_t)
KERNEL(float16_to_bfloat16, bfloat16_of_float16, uint16_t)

const struct cast_kernels portable_cast_kernels = {
    from_float64, from_float16, from_bfloat16,       to_float64,
    to_float16,   to_bfloat16,  from_float64_to_odd, float16_to_bfloat16};
