#include "catalog/chunk_table.h"

#include "base/arithmetic.h"

#include <stdlib.h>

/* Chunks that lie further apart take a request each, and those are better sent at the same time. */
#define LONGEST_REMOTE_GAP (64 * KIB)

duct_status chunk_table_fill(struct chunk_table *table, duct_error *error) {
    return !table || table->list ? DUCT_OK : table->fill(table, error);
}

static int compare_number_with_entry(const void *number, const void *entry) {
    return compare_numbers(*(const uint64_t *)number, ((const struct table_entry *)entry)->number);
}

const struct table_entry *chunk_table_find(const struct chunk_table *table, uint64_t number) {
    const struct chunk_list *list = table->list;
    if (number < list->count && list->entries[number].number == number)
        return &list->entries[number];
    return bsearch(&number, list->entries, list->count, sizeof *list->entries,
                   compare_number_with_entry);
}

bool chunk_table_are_neighbours(const struct chunk_table *table, uint64_t first, uint64_t second) {
    const struct table_entry *one = chunk_table_find(table, first),
                             *other = chunk_table_find(table, second);
    if (!one || !other)
        return one == other;
    if (one->file != other->file || one->coding != other->coding ||
        one->length == DUCT_WHOLE_FILE || other->length == DUCT_WHOLE_FILE)
        return false;
    uint64_t earlier_end = smaller(one->offset + one->length, other->offset + other->length);
    return !table->is_remote || !one->file ||
           larger(one->offset, other->offset) <= earlier_end + LONGEST_REMOTE_GAP;
}

void chunk_list_free(struct chunk_list *list) {
    if (!list)
        return;
    struct arena arena = list->arena;
    arena_free(&arena);
}
