/* An object that takes a save's tensors end to end, in any order and any pieces, and stores each
 * chunk once it is complete. So plans and snapshots need know nothing of Zarr. */
#pragma once

#include "save/state.h"

/* Begins a file of chunks, whose name is relative to the store's root. */
typedef duct_status shard_opener(struct save *save, const char *name, uint64_t most_bytes,
                                 struct store_object **object, duct_error *error);

/* Makes it the target of the save's one file. */
duct_status chunk_sink_begin(struct save *save, shard_opener *begin_shard, duct_error *error);

/* For an array that goes in tiles: stores the chunk that starts at `origin`. Without `data`, or
 * with `may_omit` and only the fill value there, nothing is stored. A shard is complete once each
 * of its chunks has been given. */
duct_status chunk_sink_store(struct store_object *sink, const struct zarr_array *array,
                             const uint64_t *origin, unsigned char *data, bool may_omit,
                             duct_error *error);

bool chunk_sink_keeps_cache(const struct save *save);
