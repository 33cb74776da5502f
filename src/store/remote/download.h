/* Getting a part of an object, whatever the server makes of a range. Messages name no file. */
#pragma once

#include "store/fetch.h"
#include "store/remote/request.h"

/* The data goes into `parts`, which hold the fetch's length. Its key and data are not used. */
duct_status download(struct remote *remote, const char *path, char **shortcut,
                     struct store_fetch *fetch, const struct iovec *parts, duct_error *error);

/* What tells this state of the object from another. */
struct store_version download_version(const struct response *response, uint64_t size);
