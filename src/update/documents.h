/* Changing the metadata of a hierarchy that other processes may be changing too. Each document is
 * replaced only if it is still as it was read. Paths are absolute, or URLs, with no final slash. */
#pragma once

#include "format/zarr/edit.h"
#include "update/target.h"

struct hierarchy {
    struct site site;
    const char *root; /* of the open store. There may be groups above it */
};

struct node_kind {
    bool is_there, is_v2, is_group;
};

duct_status node_kind_in(struct mutable_folder *folder, struct node_kind *kind, duct_error *error);
duct_status node_kind_at(struct site site, const char *path, struct node_kind *kind,
                         duct_error *error);

/* Cuts the last name off the path if what is left is a group, and gives its kind. One that may not
 * be read counts as none. */
duct_status go_to_parent_group(struct site site, char *path, struct node_kind *kind,
                               duct_error *error);

/* Keeps this machine's other changes to the metadata out, and its saves into the groups. Gives a
 * descriptor for folder_unlock, which is -1 in a bucket. */
duct_status hierarchy_lock(const struct hierarchy *hierarchy, int *lock, duct_error *error);

/* Adds the new text, or nothing to leave it alone. `old` has a NULL start if there is no document.
 * It is called again whenever another writer comes first. Its messages name the file. */
typedef duct_status document_editor(void *context, struct mutable_folder *folder,
                                    struct json_span old, struct bytes *text, duct_error *error);

duct_status document_edit(struct site site, const char *path, const char *key,
                          document_editor *edit, void *context, duct_error *error);

/* Copies a node's documents, and those of its groups, into all consolidated metadata above it. */
duct_status hierarchy_consolidate(const struct hierarchy *hierarchy, const char *path, bool is_v2,
                                  duct_error *error);
/* Takes the node out of all that instead. */
duct_status hierarchy_unlist(const struct hierarchy *hierarchy, const char *path, bool is_v2,
                             duct_error *error);

/* `target` is the array at the path if that is known, and otherwise NULL. */
duct_status node_set_attributes(const struct hierarchy *hierarchy, const char *path,
                                const struct target *target, const struct zarr_edits *edits,
                                duct_error *error);

/* Replaces an object of the array at `path` if it is still `old`, and otherwise fails with ESTALE.
 * The array's document is also consolidated. */
duct_status node_replace_key(const struct hierarchy *hierarchy, const char *path, const char *key,
                             struct json_span old, struct json_span bytes, duct_error *error);

/* Fails with DUCT_ERROR_ARGUMENT unless the text is NULL or a JSON object. Names no file. */
duct_status attributes_check(const char *text, struct json_span *span, duct_error *error);
