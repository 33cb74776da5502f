/* Adding a node that was found in a store. A damaged member does not stop its group. */
#pragma once

#include "format/zarr/node.h"

/* Checks that `path` is a valid path for a node. The message names no file. */
duct_status zarr_check_path(const char *path, const struct catalog *catalog, duct_error *error);

/* zarr_node_add, which also keeps the node's documents. A damaged node other than the root is
 * listed as such, and is then no group. */
duct_status zarr_member_add(const struct zarr_node *node, struct catalog *catalog, bool *is_group,
                            duct_error *error);

/* Lists a node as damaged. Fails only when out of memory. */
duct_status zarr_add_damaged(const char *name, const char *cause, struct catalog *catalog,
                             duct_error *error);

/* The name of the file that describes a node, by the node's kind. */
extern const char *const zarr_document_names[NODE_V2_GROUP + 1];
