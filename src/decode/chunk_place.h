/* Finding where a chunk is stored: its file, and within that, through the shards' indexes or a
 * table. */
#pragma once

#include "catalog/chunk_table.h"
#include "decode/chunk_cache.h"
#include "decode/chunked_array.h"
#include "transform/chunk/shard.h"

#include <limits.h>

/* Smaller reads always go through the page cache: it is what serves them the next time. */
#define LEAST_BYPASS_BYTES (128 * KIB)

/* A file, and the innermost shard there that holds the chunks being read. */
struct chunk_file {
    struct chunked_array *array;
    const struct coding *coding;      /* of the chunks being read */
    const struct table_entry *listed; /* of a table's stored chunks: the first of those */
    bool has_ranges;                  /* a chunk is a range of the file, and not all of it */
    char key[PATH_MAX];
    uint64_t number;          /* of a chunk in it */
    unsigned candidate_count; /* for its key */
    double since;             /* nothing may be used that is not known to have been current then */
    struct store_version version;
    bool is_confirmed; /* as current. Until a fetch, it may be only what a cached index says */
    struct store_version asked; /* the last that the store was asked about, and its answer: */
    bool was_current;
    bool is_absent; /* the file, or that shard */
    struct shard_entry shard;
    struct cache_entry *indexes[MOST_GRID_LEVELS]; /* of each level that has been entered */
    bool has_waited, has_bypassed;                 /* in any fetch */
    bool skips_checksums; /* as in a store_fetch; it is kept when the file begins anew */
};

/* Names the file of this chunk, for a read that began at `start`. Reads nothing. */
void chunk_file_begin(struct chunk_file *file, struct chunked_array *array, uint64_t number,
                      double start);

/* Whether a cached chunk of this file is still what the file holds. May ask the store. */
duct_status chunk_file_check_entry(struct chunk_file *file, struct cache_entry *entry,
                                   bool *is_current, duct_error *error);

/* Reads the indexes that lead to it, if it lies in a shard. Cached ones are taken on trust, since
 * the fetch of the chunk will show whether the file has changed: then `version.is_outdated`. */
duct_status chunk_file_enter(struct chunk_file *file, uint64_t number, duct_error *error);

/* Where a chunk of the entered shard lies in the file; SHARD_ABSENT if nowhere. */
duct_status chunk_file_locate(const struct chunk_file *file, uint64_t number,
                              struct shard_entry *entry, duct_error *error);

/* Shows the same where there is no chunk to fetch. */
duct_status chunk_file_confirm(struct chunk_file *file, duct_error *error);

/* Fills in the key and the version. A file that has never been there sets `is_absent`. */
duct_status chunk_file_fetch(struct chunk_file *file, struct store_fetch *fetch, duct_error *error);

/* Follows that, once any direct read that it left pending has been tried. */
duct_status chunk_file_finish_fetch(struct chunk_file *file, struct store_fetch *fetch,
                                    duct_error *error);

/* Puts the file's name, and the chunk's place if it is one of several, before the message. */
duct_status chunk_file_blame(const struct chunk_file *file, uint64_t number, duct_status status,
                             duct_error *error);

/* After a failure its indexes are read anew the next time. */
void chunk_file_end(struct chunk_file *file, bool has_failed);
