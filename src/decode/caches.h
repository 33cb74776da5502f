/* What an engine keeps in host memory for decoding, and the budgets for it. It lasts as long as the
 * engine's open checkpoints, which trimming and forks do not close. */
#pragma once

#include "decode/chunk_cache.h"

struct caches {
    struct monitor monitor; /* guards the rest, and wakes whoever waits for a change in it */
    struct chunk_cache chunks;
    struct scratch *newest_scratch; /* those with data, the most recently used first */
    uint64_t quota_bytes;           /* taken by large things that are being decoded */
    uint64_t inflated_bytes;        /* a second quota, for the zip members that hold such things */
};

/* For zeroed memory. */
void caches_init(struct caches *caches);
void caches_destroy(struct caches *caches);

/* NULL stands for the default engine's. */
struct caches *caches_or_default(struct caches *caches);

/* The quota bounds the large things being decoded at once. One alone may exceed it. Taking may
 * wait, so hold no other share meanwhile. The message names no file. */
duct_status quota_take(struct caches *caches, uint64_t nbytes, duct_error *error);
void quota_give_back(struct caches *caches, uint64_t nbytes);

/* For either quota, of which `taken` bytes are in use. */
bool quota_has_room(uint64_t taken, uint64_t nbytes);
