#include "update/values.h"

#include "base/arithmetic.h"
#include "base/bytes.h"
#include "base/error.h"
#include "format/zarr/cf.h"
#include "format/zarr/types.h"
#include "transform/masked_cast.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

static const struct number_type doubles = {NUMBER_FLOAT, sizeof(double)};

/* The dtype of each of its two parts, or else itself. */
static duct_dtype part_of(duct_dtype dtype) {
    return dtype == DUCT_COMPLEX32    ? DUCT_FLOAT16
           : dtype == DUCT_COMPLEX64  ? DUCT_FLOAT32
           : dtype == DUCT_COMPLEX128 ? DUCT_FLOAT64
                                      : dtype;
}

static bool is_real_number(duct_dtype dtype) {
    return dtype_is_castable(dtype) || number_type_of(dtype, &(struct number_type){0});
}

static void cast_floats(duct_dtype from_dtype, duct_dtype to_dtype, void *to, const void *from,
                        size_t count) {
    if (from_dtype == to_dtype)
        memcpy(to, from, count * duct_dtype_size(to_dtype));
    else
        cast_elements((struct cast){.from = from_dtype, .to = to_dtype}, to, from, count);
}

/* ---- What the attributes ask for ---- */

static json_object *first_of(json_object *value) {
    return json_object_is_type(value, json_type_array) ? json_object_array_get_idx(value, 0)
                                                       : value;
}

static duct_status store(const struct value_conversion *conversion, struct number_strip *strip,
                         unsigned char *to, duct_error *error);

static duct_status store_exactly(const struct value_conversion *conversion, double value,
                                 unsigned char *element) {
    struct number_strip strip = {.kind = NUMBER_FLOAT, .count = 1, .reals = {value}};
    duct_status status = store(conversion, &strip, element, NULL);
    return !status && dtype_is_castable(conversion->to) && !isnan(value) &&
                   cast_to_double(conversion->to, element) != value
               ? DUCT_ERROR_ARGUMENT
               : status;
}

/* Passes over a value that no element can have. Readers do not round it to the array's dtype. */
static void add_missing(struct value_conversion *conversion, json_object *stated) {
    unsigned char element[MOST_ELEMENT_BYTES];
    double value;
    if (cf_parse_base64(zarr_text(stated), &value)) {
        if (store_exactly(conversion, value, element))
            return;
    } else if (dtype_is_castable(conversion->to)) {
        if (!stated || zarr_fill_parse(stated, DUCT_FLOAT64, element, NULL) ||
            store_exactly(conversion, cast_to_double(DUCT_FLOAT64, element), element))
            return;
    } else if (!stated || zarr_fill_parse(stated, conversion->to, element, NULL)) {
        return;
    }
    if (conversion->missing_count < MOST_MISSING_VALUES)
        memcpy(conversion->missing[conversion->missing_count++], element,
               duct_dtype_size(conversion->to));
}

static duct_status read_factor(json_object *attributes, const char *key, double *factor,
                               duct_error *error) {
    json_object *stated = first_of(zarr_field(attributes, key));
    if (stated)
        *factor = json_object_is_type(stated, json_type_int) ||
                          json_object_is_type(stated, json_type_double)
                      ? json_object_get_double(stated)
                      : NAN;
    return isfinite(*factor) ? DUCT_OK : FAIL(error, DUCT_ERROR_FORMAT, "its %s is no number", key);
}

