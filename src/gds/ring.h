/* A few enlisted buffers on the GPU, for the bytes that a driver cannot put in their place itself.
 * They are made when needed, and last until the ring ends or their context does. */
#pragma once

#include "gds/mapping.h"
#include "memory/memory.h"

#include <pthread.h>
#include <stdatomic.h>

struct bay {
    struct bay *next;
    struct place place;
    void *allocation;
    struct gds_mapping mapping;
    bool is_taken;
};

struct gds_ring {
    pthread_mutex_t mutex;
    pthread_cond_t has_free_bay;
    struct bay *bays;
    atomic_uint_fast64_t swept_for; /* the serial of a channel */
};

void gds_ring_init(struct gds_ring *ring);
void gds_ring_destroy(struct gds_ring *ring);

/* Forgets the bays of contexts that have ended. Their addresses may be the caller's now, and the
 * driver must not take them for enlisted. */
void gds_ring_sweep(struct gds_ring *ring, const struct channel *channel);

/* Waits for a bay if all are taken. Needs a hold on the driver, and the place's context. */
struct bay *gds_ring_take(struct gds_ring *ring, const struct gds_driver *driver,
                          const struct place *place, struct refusal *refusal);
void gds_ring_give_back(struct gds_ring *ring, struct bay *bay);
