/* An object that takes a save's tensors end to end, in any order and any pieces, and stores each
 * chunk once it is complete. So plans and snapshots need know nothing of Zarr. */
#pragma once

#include "format/zarr/write.h"
#include "store/local/temp_dir.h"

#include <stdatomic.h>

struct chunk_sink_options {
    const struct zarr_tree *tree;
    const struct temp_dir *temp_dir; /* whose entry has the arrays' folders */
    unsigned threads;                /* that may compress at once */
    bool keeps_cache;
    atomic_uint_fast64_t *uncached_bytes; /* counts the tensors' bytes that bypass the page cache */
};

/* NULL when out of memory. */
struct store_object *chunk_sink_create(const struct chunk_sink_options *options);