/* In version 2, xarray masks the array's fill value in place of the attribute. */
static duct_status read_encoding(const duct_tensor *array, bool is_v2, json_object *attributes,
                                 struct value_conversion *conversion, duct_error *error) {
    if (!is_real_number(conversion->to) || !is_real_number(conversion->from))
        return FAIL(error, DUCT_ERROR_ARGUMENT, "only real numbers can be encoded");
    if (is_v2 && array->fill_value)
        memcpy(conversion->missing[conversion->missing_count++], array->fill_value,
               duct_dtype_size(conversion->to));
    else
        add_missing(conversion, first_of(zarr_field(attributes, "_FillValue")));
    json_object *others = zarr_field(attributes, "missing_value");
    bool is_list = json_object_is_type(others, json_type_array);
    for (size_t index = 0; index < (is_list ? json_object_array_length(others) : 1); index++)
        add_missing(conversion, is_list ? json_object_array_get_idx(others, index) : others);
    json_object *is_unsigned = zarr_field(attributes, "_Unsigned");
    if (conversion->to != DUCT_BOOL && zarr_text_is(is_unsigned, "true"))
        conversion->whole_type.kind = NUMBER_UNSIGNED;
    else if (conversion->to != DUCT_BOOL && zarr_text_is(is_unsigned, "false"))
        conversion->whole_type.kind = NUMBER_SIGNED;
    duct_status status = read_factor(attributes, "scale_factor", &conversion->scale, error);
    if (!status && conversion->scale == 0)
        return FAIL(error, DUCT_ERROR_FORMAT, "its scale_factor is 0");
    return status ? status : read_factor(attributes, "add_offset", &conversion->offset, error);
}

static bool is_other_than(json_object *stated, double neutral) {
    return stated && json_object_get_double(first_of(stated)) != neutral;
}

duct_status value_conversion_make(const duct_tensor *array, bool is_v2, duct_dtype from,
                                  duct_switch encode, struct value_conversion *conversion,
                                  duct_error *error) {
    duct_dtype to = array->dtype;
    *conversion = (struct value_conversion){.from = from,
                                            .to = to,
                                            .is_needed = from != to || encode == DUCT_ON,
                                            .encodes = encode == DUCT_ON,
                                            .scale = 1};
    number_type_of(to, &conversion->whole_type);
    if (from != to && (!is_real_number(part_of(from)) || !is_real_number(part_of(to)) ||
                       (part_of(from) != from && part_of(to) == to)))
        return FAIL(error, DUCT_ERROR_ARGUMENT,
                    "it holds %s, to which %s is not cast; cast it first", duct_dtype_name(to),
                    duct_dtype_name(from));
    if (encode == DUCT_OFF)
        return DUCT_OK;
    const char *text = array->attributes;
    json_object *attributes = NULL;
    duct_status status = zarr_parse_attributes(
        (struct json_span){text, text ? text + strlen(text) : NULL}, &attributes, error);
    conversion->is_scaled = is_other_than(zarr_field(attributes, "scale_factor"), 1) ||
                            is_other_than(zarr_field(attributes, "add_offset"), 0);
    if (!status && encode)
        status = read_encoding(array, is_v2, attributes, conversion, error);
    else if (!status && conversion->is_scaled)
        status =
            FAIL(error, DUCT_ERROR_ARGUMENT,
                 "it is packed with scale_factor or add_offset. Write with encode=True to pack "
                 "these values, or with encode=False if they are packed already");
    json_object_put(attributes);
    return status;
}

/* ---- To floats ---- */

/* Each loop has a constant width, so that the compiler can use vectors. */
#define HAS_BITS(type, mask)                                                                       \
    for (size_t index = 0; index < STRIP_NUMBERS; index++) {                                       \
        type bits;                                                                                 \
        memcpy(&bits, data + index * sizeof bits, sizeof bits);                                    \
        found |= (bits & (type) ~((type)1 << (8 * sizeof bits - 1))) == (mask);                    \
    }

static bool has_infinity(duct_dtype dtype, const unsigned char *data) {
    unsigned found = 0;
    uint16_t infinity = dtype == DUCT_FLOAT16 ? 0x7c00 : 0x7f80;
    if (dtype == DUCT_FLOAT32) {
        HAS_BITS(uint32_t, 0x7f800000)
    } else {
        HAS_BITS(uint16_t, infinity)
    }
    return found;
}

