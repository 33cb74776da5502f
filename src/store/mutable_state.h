/* The structs of store/mutable_folder.h, which its local half shares. */
#pragma once

#include "base/buffer_pool.h"
#include "store/bucket.h"
#include "store/local/temp_dir.h"

/* Fill in the first fields, and zero the rest. */
struct mutable_folder {
    struct remote *remote; /* NULL if it is local */
    const char *path;
    bool is_durable;
    uint32_t (*crc32c)(const struct iovec *pieces, size_t count); /* for uploads; or NULL */

    struct store_folder *reader; /* NULL unless it is open, and there */
    int descriptor;
    struct temp_dir temp_dir;
    bool has_temp_dir;
    atomic_uint serial;
    atomic_bool was_missing; /* the last object that was looked for in a bucket */
    pthread_mutex_t mutex;
    struct store_listing unsynced; /* folders within it whose names have changed */
};

/* An object as it was read. A zeroed one holds nothing. */
struct old_object {
    bool is_there;
    struct pooled_buffer memory;
    size_t nbytes;
    bool is_open; /* so that no other file can get its inode number */
    int descriptor;
    struct bucket_version version;
};

struct replacement {
    const char *key;
    struct iovec *parts; /* none to remove the object; they may be changed */
    size_t count;
    const struct old_object *old; /* what the object must still be; or NULL */
    bool has_lost;                /* set if it was not, and was left alone */
    unsigned serial;
};
