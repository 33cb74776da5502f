/* Giving an array another shape. The caller has its turn. */
#pragma once

#include "update/documents.h"

/* `resized` is set once the array has the new shape, even if a later step fails. */
duct_status target_resize(const struct hierarchy *hierarchy, const struct target *target,
                          const uint64_t *shape, struct target **resized, duct_error *error);
