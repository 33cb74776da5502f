/* Creating groups and arrays. They get the version of the group that they are in. */
#pragma once

#include "update/documents.h"

/* Makes an empty group, unless the root is a group or an array. Fails if it holds anything else. */
duct_status hierarchy_make_root(const struct hierarchy *hierarchy, duct_error *error);

/* Creates the groups on the way too. With NULL options it creates a group, and otherwise gives the
 * array. That is also given if only its consolidation fails. */
duct_status hierarchy_create(const struct hierarchy *hierarchy, const char *name,
                             const duct_array_options *options, struct target **target,
                             duct_error *error);
