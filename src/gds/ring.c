#include "gds/ring.h"

#include "base/arithmetic.h"

#include <stdlib.h>

/* 32 MiB in flight keeps several drives busy, and is little to ask of a full GPU. */
#define BAY_BYTES (2 * MIB)
enum { MOST_BAYS_IN_A_CONTEXT = 16 };

void gds_ring_init(struct gds_ring *ring) {
    *ring = (struct gds_ring){0};
    pthread_mutex_init(&ring->mutex, NULL);
    pthread_cond_init(&ring->has_free_bay, NULL);
}

static void remove_bay(struct bay **link) {
    struct bay *bay = *link;
    bool is_ours = !gds_mapping_is_stale(&bay->mapping);
    gds_mapping_undo(&bay->mapping);
    if (is_ours)
        bay->place.memory->free(&bay->place, false, bay->allocation);
    *link = bay->next;
    free(bay);
}

void gds_ring_destroy(struct gds_ring *ring) {
    while (ring->bays)
        remove_bay(&ring->bays);
    pthread_cond_destroy(&ring->has_free_bay);
    pthread_mutex_destroy(&ring->mutex);
}

void gds_ring_sweep(struct gds_ring *ring, const struct channel *channel) {
    if (ring->swept_for == channel->serial)
        return;
    pthread_mutex_lock(&ring->mutex);
    for (struct bay **link = &ring->bays; *link;) {
        if (!(*link)->is_taken && gds_mapping_is_stale(&(*link)->mapping))
            remove_bay(link);
        else
            link = &(*link)->next;
    }
    ring->swept_for = channel->serial;
    pthread_mutex_unlock(&ring->mutex);
}

static struct bay *add_bay(struct gds_ring *ring, const struct gds_driver *driver,
                           const struct place *place, struct refusal *refusal) {
    struct bay *bay = calloc(1, sizeof *bay);
    duct_error error = {.message = "out of host memory"};
    if (!bay || place->memory->allocate(place, false, BAY_BYTES, &bay->allocation, &error)) {
        refusal_set(refusal, OBSTACLE_MEMORY_REFUSED, "%s", error.message);
    } else if (!gds_mapping_make(&bay->mapping, driver, bay->allocation, BAY_BYTES, refusal)) {
        place->memory->free(place, false, bay->allocation);
    } else {
        bay->place = *place;
        bay->next = ring->bays;
        return ring->bays = bay;
    }
    free(bay);
    return NULL;
}

static struct bay *find_free(struct gds_ring *ring, const struct gds_driver *driver,
                             const struct place *place, size_t *taken) {
    *taken = 0;
    for (struct bay *bay = ring->bays; bay; bay = bay->next) {
        if (bay->mapping.driver != driver || bay->place.context != place->context)
            continue;
        if (!bay->is_taken)
            return bay;
        ++*taken;
    }
    return NULL;
}

struct bay *gds_ring_take(struct gds_ring *ring, const struct gds_driver *driver,
                          const struct place *place, struct refusal *refusal) {
    pthread_mutex_lock(&ring->mutex);
    size_t taken;
    struct bay *bay = find_free(ring, driver, place, &taken);
    if (!bay && taken < MOST_BAYS_IN_A_CONTEXT)
        bay = add_bay(ring, driver, place, refusal);
    while (!bay && taken) { /* also on a full GPU, one bay is enough */
        pthread_cond_wait(&ring->has_free_bay, &ring->mutex);
        bay = find_free(ring, driver, place, &taken);
    }
    if (bay)
        bay->is_taken = true;
    pthread_mutex_unlock(&ring->mutex);
    return bay;
}

void gds_ring_give_back(struct gds_ring *ring, struct bay *bay) {
    pthread_mutex_lock(&ring->mutex);
    bay->is_taken = false;
    pthread_cond_broadcast(&ring->has_free_bay);
    pthread_mutex_unlock(&ring->mutex);
}
