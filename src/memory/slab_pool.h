/* Host memory for snapshots. It is kept between saves, since pinning it takes ten times as long as
 * filling it. Threads may share a pool. */
#pragma once

#include "base/arithmetic.h"
#include "memory/staging.h"

#include <stdatomic.h>

/* The usual size. A copy may not span two slabs, and at this size the link's pause between copies
 * is negligible. */
#define SLAB_BYTES (32 * MIB)

struct pool_slab {
    struct pool_slab *next;
    struct staging *staging;
    unsigned char *data;
    size_t nbytes;
    atomic_bool is_touched;
};

/* What one snapshot has of a pool. A zeroed one has nothing. */
struct slab_lease {
    struct slab_pool *pool;
    struct pool_slab *slabs; /* the newest first */
    uint64_t claimed_bytes;
};

/* NULL when out of memory. */
struct slab_pool *slab_pool_create(void);

/* Frees the idle slabs. Leases stay valid, and free theirs when they end. Takes NULL. */
void slab_pool_close(struct slab_pool *pool);

/* Claims as much of `wanted` as the free memory allows, and `budget` leaves after other leases. */
struct slab_lease slab_lease_begin(struct slab_pool *pool, uint64_t wanted, uint64_t budget);

/* Adds an idle slab of at least `least_bytes`, or else a new one of `new_bytes`. NULL when out of
 * memory. */
struct pool_slab *slab_lease_grow(struct slab_lease *lease, size_t least_bytes, size_t new_bytes);

void slab_lease_end(struct slab_lease *lease);

/* Adds one pinned, idle slab, unless the pool has `wanted` bytes, or may have no more. Says whether
 * it did. */
bool slab_pool_stock(struct slab_pool *pool, uint64_t wanted, size_t slab_bytes,
                     struct channel *channel, duct_error *error);

/* As staging_pin. */
bool slab_pin(struct pool_slab *slab, struct channel *channel, duct_error *error);
