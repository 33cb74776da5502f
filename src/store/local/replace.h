/* The local half of store/mutable_folder.h. */
#pragma once

#include "store/mutable_state.h"

/* Its messages name no file. */
duct_status local_read_old(const struct mutable_folder *folder, const char *key,
                           uint64_t most_bytes, struct old_object *old, duct_error *error);

duct_status local_list_keys(const struct mutable_folder *folder, bool is_deep,
                            struct store_listing *listing, duct_error *error);
duct_status local_replace(struct mutable_folder *folder, struct replacement *replacements,
                          size_t count, duct_error *error);
duct_status local_sync_changed(struct mutable_folder *folder, duct_error *error);
