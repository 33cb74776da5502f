/* Opens files in the format that their first bytes show. detect.c has the list of formats. */
#pragma once

#include "format/format.h"

/* Fills an empty catalog, and leaves it empty on failure. `fallback`, which may be NULL, is tried
 * after the listed formats. Callers pass the index format, unless the file is a shard. */
duct_status format_open_file(const char *path, const struct format *fallback,
                             struct catalog *catalog, duct_error *error);

/* Opens and joins the named shards, which are in the folder of `neighbour`. */
duct_status format_open_shards(const char *neighbour, const struct store_listing *names,
                               struct catalog *catalog, duct_error *error);

/* format_open_file for an object that is open already. It takes the object, also if it fails. */
duct_status format_read_object(struct store_object *object, const struct format *fallback,
                               struct catalog *catalog, duct_error *error);
