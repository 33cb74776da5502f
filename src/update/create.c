#include "update/create.h"

#include "base/arithmetic.h"
#include "base/array.h"
#include "base/error.h"
#include "base/thread.h"
#include "base/utf8.h"
#include "format/zarr/write.h"
#include "store/local/move.h"
#include "update/file_change.h"
#include "update/new_array.h"
#include "update/remove.h"

#define GROUP_V2 "{\"zarr_format\":2}"
#define GROUP_V3_START "{\"zarr_format\":3,\"node_type\":\"group\",\"attributes\":{}"
/* Without it, xarray warns, and a web server cannot list the arrays. */
#define ROOT_V3                                                                                    \
    GROUP_V3_START ",\"consolidated_metadata\":{\"kind\":\"inline\",\"must_understand\":false,"    \
                   "\"metadata\":{}}}"
enum { REMOVING_THREADS = 16 };

static const char *const document_names[] = {"zarr.json", ".zarray", ".zgroup"};

static duct_status fail_existing(const char *path, duct_error *error) {
    error_set(error, DUCT_ERROR_IO, EEXIST, "%s: an array or a group is there already", path);
    return DUCT_ERROR_IO;
}

struct new_document {
    struct json_span text;
    enum { KEEP_OLD, REFUSE_OLD, REPLACE_OLD } rule;
};

static duct_status put_document(void *context, struct mutable_folder *folder, struct json_span old,
                                struct bytes *text, duct_error *error) {
    const struct new_document *document = context;
    if (old.start && document->rule != REPLACE_OLD)
        return document->rule == KEEP_OLD ? DUCT_OK : fail_existing(folder->path, error);
    bytes_add(text, document->text.start, (size_t)(document->text.end - document->text.start));
    return DUCT_OK;
}

static duct_status make_folder(struct site site, const char *path, duct_error *error) {
    return site.remote ? DUCT_OK : mutable_folder_make(path, site.is_durable, error);
}

static duct_status put_group(struct site site, const char *path, bool is_v2, const char *text,
                             bool must_be_new, duct_error *error) {
    duct_status status = make_folder(site, path, error);
    struct new_document document = {{text, text + strlen(text)},
                                    must_be_new ? REFUSE_OLD : KEEP_OLD};
    return status ? status
                  : document_edit(site, path, is_v2 ? ".zgroup" : "zarr.json", put_document,
                                  &document, error);
}

/* Another process may be making the root too, so its document may show in the listing. */
static duct_status check_unused(struct mutable_folder *folder, duct_error *error) {
    struct store_listing names = {0};
    duct_status status = mutable_folder_list(folder, false, &names, error);
    const char *other = NULL;
    for (size_t index = 0; index < names.count; index++)
        if (*names.names[index] != '.' && strcmp(names.names[index], "lost+found") != 0)
            other = names.names[index];
    struct node_kind kind = {0};
    if (!status && other && !(status = node_kind_in(folder, &kind, error)) && !kind.is_there)
        status =
            FAIL(error, DUCT_ERROR_FORMAT,
                 "%s: it is neither a Zarr store nor empty: it holds '%s'", folder->path, other);
    store_listing_free(&names);
    return status;
}

duct_status hierarchy_make_root(const struct hierarchy *hierarchy, duct_error *error) {
    struct site site = hierarchy->site;
    struct mutable_folder folder;
    struct node_kind kind = {0};
    duct_status status = site_open(site, hierarchy->root, &folder, error);
    if (!status && !(status = node_kind_in(&folder, &kind, error)) && !kind.is_there)
        status = check_unused(&folder, error);
    mutable_folder_close(&folder);
    if (status || kind.is_there)
        return status;
    char *parent = strdup(hierarchy->root);
    int lock = -1;
    status = parent ? go_to_parent_group(site, parent, &kind, error)
                    : FAIL_MEMORY(error, hierarchy->root);
    free(parent);
    bool is_v2 = kind.is_group && kind.is_v2;
    if (!status && !(status = hierarchy_lock(hierarchy, &lock, error)))
        status = put_group(site, hierarchy->root, is_v2, is_v2 ? GROUP_V2 : ROOT_V3, false, error);
    if (!status && kind.is_group)
        status = hierarchy_consolidate(hierarchy, hierarchy->root, is_v2, error);
    folder_unlock(lock);
    return status;
}

