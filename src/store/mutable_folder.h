/* A local folder or a bucket's, whose objects are replaced one by one, each atomically. Threads may
 * share one. Messages name the object. */
#pragma once

#include "store/mutable_state.h"

/* A missing folder reads as empty. Close it also after a failure. */
duct_status mutable_folder_open(struct mutable_folder *folder, duct_error *error);
void mutable_folder_close(struct mutable_folder *folder);

/* Makes a local folder and those above it, if they are missing. */
duct_status mutable_folder_make(const char *path, bool is_durable, duct_error *error);

/* Tells it from another that has taken its place. 0 where that cannot be told. */
uint64_t mutable_folder_identity(const struct mutable_folder *folder);

/* A missing object is no failure. Release `old` in either case. */
duct_status mutable_folder_read(struct mutable_folder *folder, const char *key, uint64_t most_bytes,
                                struct old_object *old, duct_error *error);
/* Takes only its version, and none of its bytes. */
duct_status mutable_folder_look(struct mutable_folder *folder, const char *key,
                                struct old_object *old, duct_error *error);
void old_object_release(struct old_object *old);

/* Adds the names in it, or with `is_deep` the keys of the objects at any depth. */
duct_status mutable_folder_list(struct mutable_folder *folder, bool is_deep,
                                struct store_listing *listing, duct_error *error);

/* Needed before replacing, on one thread. With `should_sweep` it removes what killed writers have
 * left, which takes a listing. */
duct_status mutable_folder_prepare(struct mutable_folder *folder, bool should_sweep,
                                   duct_error *error);

/* Local files are all written before any is synced, so that they share the file system's commit. */
duct_status mutable_folder_replace(struct mutable_folder *folder, struct replacement *replacements,
                                   size_t count, duct_error *error);

/* Makes the replacements so far survive a power cut. */
duct_status mutable_folder_sync(struct mutable_folder *folder, duct_error *error);

/* Pauses after a replacement has lost for the `attempt`th time. Fails once that is hopeless, or the
 * thread should stop. */
duct_status mutable_folder_back_off(const struct mutable_folder *folder, const char *key,
                                    unsigned attempt, duct_error *error);
