/* From a path to the URL and the headers that ask its service for it. Messages name no file. */
#pragma once

#include "store/services/service.h"

/* The first `shared` bytes of `path` are those of the given path. `operation` may be NULL. */
duct_status address_make(const struct storage_options *options, const struct given_path *given,
                         size_t shared, const char *path, const struct operation *operation,
                         struct address *address, duct_error *error);
void address_free(struct address *address);

/* Adds the path's URL as its server has it, without credentials or a region. */
duct_status address_locate(const struct storage_options *options, const struct given_path *given,
                           size_t shared, const char *path, struct bytes *url, duct_error *error);
