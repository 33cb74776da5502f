/* Filters such as delta and fixedscaleoffset wrap a value that their stored type cannot hold, and
 * one NaN spoils the rest of a delta. Only decoding the chunk again shows that for certain. */
#pragma once

#include "transform/chunk/coding.h"

bool filters_may_lose(const struct coding *coding, duct_dtype dtype);

/* If they may: fails where a chunk that was encoded and decoded has lost an element, beyond the
 * rounding that the filters are meant to do. Names no file. */
duct_status filters_compare(const struct coding *coding, duct_dtype dtype,
                            const unsigned char *chunk, const unsigned char *decoded,
                            duct_error *error);
