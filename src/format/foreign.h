/* Names the formats that we recognise and do not read here, each with a way forward. */
#pragma once

#include "format/format.h"

/* Fails if the file is of such a format by its first bytes. For one that Python reads through a
 * chunk table, the status is DUCT_ERROR_UNSUPPORTED and the message ends with READ_IN_PYTHON. */
duct_status foreign_check_head(const char *path, const struct file_head *head, duct_error *error);

/* The same for an HDF5 file that starts with a user block, which may hold anything. */
duct_status foreign_check_user_block(struct store_object *object, duct_error *error);

/* Fails if the folder is of such a format. */
duct_status foreign_check_folder(const char *path, const struct store_listing *entries,
                                 duct_error *error);

/* The Python package looks for these words. */
#define READ_IN_PYTHON "in Python, tensorduct.open reads it and tensorduct.convert makes Zarr of it"

#define PARQUET_REFERENCES "kerchunk references in Parquet are not read; have kerchunk write JSON"
