/* A shard: inner chunks in any order, and an index of where they lie. Messages name no file. */
#pragma once

#include "base/arena.h"
#include "transform/chunk/coding.h"

#include <sys/uio.h>

/* Both numbers are this for a chunk that is not stored. */
#define SHARD_ABSENT UINT64_MAX

struct shard_entry {
    uint64_t offset, length;
};

/* Where the index lies. */
duct_status shard_find_index(const struct stage *stage, uint64_t shard_bytes,
                             struct shard_entry *place, duct_error *error);

duct_status shard_decode_index(const struct stage *stage, const unsigned char *stored,
                               unsigned char *index, duct_error *error);

/* The checked entry of the inner chunk that holds the element at `position`, which may be counted
 * from the start of the array. */
duct_status shard_look_up(const struct stage *stage, const unsigned char *index,
                          uint64_t shard_bytes, const uint64_t *position, struct shard_entry *entry,
                          duct_error *error);

/* The next two take the coding of a stored object, which may be a shard of any depth or a lone
 * chunk. `chunks` has the stored bytes of each innermost chunk, in C order of their places in the
 * object, with a length of 0 for one that is not stored. */

/* Points `chunks`, which must be zeroed, into the stored bytes. */
duct_status shard_split(const struct coding *coding, struct iovec stored, struct iovec *chunks,
                        duct_error *error);

/* An object's bytes, in order. A zeroed one is empty. */
struct shard_parts {
    struct iovec *all; /* they point into the chunks, and into `indexes` */
    size_t count, capacity;
    uint64_t nbytes; /* 0 if no chunk is stored */
    struct arena indexes;
};

/* With `must_exist`, a shard without chunks still gets its index. False when out of memory. Free
 * the parts in either case. */
bool shard_join(const struct coding *coding, const struct iovec *chunks, bool must_exist,
                struct shard_parts *parts);
void shard_parts_free(struct shard_parts *parts);
