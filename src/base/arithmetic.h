#pragma once

#include <stdbool.h>
#include <stdint.h>

#define KIB ((uint64_t)1 << 10)
#define MIB ((uint64_t)1 << 20)
#define GIB ((uint64_t)1 << 30)

#define COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))

/* Both return false on overflow. */
static inline bool checked_add(uint64_t left, uint64_t right, uint64_t *sum) {
    return !__builtin_add_overflow(left, right, sum);
}

static inline bool checked_multiply(uint64_t left, uint64_t right, uint64_t *product) {
    return !__builtin_mul_overflow(left, right, product);
}

static inline uint64_t smaller(uint64_t left, uint64_t right) {
    return left < right ? left : right;
}

static inline uint64_t larger(uint64_t left, uint64_t right) {
    return left > right ? left : right;
}

static inline uint64_t round_down(uint64_t value, uint64_t unit) {
    return value - value % unit;
}

static inline uint64_t round_up(uint64_t value, uint64_t unit) {
    return round_down(value + unit - 1, unit);
}

static inline uint64_t divide_up(uint64_t value, uint64_t unit) {
    return value / unit + (value % unit != 0);
}

/* For qsort. */
static inline int compare_numbers(uint64_t left, uint64_t right) {
    return (left > right) - (left < right);
}
