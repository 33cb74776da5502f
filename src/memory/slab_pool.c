#include "memory/slab_pool.h"

#include "base/huge_pages.h"
#include "base/machine.h"
#include "memory/pages.h"

#include <stdlib.h>

/* A copy may not span two slabs, and at this size the link's pause between copies is lost. */
#define SLAB_BYTES (32 * MIB)

void slab_pool_init(struct slab_pool *pool) {
    *pool = (struct slab_pool){.mutex = PTHREAD_MUTEX_INITIALIZER};
}

void slab_pool_destroy(struct slab_pool *pool) {
    for (struct pool_slab *slab; (slab = pool->idle);) {
        pool->idle = slab->next;
        staging_destroy(slab->staging);
        free(slab);
    }
    pthread_mutex_destroy(&pool->mutex);
}

struct slab_lease slab_lease_begin(struct slab_pool *pool, uint64_t wanted, uint64_t budget) {
    pthread_mutex_lock(&pool->mutex);
    uint64_t granted = smaller(wanted, budget - smaller(budget, pool->claimed_bytes));
    uint64_t held = pool->idle_bytes + pool->claimed_bytes;
    /* What the pool holds counts as free, or each save would take half of what the last one left.
     */
    if (granted > pool->idle_bytes) {
        uint64_t most = larger((machine_free_memory("") + held) / 2, held);
        granted = smaller(granted, most - pool->claimed_bytes);
    }
    pool->claimed_bytes += granted;
    pthread_mutex_unlock(&pool->mutex);
    return (struct slab_lease){pool, NULL, granted};
}

static struct pool_slab *create_slab(size_t nbytes) {
    struct pool_slab *slab = malloc(sizeof *slab);
    struct staging *staging = slab ? staging_create(1, nbytes) : NULL;
    if (!staging) {
        free(slab);
        return NULL;
    }
    *slab = (struct pool_slab){NULL, staging, staging_slot(staging, 0), nbytes, false};
    return slab;
}

struct pool_slab *slab_lease_grow(struct slab_lease *lease, uint64_t wanted) {
    struct slab_pool *pool = lease->pool;
    pthread_mutex_lock(&pool->mutex);
    struct pool_slab *slab = pool->idle;
    if (slab) {
        pool->idle = slab->next;
        pool->idle_bytes -= slab->nbytes;
    }
    pthread_mutex_unlock(&pool->mutex);
    if (!slab && !(slab = create_slab(smaller(round_up(wanted, HUGE_PAGE_BYTES), SLAB_BYTES))))
        return NULL;
    slab->next = lease->slabs;
    return lease->slabs = slab;
}

/* The next lease gets them in the same order, so the same tensors fit again. */
void slab_lease_end(struct slab_lease *lease) {
    struct slab_pool *pool = lease->pool;
    if (!pool)
        return;
    pthread_mutex_lock(&pool->mutex);
    for (struct pool_slab *slab; (slab = lease->slabs);) {
        lease->slabs = slab->next;
        slab->next = pool->idle;
        pool->idle = slab;
        pool->idle_bytes += slab->nbytes;
    }
    pool->claimed_bytes -= lease->claimed_bytes;
    pthread_mutex_unlock(&pool->mutex);
    *lease = (struct slab_lease){0};
}

/* The driver would fault the pages in under its own lock, one slab at a time. */
bool slab_pin(struct pool_slab *slab, struct channel *channel, duct_error *error) {
    if (!atomic_exchange(&slab->is_touched, true))
        pages_populate(slab->data, slab->nbytes);
    return staging_pin(slab->staging, 0, channel, error);
}
