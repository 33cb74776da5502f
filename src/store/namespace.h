/* What a kind of store implements, besides a reader and a writer. */
#pragma once

#include "store/listing.h"
#include "store/object.h"
#include "store/path.h"

struct remote;
struct store_folder;
struct store_fetch;
struct store_version;

struct store_write_options {
    const char *name; /* for messages */
    uint64_t nbytes;  /* its final size; 0 if that is not known */
    bool is_durable;  /* a committed object survives a power cut */
    bool drops_cache; /* a committed object need not stay cached */
};

/* Finds objects by name. The functions that take a path also take the remote that it came from, if
 * it is a URL. */
struct store_namespace {
    bool (*is_folder)(const char *path);
    duct_status (*list)(struct remote *remote, const char *folder, struct store_listing *listing,
                        duct_error *error);
    duct_status (*open)(struct remote *remote, const char *path, struct store_object **object,
                        duct_error *error);

    /* Both are NULL for URLs, which store/bucket.h writes. */
    duct_status (*begin)(struct remote *remote, const char *path,
                         const struct store_write_options *options, struct store_object **object,
                         duct_error *error);
    int (*sync_folder)(const char *path);

    /* For store/fetch.h. The messages of `fetch` and `is_current` name no file. */
    duct_status (*open_folder)(struct remote *remote, const char *path,
                               struct store_folder **folder, duct_error *error);
    duct_status (*fetch)(struct store_folder *folder, struct store_fetch *fetch, duct_error *error);
    duct_status (*finish_fetch)(struct store_fetch *fetch, duct_error *error); /* or NULL */
    duct_status (*is_current)(struct store_folder *folder, const char *key,
                              const struct store_version *version, bool *is_current,
                              duct_error *error);
    /* Lists the folders at a path within one that `list` cannot reach. Otherwise NULL. */
    duct_status (*list_inside)(struct store_folder *folder, const char *inner,
                               struct store_listing *listing, duct_error *error);
    /* Tells the folder that holds `key` from any that takes its place. NULL if it cannot. */
    uint64_t (*identify_parent)(struct store_folder *folder, const char *key);
    bool (*is_in_place)(struct store_folder *folder); /* NULL if that cannot be told */
    void (*close_folder)(struct store_folder *folder);
};
