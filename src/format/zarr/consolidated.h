/* The metadata of a whole hierarchy in one document. */
#pragma once

#include "format/zarr/node.h"

/* Each adds all the nodes that it names. The first takes .zmetadata, which has the root's too; the
 * second the "metadata" within the root's "consolidated_metadata". */
duct_status zarr_add_consolidated_v2(struct json_span text, struct catalog *catalog,
                                     duct_error *error);
duct_status zarr_add_consolidated_v3(struct json_span nodes, struct catalog *catalog,
                                     duct_error *error);

/* Whether a node may be called this. The message names no file. */
duct_status zarr_check_path(const char *path, const struct catalog *catalog, duct_error *error);
