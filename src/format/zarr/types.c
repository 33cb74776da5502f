#include "format/zarr/types.h"

#include "base/arithmetic.h"
#include "base/error.h"
#include "format/numpy/typestr.h"
#include "transform/cast.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

static bool parse_typestr(const char *text, struct zarr_type *type) {
    type->is_big_endian = typestr_is_big_endian(text);
    type->is_time = typestr_is_time(text);
    type->dtype = type->is_time ? DUCT_INT64 : typestr_dtype(text);
    return type->dtype;
}

duct_status zarr_type_parse(json_object *value, struct zarr_type *type, duct_error *error) {
    const char *name = zarr_extension_name(value);
    *type = (struct zarr_type){0};
    if (!name)
        return json_object_is_type(value, json_type_array)
                   ? FAIL(error, DUCT_ERROR_UNSUPPORTED, "its elements are records, not numbers")
                   : FAIL(error, DUCT_ERROR_FORMAT, "its data type is missing");
    snprintf(type->name, sizeof type->name, "%s", name);
    const char *unit = zarr_text(zarr_setting(value, "unit"));
    if (unit && (!strcmp(name, "numpy.datetime64") || !strcmp(name, "numpy.timedelta64"))) {
        snprintf(type->name, sizeof type->name, "%s[%d%.8s]", name + strlen("numpy."),
                 json_object_get_int(zarr_setting(value, "scale_factor")), unit);
        type->dtype = DUCT_INT64;
        type->is_time = true;
        return DUCT_OK;
    }
    if (parse_typestr(name, type) || (!duct_dtype_parse(name, &type->dtype, NULL) &&
                                      zarr_storage_dtype(type->dtype) == type->dtype))
        return DUCT_OK;
    return FAIL(error, DUCT_ERROR_UNSUPPORTED, "its data type '%s' is none that a tensor can have",
                type->name);
}

size_t zarr_number_bytes(duct_dtype dtype) {
    return duct_dtype_size(dtype) / (dtype == DUCT_COMPLEX64 || dtype == DUCT_COMPLEX128 ? 2 : 1);
}

duct_dtype zarr_storage_dtype(duct_dtype dtype) {
    return dtype == DUCT_COMPLEX32          ? DUCT_UINT32
           : dtype == DUCT_FLOAT4_E2M1FN_X2 ? DUCT_UINT8
                                            : dtype;
}

/* Codes above `most` are infinite or NaN. */
static const struct small_float {
    int mantissa_bits, bias;
    unsigned char most, nan;
} small_floats[DUCT_COMPLEX128 + 1] = {
    [DUCT_FLOAT8_E4M3FN] = {3, 7, 0x7e, 0x7f},    [DUCT_FLOAT8_E4M3FNUZ] = {3, 8, 0x7f, 0x80},
    [DUCT_FLOAT8_E5M2] = {2, 15, 0x7c, 0x7e},     [DUCT_FLOAT8_E5M2FNUZ] = {2, 16, 0x7f, 0x80},
    [DUCT_FLOAT8_E8M0FNU] = {0, 127, 0xfe, 0xff},
};

static double small_float_value(const struct small_float *kind, unsigned code) {
    int exponent = (int)(code >> kind->mantissa_bits);
    double fraction = ldexp(code & ((1U << kind->mantissa_bits) - 1), -kind->mantissa_bits);
    return exponent || !kind->mantissa_bits ? ldexp(1 + fraction, exponent - kind->bias)
                                            : ldexp(fraction, 1 - kind->bias);
}

/* The nearest, ties to even. */
static unsigned char small_float_code(duct_dtype dtype, double value) {
    const struct small_float *kind = &small_floats[dtype];
    if (isnan(value) || (isinf(value) && dtype != DUCT_FLOAT8_E5M2))
        return kind->nan;
    unsigned code = 0;
    for (; code < kind->most; code++) {
        double middle = (small_float_value(kind, code) + small_float_value(kind, code + 1)) / 2;
        if (fabs(value) < middle || (fabs(value) == middle && code % 2 == 0))
            break;
    }
    bool has_sign = kind->mantissa_bits && signbit(value) && (code || kind->nan != 0x80);
    return (unsigned char)(code | (has_sign ? 0x80 : 0));
}

static bool is_number(json_object *value) {
    return json_object_is_type(value, json_type_int) ||
           json_object_is_type(value, json_type_double) ||
           json_object_is_type(value, json_type_boolean);
}

static bool parse_float(json_object *value, duct_dtype dtype, unsigned char *to) {
    const char *text = zarr_text(value);
    size_t width = duct_dtype_size(dtype);
    if (text && strncmp(text, "0x", 2) == 0) {
        uint64_t bits = strtoull(text, NULL, 16);
        memcpy(to, &bits, width);
        return strlen(text + 2) == 2 * width &&
               !text[2 + strspn(text + 2, "0123456789abcdefABCDEF")];
    }
    double number = zarr_text_is(value, "NaN")         ? NAN
                    : zarr_text_is(value, "Infinity")  ? INFINITY
                    : zarr_text_is(value, "-Infinity") ? -INFINITY
                    : text                             ? 0
                                                       : json_object_get_double(value);
    if (width == 1)
        *to = small_float_code(dtype, number);
    else if (width == sizeof number)
        memcpy(to, &number, width);
    /* the specification's NaN, which differs from PyTorch's */
    else if (isnan(number) && dtype == DUCT_BFLOAT16)
        memcpy(to, &(uint16_t){0x7fc0}, width);
    else
        cast_elements((struct cast){DUCT_FLOAT64, dtype, NULL}, to, &number, 1);
    return text ? number != 0 : is_number(value);
}

