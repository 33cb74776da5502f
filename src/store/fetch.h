/* Reading the many small objects under one folder, each without being opened first. */
#pragma once

#include "store/store.h"

/* Tells one state of an object from another. */
struct store_version {
    uint64_t size, mark;
    bool is_known;
};

/* What a fetch that bypasses the page cache needs beyond its length. */
enum { FETCH_SLACK = 8192 };

struct store_fetch {
    const char *key; /* a path within the folder */
    enum {
        FETCH_RANGE, /* as much of it as there is */
        FETCH_WHOLE, /* nothing need be read if the object has more than `length` */
        FETCH_TAIL,  /* the last `length` bytes, if there are as many */
    } part;
    uint64_t offset, length; /* the length is not 0 */
    unsigned char *data;
    /* Then `data` is aligned to a page and has the slack, and is moved to the first byte. */
    bool should_bypass;
    bool is_likely_cold;
    /* Filled in. If it is known already and the object's differs, the fetch fails. */
    struct store_version version;

    bool has_waited, has_bypassed; /* for a disk; the page cache */
};

/* It goes on meaning the same folder, whatever takes its name. Threads may share one. */
struct store_folder {
    const struct store *store;
    const char *path;
};

duct_status store_open_folder(struct remote *remote, const char *path, struct store_folder **folder,
                              duct_error *error);
void store_close_folder(struct store_folder *folder);

/* Fails with DUCT_ERROR_NO_FILE only if the object is known not to be there. */
duct_status store_fetch(struct store_folder *folder, struct store_fetch *fetch, duct_error *error);

/* A whole object in new memory, with a terminator, for the caller to free. */
duct_status store_fetch_text(struct store_folder *folder, const char *key, uint64_t most_bytes,
                             char **text, size_t *length, duct_error *error);

/* Fails unless the folder is still where it was, and still holds `witness`, if that is not NULL. */
duct_status store_check_folder(struct store_folder *folder, const char *witness, duct_error *error);

/* Whether it is the local folder of this absolute path, or lies within that. */
bool store_folder_lies_in(const struct store_folder *folder, const char *path);

/* Puts "folder/key: " before the message. */
void store_name_key(const struct store_folder *folder, const char *key, duct_error *error);

/* For the stores: takes the version found, or fails if another was expected. Names no file. */
duct_status store_meet_version(struct store_version *expected, struct store_version found,
                               duct_error *error);