/* The path, of which the first `length` bytes are a node of that kind, is a group's member. */
static duct_status make_groups_above(struct site site, char *path, size_t length,
                                     struct node_kind kind, duct_error *error) {
    bool is_v2 = kind.is_v2;
    for (duct_status status;;) {
        if (!kind.is_group)
            return FAIL(error, DUCT_ERROR_ARGUMENT, "%.*s: it is an array, and cannot hold another",
                        (int)length, path);
        if (kind.is_v2 != is_v2)
            return FAIL(error, DUCT_ERROR_UNSUPPORTED,
                        "%.*s: it is of another Zarr version than the root; open it by itself",
                        (int)length, path);
        char *slash = strchr(path + length + 1, '/');
        if (!slash)
            return DUCT_OK;
        length = (size_t)(slash - path);
        *slash = '\0';
        if (!(status = node_kind_at(site, path, &kind, error)) && !kind.is_there) {
            status =
                put_group(site, path, is_v2, is_v2 ? GROUP_V2 : GROUP_V3_START "}", false, error);
            kind = (struct node_kind){true, is_v2, true};
        }
        *slash = '/';
        if (status)
            return status;
    }
}

struct clearing {
    const struct target *target;
    struct mutable_folder folder;
    struct store_listing keys;
};

static duct_status remove_if_chunk(void *context, size_t index, duct_error *error) {
    struct clearing *clearing = context;
    const struct target *target = clearing->target;
    struct file_change *removal = file_change_create(target->info->rank);
    if (!removal)
        return FAIL_MEMORY(error, target->path);
    removal->is_whole = true;
    duct_status status = target_parse_key(target, clearing->keys.names[index], removal->origin)
                             ? file_changes_commit(target, &clearing->folder, &removal, 1, 1, error)
                             : DUCT_OK;
    file_change_free(removal);
    return status;
}

/* Fails if a node is at the path or under it. Otherwise removes what the new array would take for
 * its chunks. The listing comes first, so it has no chunk of an array that is created meanwhile. */
static duct_status clear_place(const struct target *target, duct_error *error) {
    struct clearing clearing = {.target = target};
    struct node_kind kind = {0};
    duct_status status = site_open(target->site, target->path, &clearing.folder, error);
    if (!status)
        status = mutable_folder_list(&clearing.folder, true, &clearing.keys, error);
    size_t count = clearing.keys.count;
    if (!status && count)
        status = node_kind_in(&clearing.folder, &kind, error);
    for (size_t index = 0; index < count; index++)
        kind.is_there |= is_among(store_last_name(clearing.keys.names[index]), document_names,
                                  COUNT_OF(document_names));
    if (!status && kind.is_there)
        status = fail_existing(target->path, error);
    if (!status && count && !(status = mutable_folder_prepare(&clearing.folder, false, error)) &&
        !(status = thread_for_each(count, REMOVING_THREADS, remove_if_chunk, &clearing, error)))
        status = mutable_folder_sync(&clearing.folder, error);
    store_listing_free(&clearing.keys);
    mutable_folder_close(&clearing.folder);
    return status;
}

struct creation {
    const struct hierarchy *hierarchy;
    char *path;
    bool is_v2, overwrites;
    struct bytes document, attributes;
    struct target *draft; /* NULL for a group */
};