static bool parse_whole(json_object *value, struct number_type type, unsigned char *to) {
    if (zarr_text_is(value, "NaT") && type.width == sizeof(int64_t))
        return memcpy(to, &(int64_t){INT64_MIN}, type.width);
    double real = json_object_get_double(value);
    uint64_t bits =
        real < 0 ? (uint64_t)json_object_get_int64(value) : json_object_get_uint64(value);
    uint64_t most = type.kind == NUMBER_BOOL
                        ? 1
                        : UINT64_MAX >> (64 - 8 * type.width + (type.kind == NUMBER_SIGNED));
    memcpy(to, &bits, type.width);
    return is_number(value) && real == floor(real) && real >= -0x1p63 && real <= 0x1p64 &&
           (real < 0 ? type.kind == NUMBER_SIGNED && ~bits <= most : bits <= most);
}

static bool parse_complex(json_object *value, duct_dtype part, unsigned char *to) {
    if (!json_object_is_type(value, json_type_array))
        return parse_float(value, part, to);
    return json_object_array_length(value) == 2 &&
           parse_float(json_object_array_get_idx(value, 0), part, to) &&
           parse_float(json_object_array_get_idx(value, 1), part, to + duct_dtype_size(part));
}

/* zarr-python accepts a quoted number, and C's words for NaN and infinity, although the
 * specification does not. */
static json_object *unquoted(json_object *value) {
    static const char *const words[][2] = {
        {"nan", "NaN"}, {"inf", "Infinity"}, {"infinity", "Infinity"}, {"-inf", "-Infinity"}};
    const char *text = zarr_text(value);
    if (!text || strncmp(text, "0x", 2) == 0)
        return NULL;
    text += *text == '+';
    for (size_t index = 0; index < COUNT_OF(words); index++)
        if (strcasecmp(text, words[index][0]) == 0)
            return json_object_new_string(words[index][1]);
    json_object *number = NULL;
    if (!text[strspn(text, "+-.0123456789eE")])
        zarr_parse_value((struct json_span){text, text + strlen(text)}, &number, NULL);
    return number;
}

duct_status zarr_fill_parse(json_object *stated, duct_dtype dtype,
                            unsigned char fill[MOST_ELEMENT_BYTES], duct_error *error) {
    json_object *plain = unquoted(stated), *value = plain ? plain : stated;
    struct number_type type;
    memset(fill, 0, MOST_ELEMENT_BYTES);
    bool fits = !value;
    if (value && zarr_number_bytes(dtype) < duct_dtype_size(dtype))
        fits = parse_complex(value, dtype == DUCT_COMPLEX64 ? DUCT_FLOAT32 : DUCT_FLOAT64, fill);
    else if (value && number_type_of(dtype, &type) && type.kind != NUMBER_FLOAT)
        fits = parse_whole(value, type, fill);
    else if (value)
        fits = parse_float(value, dtype, fill);
    json_object_put(plain);
    return fits ? DUCT_OK
                : FAIL(error, DUCT_ERROR_FORMAT, "the fill value %.60s is no %s",
                       json_object_to_json_string(stated), duct_dtype_name(dtype));
}

/* Prints the bits in hex, which is exact. Zero is printed as 0.0, which every reader accepts,
 * unless the type has no zero. */
static void print_float(struct bytes *text, duct_dtype dtype, uint64_t bits, size_t width) {
    if (bits || dtype == DUCT_FLOAT8_E8M0FNU)
        bytes_print(text, "\"0x%0*" PRIx64 "\"", 2 * (int)width, bits);
    else
        bytes_add_text(text, "0.0");
}

void zarr_fill_print(struct bytes *text, duct_dtype dtype, const unsigned char *fill) {
    static const unsigned char zeros[MOST_ELEMENT_BYTES];
    size_t width = zarr_number_bytes(dtype);
    fill = fill ? fill : zeros;
    struct number_type type;
    if (width < duct_dtype_size(dtype)) {
        for (size_t part = 0; part < 2; part++) {
            bytes_add_text(text, part ? "," : "[");
            print_float(text, dtype, number_at(fill + part * width, width), width);
        }
        bytes_add_text(text, "]");
    } else if (!number_type_of(dtype, &type) || type.kind == NUMBER_FLOAT) {
        print_float(text, dtype, number_at(fill, width), width);
    } else if (type.kind == NUMBER_BOOL) {
        bytes_add_text(text, *fill ? "true" : "false");
    } else {
        struct number_strip strip;
        numbers_load(&strip, type, fill, 1);
        bytes_print(text, type.kind == NUMBER_SIGNED ? "%" PRId64 : "%" PRIu64, strip.wholes[0]);
    }
}
