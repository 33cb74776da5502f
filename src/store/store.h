/* Where bytes live: in local files, or behind URLs. A store is three tables of functions: a
 * namespace, a reader of one object and a writer of one object. The functions here pick the
 * namespace by the path. */
#pragma once

#include "store/namespace.h"

/* Whether a file can be opened. Fails if that cannot be told: a busy server has not said no. */
duct_status store_probe(struct remote *remote, const char *path, bool *is_there, duct_error *error);

bool store_is_folder(const char *path);
/* The same for an entry of a listing, which on the hub needs no final slash. */
bool store_is_known_folder(struct remote *remote, const char *path);

/* store_exists_in, also for a URL that can be listed. */
bool store_has(struct remote *remote, const char *folder, const char *name);

/* Free the listing also after a failure. */
duct_status store_list(struct remote *remote, const char *folder, struct store_listing *listing,
                       duct_error *error);

duct_status store_open(struct remote *remote, const char *path, struct store_object **object,
                       duct_error *error);

/* Begins a new object, under a name that must be free. An aborted local file keeps that name, so
 * saves begin theirs in a temporary directory. */
duct_status store_begin(struct remote *remote, const char *path,
                        const struct store_write_options *options, struct store_object **object,
                        duct_error *error);

/* Makes the names in a folder survive a power cut. Returns an errno, or 0. */
int store_sync_folder(const char *path);

/* store_read_text for a whole file. One over `most_bytes` fails with DUCT_ERROR_LIMIT. */
duct_status store_read_small(struct remote *remote, const char *folder, const char *name,
                             uint64_t most_bytes, char **text, size_t *length, duct_error *error);
