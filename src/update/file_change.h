/* What a write or a resize changes in one stored file, a chunk or a shard, and its commit. */
#pragma once

#include "base/queue.h"
#include "update/target.h"

/* Some elements of a chunk, dense in C order. Each list has a number for each axis. */
struct patch {
    const uint64_t *first, *count, *step;
    const unsigned char *data;
};

/* Copies them into a decoded chunk. */
void patch_apply(const struct patch *patch, const struct coding *coding, unsigned char *chunk);

/* Gives a decoded chunk the fill value. */
void chunk_clear(const struct coding *coding, unsigned char *chunk);

struct chunk_change {
    struct chunk_change *next;
    size_t place;  /* among the file's chunks, in C order */
    bool is_patch; /* of the old chunk. Otherwise the bytes are the stored ones, or none */
    struct pooled_buffer memory;
    size_t nbytes;
    uint64_t bounds[]; /* of a patch: `first`, and then `count` */
};

/* Encodes a decoded chunk, or leaves `nbytes` 0 if it need not be stored. `written` is the part of
 * it that the caller gave, or NULL. Names no file. */
duct_status chunk_encode(const struct target *target, const unsigned char *chunk,
                         const struct patch *written, struct pooled_buffer *stored, size_t *nbytes,
                         duct_error *error);

struct file_change {
    struct link link;
    struct chunk_change *chunks;
    bool is_whole;              /* nothing of the old file remains */
    const uint64_t *steps;      /* of its patches */
    const uint64_t *kept_shape; /* if not NULL, what lies outside this becomes the fill value */
    /* For the write that collects it. */
    uint64_t number, selected_bytes, missing_bytes, held_bytes;
    uint64_t origin[]; /* of the file, in the array */
};

/* Zeroed. NULL when out of memory. */
struct file_change *file_change_create(uint32_t rank);
void file_change_free(struct file_change *change);

enum { MOST_FILES_IN_COMMIT = 16 };

/* Replaces the files. One that depends on the old file is made again if another process replaces
 * that meanwhile. Its patches are encoded on up to `threads` threads. */
duct_status file_changes_commit(const struct target *target, struct mutable_folder *folder,
                                struct file_change *const *changes, size_t count, unsigned threads,
                                duct_error *error);
