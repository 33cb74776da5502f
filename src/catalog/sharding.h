/* A tensor that is stored as shards: boxes of any sizes, each in an archive of its own. */
#pragma once

#include "catalog/catalog.h"

#include <stdatomic.h>

struct tensor_shard {
    const struct sharding *sharding;
    const uint64_t *start, *shape; /* within the tensor; it has at least one element */
    struct chunk archive;
    size_t file_number;
    const struct tensor_shard *replica; /* the next copy, which another rank saved; or NULL */
    /* NULL until a read needs the shard. Closed with the catalog. */
    _Atomic(struct shard_contents *) contents;
};

struct shard_contents {
    struct catalog catalog;              /* of the archive */
    const struct catalog_tensor *tensor; /* in that; NULL if the sharding is of no tensor */
};

/* With a NULL name, it lists the archives that only verifying reads. */
struct sharding {
    const char *name; /* as stored */
    const char *stored_dtype;
    duct_dtype dtype;
    uint32_t rank;
    const uint64_t *shape;
    /* Each element lies in exactly one. They are sorted by their starts. */
    struct tensor_shard *shards;
    size_t count;
    uint64_t most_rows; /* that one shard has */
    struct caches *caches;
};

/* What a load takes of one shard. */
struct shard_read {
    struct tensor_shard *shard;
    uint64_t nbytes;
};

struct shard_range {
    struct tensor_shard *first, *end;
};

/* Includes every shard that has any of these indices of the first axis. */
struct shard_range sharding_find_rows(const struct sharding *sharding, uint64_t start,
                                      uint64_t stop);
