/* Host memory for snapshots. It is kept between saves, since pinning it takes ten times as long as
 * filling it. Threads may share a pool. */
#pragma once

#include "memory/staging.h"

#include <pthread.h>
#include <stdatomic.h>

struct pool_slab {
    struct pool_slab *next;
    struct staging *staging;
    unsigned char *data;
    size_t nbytes;
    atomic_bool is_touched;
};

struct slab_pool {
    pthread_mutex_t mutex;
    struct pool_slab *idle;
    uint64_t idle_bytes, claimed_bytes;
};

/* What one snapshot has of a pool. A zeroed one has nothing. */
struct slab_lease {
    struct slab_pool *pool;
    struct pool_slab *slabs; /* the newest first */
    uint64_t claimed_bytes;
};

void slab_pool_init(struct slab_pool *pool);
void slab_pool_destroy(struct slab_pool *pool);

/* Claims as much of `wanted` as the free memory allows, and `budget` leaves after other leases. */
struct slab_lease slab_lease_begin(struct slab_pool *pool, uint64_t wanted, uint64_t budget);

/* Adds a slab of any size; a new one is no larger than `wanted` needs. NULL when out of memory. */
struct pool_slab *slab_lease_grow(struct slab_lease *lease, uint64_t wanted);

void slab_lease_end(struct slab_lease *lease);

/* As staging_pin. */
bool slab_pin(struct pool_slab *slab, struct channel *channel, duct_error *error);
