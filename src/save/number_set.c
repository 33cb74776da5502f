#include "save/number_set.h"

#include "base/arithmetic.h"
#include "base/array.h"

static int compare(const void *left, const void *right) {
    return compare_numbers(*(const uint64_t *)left, *(const uint64_t *)right);
}

void number_set_sort(struct number_set *set) {
    if (set->has_all || !set->count)
        return;
    qsort(set->numbers, set->count, sizeof *set->numbers, compare);
    size_t kept = 1;
    for (size_t index = 1; index < set->count; index++)
        if (set->numbers[index] != set->numbers[kept - 1])
            set->numbers[kept++] = set->numbers[index];
    set->count = kept;
}

bool number_set_add(struct number_set *set, uint64_t number) {
    if (set->count == set->capacity) {
        number_set_sort(set);
        if (!array_reserve(&set->numbers, &set->capacity, 2 * set->count + 1, sizeof number))
            return false;
    }
    set->numbers[set->count++] = number;
    return true;
}

bool number_set_find(const struct number_set *set, uint64_t number, size_t *index) {
    const uint64_t *found = set->has_all || !set->count ? NULL
                                                        : bsearch(&number, set->numbers, set->count,
                                                                  sizeof number, compare);
    if (index)
        *index = found ? (size_t)(found - set->numbers) : number;
    return found || set->has_all;
}

void number_set_free(struct number_set *set) {
    free(set->numbers);
    *set = (struct number_set){0};
}
