/* Reading the many small objects under one folder, each without being opened first. */
#pragma once

#include "store/namespace.h"

/* Timestamps may be as coarse as 2 s, and a write is dated when it begins. So an object that is
 * younger than this may change again and keep its time. */
enum { SETTLING_SECONDS = 3, MOST_TAG_BYTES = 80 };

/* Tells one state of an object from another. */
struct store_version {
    uint64_t size, mark;
    uint64_t stamp; /* a file's ctime, which shows a write whose mtime was put back */
    bool is_known;
    bool is_settled;          /* any later change will give another version */
    bool is_outdated;         /* a fetch that expected it has found another, or none */
    uint8_t weak_seconds;     /* for this long, a server may give another object the same version */
    char tag[MOST_TAG_BYTES]; /* a server's ETag; empty if there is none, or it is too long */
};

static inline bool store_is_same_version(const struct store_version *first,
                                         const struct store_version *second) {
    return first->is_known && second->is_known && first->size == second->size &&
           first->mark == second->mark && first->stamp == second->stamp;
}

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
    unsigned char *data;     /* NULL if only a pending direct read is wanted, of a local file */
    /* Then `data` is aligned to a page and has the slack, and is moved to the first byte. */
    bool should_bypass;
    bool is_likely_cold;
    bool skips_checksums; /* that the store itself keeps, as a zip archive does */
    double since;         /* by clock_now(): a copy that the store keeps must be no older */
    /* Filled in. If it is known already and the object's differs, the fetch fails. */
    struct store_version version;

    bool has_waited, has_bypassed; /* for a disk; the page cache */

    /* With `may_queue`, a read past the page cache is left pending, for the caller to queue. */
    bool may_queue;
    bool must_bypass; /* even if the page cache has the bytes */
    struct {
        bool is_pending; /* then call store_finish_fetch, or close the descriptor */
        int descriptor;
        uint64_t offset;
        size_t length;       /* widened; it goes to `data` */
        size_t head, needed; /* where the wanted bytes start and end within that */
        int result;          /* the caller's: a count, which may be short, or a negated errno */
    } direct;
};

/* It goes on meaning the same folder, whatever takes its name. Threads may share one. */
struct store_folder {
    const struct store_namespace *names;
    const char *path;
    bool is_remote;
    bool is_immutable; /* by the user's word, so nothing that was read from it is checked again */
    duct_switch consolidated; /* whether such metadata must, or must not, be used */
    void *documents;          /* that store_fetch_text has read; under the process lock */
};

duct_status store_open_folder(struct remote *remote, const char *path, struct store_folder **folder,
                              duct_error *error);
void store_close_folder(struct store_folder *folder);

/* Fails with DUCT_ERROR_NO_FILE only if the object is known not to be there. */
duct_status store_fetch(struct store_folder *folder, struct store_fetch *fetch, duct_error *error);

/* Completes a pending direct read, by blocking reads if the queued one came up short. */
duct_status store_finish_fetch(struct store_folder *folder, struct store_fetch *fetch,
                               duct_error *error);

/* Whether the object is known to be still of this version. Reads none of its data. */
duct_status store_is_current(struct store_folder *folder, const char *key,
                             const struct store_version *version, bool *is_current,
                             duct_error *error);

/* How a small object was when it was read whole. */
struct store_document {
    struct store_version version;
    uint64_t digest, save_id;
};

/* A whole object in new memory, with a terminator, for the caller to free. */
duct_status store_fetch_document(struct store_folder *folder, const char *key, uint64_t most_bytes,
                                 double since, char **text, struct store_document *document,
                                 duct_error *error);

/* The same while a store is being opened. The folder notes the document.
 * One that it has not noted is recalled as zeros. */
duct_status store_fetch_text(struct store_folder *folder, const char *key, uint64_t most_bytes,
                             char **text, size_t *length, duct_error *error);
struct store_document store_recall_document(struct store_folder *folder, const char *key);

/* Fails unless the folder is in place, and a noted document still has the text that it had. */
duct_status store_check_document(struct store_folder *folder, const char *key, duct_error *error);

/* Fails if the folder is known to be no longer where it was. */
duct_status store_check_folder(struct store_folder *folder, duct_error *error);
duct_status store_fail_replaced(const struct store_folder *folder, duct_error *error);

/* The absolute path of a local folder; NULL for any other kind. */
const char *store_folder_location(const struct store_folder *folder);

/* Puts "folder/key: " before the message. */
void store_name_key(const struct store_folder *folder, const char *key, duct_error *error);

/* For the stores: takes the version found, or fails if another was expected. Names no file. */
duct_status store_meet_version(struct store_version *expected, struct store_version found,
                               duct_error *error);
