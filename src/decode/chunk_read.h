/* Reading one chunk, or several small ones of one shard, for all who want them. Fetching and
 * decoding are separate calls, so that different threads can make them:
 *
 *     begin, then fetch and decode in turn until `is_done` or a failure, then end
 */
#pragma once

#include "decode/chunk_place.h"

enum { MOST_CHUNK_USES = 256 };

/* A chunk that the cache lacks. */
struct wanted_chunk {
    const struct chunk_use *uses;
    size_t use_count;
    struct shard_entry place;
    struct cache_entry *entry; /* claimed, if it is to be kept */
    /* What was cached of a file that was too young for its version to tell. It is the same chunk
     * if its stored bytes still have this digest. */
    struct pooled_buffer earlier;
    uint64_t earlier_digest;
};

/* The part of a decoded chunk that its uses need. */
struct chunk_need {
    uint64_t start, length;
    bool is_kept; /* in the cache; then it is the whole chunk */
};

struct chunk_request {
    struct chunked_array *array;
    const struct chunk_use *uses; /* in the order of their numbers */
    size_t use_count;
    double start; /* by clock_now(). No chunk that it gives is older */

    /* Takes what a chunk holds of a selection. `from` is its first element, until this returns. */
    duct_status (*deliver)(void *context, const struct grid_selection *selection,
                           const struct grid_overlap *overlap, const unsigned char *from,
                           duct_error *error);
    /* If not NULL, may offer a place for a lone overlap's values in C order, to save a copy.
     * `deliver` follows, with that place as `from`. */
    unsigned char *(*offer)(void *context, const struct grid_selection *selection,
                            const struct grid_overlap *overlap);
    void *context;

    bool should_bypass; /* the page cache */
    bool is_likely_cold, skips_checksums;
    bool is_read_once; /* so no chunk is worth caching */
    bool may_wait;  /* for a chunk that another read is fetching; otherwise it is fetched again */
    bool may_queue; /* as in a store_fetch */
};

struct chunk_read {
    struct chunk_request request;
    struct store_fetch fetch; /* the latest */
    struct chunk_file file;
    bool is_done, has_fetched, has_filled;

    /* Its own. */
    const struct coding *coding;
    struct chunk_cache *cache;
    duct_error *error; /* of the current call */
    enum { CHUNKS_UNSEEN, CHUNKS_UNLOCATED, CHUNKS_LOCATED } phase;
    unsigned attempt;
    uint64_t quota_bytes;
    struct pooled_buffer stored;
    struct chunk_need need; /* if only one chunk is wanted */
    /* Of a raw chunk that is read in parts: the use, its bytes so far, and the latest part. */
    size_t part_use;
    uint64_t part_bytes, part_slab; /* a use with lists goes by slabs */
    struct grid_overlap part;
    struct wanted_chunk *next, *stop; /* those that the latest fetch holds */
    size_t count, undecoded_count;
    struct wanted_chunk wanted[MOST_CHUNK_USES];
};

void chunk_read_begin(struct chunk_read *read, const struct chunk_request *request);

/* Delivers what is cached or not stored, locates the rest, and fetches the next stored range. May
 * wait for a disk, a server, or other reads. Call chunk_read_end at once if it ends the read. */
duct_status chunk_read_fetch(struct chunk_read *read, duct_error *error);

/* The decoded size of that range; 0 if it is raw. */
uint64_t chunk_read_bytes_to_decode(const struct chunk_read *read);

/* Decodes and delivers that range. Waits for no server and no other read. */
duct_status chunk_read_decode(struct chunk_read *read, duct_error *error);

/* Frees what it holds. The chunks count only once the array has passed a later
 * metadata_watch_check. */
void chunk_read_end(struct chunk_read *read, bool has_failed);

/* Replaces a failure by its cause if the array was replaced, which makes chunks look damaged. May
 * wait for a server. */
duct_status chunk_read_explain(const struct chunk_read *read, duct_status status,
                               duct_error *error);

/* Whether the chunk cache would keep a chunk of which only a part is used. */
bool chunk_read_may_cache(const struct chunk_read *read);

/* Whether reading such chunks may have to wait for memory. */
bool chunk_read_is_large(const struct chunked_array *array);
