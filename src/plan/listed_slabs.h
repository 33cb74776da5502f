/* Thin lists into a plain tensor. It is taken as a grid of slabs, and each slab that they touch is
 * read once, from the first element wanted to the last. */
#pragma once

#include "plan/lists.h"

struct listed_slab {
    struct chunk_use use;
    uint64_t offset, length; /* of what is read, within the tensor; at most SLOT_GRAIN bytes */
    uint64_t selected_bytes;
};

/* `selection` has its destination and cast. The request must not be empty. */
duct_status listed_slabs_find(const duct_tensor *info, const struct listed_request *listed,
                              struct grid_selection selection, struct arena *arena,
                              const struct listed_slab **slabs, uint64_t *count, duct_error *error);
