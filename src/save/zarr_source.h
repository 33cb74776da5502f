/* Converting a Zarr store: what its attributes, dimension names, groups and other arrays mean is
 * kept, or the conversion is refused. */
#pragma once

#include "catalog/catalog.h"
#include "save/members.h"

/* Call once the save has its metadata, and before the catalog's tensors are added in their order.
 * Messages do not name the destination. */
duct_status save_take_zarr(struct save *save, const struct catalog *catalog, duct_error *error);

/* Copies the chunks of the arrays that are no tensors into their folders, if there are any. */
duct_status save_copy_verbatim(struct save *save, member_writer *write, duct_error *error);
