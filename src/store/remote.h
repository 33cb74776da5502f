/* Objects behind URLs. A remote is what one checkpoint needs to reach its own: the storage options,
 * and the secrets that were cut from the URLs. Threads and forked children may share one. */
#pragma once

#include "store/namespace.h"

/* The request that finds an object's size also brings this much, which holds most headers. Later
 * reads within it make no request. */
enum { REMOTE_HEAD_BYTES = 65536 };

extern const struct store_namespace remote_namespace, hub_namespace;

/* Takes any paths, and gives NULL if none is a URL. */
duct_status remote_create(const char *const *paths, size_t count, const duct_open_options *options,
                          struct remote **remote, duct_error *error);

/* Puts a commit in place of each hf:// URL's revision, which may ask the hub. Those URLs can be
 * read only after this. Takes NULL. */
duct_status remote_pin_commits(struct remote *remote, duct_error *error);

/* Makes false the default of the storage option "consolidated". Takes NULL. */
void remote_prefer_listing(struct remote *remote);

/* By the URL's final slash, or by what is known of its repository on the hub. */
bool remote_is_known_folder(struct remote *remote, const char *path);

/* Path number `index` without its secrets. This is what the stores take, and messages show. */
const char *remote_path(const struct remote *remote, size_t index);

void remote_destroy(struct remote *remote);

/* Closes the process's idle connections. */
void remote_trim(void);

/* Whether a URL is of S3, Google Cloud Storage or Azure. */
bool remote_is_bucket(const char *path);