/* At most a strip. */
static duct_status round_floats(duct_dtype from_dtype, duct_dtype to_dtype, unsigned char *to,
                                const unsigned char *from, size_t count, duct_error *error) {
    size_t from_bytes = duct_dtype_size(from_dtype), to_bytes = duct_dtype_size(to_dtype);
    cast_floats(from_dtype, to_dtype, to, from, count);
    if (to_bytes > from_bytes || to_dtype == from_dtype ||
        (count == STRIP_NUMBERS && !has_infinity(to_dtype, to)))
        return DUCT_OK;
    double before[STRIP_NUMBERS], after[STRIP_NUMBERS];
    cast_floats(from_dtype, DUCT_FLOAT64, before, from, count);
    cast_floats(to_dtype, DUCT_FLOAT64, after, to, count);
    for (size_t index = 0; index < count; index++)
        if (isinf(after[index]) && !isinf(before[index]))
            return FAIL(error, DUCT_ERROR_ARGUMENT, "%g is too large for %s", before[index],
                        duct_dtype_name(to_dtype));
    return DUCT_OK;
}

static duct_status fail_whole(const struct number_strip *strip, size_t index, duct_dtype to,
                              duct_error *error) {
    bool is_negative = strip->kind == NUMBER_SIGNED && (int64_t)strip->wholes[index] < 0;
    return FAIL(error, DUCT_ERROR_ARGUMENT, "%s cannot hold %s%" PRIu64, duct_dtype_name(to),
                is_negative ? "-" : "", is_negative ? -strip->wholes[index] : strip->wholes[index]);
}

static duct_status wholes_to_floats(const struct number_strip *wholes, duct_dtype to_dtype,
                                    unsigned char *to, duct_error *error) {
    struct number_strip strip = *wholes;
    numbers_convert(&strip, doubles);
    cast_floats(DUCT_FLOAT64, to_dtype, to, strip.reals, strip.count);
    cast_floats(to_dtype, DUCT_FLOAT64, strip.reals, to, strip.count);
    bool is_signed = wholes->kind == NUMBER_SIGNED;
    for (size_t index = 0; index < strip.count; index++) {
        double back = strip.reals[index];
        if (!(back >= -0x1p63 && back < (is_signed ? 0x1p63 : 0x1p64)) ||
            (is_signed ? (uint64_t)(int64_t)back : (uint64_t)back) != wholes->wholes[index])
            return fail_whole(wholes, index, to_dtype, error);
    }
    return DUCT_OK;
}

/* ---- To integers ---- */

static uint64_t largest(struct number_type type) {
    return type.kind == NUMBER_BOOL
               ? 1
               : UINT64_MAX >> (64 - 8 * type.width + (type.kind == NUMBER_SIGNED));
}

static duct_status check_wholes(const struct value_conversion *conversion,
                                const struct number_strip *strip, duct_error *error) {
    uint64_t most = largest(conversion->whole_type);
    bool has_sign = conversion->whole_type.kind == NUMBER_SIGNED;
    for (size_t index = 0; index < strip->count; index++) {
        uint64_t value = strip->wholes[index];
        if (strip->kind == NUMBER_SIGNED && (int64_t)value < 0 ? !has_sign || ~value > most
                                                               : value > most)
            return fail_whole(strip, index, conversion->to, error);
    }
    return DUCT_OK;
}

static duct_status fail_real(const struct value_conversion *conversion, double value,
                             duct_error *error) {
    const char *name = duct_dtype_name(conversion->to);
    if (!conversion->encodes)
        return FAIL(error, DUCT_ERROR_ARGUMENT,
                    "%s cannot hold %.17g. With encode=True, values are rounded, and NaN becomes "
                    "the _FillValue",
                    name, value);
    if (isnan(value))
        return FAIL(error, DUCT_ERROR_ARGUMENT, "it has no _FillValue to stand for NaN");
    return FAIL(error, DUCT_ERROR_ARGUMENT, "%g is outside the range that its %s can encode",
                value * conversion->scale + conversion->offset, name);
}

