/* Where an array's chunks lie, if a table lists them. A Zarr array's are found by their keys. */
#pragma once

#include "base/arena.h"

#include <stdatomic.h>
#include <tensorduct.h>

struct coding;
struct table_file;

struct table_entry {
    uint64_t number, offset, length; /* the length may be DUCT_WHOLE_FILE */
    struct table_file *file;         /* NULL if the bytes are inline */
    const struct coding *coding;     /* the array's, less the codecs that this chunk skipped */
};

/* It lies in its own arena. */
struct chunk_list {
    struct table_entry *entries; /* in the order of their numbers */
    size_t count;
    const unsigned char *inline_data;
    struct arena arena;
};

struct chunk_table {
    _Atomic(struct chunk_list *) list; /* NULL until it is filled, and then never changed */
    duct_status (*fill)(struct chunk_table *table, duct_error *error);
    /* The file that the table was made from, if a change to it outdates even the chunks that are
     * inline or not stored. Otherwise NULL. */
    struct table_file *source;
    bool is_remote;
};

/* Comes before any look-up, on a thread that may wait. Takes NULL. */
duct_status chunk_table_fill(struct chunk_table *table, duct_error *error);

/* NULL if the chunk is not stored. */
const struct table_entry *chunk_table_find(const struct chunk_table *table, uint64_t number);

/* Whether one transfer should take both chunks. */
bool chunk_table_are_neighbours(const struct chunk_table *table, uint64_t first, uint64_t second);

/* Takes NULL. */
void chunk_list_free(struct chunk_list *list);
