/* What a file format provides, and the helpers that all formats share. */
#pragma once

#include "catalog/catalog.h"
#include "store/store.h"

/* The first bytes of a file. */
struct file_head {
    char bytes[512];
    size_t length;
};

struct format {
    const char *name;
    bool (*recognises)(const struct file_head *head);
    /* Adds the object's tensors, in storage order, and its metadata. Leaves the catalog indexed. */
    duct_status (*read)(struct store_object *object, struct catalog *catalog, duct_error *error);
};

/* Opens a file, which the catalog then owns. */
duct_status format_open_object(const char *path, struct catalog *catalog,
                               struct store_object **object, duct_error *error);

/* Indexes the catalog, and fails if a name repeats. */
duct_status format_index_distinct(struct catalog *catalog, const char *path, duct_error *error);

/* For opening: whether the file's path is known to lead to another file by now. */
bool format_is_replaced(struct store_object *file);

/* Fails because a writer replaced the checkpoint while it was being opened. format_open retries. */
duct_status format_fail_replaced(const char *path, duct_error *error);

/* Closes the catalog's objects and frees it. */
void format_close(struct catalog *catalog);

/* Where text starts, after any byte order mark and white space. */
const char *format_text_start(const char *bytes, size_t length);
