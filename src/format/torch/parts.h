/* torch.save archives that lie inside other files, as one checkpoint. */
#pragma once

#include "format/format.h"

/* Fills an empty catalog, and leaves it empty on failure. A part whose name is NULL gives its
 * storages in place of its tensors. */
duct_status torch_parts_open(const duct_part *parts, size_t count, struct catalog *catalog,
                             duct_error *error);
