/* Some of the numbers below a count, or all of them. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* A zeroed one is empty. */
struct number_set {
    bool has_all;
    size_t count, capacity;
    uint64_t *numbers; /* unless it has all */
};

/* False when out of memory. Repeats take no lasting room. */
bool number_set_add(struct number_set *set, uint64_t number);

/* Comes after the last addition, and before the calls below. */
void number_set_sort(struct number_set *set);

static inline uint64_t number_set_at(const struct number_set *set, size_t index) {
    return set->has_all ? index : set->numbers[index];
}

/* `index` may be NULL. */
bool number_set_find(const struct number_set *set, uint64_t number, size_t *index);

void number_set_free(struct number_set *set);
