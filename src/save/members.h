/* The caller's own members of a Zarr store: groups with attributes, and arrays that are encoded
 * already. */
#pragma once

#include "save/state.h"

/* Writes a small file, whose name is relative to the new store's root. */
typedef duct_status member_writer(const struct save *save, const char *name,
                                  const struct bytes *contents, duct_error *error);

/* Checks and copies them, and gives the tree their nodes. Messages name no file. */
duct_status members_take(struct save *save, duct_error *error);

/* Whether they have a node of this path. */
bool members_have(const struct save *save, const char *path);

/* In a conversion: gives each tensor the dimension names, attributes and any chunks of the member
 * that has its name, which is then no node of its own. */
duct_status members_describe_tensors(struct save *save, duct_error *error);

/* Writes the arrays' chunks into their folders. */
duct_status members_write(struct save *save, member_writer *write, duct_error *error);
