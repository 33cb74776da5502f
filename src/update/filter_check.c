#include "update/filter_check.h"

#include "base/arithmetic.h"
#include "base/error.h"

#include <math.h>
#include <string.h>

/* Twice the precision of float16, the narrowest type that a filter may compute in. */
#define FLOAT_TOLERANCE 0x1p-9

struct tolerance {
    bool is_needed;
    double absolute, relative;
};

static void allow_for(const struct stage *stage, struct tolerance *tolerance) {
    bool from_floats = stage->plain_type.kind == NUMBER_FLOAT;
    bool to_floats = stage->stored_type.kind == NUMBER_FLOAT;
    if (stage->codec == &scale_offset_codec) {
        tolerance->absolute += 1 / fabs(stage->scale) + !from_floats;
        tolerance->absolute += FLOAT_TOLERANCE * fabs(stage->offset);
    } else if (stage->codec == &delta_codec) {
        tolerance->absolute += from_floats || to_floats ? INFINITY : 0; /* its errors add up */
    } else if (stage->codec == &astype_codec) {
        tolerance->absolute += !from_floats ? 0 : to_floats ? FLOAT_TOLERANCE : 1;
    } else {
        return;
    }
    tolerance->is_needed = true;
    tolerance->relative += from_floats || to_floats ? FLOAT_TOLERANCE : 0;
}

static struct tolerance tolerance_of(const struct coding *coding) {
    struct tolerance tolerance = {0};
    while (coding->stage_count && coding->stages->codec == &shard_codec)
        coding = coding->stages->inner;
    for (size_t index = 0; index < coding->stage_count; index++)
        allow_for(&coding->stages[index], &tolerance);
    for (size_t index = 0; index < coding->rounding_count; index++) {
        const struct stage *stage = &coding->roundings[index];
        tolerance.absolute += stage->codec == &quantize_codec ? 1 / stage->scale : 0;
        tolerance.relative += stage->codec == &bitround_codec ? ldexp(1, -stage->level) : 0;
    }
    return tolerance;
}

static duct_status compare(const struct coding *coding, struct number_type type,
                           struct tolerance tolerance, const unsigned char *chunk,
                           const unsigned char *decoded, duct_error *error) {
    const struct number_type doubles = {NUMBER_FLOAT, sizeof(double)};
    struct number_strip given, found;
    for (size_t at = 0; at < coding->nbytes; at += given.count * type.width) {
        size_t count = smaller((coding->nbytes - at) / type.width, STRIP_NUMBERS);
        numbers_load(&given, type, chunk + at, count);
        numbers_load(&found, type, decoded + at, count);
        numbers_convert(&given, doubles);
        numbers_convert(&found, doubles);
        for (size_t index = 0; index < count; index++) {
            double value = given.reals[index], back = found.reals[index];
            bool is_kept =
                isfinite(value) && isfinite(back)
                    ? fabs(back - value) <= tolerance.absolute + tolerance.relative * fabs(value)
                    : value == back || (isnan(value) && isnan(back));
            if (!is_kept && memcmp(chunk + at + index * type.width, coding->fill, type.width) != 0)
                return FAIL(error, DUCT_ERROR_ARGUMENT,
                            "its filters cannot store %g, which would be read as %g", value, back);
        }
    }
    return DUCT_OK;
}

duct_status filters_check(const struct coding *coding, duct_dtype dtype, const unsigned char *chunk,
                          const unsigned char *stored, size_t stored_bytes, duct_error *error) {
    struct tolerance tolerance = tolerance_of(coding);
    struct number_type type;
    if (!tolerance.is_needed || !number_type_of(dtype, &type))
        return DUCT_OK;
    struct pooled_buffer decoded = {0};
    duct_status status = buffer_pool_take(&decoded, coding->nbytes)
                             ? coding_decode(coding, stored, stored_bytes, decoded.data, error)
                             : fail_memory(error);
    if (!status)
        status = compare(coding, type, tolerance, chunk, decoded.data, error);
    buffer_pool_return(&decoded);
    return status;
}