static duct_status check_reals(const struct value_conversion *conversion,
                               const struct number_strip *strip, duct_error *error) {
    double end = (double)largest(conversion->whole_type) + 1;
    double least = conversion->whole_type.kind == NUMBER_SIGNED ? -end : 0;
    for (size_t index = 0; index < strip->count; index++) {
        double value = strip->reals[index];
        if (!(value >= least && value < end) || value != rint(value))
            return fail_real(conversion, value, error);
    }
    return DUCT_OK;
}

/* ---- Strips ---- */

static void load(struct number_strip *strip, duct_dtype dtype, const unsigned char *from,
                 size_t count) {
    struct number_type type;
    if (number_type_of(dtype, &type)) {
        numbers_load(strip, type, from, count);
        return;
    }
    strip->kind = NUMBER_FLOAT;
    strip->count = count;
    cast_floats(dtype, DUCT_FLOAT64, strip->reals, from, count);
}

static duct_status store(const struct value_conversion *conversion, struct number_strip *strip,
                         unsigned char *to, duct_error *error) {
    duct_dtype dtype = part_of(conversion->to);
    bool is_real = strip->kind == NUMBER_FLOAT;
    if (dtype_is_castable(dtype))
        return is_real ? round_floats(DUCT_FLOAT64, dtype, to, (unsigned char *)strip->reals,
                                      strip->count, error)
                       : wholes_to_floats(strip, dtype, to, error);
    duct_status status = (is_real ? check_reals : check_wholes)(conversion, strip, error);
    if (!status) {
        numbers_convert(strip, conversion->whole_type);
        numbers_store(strip, conversion->whole_type, to);
    }
    return status;
}

/* A value that came to stand for a missing one would be lost. */
static duct_status fail_as_missing(double value, duct_error *error) {
    return FAIL(error, DUCT_ERROR_ARGUMENT,
                "%g would be encoded as its _FillValue or missing_value, or in version 2 its fill "
                "value, and read as missing. Write NaN for that, or pass encode=False",
                value);
}

/* In one pass, since this is how most of a forecast is stored. */
static duct_status encode_as_wholes(const struct value_conversion *conversion,
                                    struct number_strip *strip, unsigned char *to,
                                    duct_error *error) {
    struct number_type type = conversion->whole_type;
    double end = (double)largest(type) + 1, least = type.kind == NUMBER_SIGNED ? -end : 0;
    double offset = conversion->offset, scale = conversion->scale;
    uint64_t missing[MOST_MISSING_VALUES] = {0}, mask = UINT64_MAX >> (64 - 8 * type.width);
    size_t reserved = conversion->missing_count;
    for (size_t each = 0; each < conversion->missing_count; each++)
        missing[each] = number_at(conversion->missing[each], type.width);
    for (size_t index = 0, count = strip->count; index < count; index++) {
        double given = strip->reals[index], value = rint((given - offset) / scale);
        if (!(value >= least && value < end)) {
            if (!isnan(value) || !conversion->missing_count)
                return fail_real(conversion, value, error);
            strip->wholes[index] = missing[0];
            continue;
        }
        uint64_t whole = value < 0x1p63 ? (uint64_t)(int64_t)value : (uint64_t)value;
        for (size_t each = 0; each < reserved; each++)
            if ((whole & mask) == missing[each])
                return fail_as_missing(given, error);
        strip->wholes[index] = whole;
    }
    numbers_store(strip, type, to);
    return DUCT_OK;
}

/* Neither is NaN. The two zeros are equal. */
static bool is_same_float(const unsigned char *first, const unsigned char *second, size_t width) {
    uint64_t one = number_at(first, width), other = number_at(second, width);
    return one == other || !((one | other) << (65 - 8 * width));
}

