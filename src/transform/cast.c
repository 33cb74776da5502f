#include "transform/cast.h"

#include "base/arithmetic.h"
#include "base/error.h"
#include "transform/cast_kernels.h"
#include "transform/mask_scale.h"

#include <string.h>

/* As float32 they take a tenth of the first-level cache. */
enum { STRIP_ELEMENTS = 1024 };

bool dtype_is_castable(duct_dtype dtype) {
    return dtype == DUCT_FLOAT16 || dtype == DUCT_BFLOAT16 || dtype == DUCT_FLOAT32 ||
           dtype == DUCT_FLOAT64;
}

duct_status cast_make(duct_dtype from, duct_dtype to, struct cast *cast, duct_error *error) {
    *cast = (struct cast){0};
    if (!to || to == from)
        return DUCT_OK;
    if (!duct_dtype_name(to))
        return FAIL(error, DUCT_ERROR_ARGUMENT, "%d is no dtype", (int)to);
    if (!(dtype_is_castable(from) || dtype_is_integer(from)) || !dtype_is_castable(to))
        return FAIL(error, DUCT_ERROR_ARGUMENT,
                    "cannot cast %s to %s: casts are among float64, float32, float16 and bfloat16, "
                    "and from integers to those",
                    duct_dtype_name(from), duct_dtype_name(to));
    *cast = (struct cast){from, to, NULL};
    return DUCT_OK;
}

bool cast_find_mask_scale(struct cast cast, struct mask_scale *step) {
    if (!cast.mask_scale && !dtype_is_integer(cast.from))
        return false;
    *step = cast.mask_scale ? *cast.mask_scale : mask_scale_of_cast(cast.from, cast.to);
    return true;
}

uint64_t cast_bytes(struct cast cast, uint64_t nbytes) {
    return cast.to ? nbytes / duct_dtype_size(cast.from) * duct_dtype_size(cast.to) : nbytes;
}

size_t cast_growth(struct cast cast) {
    return cast.to ? larger(duct_dtype_size(cast.to) / duct_dtype_size(cast.from), 1) : 1;
}

static void copy_float32(unsigned char *to, const unsigned char *from, size_t count) {
    memcpy(to, from, count * sizeof(float));
}

static cast_kernel *first_half(const struct cast_kernels *kernels, struct cast cast) {
    if (cast.from == DUCT_FLOAT64)
        return cast.to == DUCT_FLOAT32 ? kernels->from_float64 : kernels->from_float64_to_odd;
    if (cast.from == DUCT_FLOAT32)
        return copy_float32;
    return cast.from == DUCT_FLOAT16 ? kernels->from_float16 : kernels->from_bfloat16;
}

static cast_kernel *second_half(const struct cast_kernels *kernels, struct cast cast) {
    if (cast.to == DUCT_FLOAT64)
        return kernels->to_float64;
    if (cast.to == DUCT_FLOAT32)
        return copy_float32;
    return cast.to == DUCT_FLOAT16 ? kernels->to_float16 : kernels->to_bfloat16;
}

/* NULL if it takes two, or would overwrite what it has yet to read. */
static cast_kernel *single_step(const struct cast_kernels *kernels, struct cast cast) {
    if (cast.from == DUCT_FLOAT16 && cast.to == DUCT_BFLOAT16)
        return kernels->float16_to_bfloat16;
    if (cast_growth(cast) > 1)
        return NULL;
    if (cast.from == DUCT_FLOAT32)
        return second_half(kernels, cast);
    return cast.to == DUCT_FLOAT32 ? first_half(kernels, cast) : NULL;
}

static void cast_by_mask_scale(const struct cast_kernels *kernels, const struct mask_scale *step,
                               duct_dtype dtype, unsigned char *to, const unsigned char *from,
                               size_t count) {
    size_t from_bytes = duct_dtype_size((duct_dtype)step->from), to_bytes = duct_dtype_size(dtype);
    _Alignas(64) double strip[STRIP_ELEMENTS];
    for (size_t done = 0, taken; done < count; done += taken) {
        taken = smaller(count - done, STRIP_ELEMENTS);
        size_t start = to_bytes > from_bytes ? count - done - taken : done;
        mask_scale_elements(step, strip, from + start * from_bytes, taken);
        if (dtype == DUCT_FLOAT64)
            memcpy(to + start * to_bytes, strip, taken * to_bytes);
        else
            cast_elements_by(kernels, (struct cast){DUCT_FLOAT64, dtype, NULL},
                             to + start * to_bytes, strip, taken);
    }
}

void cast_elements_by(const struct cast_kernels *kernels, struct cast cast, void *to,
                      const void *from, size_t count) {
    struct mask_scale step;
    if (cast_find_mask_scale(cast, &step)) {
        cast_by_mask_scale(kernels, &step, cast.to, to, from, count);
        return;
    }
    cast_kernel *single = single_step(kernels, cast);
    if (single) {
        single(to, from, count);
        return;
    }
    cast_kernel *first = first_half(kernels, cast), *second = second_half(kernels, cast);
    size_t from_bytes = duct_dtype_size(cast.from), to_bytes = duct_dtype_size(cast.to);
    _Alignas(64) unsigned char strip[STRIP_ELEMENTS * sizeof(float)];
    for (size_t done = 0, taken; done < count; done += taken) {
        taken = smaller(count - done, STRIP_ELEMENTS);
        size_t start = to_bytes > from_bytes ? count - done - taken : done;
        first(strip, (const unsigned char *)from + start * from_bytes, taken);
        second((unsigned char *)to + start * to_bytes, strip, taken);
    }
}

void cast_elements(struct cast cast, void *to, const void *from, size_t count) {
    const struct cast_kernels *vectorised = avx2_cast_kernels();
    cast_elements_by(vectorised ? vectorised : &portable_cast_kernels, cast, to, from, count);
}
