#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

struct keyed {
    uint64_t key, value;
};

/* By key, in linear time. A tie keeps its order. False when out of memory. */
bool radix_sort(struct keyed *items, size_t count);
