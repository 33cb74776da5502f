/* Several files that make one checkpoint. */
#pragma once

#include "format/format.h"

typedef duct_status shard_reader(void *context, size_t index, struct catalog *shard,
                                 duct_error *error);

/* Reads the shards in parallel, and adds their tensors in order. Where metadata keys clash, the
 * first shard wins. Tensor names may still repeat. Messages call the whole `name`. */
duct_status shard_set_join(const char *name, size_t count, shard_reader *read, void *context,
                           struct catalog *catalog, duct_error *error);

/* The same, within the limit on files. */
duct_status shard_set_join_files(const char *name, size_t count, shard_reader *read, void *context,
                                 struct catalog *catalog, duct_error *error);

/* The same for the named files, which lie beside `neighbour`. */
duct_status shard_set_read(const char *neighbour, const struct store_listing *names,
                           struct catalog *catalog, duct_error *error);

/* The same for files anywhere, among which no name may repeat. */
duct_status shard_set_open(const char *const *paths, size_t count, struct catalog *catalog,
                           duct_error *error);
