/* A Zarr array that is written to, as its own metadata describes it. */
#pragma once

#include "catalog/catalog.h"
#include "decode/chunked_array.h"
#include "format/json_members.h"
#include "store/mutable_folder.h"

/* How an open store reaches its folders. */
struct site {
    struct remote *remote; /* NULL if it is local */
    bool is_durable;
};

/* Threads may share one. A change of the metadata makes a new one. */
struct target {
    atomic_int references;
    struct site site;
    bool is_v2;
    const duct_tensor *info;
    const struct chunked_array *array;
    bool has_key_letter;
    char separator;
    uint64_t location;          /* the same for every handle of the array */
    uint64_t identity, save_id; /* these differ once it has been replaced */
    uint64_t digest;            /* of its document */
    atomic_bool is_swept, is_removed;
    /* On each axis, nothing is stored between its end and this, because we made or resized it. */
    uint64_t clean_ends[LIMIT_RANK];
    struct catalog catalog;
    struct store_folder named; /* only for the catalog's messages */
    char path[];
};

static inline const char *array_document_name(bool is_v2) {
    return is_v2 ? ".zarray" : "zarr.json";
}

static inline struct json_span text_of_object(const struct old_object *object) {
    const char *start = object->is_there ? (const char *)object->memory.data : NULL;
    return (struct json_span){start, start ? start + object->nbytes : NULL};
}

/* Opens a folder of the site. Close it also after a failure. */
duct_status site_open(struct site site, const char *path, struct mutable_folder *folder,
                      duct_error *error);

/* From documents that need not be stored. `attributes` are version 2's, and may have no start. */
duct_status target_parse(struct site site, const char *path, bool is_v2, struct json_span document,
                         struct json_span attributes, struct target **target, duct_error *error);

duct_status target_load(struct site site, const char *path, bool is_v2, struct target **target,
                        duct_error *error);

/* After a change of ours to its metadata. */
duct_status target_reload(const struct target *old, struct target **target, duct_error *error);

struct target *target_retain(struct target *target);
void target_release(struct target *target); /* takes NULL */

/* Fails with DUCT_ERROR_UNSUPPORTED unless its chunks can be encoded. */
duct_status target_check_writable(const struct target *target, duct_error *error);

/* Whether two descriptions agree on the shape, and on how chunks are stored. */
bool arrays_are_alike(const struct chunked_array *first, const struct chunked_array *second);

/* Fail with ESTALE if it has been removed, replaced or reshaped. The first is given the text that
 * its document has now. */
duct_status target_check_text(const struct target *target, const struct mutable_folder *folder,
                              struct json_span document, duct_error *error);
duct_status target_check(const struct target *target, duct_error *error);
duct_status target_fail_replaced(const char *path, duct_error *error);

/* Fail with ESTALE if other attributes, or those that it has now, give its values another meaning.
 * Those that mark missing values count only with `masks`. The second also does target_check. */
duct_status target_check_encoding(const struct target *target, struct json_span attributes,
                                  bool masks, duct_error *error);
duct_status target_check_for_write(const struct target *target, struct mutable_folder *folder,
                                   bool masks, duct_error *error);

/* The key of the file that starts at element `origin`. It needs ZARR_CHUNK_NAME_BYTES. */
void target_key(const struct target *target, const uint64_t *origin, char *key);

/* Whether this is the key of one of its files, within its shape or not, and where that starts. */
bool target_parse_key(const struct target *target, const char *key, uint64_t *origin);
