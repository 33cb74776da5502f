/* Writing to S3, Google Cloud Storage and Azure. An object appears whole or not at all, and a write
 * can depend on the version that it replaces. Each path is a URL at or near one that the remote was
 * made for. Messages name it. */
#pragma once

#include "base/bytes.h"
#include "store/fetch.h"
#include "store/part_stream.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { WRITER_ID_BYTES = 33 };

/* A zeroed one is unknown, as when the caller may write but not read. As a condition, an unknown
 * version allows any write. */
struct bucket_version {
    enum { VERSION_UNKNOWN, VERSION_ABSENT, VERSION_PRESENT } state;
    uint64_t size;
    uint64_t mark;                /* a hash of the ETag, however it is quoted; 0 without one */
    char tag[MOST_TAG_BYTES];     /* the ETag, or Google's generation */
    char writer[WRITER_ID_BYTES]; /* the random id of the write that made it, if that was ours */
};

/* The request that makes an object appear. If the condition does not hold, it fails with ESTALE. */
struct bucket_commit {
    struct bucket_version condition;
    struct bucket_version result; /* after a success */
    bool is_in_doubt;             /* after a failure: the server may carry it out all the same */
};

struct bucket_entry {
    const char *name;      /* what follows the prefix's last slash. A folder's ends with a slash */
    const char *upload_id; /* of an unfinished upload; else NULL */
    uint64_t size;
    double age; /* in seconds, by the server's clock; 0 if it does not say */
    bool is_dated;
};

struct bucket_listing {
    struct bucket_entry *entries;
    size_t count, capacity;
    struct arena arena;
};

enum bucket_scope {
    LIST_FOLDER, /* objects and folders, up to the next slash */
    LIST_TREE,   /* objects at any depth */
    /* Unfinished uploads at any depth. MinIO lists them only if the prefix is a whole name, and
     * Azure has no such list. */
    LIST_UPLOADS,
};

struct bucket_upload_options {
    uint64_t most_bytes; /* of the object */
    uint64_t part_bytes; /* wanted; the service's limits may raise it */
    /* NULL to use MD5, which takes ten times as long. */
    uint32_t (*crc32c)(const struct iovec *pieces, size_t count);
    struct bucket_commit *commit; /* read when the object is completed; or NULL */
    bool must_be_new;             /* in place of that */
};

struct bucket_store {
    /* Adds a text that is the same for two URLs only if they mean one object of one server. Fails
     * for a URL that cannot be written, or whose key has an empty, "." or ".." segment, but still
     * adds the text of one that can be read. */
    duct_status (*locate)(struct remote *remote, const char *path, struct bytes *location,
                          duct_error *error);
    /* Also for a web URL. */
    duct_status (*stat)(struct remote *remote, const char *path, struct bucket_version *version,
                        duct_error *error);
    /* All whose URLs start with `prefix`. Free the listing also after a failure. */
    duct_status (*list)(struct remote *remote, const char *prefix, enum bucket_scope scope,
                        struct bucket_listing *listing, duct_error *error);
    /* In one request. `commit` may be NULL. */
    duct_status (*put)(struct remote *remote, const char *path, const struct bytes *contents,
                       struct bucket_commit *commit, duct_error *error);
    /* A missing object is no failure. `condition` may be NULL, and some servers ignore it. */
    duct_status (*remove)(struct remote *remote, const char *path,
                          const struct bucket_version *condition, duct_error *error);
    duct_status (*abort_upload)(struct remote *remote, const char *path, const char *upload_id,
                                duct_error *error);
    /* Makes no request yet. */
    duct_status (*begin_upload)(struct remote *remote, const char *path,
                                const struct bucket_upload_options *options,
                                struct part_sink **sink, duct_error *error);
};

/* Empty in a build without libcurl, which can make no remote. */
extern const struct bucket_store buckets;

static inline void bucket_listing_free(struct bucket_listing *listing) {
    free(listing->entries);
    arena_free(&listing->arena);
    *listing = (struct bucket_listing){0};
}

/* From the text of duct_bucket_version(). NULL is unknown. */
static inline struct bucket_version bucket_version_from(const char *text) {
    if (!text || !*text)
        return (struct bucket_version){.state = text ? VERSION_ABSENT : VERSION_UNKNOWN};
    struct bucket_version version = {.state = VERSION_PRESENT};
    const char *slash = strchr(text, '/');
    snprintf(version.writer, sizeof version.writer, "%.*s", slash ? (int)(slash - text) : 0, text);
    snprintf(version.tag, sizeof version.tag, "%s", slash && slash[1] ? slash + 1 : "");
    return version;
}

/* True if either is unknown. Some servers keep no writer. */
static inline bool bucket_versions_agree(const struct bucket_version *first,
                                         const struct bucket_version *second) {
    return !first->state || !second->state ||
           (first->state == second->state && strcmp(first->tag, second->tag) == 0 &&
            (!*first->writer || !*second->writer || strcmp(first->writer, second->writer) == 0));
}
