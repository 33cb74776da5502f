/* A stored range that is of use only whole: deflated, or under a strided view. It is brought into
 * host memory when first needed, and stays there while there is room. */
#pragma once

#include "store/store.h"
#include "transform/crc_check.h"

struct caches;

struct scratch {
    struct caches *caches;
    struct store_object *object;
    uint64_t offset, stored_bytes;
    uint64_t nbytes;
    bool is_deflated;
    bool is_for_chunks;      /* whose readers may hold a share of the quota, so it has another */
    const char *name;        /* of what was deflated, for messages */
    struct crc_check *check; /* or NULL. Is given the bytes; asking for its verdict is the user's */

    /* Zero at first. Under the caches' lock. */
    unsigned char *data;
    struct scratch *older; /* among those with data */
    size_t users;
    bool is_filling;
    unsigned generation;
};

/* For a range that is stored as it is. It lives in the arena. NULL when out of memory. */
struct scratch *scratch_create(struct caches *caches, struct arena *arena,
                               struct store_object *object, uint64_t offset, uint64_t nbytes);

/* The first bytes of a deflated one, without the rest. */
duct_status scratch_peek(const struct scratch *scratch, void *data, size_t length,
                         duct_error *error);

/* May wait for the disk, or for other threads: hold only one at a time. */
duct_status scratch_acquire(struct scratch *scratch, const unsigned char **data, duct_error *error);
void scratch_release(struct scratch *scratch);

/* Frees its data. It must have no user. */
void scratch_drop(struct scratch *scratch);
