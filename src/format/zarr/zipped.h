/* A Zarr store in a zip archive. */
#pragma once

#include "format/zip/zip_reader.h"

/* Like a format's `read`, for a listed archive. Does nothing unless that has Zarr metadata, and
 * then sets `is_found`. */
duct_status zarr_read_zip(const struct zip *zip, struct catalog *catalog, bool *is_found,
                          duct_error *error);
