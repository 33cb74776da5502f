/* Filters such as delta and fixedscaleoffset wrap a value that their stored type cannot hold, and
 * one NaN spoils the rest of a delta. Only decoding the chunk again shows that for certain. */
#pragma once

#include "transform/chunk/coding.h"

/* Fails if the stored bytes would lose an element, beyond the rounding that the filters are meant
 * to do. Elements that are the fill value may be unwritten, and are not compared. Names no file. */
duct_status filters_check(const struct coding *coding, duct_dtype dtype, const unsigned char *chunk,
                          const unsigned char *stored, size_t stored_bytes, duct_error *error);
