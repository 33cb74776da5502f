/* The stored bytes of some chunks of one file, for a decoder elsewhere. They are packed into one
 * stretch of memory, in runs of neighbours that one fetch each can fill. */
#pragma once

#include "decode/chunk_place.h"

enum { MOST_STORED_CHUNKS = 256, STORED_RUN_GRAIN = 256 };

/* Bytes of the file, and where they lie among the packed ones. */
struct stored_span {
    uint64_t offset, length, at;
};

struct stored_chunk {
    const struct chunk_use *uses;
    size_t use_count;
    struct stored_span span;
    uint64_t skipped; /* of a raw chunk, the span has only the part that is used, from here on */
};

struct stored_chunks {
    size_t count, run_count;
    uint64_t nbytes;
    bool is_unsized; /* the chunk is a file that has not been seen yet, so its length is a bound */
    struct stored_chunk each[MOST_STORED_CHUNKS];
    struct stored_span runs[MOST_STORED_CHUNKS];
};

/* `uses` are in the order of their numbers. Leaves `count` at 0 if any chunk is not stored. */
duct_status stored_chunks_locate(struct stored_chunks *chunks, struct chunk_file *file,
                                 const struct chunk_use *uses, size_t use_count, duct_error *error);

/* Call this after the first fetch, which tells a file's size. Says whether all the chunks are
 * there, with possible lengths of more than a checksum. */
bool stored_chunks_confirm(struct stored_chunks *chunks, const struct chunk_file *file);
