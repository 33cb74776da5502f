#include "transform/masked_cast.h"

#include "base/arithmetic.h"

#include <math.h>
#include <string.h>

/* A fixed length, so that the compiler uses vectors. */
enum { RUN = 64 };

struct masking {
    struct cast cast;
    const struct mask *mask;
    uint32_t suspects[MASK_MOST_VALUES + 1]; /* results, without sign, that need a second look */
};

double cast_to_double(duct_dtype dtype, const void *element) {
    double value;
    if (dtype == DUCT_FLOAT64)
        memcpy(&value, element, sizeof value);
    else
        cast_elements((struct cast){dtype, DUCT_FLOAT64, NULL}, &value, element, 1);
    return value;
}

bool cast_is_exact(struct cast cast) {
    return duct_dtype_size(cast.to) > duct_dtype_size(cast.from);
}

static uint32_t bits_of(duct_dtype dtype, double value) {
    uint64_t bits = 0;
    cast_elements((struct cast){DUCT_FLOAT64, dtype, NULL}, &bits, &value, 1);
    return (uint32_t)bits;
}

static bool is_masked(const struct mask *mask, double value) {
    for (size_t index = 0; index < mask->count; index++)
        if (mask->values[index] == value)
            return true;
    return false;
}

/* False if the value is too large. */
static bool correct(const struct masking *masking, double value, uint32_t *bits) {
    duct_dtype dtype = masking->cast.to;
    double result = cast_to_double(dtype, bits);
    if (result == value)
        return true;
    if (is_masked(masking->mask, value)) {
        *bits = bits_of(dtype, NAN);
        return true;
    }
    bool goes_up = fabs(value) > fabs(result);
    while (isfinite(result) && is_masked(masking->mask, result)) {
        *bits = goes_up ? *bits + 1 : *bits - 1;
        result = cast_to_double(dtype, bits);
    }
    return isfinite(result);
}

/* With a width that the compiler knows, these are single moves. */
static inline uint64_t load(const unsigned char *from, size_t width) {
    uint64_t bits = 0;
    memcpy(&bits, from, width);
    return bits;
}

static inline bool has_suspect(const struct masking *masking, const unsigned char *results,
                               size_t count, size_t width) {
    uint32_t found = 0;
    for (size_t suspect = 0; suspect <= masking->mask->count; suspect++)
        for (size_t index = 0; index < count; index++) {
            uint16_t half;
            uint32_t whole;
            memcpy(width == sizeof half ? (void *)&half : &whole, results + index * width, width);
            found |= (width == sizeof half ? half & INT16_MAX : whole & INT32_MAX) ==
                     masking->suspects[suspect];
        }
    return found;
}

static inline __attribute__((always_inline)) size_t correct_all(const struct masking *masking,
                                                                unsigned char *to,
                                                                const unsigned char *from,
                                                                size_t count, size_t to_bytes,
                                                                size_t from_bytes) {
    /* Missing values come in long runs. */
    uint64_t last_stored = 0;
    uint32_t last_result = 0;
    for (size_t start = 0; start < count; start += RUN) {
        if (count - start >= RUN && !has_suspect(masking, to + start * to_bytes, RUN, to_bytes))
            continue;
        for (size_t index = start, end = smaller(start + RUN, count); index < end; index++) {
            uint64_t stored = load(from + index * from_bytes, from_bytes);
            if (stored != last_stored) {
                if (!has_suspect(masking, to + index * to_bytes, 1, to_bytes))
                    continue;
                uint32_t bits = (uint32_t)load(to + index * to_bytes, to_bytes);
                if (!correct(masking, cast_to_double(masking->cast.from, from + index * from_bytes),
                             &bits))
                    return index;
                last_stored = stored, last_result = bits;
            }
            memcpy(to + index * to_bytes, &last_result, to_bytes);
        }
    }
    return count;
}

size_t masked_cast_elements(struct cast cast, const struct mask *mask, void *to, const void *from,
                            size_t count) {
    struct masking masking = {.cast = cast, .mask = mask};
    for (size_t index = 0; index <= mask->count; index++)
        masking.suspects[index] =
            bits_of(cast.to, index < mask->count ? fabs(mask->values[index]) : INFINITY);
    cast_elements(cast, to, from, count);
    return cast.to == DUCT_FLOAT32     ? correct_all(&masking, to, from, count, 4, 8)
           : cast.from == DUCT_FLOAT64 ? correct_all(&masking, to, from, count, 2, 8)
           : cast.from == DUCT_FLOAT32 ? correct_all(&masking, to, from, count, 2, 4)
                                       : correct_all(&masking, to, from, count, 2, 2);
}
