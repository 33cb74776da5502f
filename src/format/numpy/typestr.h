/* NumPy's short names for types, such as "<f4". Zarr has them too. */
#pragma once

#include <tensorduct.h>

/* 0 unless it is that of a number that a tensor can hold. */
duct_dtype typestr_dtype(const char *text);

static inline bool typestr_is_big_endian(const char *text) {
    return *text == '>';
}

/* Whether it is that of a date or a duration. */
bool typestr_is_time(const char *text);
