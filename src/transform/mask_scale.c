#include "transform/mask_scale.h"

#include <string.h>

#define INLINE __attribute__((always_inline)) static inline

/* The compiler's own vectors, so that one source serves every instruction set. */
enum { LANES = 4 };
#define VECTOR_OF(type) type __attribute__((vector_size(LANES * sizeof(type))))
typedef VECTOR_OF(double) doubles;
typedef VECTOR_OF(float) singles;
typedef VECTOR_OF(int64_t) longs;
typedef VECTOR_OF(int32_t) ints;

struct mask_scale mask_scale_of_cast(duct_dtype from, duct_dtype to) {
    return (struct mask_scale){.from = from,
                               .precision = to == DUCT_FLOAT64 ? DUCT_FLOAT64 : DUCT_FLOAT32,
                               .scale = 1,
                               .offset = -0.0};
}

/* Vectors go by address, since the way to pass one depends on the instruction set. */
INLINE void load(doubles *values, duct_dtype dtype, const unsigned char *from, size_t group) {
#define LOAD(type, wide_type)                                                                      \
    do {                                                                                           \
        type own[LANES];                                                                           \
        memcpy(own, from + group * sizeof own, sizeof own);                                        \
        *values = __builtin_convertvector(((wide_type){own[0], own[1], own[2], own[3]}), doubles); \
    } while (0)
    if (dtype == DUCT_UINT8)
        LOAD(uint8_t, ints);
    else if (dtype == DUCT_INT8)
        LOAD(int8_t, ints); /* NOLINT(bugprone-signed-char-misuse): they are numbers */
    else if (dtype == DUCT_UINT16)
        LOAD(uint16_t, ints);
    else if (dtype == DUCT_INT16)
        LOAD(int16_t, ints);
    else if (dtype == DUCT_INT32)
        LOAD(int32_t, ints);
    else if (dtype == DUCT_FLOAT32)
        LOAD(float, singles);
    else
        LOAD(double, doubles);
}

INLINE void round_if(bool is_single, doubles *values) {
    singles narrow = __builtin_convertvector(*values, singles);
    if (is_single)
        *values = (doubles){narrow[0], narrow[1], narrow[2], narrow[3]};
}

/* Both `dtype` and `is_single` are constants. A NaN passes through the arithmetic as it is. */
INLINE void run_groups(struct mask_scale step, duct_dtype dtype, bool is_single, double *to,
                       const unsigned char *from, size_t groups) {
    for (size_t group = 0; group < groups; group++) {
        doubles values;
        load(&values, dtype, from, group);
        round_if(is_single && (dtype == DUCT_INT32 || dtype == DUCT_FLOAT64), &values);
        longs is_masked = {0};
        for (uint32_t index = 0; index < step.mask_count; index++)
            is_masked |= (longs)(values == step.masks[index]);
        values = (doubles)(((longs)values & ~is_masked) | (is_masked & (int64_t)FLOAT64_NAN));
        values *= step.scale;
        round_if(is_single, &values);
        values += step.offset;
        round_if(is_single, &values);
        memcpy(to + group * LANES, &values, sizeof values);
    }
}

/* False for the rarer dtypes, which have no vectorised form. */
INLINE bool run_vectorised(const struct mask_scale *step, double *to, const unsigned char *from,
                           size_t groups) {
#define CASE(dtype)                                                                                \
    case dtype:                                                                                    \
        if (step->precision == DUCT_FLOAT32)                                                       \
            run_groups(*step, dtype, true, to, from, groups);                                      \
        else                                                                                       \
            run_groups(*step, dtype, false, to, from, groups);                                     \
        return true
    switch (step->from) {
        CASE(DUCT_UINT8);
        CASE(DUCT_INT8);
        CASE(DUCT_UINT16);
        CASE(DUCT_INT16);
        CASE(DUCT_INT32);
        CASE(DUCT_FLOAT32);
        CASE(DUCT_FLOAT64);
    default:
        return false;
    }
}

#ifdef __x86_64__
__attribute__((target("avx2"))) static bool run_by_avx2(const struct mask_scale *step, double *to,
                                                        const unsigned char *from, size_t groups) {
    return run_vectorised(step, to, from, groups);
}
#endif

static bool run_fastest(const struct mask_scale *step, double *to, const unsigned char *from,
                        size_t groups) {
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx2"))
        return run_by_avx2(step, to, from, groups);
#endif
    return run_vectorised(step, to, from, groups);
}

void mask_scale_elements(const struct mask_scale *step, double *to, const unsigned char *from,
                         size_t count) {
    /* Processors differ in the NaN that infinity times 0 gives. */
    bool has_run = count >= LANES && step->precision != DUCT_FLOAT16 && step->scale != 0 &&
                   run_fastest(step, to, from, count / LANES);
    size_t width = duct_dtype_size((duct_dtype)step->from);
    for (size_t index = has_run ? count / LANES * LANES : 0; index < count; index++) {
        uint64_t bits = 0;
        memcpy(&bits, from + index * width, width);
        to[index] = float64_value(mask_scale_element(step, bits));
    }
}
