/* From the values that a write is given to the array's elements. Floats are rounded, and any other
 * change of a value is an error. Messages name no file. */
#pragma once

#include "transform/chunk/numbers.h"

enum { MOST_MISSING_VALUES = 8 };

struct value_conversion {
    duct_dtype from, to;
    bool is_needed;
    /* The inverse of CF's decoding. */
    bool encodes, is_scaled;
    double scale, offset;
    struct number_type whole_type; /* of an array of integers, after _Unsigned */
    size_t missing_count;          /* the first stands for NaN */
    unsigned char missing[MOST_MISSING_VALUES][sizeof(uint64_t)];
};

/* `encode` is as in duct_write_options. */
duct_status value_conversion_make(const duct_tensor *array, bool is_v2, duct_dtype from,
                                  duct_switch encode, struct value_conversion *conversion,
                                  duct_error *error);

duct_status values_convert(const struct value_conversion *conversion, unsigned char *to,
                           const unsigned char *from, size_t count, duct_error *error);

/* Whether an element of the array decodes to NaN. The conversion is one that encodes. */
bool value_is_missing(const struct value_conversion *conversion, const unsigned char *element);
