/* Turning stored numbers into the values that they stand for, as the CF conventions do. The kernels
 * read this file too, so that both sides give the same bits. */
#pragma once

#include "transform/float_bits.h"

#include <tensorduct.h>

enum { MASK_SCALE_VALUES = 8 };

/* An element is rounded to `precision`. If it then equals a mask value, it becomes NaN. Otherwise
 * it is multiplied and added to in float64, and rounded to `precision` after each step. With
 * constants of that precision, this gives the same as computing in it. The dtypes are duct_dtype.
 */
struct mask_scale {
    uint32_t from;      /* an integer or a castable float, as which the elements are read */
    uint32_t precision; /* float16, float32 or float64 */
    uint32_t mask_count;
    double scale, offset; /* finite. 1 and -0.0 change nothing, not even the sign of a zero */
    double masks[MASK_SCALE_VALUES];
};

FLOAT_STEP bool dtype_is_integer(uint32_t dtype) {
    return dtype >= DUCT_UINT8 && dtype <= DUCT_INT64;
}

FLOAT_STEP bool dtype_is_signed(uint32_t dtype) {
    return dtype == DUCT_INT8 || dtype == DUCT_INT16 || dtype == DUCT_INT32 || dtype == DUCT_INT64;
}

/* By way of float64, 64 bits would be rounded twice on their way to float32. */
FLOAT_STEP double integer_value(uint32_t dtype, uint64_t bits, bool is_single) {
    if (!dtype_is_signed(dtype))
        return is_single ? (double)(float)bits : (double)bits;
    int64_t value = dtype == DUCT_INT8    ? (int8_t)bits
                    : dtype == DUCT_INT16 ? (int16_t)bits
                    : dtype == DUCT_INT32 ? (int32_t)bits
                                          : (int64_t)bits;
    return is_single ? (double)(float)value : (double)value;
}

FLOAT_STEP double round_to_precision(uint32_t precision, double value) {
    uint64_t bits = float64_bits(value);
    if (precision == DUCT_FLOAT64)
        return value;
    return float64_value(widen_float32(
        precision == DUCT_FLOAT32 ? narrow_float64(bits)
                                  : widen_float16(narrow_to_float16(narrow_float64_to_odd(bits)))));
}

/* Gives a float64's bits. `bits` has nothing above the element. */
FLOAT_STEP uint64_t mask_scale_element(const struct mask_scale *step, uint64_t bits) {
    uint32_t from = step->from, precision = step->precision;
    if (dtype_is_integer(from))
        bits = float64_bits(integer_value(from, bits, precision == DUCT_FLOAT32));
    else if (from != DUCT_FLOAT64)
        bits = widen_float32(from == DUCT_FLOAT32   ? (uint32_t)bits
                             : from == DUCT_FLOAT16 ? widen_float16((uint16_t)bits)
                                                    : widen_bfloat16((uint16_t)bits));
    double value = round_to_precision(precision, float64_value(bits));
    if (float64_is_nan(float64_bits(value)))
        return float64_bits(value) | FLOAT64_NAN;
    for (uint32_t index = 0; index < step->mask_count; index++)
        if (value == step->masks[index])
            return FLOAT64_NAN;
    value = round_to_precision(precision, value * step->scale);
    bits = float64_bits(round_to_precision(precision, value + step->offset));
    /* Infinity times 0 is a negative NaN on x86-64. */
    return float64_is_nan(bits) ? FLOAT64_NAN | FLOAT64_SIGN : bits;
}

#ifndef __CUDA__
/* What a cast of integers to `to` does: nothing but round as PyTorch and NumPy do. */
struct mask_scale mask_scale_of_cast(duct_dtype from, duct_dtype to);

/* `from` may have any alignment. */
void mask_scale_elements(const struct mask_scale *step, double *to, const unsigned char *from,
                         size_t count);
#endif
