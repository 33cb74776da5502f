#pragma once

#include "format/dcp/metadata.h"

/* Opens the files that the records name, beside `metadata_path`, and checks that they are long
 * enough. They are opened now so that all later reads are of one version. The catalog owns them.
 * The records end up in any order. */
duct_status dcp_open_data_files(const char *metadata_path, struct dcp_metadata *metadata,
                                struct catalog *catalog, duct_error *error);
