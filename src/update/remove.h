/* Removing an array. Its place in consolidated metadata goes first, then its document, and last its
 * chunks, so that after a kill every reader finds all of it or none. */
#pragma once

#include "update/documents.h"

/* For the first, the caller holds the hierarchy's lock. They fail with DUCT_ERROR_NO_TENSOR if
 * nothing is at the path, and with EEXIST if a group is. The second fails with ESTALE if it is
 * no longer `target`, which may be NULL. */
duct_status hierarchy_remove_array(const struct hierarchy *hierarchy, const char *path,
                                   duct_error *error);
duct_status hierarchy_lock_and_remove(const struct hierarchy *hierarchy, const char *path,
                                      const struct target *target, duct_error *error);
