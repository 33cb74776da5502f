/* Paths and URLs as text. */
#pragma once

#include <tensorduct.h>

bool store_is_url(const char *path);

/* Whether it is an hf:// URL, of the Hugging Face hub. */
bool store_is_hub(const char *path);
#define HUB_IS_READ_ONLY "the hub can only be loaded from; save to a folder, and `hf upload` that"

/* A copy without a URL's password and query, for the caller to free. NULL when out of memory. */
char *store_path_to_show(const char *path);

/* Fails with DUCT_ERROR_UNSUPPORTED, naming the URL in that way. */
duct_status store_refuse_url(const char *url, const char *why, duct_error *error);

/* Whether anything local has this name, even a dangling link. */
bool store_exists(const char *path);
bool store_exists_in(const char *folder, const char *name);

/* New strings for the caller to free; NULL when out of memory. Links are not resolved: the shards
 * of a Hugging Face snapshot lie beside its index's link, not beside the link's target. */
char *store_path_inside(const char *folder, const char *name);
char *store_path_beside(const char *file, const char *name);

/* What follows the last slash, or all of a path without one. */
const char *store_last_name(const char *path);

/* Whether a name from a file would lead outside that file's folder. */
bool store_name_leaves_folder(const char *name);
