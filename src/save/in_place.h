/* A conversion removes its source only when told to replace it, and then loses nothing of it. */
#pragma once

#include "catalog/catalog.h"
#include "save/state.h"

/* For a save that is laid out. It may tell the save to leave a set alone. The message names no
 * file. */
duct_status in_place_check(struct save *save, const struct catalog *source, const char *source_path,
                           duct_error *error);

/* Just before the commit: fails if what a conversion is replacing has changed since that check. */
duct_status in_place_check_again(const struct save *save, duct_error *error);

/* After the commit: removes a model folder's compressed weights, if the conversion replaces them.
 */
duct_status in_place_remove_zarr(const struct save *save, duct_error *error);
