/* A catalog of arrays whose chunks a caller lists. Their metadata is Zarr's, and so is the way that
 * they are read. */
#pragma once

#include "catalog/catalog.h"
#include "catalog/chunk_table.h"
#include "decode/chunked_array.h"
#include "decode/table_file.h"

/* One for each node that was added. */
struct table_array {
    struct chunk_table chunks; /* first, so that it leads back here */
    struct table *table;
    size_t number;
    struct chunked_array *array; /* NULL for a group, or an array that cannot be read */
    const char *metadata;
};

/* Everything that it points to lies in the catalog's arena, except the two lists. */
struct table {
    struct store_folder folder; /* the catalog's. Closing that frees the table */
    struct catalog *catalog;
    struct store_folder *local;
    struct store_object *source; /* file 0 */
    struct table_file **files;
    size_t file_count, file_capacity;
    struct table_array **arrays;
    size_t array_count, array_capacity;
    bool is_self_contained; /* no files were added */
    duct_status (*ask_for_chunks)(void *context, size_t node, duct_error *error);
    void *context;
};

/* Opens file 0. Close the catalog also after a failure. */
duct_status table_begin(const char *path, struct catalog *catalog, duct_error *error);

duct_status table_add_files(struct table *table, const char *const *paths, size_t count,
                            const duct_open_options *options, duct_error *error);

/* After a failure, the catalog can only be closed. */
duct_status table_add_node(struct table *table, const duct_table_node *node, duct_error *error);

/* Leaves the catalog indexed. */
duct_status table_finish(struct table *table, const char *format, duct_error *error);

/* Finds the tensors that loads can read as plain ranges. Call it once their names are final. */
duct_status table_find_plain_ranges(struct table *table, duct_error *error);

/* Fails if a file that has been read is no longer as it was. */
duct_status table_check_in_place(const struct table *table, duct_error *error);
