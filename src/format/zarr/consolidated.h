/* The metadata of a whole hierarchy in one document. */
#pragma once

#include "format/zarr/node.h"

/* Adds the nodes that a .zmetadata or a group's zarr.json lists, and sets `is_found` if it
 * describes the catalog's folder. The folder's own .zmetadata includes the root. A `key` that
 * starts with
 * "../" is of a group above the folder, and gives only the nodes that lie under the folder. */
duct_status zarr_add_consolidated(const char *key, struct json_span text, struct catalog *catalog,
                                  bool *is_found, duct_error *error);

/* Looks for such metadata in the groups above a folder on a web server, and adds its members. */
duct_status zarr_add_from_above(bool is_v3, struct catalog *catalog, bool *is_found,
                                duct_error *error);
