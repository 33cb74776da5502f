/* The folders of S3, Google Cloud Storage and Azure. */
#pragma once

#include "store/bucket.h"

/* The `list` of `struct store_namespace`. Fails with DUCT_ERROR_UNSUPPORTED for a web server. */
duct_status remote_list(struct remote *remote, const char *folder, struct store_listing *listing,
                        duct_error *error);

/* The `list` of `struct bucket_store`. */
duct_status remote_list_prefix(struct remote *remote, const char *prefix, enum bucket_scope scope,
                               struct bucket_listing *listing, duct_error *error);

/* Adds a page of a folder's names, and gives the token of the next, which is empty after the last.
 * False if the text is no listing. */
bool listing_take_page(const char *text, struct store_listing *listing, struct bytes *next_page);
