/* What the pickle in a .metadata file says. */
#pragma once

#include "catalog/catalog.h"
#include "format/torch/types.h"
#include "store/object.h"

/* One key of the state. */
struct dcp_entry {
    const char *name;
    const char *problem; /* why it is omitted, or NULL */
    const char *file;    /* the path of the .metadata file */
    struct torch_type type;
    uint32_t rank;
    const uint64_t *shape;
    uint64_t nbytes;
    size_t original; /* the number of the first entry that has this name */
};

/* The archive of a shard that has elements, or of an entry that is omitted. */
struct dcp_record {
    size_t entry, position;
    uint32_t rank;
    const uint64_t *start, *shape;
    const char *file; /* within the folder */
    size_t file_number;
    struct chunk archive; /* without an object at first */
};

/* A zeroed one is empty. */
struct dcp_metadata {
    struct dcp_entry *entries;
    size_t entry_count, entry_capacity;
    struct dcp_record *records;
    size_t record_count, record_capacity;
    struct arena file_names;
};

/* Adds the file's entries, and the records of those in the catalog's part. Names and shapes go in
 * the catalog's arena. */
duct_status dcp_metadata_read(struct store_object *file, struct catalog *catalog,
                              struct dcp_metadata *metadata, duct_error *error);

void dcp_metadata_free(struct dcp_metadata *metadata);

/* Orders two lists of indices by the first that differs. */
int dcp_compare_indices(const uint64_t *first, const uint64_t *second, uint32_t rank);

/* Such as "[0, 512]". A long list is cut. */
struct indices_text {
    char text[128];
};
struct indices_text dcp_indices_text(const uint64_t *indices, uint32_t rank);
