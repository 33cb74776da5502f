/* Removing an array. Its document goes first, then its place in consolidated metadata, and last its
 * chunks, so that after a kill every reader finds all of it or none. */
#pragma once

#include "update/documents.h"

/* For the first, the caller holds the hierarchy's lock. They fail with DUCT_ERROR_NO_TENSOR if
 * nothing is at the path, and with EEXIST if a group is. */
duct_status hierarchy_remove_array(const struct hierarchy *hierarchy, const char *path,
                                   duct_error *error);
duct_status hierarchy_lock_and_remove(const struct hierarchy *hierarchy, const char *path,
                                      duct_error *error);
