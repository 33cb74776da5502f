/* Converting to float64, float32, float16 and bfloat16, to the bits that PyTorch gives on an
 * x86-64 CPU: rounded once, to the nearest and ties to even. */
#pragma once

#include <tensorduct.h>

/* Zeroed, it changes nothing. */
struct cast {
    duct_dtype from, to;
    const struct mask_scale *mask_scale; /* comes first; or NULL */
};

/* Whether it is one of those four. Integers may be cast to them too. */
bool dtype_is_castable(duct_dtype dtype);

/* `to` may be 0 or `from`, for no cast. The message names no file or tensor. */
duct_status cast_make(duct_dtype from, duct_dtype to, struct cast *cast, duct_error *error);

/* Whether it goes through a mask_scale, as integers do, and if so gives that. */
bool cast_find_mask_scale(struct cast cast, struct mask_scale *step);

/* What `nbytes` of whole elements become. */
uint64_t cast_bytes(struct cast cast, uint64_t nbytes);

/* How many times wider the elements get, or 1. */
size_t cast_growth(struct cast cast);

/* At any alignment. `to` may be `from`; for a cast that grows, it may also lie after it. */
void cast_elements(struct cast cast, void *to, const void *from, size_t count);

/* The same with the given kernels, so that tests can compare them. */
struct cast_kernels;
void cast_elements_by(const struct cast_kernels *kernels, struct cast cast, void *to,
                      const void *from, size_t count);
