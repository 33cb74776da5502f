/* Zarr, versions 2 and 3: an array, or a group with all that is under it. */
#pragma once

#include "catalog/catalog.h"
#include "format/writer.h"

extern const struct writer zarr_writer;

/* As format_open. If the folder has no Zarr metadata, it fails without setting `is_found`. */
duct_status zarr_open(const char *path, struct catalog *catalog, bool *is_found, duct_error *error);

/* The same for a catalog whose folder is open. A failure leaves the catalog to be closed. */
duct_status zarr_read(struct catalog *catalog, bool *is_found, duct_error *error);

/* Whether a local folder is an array or a group. */
bool zarr_is_at(const char *folder);
