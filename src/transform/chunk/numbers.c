#include "transform/chunk/numbers.h"

#include "transform/cast.h"

#include <string.h>

bool number_type_of(duct_dtype dtype, struct number_type *type) {
    static const enum number_kind kinds[] = {
        [DUCT_BOOL] = NUMBER_BOOL,       [DUCT_UINT8] = NUMBER_UNSIGNED,
        [DUCT_UINT16] = NUMBER_UNSIGNED, [DUCT_UINT32] = NUMBER_UNSIGNED,
        [DUCT_UINT64] = NUMBER_UNSIGNED, [DUCT_FLOAT16] = NUMBER_FLOAT,
        [DUCT_FLOAT32] = NUMBER_FLOAT,   [DUCT_FLOAT64] = NUMBER_FLOAT};
    if (dtype > DUCT_FLOAT64 || dtype == DUCT_BFLOAT16)
        return false;
    *type = (struct number_type){kinds[dtype], duct_dtype_size(dtype)};
    return true;
}

static duct_dtype float_of_width(size_t width) {
    return width == 2 ? DUCT_FLOAT16 : DUCT_FLOAT32;
}

static void widen(double *to, const void *from, size_t width, size_t count) {
    if (width == sizeof(double))
        memcpy(to, from, count * width);
    else
        cast_elements((struct cast){float_of_width(width), DUCT_FLOAT64, NULL}, to, from, count);
}

static void narrow(void *to, const double *from, size_t width, size_t count) {
    if (width == sizeof(double))
        memcpy(to, from, count * width);
    else
        cast_elements((struct cast){DUCT_FLOAT64, float_of_width(width), NULL}, to, from, count);
}

double number_round(double value, size_t width) {
    if (width > 2)
        return width == sizeof(float) ? (float)value : value;
    uint16_t half;
    narrow(&half, &value, width, 1);
    widen(&value, &half, width, 1);
    return value;
}

/* Keeps the low bytes, and extends them as the type says. */
static void wrap(struct number_strip *strip, struct number_type type) {
    uint64_t mask = UINT64_MAX >> (64 - 8 * type.width);
    uint64_t sign = type.kind == NUMBER_SIGNED ? mask / 2 + 1 : 0;
    for (size_t index = 0; index < strip->count; index++)
        strip->wholes[index] = ((strip->wholes[index] & mask) ^ sign) - sign;
}

/* A constant width turns each memcpy into one instruction. */
#define FOR_WIDTH(width, call)                                                                     \
    ((width) == 1 ? call(1) : (width) == 2 ? call(2) : (width) == 4 ? call(4) : call(8))

static inline void load_wholes(struct number_strip *strip, const unsigned char *from,
                               size_t width) {
    for (size_t index = 0; index < strip->count; index++) {
        uint64_t value = 0;
        memcpy(&value, from + index * width, width);
        strip->wholes[index] = value;
    }
}

static inline void store_wholes(const struct number_strip *strip, unsigned char *to, size_t width) {
    for (size_t index = 0, count = strip->count; index < count; index++)
        memcpy(to + index * width, &strip->wholes[index], width);
}

void numbers_load(struct number_strip *strip, struct number_type type, const unsigned char *from,
                  size_t count) {
    strip->kind = type.kind;
    strip->count = count;
    if (type.kind == NUMBER_FLOAT) {
        widen(strip->reals, from, type.width, count);
        return;
    }
#define LOAD(width) load_wholes(strip, from, width)
    FOR_WIDTH(type.width, LOAD);
    wrap(strip, type);
}

void numbers_store(const struct number_strip *strip, struct number_type type, unsigned char *to) {
#define STORE(width) store_wholes(strip, to, width)
    if (type.kind == NUMBER_FLOAT)
        narrow(to, strip->reals, type.width, strip->count);
    else
        FOR_WIDTH(type.width, STORE);
}

/* NumPy leaves the result for a value out of range to the CPU; this is x86-64's. */
static uint64_t truncated(double value) {
    if (value >= 0x1p63 && value < 0x1p64)
        return (uint64_t)value;
    return value >= -0x1p63 && value < 0x1p63 ? (uint64_t)(int64_t)value : (uint64_t)1 << 63;
}

/* Straight to float32 where that is wanted: by way of float64, 64 bits would be rounded twice. */
static double real_of(uint64_t whole, bool is_signed, size_t width) {
    if (width == sizeof(float))
        return is_signed ? (float)(int64_t)whole : (float)whole;
    return is_signed ? (double)(int64_t)whole : (double)whole;
}

static void convert_to_reals(struct number_strip *strip, size_t width) {
    bool is_signed = strip->kind == NUMBER_SIGNED;
    for (size_t index = 0; strip->kind != NUMBER_FLOAT && index < strip->count; index++)
        strip->reals[index] = real_of(strip->wholes[index], is_signed, width);
    if (width < sizeof(double)) {
        float narrowed[STRIP_NUMBERS];
        narrow(narrowed, strip->reals, width, strip->count);
        widen(strip->reals, narrowed, width, strip->count);
    }
}

void numbers_convert(struct number_strip *strip, struct number_type type) {
    bool is_real = strip->kind == NUMBER_FLOAT;
    if (type.kind == NUMBER_FLOAT) {
        convert_to_reals(strip, type.width);
    } else if (type.kind == NUMBER_BOOL) {
        for (size_t index = 0; index < strip->count; index++)
            strip->wholes[index] = is_real ? strip->reals[index] != 0 : strip->wholes[index] != 0;
    } else {
        for (size_t index = 0; is_real && index < strip->count; index++)
            strip->wholes[index] = truncated(strip->reals[index]);
        wrap(strip, type);
    }
    strip->kind = type.kind;
}
