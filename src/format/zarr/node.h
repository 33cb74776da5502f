/* From one node's stored metadata to its entry in the catalog. */
#pragma once

#include "catalog/catalog.h"
#include "format/zarr/document.h"
#include "store/fetch.h"

struct zarr_node {
    const char *name;         /* its path within the folder; empty for the root */
    const char *metadata_key; /* the key that its metadata was read from */
    enum { NODE_V3, NODE_V2_ARRAY, NODE_V2_GROUP } kind;
    struct json_span document,
        attributes; /* the second only for version 2, and perhaps not there */
    bool is_consolidated;
    const struct zarr_document *parsed; /* the document, if it has been parsed already */
};

/* An array that cannot be read as a tensor is omitted, or fails if it is the root. */
duct_status zarr_node_add(const struct zarr_node *node, struct catalog *catalog, bool *is_group,
                          duct_error *error);
