#include "format/zarr/watch.h"

#include "base/error.h"
#include "decode/chunked_array.h"
#include "decode/metadata_watch.h"
#include "format/zarr/consolidated.h"
#include "format/zarr/document.h"
#include "format/zarr/keys.h"

#include <stdlib.h>
#include <string.h>

static struct chunked_array *array_of(const struct catalog_tensor *tensor) {
    return (struct chunked_array *)tensor->chunk.object;
}

static const char *prefix_of(const struct chunked_array *array) {
    return ((const struct zarr_keys *)array->locator)->prefix;
}

/* An array that has grown still holds the elements that it had. */
static bool still_fits(const struct chunked_array *array, const struct catalog_tensor *now) {
    bool fits = now && array_of(now)->layout == array->layout &&
                now->info.rank == array->grid.rank &&
                strcmp(prefix_of(array_of(now)), prefix_of(array)) == 0;
    for (uint32_t axis = 0; fits && axis < array->grid.rank; axis++)
        fits = now->info.shape[axis] >= array->grid.shape[axis];
    return fits;
}

static bool is_own_document(const struct metadata_watch *watch) {
    const char *prefix = prefix_of(watch->arrays);
    return strcmp(watch->key, ".zmetadata") != 0 &&
           strncmp(watch->key, prefix, strlen(prefix)) == 0 &&
           !strchr(watch->key + strlen(prefix), '/');
}

static duct_status add_own(const struct metadata_watch *watch, struct json_span text,
                           struct catalog *catalog, duct_error *error) {
    const char *prefix = prefix_of(watch->arrays);
    struct zarr_node node = {
        .name = arena_copy_text(&catalog->arena, prefix, strlen(prefix) - (*prefix != '\0')),
        .metadata_key = watch->key,
        .kind = strcmp(watch->key + strlen(prefix), ".zarray") == 0 ? NODE_V2_ARRAY : NODE_V3,
        .document = text};
    return node.name ? zarr_node_add(&node, catalog, &(bool){false}, error)
                     : FAIL_MEMORY(error, watch->folder->path);
}

static duct_status add_consolidated(const struct metadata_watch *watch, struct json_span text,
                                    struct catalog *catalog, duct_error *error) {
    return zarr_add_consolidated(watch->key, text, catalog, &(bool){false}, error);
}

static duct_status reread(const struct metadata_watch *watch, const char *text, size_t length,
                          uint64_t *nbytes, duct_error *error) {
    struct catalog now = {.folder = watch->folder};
    bool is_own = is_own_document(watch);
    duct_status status = (is_own ? add_own : add_consolidated)(
        watch, (struct json_span){text, text + length}, &now, error);
    if (!status && !catalog_index(&now))
        status = FAIL_MEMORY(error, watch->folder->path);
    for (struct chunked_array *array = watch->arrays; !status && array; array = array->sibling)
        array->is_outdated = !still_fits(array, !now.count ? NULL
                                                : is_own   ? now.tensors
                                                           : catalog_find(&now, array->name));
    *nbytes = now.nbytes;
    catalog_free(&now);
    return status;
}

/* The arrays of one document follow each other. */
duct_status zarr_watch(struct catalog *catalog, duct_error *error) {
    struct metadata_watch *watch = NULL;
    for (size_t index = 0; index < catalog->count; index++) {
        struct chunked_array *array = array_of(&catalog->tensors[index]);
        if (!watch || strcmp(watch->key, array->metadata_key) != 0) {
            if (!(watch = arena_allocate(&catalog->arena, sizeof *watch)))
                return FAIL_MEMORY(error, catalog->folder->path);
            *watch = (struct metadata_watch){
                .folder = catalog->folder, .key = array->metadata_key, .reread = reread};
            metadata_watch_begin(watch);
        }
        array->name = catalog->tensors[index].info.name;
        array->watch = watch;
        array->sibling = watch->arrays;
        watch->arrays = array;
        watch->nbytes += array->object.size;
    }
    return DUCT_OK;
}
