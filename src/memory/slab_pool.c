#include "memory/slab_pool.h"

#include "base/machine.h"
#include "base/monitor.h"
#include "memory/pages.h"

#include <stdlib.h>

struct slab_pool {
    pthread_mutex_t mutex;
    struct pool_slab *idle;
    uint64_t idle_bytes, claimed_bytes;
    atomic_uint_fast64_t leased_bytes;
    size_t lease_count;
    bool is_closed;
    unsigned generation; /* of the process that made it */
};

struct slab_pool *slab_pool_create(void) {
    struct slab_pool *pool = malloc(sizeof *pool);
    if (pool)
        *pool = (struct slab_pool){.mutex = PTHREAD_MUTEX_INITIALIZER,
                                   .generation = process_generation()};
    return pool;
}

static void push(struct pool_slab **list, struct pool_slab *slab) {
    slab->next = *list;
    *list = slab;
}

static struct pool_slab *take_idle(struct slab_pool *pool, struct pool_slab **link) {
    struct pool_slab *slab = *link;
    *link = slab->next;
    pool->idle_bytes -= slab->nbytes;
    return slab;
}

/* Frees at least `nbytes` of idle slabs, if there are as many. Unpinning is slow, so it is done
 * after unlocking. */
static void unlock_and_shrink(struct slab_pool *pool, uint64_t nbytes) {
    struct pool_slab *freed = NULL;
    for (uint64_t taken = 0; pool->idle && taken < nbytes; taken += freed->nbytes)
        push(&freed, take_idle(pool, &pool->idle));
    bool is_unused = pool->is_closed && !pool->lease_count;
    pthread_mutex_unlock(&pool->mutex);
    for (struct pool_slab *slab; (slab = freed);) {
        freed = slab->next;
        staging_destroy(slab->staging);
        free(slab);
    }
    if (is_unused) {
        pthread_mutex_destroy(&pool->mutex);
        free(pool);
    }
}

void slab_pool_close(struct slab_pool *pool) {
    if (!pool)
        return;
    pthread_mutex_lock(&pool->mutex);
    pool->is_closed = true;
    unlock_and_shrink(pool, UINT64_MAX);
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
    pool->lease_count++;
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

struct pool_slab *slab_lease_grow(struct slab_lease *lease, size_t least_bytes, size_t new_bytes) {
    struct slab_pool *pool = lease->pool;
    pthread_mutex_lock(&pool->mutex);
    struct pool_slab **link = &pool->idle;
    while (*link && (*link)->nbytes < least_bytes)
        link = &(*link)->next;
    struct pool_slab *slab = *link ? take_idle(pool, link) : NULL;
    /* A new slab replaces those that were too small, so the pool does not keep both. */
    unlock_and_shrink(pool, slab ? 0 : new_bytes);
    if (slab || (slab = create_slab(new_bytes))) {
        push(&lease->slabs, slab);
        pool->leased_bytes += slab->nbytes;
    }
    return slab;
}

/* The next lease gets the slabs in the same order, so the same tensors fit again. A forked child
 * does not have its parent's slabs. */
void slab_lease_end(struct slab_lease *lease) {
    struct slab_pool *pool = lease->pool;
    if (!pool || pool->generation != process_generation())
        return;
    pthread_mutex_lock(&pool->mutex);
    for (struct pool_slab *slab; (slab = lease->slabs);) {
        lease->slabs = slab->next;
        push(&pool->idle, slab);
        pool->idle_bytes += slab->nbytes;
        pool->leased_bytes -= slab->nbytes;
    }
    pool->claimed_bytes -= lease->claimed_bytes;
    pool->lease_count--;
    unlock_and_shrink(pool, pool->is_closed ? UINT64_MAX : 0);
    *lease = (struct slab_lease){0};
}

bool slab_pool_stock(struct slab_pool *pool, uint64_t wanted, size_t slab_bytes,
                     struct channel *channel, duct_error *error) {
    pthread_mutex_lock(&pool->mutex);
    uint64_t held = pool->idle_bytes + pool->leased_bytes;
    pthread_mutex_unlock(&pool->mutex);
    bool has_room = held < wanted && held + slab_bytes <= (machine_free_memory("") + held) / 2;
    struct pool_slab *slab = has_room ? create_slab(slab_bytes) : NULL;
    if (!slab)
        return false;
    bool is_pinned = slab_pin(slab, channel, error);
    pthread_mutex_lock(&pool->mutex);
    push(&pool->idle, slab);
    pool->idle_bytes += slab->nbytes;
    pthread_mutex_unlock(&pool->mutex);
    return is_pinned;
}

/* The driver would fault the pages in under its own lock, one slab at a time. */
bool slab_pin(struct pool_slab *slab, struct channel *channel, duct_error *error) {
    if (!atomic_exchange(&slab->is_touched, true))
        pages_populate(slab->data, slab->nbytes);
    return staging_pin(slab->staging, 0, channel, error);
}
