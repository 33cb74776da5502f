/* What a gpu_conversion does to elements. */
#pragma once

#include "transform/float_bits.h"
#include "transform/gpu/kernels/quads.h"
#include "transform/gpu/work.h"

DEVICE quad reverse_parts(quad bytes, uint32_t width) {
    if (width < 2)
        return bytes;
    bytes = (bytes & 0x00ff00ff) << 8 | (bytes >> 8 & 0x00ff00ff);
    if (width >= 4)
        bytes = bytes << 16 | bytes >> 16;
    quad eights = {bytes[1], bytes[0], bytes[3], bytes[2]};
    quad whole = {bytes[3], bytes[2], bytes[1], bytes[0]};
    return width <= 4 ? bytes : width == 8 ? eights : whole;
}

/* A step's NaN is what x86-64 gives: its operand if that is one, or else a negative one. */
DEVICE uint64_t scale_value(const struct gpu_conversion *conversion, double value) {
    double scaled = value / conversion->scale;
    uint64_t bits = float64_bits(scaled + conversion->offset);
    if (!float64_is_nan(bits))
        return bits;
    bits =
        float64_bits(float64_is_nan(float64_bits(scaled)) ? conversion->scale : conversion->offset);
    return FLOAT64_NAN | (float64_is_nan(bits) ? bits : FLOAT64_SIGN);
}

DEVICE uint64_t float_of_integer(const struct gpu_conversion *conversion, uint64_t bits) {
    bool is_single = conversion->float_dtype == DUCT_FLOAT32;
    double value =
        integer_value(conversion->integer_dtype, bits, is_single && !conversion->is_scaled);
    bits = conversion->is_scaled ? scale_value(conversion, value) : float64_bits(value);
    return is_single ? narrow_float64(bits) : bits;
}

DEVICE bool has_cast(const struct gpu_conversion *conversion) {
    return conversion->cast_dtype && conversion->cast_dtype != conversion->float_dtype;
}

DEVICE uint16_t bfloat16_nan(uint32_t from) {
    return from == DUCT_FLOAT16 ? CAST_NAN_OF_FLOAT16 : CAST_NAN_OF_FLOAT32;
}

/* `bits` has nothing above the element. */
DEVICE uint64_t convert_element(const struct gpu_conversion *conversion, uint64_t bits) {
    uint32_t from = conversion->float_dtype, to = conversion->cast_dtype;
    if (conversion->integer_dtype)
        bits = float_of_integer(conversion, bits);
    if (conversion->mask_scale.from) {
        bits = mask_scale_element(&conversion->mask_scale, bits);
        from = DUCT_FLOAT64;
    }
    if (!to || to == from)
        return bits;
    uint32_t single = from == DUCT_FLOAT32    ? (uint32_t)bits
                      : from == DUCT_FLOAT16  ? widen_float16((uint16_t)bits)
                      : from == DUCT_BFLOAT16 ? widen_bfloat16((uint16_t)bits)
                      : to == DUCT_FLOAT32    ? narrow_float64(bits)
                                              : narrow_float64_to_odd(bits);
    return to == DUCT_FLOAT32   ? single
           : to == DUCT_FLOAT64 ? widen_float32(single)
           : to == DUCT_FLOAT16 ? narrow_to_float16(single)
                                : narrow_to_bfloat16(single, bfloat16_nan(from));
}

DEVICE bool converts_by_quads(const struct gpu_conversion *conversion) {
    return !conversion->integer_dtype && !conversion->mask_scale.from &&
           (!has_cast(conversion) ||
            (conversion->float_dtype != DUCT_FLOAT64 && conversion->cast_dtype != DUCT_FLOAT64));
}

/* Casts the elements in `first`, which then fill half of it, all of it, or `second` too. */
DEVICE void cast_quad(const struct gpu_conversion *conversion, quad *first, quad *second) {
    uint32_t from = conversion->float_dtype, to = conversion->cast_dtype, singles[8];
#define EACH_OF_EIGHT(index) UNROLLED for (uint32_t index = 0; (index) < 8; (index)++)
#define HALF_AT(index) (uint16_t)((*first)[(index) / 2] >> (index) % 2 * 16)
    if (from == DUCT_FLOAT32) {
        EACH_OF_EIGHT(index) {
            singles[index] = index < QUAD_WORDS ? (*first)[index] : 0;
        }
    } else if (from == DUCT_FLOAT16) {
        EACH_OF_EIGHT(index) {
            singles[index] = widen_float16(HALF_AT(index));
        }
    } else {
        EACH_OF_EIGHT(index) {
            singles[index] = widen_bfloat16(HALF_AT(index));
        }
    }
    if (to == DUCT_FLOAT16) {
        EACH_OF_EIGHT(index) {
            singles[index] = narrow_to_float16(singles[index]);
        }
    } else if (to == DUCT_BFLOAT16) {
        EACH_OF_EIGHT(index) {
            singles[index] = narrow_to_bfloat16(singles[index], bfloat16_nan(from));
        }
    }
    UNROLLED
    for (size_t word = 0; word < QUAD_WORDS; word++) {
        (*first)[word] =
            to == DUCT_FLOAT32 ? singles[word] : singles[2 * word] | singles[2 * word + 1] << 16;
        (*second)[word] = singles[QUAD_WORDS + word];
    }
}