/* The documents are read as ours will read them, before anything is changed. */
static duct_status draft_array(struct creation *creation, const duct_array_options *options,
                               duct_error *error) {
    duct_status status = new_array_describe(options, creation->is_v2, &creation->document,
                                            &creation->attributes, error);
    if (status)
        return WITH_PREFIX(status, error, "%s", creation->path);
    status = target_parse(creation->hierarchy->site, creation->path, creation->is_v2,
                          span_of_bytes(&creation->document), span_of_bytes(&creation->attributes),
                          &creation->draft, error);
    if (status == DUCT_ERROR_FORMAT && error)
        error->status = DUCT_ERROR_ARGUMENT;
    return status == DUCT_ERROR_FORMAT ? DUCT_ERROR_ARGUMENT
           : status                    ? status
                                       : target_check_writable(creation->draft, error);
}

static duct_status put_array(const struct creation *creation, struct target **target,
                             duct_error *error) {
    struct site site = creation->hierarchy->site;
    const char *path = creation->path;
    duct_status status = make_folder(site, path, error);
    if (!status)
        status = clear_place(creation->draft, error);
    if (!status && creation->is_v2)
        status = document_edit(
            site, path, ".zattrs", put_document,
            &(struct new_document){span_of_bytes(&creation->attributes), REPLACE_OLD}, error);
    if (!status)
        status = document_edit(
            site, path, array_document_name(creation->is_v2), put_document,
            &(struct new_document){span_of_bytes(&creation->document), REFUSE_OLD}, error);
    if (!status && !(status = target_load(site, path, creation->is_v2, target, error))) {
        (*target)->is_swept = true;
        memset((*target)->clean_ends, 0xff, sizeof(*target)->clean_ends);
    }
    return status;
}

/* A node that is there may have been left out of consolidated metadata by a crash, so creating it
 * again mends that. */
static duct_status put_node(const struct creation *creation, struct target **target,
                            duct_error *error) {
    const struct hierarchy *hierarchy = creation->hierarchy;
    bool is_v2 = creation->is_v2;
    struct node_kind kind;
    duct_status status = node_kind_at(hierarchy->site, creation->path, &kind, error);
    if (!status && kind.is_there && creation->overwrites) {
        status = hierarchy_remove_array(hierarchy, creation->path, error);
        kind.is_there = false;
    }
    if (!status && !kind.is_there)
        status = creation->draft ? put_array(creation, target, error)
                                 : put_group(hierarchy->site, creation->path, is_v2,
                                             is_v2 ? GROUP_V2 : GROUP_V3_START "}", true, error);
    if (!status && (!kind.is_there || kind.is_v2 == is_v2))
        status = hierarchy_consolidate(hierarchy, creation->path, is_v2, error);
    return !status && kind.is_there ? fail_existing(creation->path, error) : status;
}

duct_status hierarchy_create(const struct hierarchy *hierarchy, const char *name,
                             const duct_array_options *options, struct target **target,
                             duct_error *error) {
    if (!zarr_keeps_path(name) || utf8_valid_length(name, strlen(name)) < strlen(name))
        return FAIL(error, DUCT_ERROR_ARGUMENT,
                    "%s: '%.300s' is no name for a node: its parts between slashes must not be "
                    "empty, very long or 'zarr.json', start with a dot, or hold a backslash or a "
                    "control code",
                    hierarchy->root, name);
    struct node_kind root;
    duct_status status = node_kind_at(hierarchy->site, hierarchy->root, &root, error);
    if (status || !root.is_there)
        return status ? status : target_fail_replaced(hierarchy->root, error);
    struct creation creation = {.hierarchy = hierarchy,
                                .path = store_path_inside(hierarchy->root, name),
                                .is_v2 = root.is_v2,
                                .overwrites = options && options->overwrite};
    if (!creation.path)
        return FAIL_MEMORY(error, hierarchy->root);
    int lock = -1;
    status = options ? draft_array(&creation, options, error) : DUCT_OK;
    if (!status && !(status = hierarchy_lock(hierarchy, &lock, error)) &&
        !(status = make_groups_above(hierarchy->site, creation.path, strlen(hierarchy->root), root,
                                     error)))
        status = put_node(&creation, target, error);
    folder_unlock(lock);
    target_release(creation.draft);
    bytes_free(&creation.document);
    bytes_free(&creation.attributes);
    free(creation.path);
    return status;
}
