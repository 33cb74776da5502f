#include "update/mend.h"

#include "base/error.h"
#include "format/zarr/document.h"
#include "store/local/move.h"

struct mending {
    const struct hierarchy *hierarchy;
    const struct catalog *catalog;
    bool is_v2;
};

static duct_status unless_beyond_help(duct_status status, const duct_error *failure,
                                      duct_error *error) {
    return !status || status == DUCT_ERROR_FORMAT || status == DUCT_ERROR_LIMIT ||
                   status == DUCT_ERROR_PERMISSION || failure->system_error == EROFS
               ? DUCT_OK
               : fail_with(error, failure);
}

static bool is_empty(json_object *value) {
    return !value ||
           (json_object_is_type(value, json_type_object) && !json_object_object_length(value));
}

/* Only their texts show that two NaNs agree. */
static bool are_equal(json_object *first, json_object *second) {
    if (json_object_equal(first, second) || (is_empty(first) && is_empty(second)))
        return true;
    const char *one = json_object_to_json_string(first),
               *other = json_object_to_json_string(second);
    return one && other && strcmp(one, other) == 0;
}

/* Other libraries fill in defaults as they consolidate, so only what we change is compared. */
static bool is_listed_as(const char *name, json_object *own, json_object *listed) {
    if (strcmp(name, ".zattrs") == 0)
        return are_equal(own, listed);
    return listed && are_equal(zarr_field(own, "shape"), zarr_field(listed, "shape")) &&
           are_equal(zarr_field(own, "attributes"), zarr_field(listed, "attributes"));
}

static duct_status mend_node(const struct mending *mending, const char *group, json_object *listing,
                             const duct_document *document, duct_error *error) {
    const char *name = store_last_name(document->key);
    if (mending->is_v2 == (strcmp(name, "zarr.json") == 0))
        return DUCT_OK;
    char *path = store_path_inside(mending->hierarchy->root, document->key);
    json_object *own = NULL;
    struct json_span text = {document->text, document->text + strlen(document->text)};
    duct_status status = path ? zarr_parse_value(text, &own, error) : fail_memory(error);
    if (status) {
        free(path);
        return status;
    }
    char *slash = strrchr(path, '/'), *member = path + strlen(group);
    *slash = mending->is_v2 ? '/' : '\0';
    if (*member && !is_listed_as(name, own, zarr_field(listing, member + 1))) {
        *slash = '\0';
        int lock;
        if (!(status = hierarchy_lock(mending->hierarchy, &lock, error)))
            status = hierarchy_consolidate(mending->hierarchy, path, mending->is_v2, error);
        folder_unlock(lock);
    }
    json_object_put(own);
    free(path);
    return status;
}

/* Gives NULL if the group has no consolidated metadata. */
static duct_status read_listing(const struct mending *mending, const char *group,
                                json_object **listing, duct_error *error) {
    struct mutable_folder folder;
    struct old_object document = {0};
    duct_status status = site_open(mending->hierarchy->site, group, &folder, error);
    if (!status)
        status = mutable_folder_read(&folder, mending->is_v2 ? ".zmetadata" : "zarr.json",
                                     LIMIT_HEADER_BYTES, &document, error);
    struct json_span text = text_of_object(&document);
    if (!status && text.start && !mending->is_v2)
        status = zarr_find_member(text, "consolidated_metadata", &text, error);
    if (!status && text.start)
        status = zarr_find_member(text, "metadata", &text, error);
    if (!status && text.start)
        status = zarr_parse_value(text, listing, error);
    old_object_release(&document);
    mutable_folder_close(&folder);
    return status;
}

static duct_status mend_group(const struct mending *mending, const char *group, duct_error *error) {
    const struct catalog *catalog = mending->catalog;
    json_object *listing = NULL;
    duct_error failure;
    duct_status status =
        unless_beyond_help(read_listing(mending, group, &listing, &failure), &failure, error);
    for (size_t index = 0; !status && listing && index < catalog->document_count; index++)
        status = unless_beyond_help(
            mend_node(mending, group, listing, &catalog->documents[index], &failure), &failure,
            error);
    json_object_put(listing);
    return status;
}

duct_status hierarchy_mend(const struct hierarchy *hierarchy, const struct catalog *catalog,
                           duct_error *error) {
    struct mending mending = {hierarchy, catalog, .is_v2 = true};
    for (size_t index = 0; index < catalog->document_count; index++)
        mending.is_v2 &= strcmp(catalog->documents[index].key, "zarr.json") != 0;
    char *group = strdup(hierarchy->root);
    duct_status status = group ? DUCT_OK : FAIL_MEMORY(error, hierarchy->root);
    for (struct node_kind kind = {.is_v2 = mending.is_v2, .is_group = true};
         !status && kind.is_group && kind.is_v2 == mending.is_v2;)
        if (!(status = mend_group(&mending, group, error)))
            status = go_to_parent_group(hierarchy->site, group, &kind, error);
    free(group);
    return status;
}