static duct_status encode_as_floats(const struct value_conversion *conversion,
                                    const struct number_strip *given, unsigned char *to,
                                    duct_error *error) {
    struct number_strip strip = *given;
    size_t width = duct_dtype_size(conversion->to);
    size_t reserved = conversion->missing_count;
    for (size_t index = 0; conversion->is_scaled && index < strip.count; index++)
        strip.reals[index] = (strip.reals[index] - conversion->offset) / conversion->scale;
    duct_status status = store(conversion, &strip, to, error);
    for (size_t index = 0; !status && index < given->count; index++, to += width) {
        bool is_nan = isnan(given->reals[index]);
        if (is_nan && conversion->missing_count)
            memcpy(to, conversion->missing[0], width);
        for (size_t each = 0; !is_nan && each < reserved; each++)
            if (is_same_float(to, conversion->missing[each], width))
                return fail_as_missing(given->reals[index], error);
    }
    return status;
}

bool value_is_missing(const struct value_conversion *conversion, const unsigned char *element) {
    size_t width = duct_dtype_size(conversion->to);
    bool is_float = dtype_is_castable(conversion->to);
    bool is_missing = is_float && isnan(cast_to_double(conversion->to, element));
    for (size_t each = 0; !is_missing && each < conversion->missing_count; each++)
        is_missing = is_float ? is_same_float(element, conversion->missing[each], width)
                              : memcmp(element, conversion->missing[each], width) == 0;
    return is_missing;
}

static duct_status encode_strip(const struct value_conversion *conversion, unsigned char *to,
                                const unsigned char *from, size_t count, duct_error *error) {
    struct number_strip strip;
    load(&strip, conversion->from, from, count);
    if (strip.kind != NUMBER_FLOAT && !conversion->is_scaled) {
        size_t width = duct_dtype_size(conversion->to);
        duct_status status = store(conversion, &strip, to, error);
        for (size_t index = 0; !status && index < count; index++)
            if (value_is_missing(conversion, to + index * width)) {
                load(&strip, conversion->from, from, count);
                numbers_convert(&strip, doubles);
                return fail_as_missing(strip.reals[index], error);
            }
        return status;
    }
    numbers_convert(&strip, doubles);
    return dtype_is_castable(conversion->to) ? encode_as_floats(conversion, &strip, to, error)
                                             : encode_as_wholes(conversion, &strip, to, error);
}

static duct_status cast_strip(const struct value_conversion *conversion, unsigned char *to,
                              const unsigned char *from, size_t count, duct_error *error) {
    duct_dtype from_part = part_of(conversion->from), to_part = part_of(conversion->to);
    if (dtype_is_castable(from_part) && dtype_is_castable(to_part))
        return round_floats(from_part, to_part, to, from, count, error);
    struct number_strip strip;
    load(&strip, from_part, from, count);
    return store(conversion, &strip, to, error);
}

/* Spreads real numbers out, in place. */
static void add_imaginary_zeros(unsigned char *data, size_t count, size_t width) {
    for (size_t index = count; index-- > 0;) {
        memmove(data + 2 * index * width, data + index * width, width);
        memset(data + (2 * index + 1) * width, 0, width);
    }
}

duct_status values_convert(const struct value_conversion *conversion, unsigned char *to,
                           const unsigned char *from, size_t count, duct_error *error) {
    size_t from_bytes = duct_dtype_size(part_of(conversion->from));
    size_t to_bytes = duct_dtype_size(part_of(conversion->to));
    bool is_complex = part_of(conversion->from) != conversion->from;
    size_t numbers = is_complex ? 2 * count : count;
    duct_status status = DUCT_OK;
    for (size_t done = 0; !status && done < numbers; done += STRIP_NUMBERS)
        status = (conversion->encodes ? encode_strip : cast_strip)(
            conversion, to + done * to_bytes, from + done * from_bytes,
            smaller(numbers - done, STRIP_NUMBERS), error);
    if (!status && !is_complex && part_of(conversion->to) != conversion->to)
        add_imaginary_zeros(to, count, to_bytes);
    return status;
}
