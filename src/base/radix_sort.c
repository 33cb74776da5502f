#include "base/radix_sort.h"

#include <stdlib.h>
#include <string.h>

enum { DIGIT_BITS = 8, DIGITS = 1 << DIGIT_BITS };

static void distribute(struct keyed *to, const struct keyed *from, size_t count, unsigned shift) {
    size_t places[DIGITS + 1] = {0};
    for (size_t index = 0; index < count; index++)
        places[(from[index].key >> shift) % DIGITS + 1]++;
    for (size_t digit = 1; digit < DIGITS; digit++)
        places[digit] += places[digit - 1];
    for (size_t index = 0; index < count; index++)
        to[places[(from[index].key >> shift) % DIGITS]++] = from[index];
}

bool radix_sort(struct keyed *items, size_t count) {
    uint64_t varying = 0;
    bool is_sorted = true;
    for (size_t index = 1; index < count; index++) {
        varying |= items[index].key ^ items->key;
        is_sorted &= items[index - 1].key <= items[index].key;
    }
    if (is_sorted)
        return true;
    struct keyed *spare = calloc(count, sizeof *spare), *sorted = items;
    if (!spare)
        return false;
    for (unsigned shift = 0; shift < 64; shift += DIGIT_BITS) {
        if ((varying >> shift) % DIGITS) {
            struct keyed *other = sorted == items ? spare : items;
            distribute(other, sorted, count, shift);
            sorted = other;
        }
    }
    if (sorted == spare)
        memcpy(items, spare, count * sizeof *items);
    free(spare);
    return true;
}
