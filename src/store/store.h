/* Where bytes live. A store is a table of functions, and a line in the list in store.c. */
#pragma once

#include "base/arena.h"

#include <sys/uio.h>
#include <tensorduct.h>

/* An open file. Threads may read one at the same time. */
struct store_object {
    const struct store *store;
    const char *path; /* as the caller wrote it, for messages */
    uint64_t size;
};

struct store_listing {
    const char **names; /* sorted */
    size_t count, capacity;
    struct arena arena;
};

struct store {
    bool (*claims)(const char *path); /* NULL for local files, which take the rest */
    bool (*exists)(const char *path);
    bool (*is_folder)(const char *path);
    duct_status (*list)(const char *folder, struct store_listing *listing, duct_error *error);
    duct_status (*open)(const char *path, struct store_object **object, duct_error *error);
    /* Fills all the parts, or fails. May change `parts`. */
    duct_status (*read)(struct store_object *object, uint64_t offset, struct iovec *parts,
                        size_t count, duct_error *error);
    /* Fails if the object was written to since it was opened. */
    duct_status (*check_unchanged)(struct store_object *object, duct_error *error);
    void (*close)(struct store_object *object);
};

bool store_exists(const char *path);
bool store_is_folder(const char *path);

/* Free the listing also after a failure. */
duct_status store_list(const char *folder, struct store_listing *listing, duct_error *error);
bool store_listing_add(struct store_listing *listing, const char *name);
void store_listing_sort(struct store_listing *listing);
bool store_listing_has(const struct store_listing *listing, const char *name);
void store_listing_free(struct store_listing *listing);

duct_status store_open(const char *path, struct store_object **object, duct_error *error);
duct_status store_read(struct store_object *object, uint64_t offset, void *data, size_t length,
                       duct_error *error);

/* Reads a range into new memory, with a terminator, for the caller to free. */
duct_status store_read_text(struct store_object *object, uint64_t offset, size_t length,
                            char **text, duct_error *error);
void store_close(struct store_object *object);

/* New strings for the caller to free; NULL when out of memory. Links are not resolved: the shards
 * of a Hugging Face snapshot lie beside its index's link, not beside the link's target. */
char *store_path_inside(const char *folder, const char *name);
char *store_path_beside(const char *file, const char *name);
