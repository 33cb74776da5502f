/* The zarr.json of each node of a new Zarr store. */
#pragma once

#include "save/state.h"

/* Node 0 is the root. */
duct_status save_print_document(const struct save *save, size_t node, struct bytes *text,
                                duct_error *error);
