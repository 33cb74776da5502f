#include "format/zarr/member.h"

#include "base/error.h"
#include "base/limits.h"
#include "base/utf8.h"
#include "format/format.h"

#include <stdlib.h>
#include <string.h>

const char *const zarr_document_names[] = {
    [NODE_V3] = "zarr.json", [NODE_V2_ARRAY] = ".zarray", [NODE_V2_GROUP] = ".zgroup"};

duct_status zarr_check_path(const char *path, const struct catalog *catalog, duct_error *error) {
    size_t length = strlen(path);
    if (length > LIMIT_ZARR_PATH_BYTES || catalog->count + catalog->node_count >= LIMIT_TENSORS)
        return FAIL(error, DUCT_ERROR_LIMIT,
                    "it is over the limit of %d nodes, or %d bytes in a path", LIMIT_TENSORS,
                    LIMIT_ZARR_PATH_BYTES);
    if (store_name_leaves_folder(path) || utf8_valid_length(path, length) < length)
        return FAIL(error, DUCT_ERROR_FORMAT,
                    "the name '%s' is not UTF-8, or leads outside the group", path);
    return DUCT_OK;
}

static bool keep_document(const char *name, const char *file, struct json_span text,
                          struct catalog *catalog) {
    if (!text.start)
        return true;
    text.start = format_text_start(text.start, (size_t)(text.end - text.start));
    char *key = store_path_inside(name, file);
    duct_document document = {
        key ? arena_copy_text(&catalog->arena, key, strlen(key)) : NULL,
        arena_copy_text(&catalog->arena, text.start, (size_t)(text.end - text.start))};
    free(key);
    return document.key && document.text && catalog_add_document(catalog, &document);
}

duct_status zarr_add_damaged(const char *name, const char *cause, struct catalog *catalog,
                             duct_error *error) {
    duct_node node = {.name = arena_copy_text(&catalog->arena, name, strlen(name)),
                      .problem = arena_copy_text(&catalog->arena, cause, strlen(cause)),
                      .is_damaged = true};
    return node.name && node.problem && catalog_add_node(catalog, &node)
               ? DUCT_OK
               : FAIL_MEMORY(error, catalog->folder->path);
}

duct_status zarr_member_add(const struct zarr_node *node, struct catalog *catalog, bool *is_group,
                            duct_error *error) {
    *is_group = false;
    if (!keep_document(node->name, zarr_document_names[node->kind], node->document, catalog) ||
        !keep_document(node->name, ".zattrs", node->attributes, catalog))
        return FAIL_MEMORY(error, catalog->folder->path);
    duct_error failure;
    duct_status status = zarr_node_add(node, catalog, is_group, &failure);
    if (!status)
        return DUCT_OK;
    *is_group = false;
    return status == DUCT_ERROR_FORMAT && *node->name
               ? zarr_add_damaged(node->name, failure.message, catalog, error)
               : fail_with(error, &failure);
}
