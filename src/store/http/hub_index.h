/* Which commit a name on the hub stands for, and which files that has. Messages name no file. */
#pragma once

#include "store/http/context.h"
#include "store/services/hub.h"

/* Whether a path within the repository is a file, or a folder. They need `has_all_files`. */
bool hub_has_file(const struct hub_repository *hub, const char *inner);
bool hub_has_folder(const struct hub_repository *hub, const char *inner);

/* The next file in or below a folder, by its name within that; NULL after the last. It moves
 * `start`, a position in `files`, past that file. */
const char *hub_next_file(const struct hub_repository *hub, const char *folder, size_t *start);

duct_status hub_list(struct remote *remote, struct hub_repository *hub, const char *folder,
                     struct store_listing *listing, duct_error *error);
