#include "update/filter_check.h"

#include "base/arithmetic.h"
#include "base/array.h"
#include "base/error.h"

#include <math.h>

struct tolerance {
    bool is_needed;
    double absolute, relative;
};

/* A few roundings in the narrowest float that the filter computes in. */
static double precision_of(const struct stage *stage) {
    struct number_type types[] = {stage->plain_type, stage->stored_type};
    double precision = 0x1p-50;
    for (size_t index = 0; index < COUNT_OF(types); index++)
        if (types[index].kind == NUMBER_FLOAT && types[index].width < sizeof(double))
            precision = fmax(precision, types[index].width == sizeof(float) ? 0x1p-21 : 0x1p-9);
    return precision;
}

static void allow_for(const struct stage *stage, struct tolerance *tolerance) {
    bool from_floats = stage->plain_type.kind == NUMBER_FLOAT;
    bool to_floats = stage->stored_type.kind == NUMBER_FLOAT;
    double precision = precision_of(stage);
    if (stage->codec == &scale_offset_codec) {
        tolerance->absolute += 0.5 / fabs(stage->scale) + !from_floats;
        tolerance->absolute += precision * fabs(stage->offset);
    } else if (stage->codec == &delta_codec) {
        tolerance->absolute += !from_floats ? 0 : to_floats ? INFINITY : 1; /* roundings add up */
    } else if (stage->codec == &astype_codec) {
        tolerance->absolute += !from_floats ? 0 : to_floats ? precision : 1;
    } else {
        return;
    }
    tolerance->is_needed = true;
    tolerance->relative += from_floats || to_floats ? precision : 0;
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

bool filters_may_lose(const struct coding *coding, duct_dtype dtype) {
    return tolerance_of(coding).is_needed && number_type_of(dtype, &(struct number_type){0});
}

duct_status filters_compare(const struct coding *coding, duct_dtype dtype,
                            const unsigned char *chunk, const unsigned char *decoded,
                            duct_error *error) {
    struct tolerance tolerance = tolerance_of(coding);
    struct number_type type;
    number_type_of(dtype, &type);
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
            if (!is_kept)
                return FAIL(error, DUCT_ERROR_ARGUMENT,
                            "its filters cannot store %g, which would be read as %g", value, back);
        }
    }
    return DUCT_OK;
}
