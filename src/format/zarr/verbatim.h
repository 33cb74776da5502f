/* Arrays that are not tensors, such as strings. A conversion to Zarr copies their chunks as they
 * are stored, and writes a version 3 document for them. */
#pragma once

#include "base/arena.h"
#include "base/bytes.h"
#include "format/zarr/document.h"
#include "format/zarr/keys.h"

struct zarr_verbatim {
    struct zarr_verbatim *previous; /* in its catalog */
    size_t node;                    /* its index among the catalog's nodes */
    const char *name, *stored_name; /* they differ if only a part was opened */
    const char *metadata_key, *document;
    uint32_t rank;
    const uint64_t *counts; /* of chunks along each axis */
    uint64_t chunk_count;
    bool has_key_letter;
    char separator;
    bool loses_mask; /* xarray masks its fill value, and will not in version 3 */
};

struct zarr_stored_array {
    bool is_v3;
    json_object *fields, *attributes;
    const char *attribute_text;
    const char *const *dimension_names; /* or NULL */
    const uint64_t *shape, *chunk_shape;
};

/* Computes the counts and the document. The rank must be set. Fails with DUCT_ERROR_UNSUPPORTED,
 * and no message, if version 3 cannot describe the array. */
duct_status zarr_verbatim_describe(struct zarr_verbatim *copy,
                                   const struct zarr_stored_array *array, struct arena *arena);

/* A chunk's key within a store that has the array at `path`. */
void zarr_verbatim_print_key(const struct zarr_verbatim *copy, const char *path, uint64_t chunk,
                             bool has_key_letter, char separator, struct bytes *key);
