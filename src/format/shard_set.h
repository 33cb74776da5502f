/* Several files that make one checkpoint. */
#pragma once

#include "format/format.h"

/* Opens the named files, which lie beside `neighbour`, in parallel, and adds their tensors in that
 * order. Where metadata keys clash, the first file wins. Tensor names may still repeat. */
duct_status shard_set_read(const char *neighbour, const struct store_listing *names,
                           struct catalog *catalog, duct_error *error);
