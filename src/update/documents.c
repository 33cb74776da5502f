#include "update/documents.h"

#include "base/arithmetic.h"
#include "base/array.h"
#include "base/error.h"
#include "format/zarr/document.h"
#include "store/local/move.h"
#include "store/save_id.h"

#include <limits.h>

#define CONSOLIDATED "consolidated_metadata"
/* Processes queue here, each for a few syncs. */
#define LOCK_SECONDS 60.0

static duct_status named(duct_status status, const struct mutable_folder *folder, const char *key,
                         duct_error *error) {
    return WITH_PREFIX(status, error, "%s/%s", folder->path, key);
}

duct_status node_kind_in(struct mutable_folder *folder, struct node_kind *kind, duct_error *error) {
    static const char *const keys[] = {"zarr.json", ".zarray", ".zgroup"};
    duct_status status = DUCT_OK;
    *kind = (struct node_kind){0};
    for (size_t index = 0; !status && !kind->is_there && index < COUNT_OF(keys); index++) {
        struct old_object document = {0};
        struct json_span type = {0};
        status = mutable_folder_read(folder, keys[index], LIMIT_HEADER_BYTES, &document, error);
        if (!status && document.is_there && !index)
            status = named(zarr_find_member(text_of_object(&document), "node_type", &type, error),
                           folder, keys[index], error);
        if (!status && document.is_there)
            *kind = (struct node_kind){
                .is_there = true,
                .is_v2 = index > 0,
                .is_group =
                    index == 2 || (type.start && type.end - type.start == sizeof "group" + 1 &&
                                   memcmp(type.start, "\"group\"", sizeof "group" + 1) == 0)};
        old_object_release(&document);
    }
    return status;
}

duct_status node_kind_at(struct site site, const char *path, struct node_kind *kind,
                         duct_error *error) {
    struct mutable_folder folder;
    duct_status status = site_open(site, path, &folder, error);
    if (!status)
        status = node_kind_in(&folder, kind, error);
    mutable_folder_close(&folder);
    return status;
}

/* A web URL's first name is its bucket or container. */
static const char *top_of(const char *path) {
    if (!store_is_url(path))
        return path + 1;
    const char *name = strstr(path, "://") + strlen("://");
    const char *slash = strncasecmp(path, "http", strlen("http")) == 0 ? strchr(name, '/') : NULL;
    return slash ? slash + 1 : name;
}

duct_status go_to_parent_group(struct site site, char *path, struct node_kind *kind,
                               duct_error *error) {
    char *slash = strrchr(top_of(path), '/');
    *kind = (struct node_kind){0};
    if (!slash)
        return DUCT_OK;
    *slash = '\0';
    duct_error failure;
    duct_status status = node_kind_at(site, path, kind, &failure);
    kind->is_group &= !status;
    if (!kind->is_group)
        *slash = '/';
    return !status || status == DUCT_ERROR_PERMISSION || status == DUCT_ERROR_FORMAT
               ? DUCT_OK
               : fail_with(error, &failure);
}

duct_status hierarchy_lock(const struct hierarchy *hierarchy, int *lock, duct_error *error) {
    *lock = -1;
    if (hierarchy->site.remote)
        return DUCT_OK;
    char top[PATH_MAX];
    snprintf(top, sizeof top, "%s", hierarchy->root);
    for (char *slash; (slash = strrchr(top + 1, '/'));) {
        *slash = '\0';
        if (!store_exists_in(top, "zarr.json") && !store_exists_in(top, ".zgroup")) {
            *slash = '/';
            break;
        }
    }
    static const atomic_bool never;
    return folder_lock(top, LOCK_SECONDS, &never, lock)
               ? FAIL(error, DUCT_ERROR_IO, "%s: another program keeps it locked", top)
               : DUCT_OK;
}

/* The document keeps its save's id, so that readers take the change for an update. */
static duct_status try_edit(struct mutable_folder *folder, const char *key, document_editor *edit,
                            void *context, bool *has_lost, duct_error *error) {
    struct old_object old = {0};
    struct bytes text = {0};
    duct_status status = mutable_folder_read(folder, key, LIMIT_HEADER_BYTES, &old, error);
    struct json_span before = text_of_object(&old);
    if (!status)
        status = edit(context, folder, before, &text, error);
    if (text.length && before.start && save_id_of(before.start, old.nbytes))
        bytes_add(&text, before.end - SAVE_ID_BYTES, SAVE_ID_BYTES);
    if (!status && text.has_failed)
        status = FAIL_MEMORY(error, folder->path);
    if (!status && text.length > LIMIT_HEADER_BYTES)
        status = FAIL(error, DUCT_ERROR_LIMIT, "%s/%s: it would be over the limit of %d bytes",
                      folder->path, key, LIMIT_HEADER_BYTES);
    struct replacement replacement = {
        .key = key, .parts = &(struct iovec){text.data, text.length}, .count = 1, .old = &old};
    if (!status && text.length && !(status = mutable_folder_prepare(folder, true, error)))
        status = mutable_folder_replace(folder, &replacement, 1, error);
    *has_lost = replacement.has_lost;
    old_object_release(&old);
    bytes_free(&text);
    return status;
}

duct_status document_edit(struct site site, const char *path, const char *key,
                          document_editor *edit, void *context, duct_error *error) {
    struct mutable_folder folder;
    duct_status status = site_open(site, path, &folder, error);
    for (unsigned attempt = 1; !status; attempt++) {
        bool has_lost = false;
        status = try_edit(&folder, key, edit, context, &has_lost, error);
        if (status || !has_lost)
            break;
        status = mutable_folder_back_off(&folder, key, attempt, error);
    }
    if (!status)
        status = mutable_folder_sync(&folder, error);
    mutable_folder_close(&folder);
    return status;
}

/* ---- Consolidated metadata ---- */

struct consolidation {
    const char *path; /* of the node */
    bool is_v2, drops_node;
    struct zarr_edit *entries;
    size_t count, capacity;
    struct arena arena;
};

/* The node is the first `length` bytes of `member`. An entry without a value is a removal. */
static duct_status add_entry(struct consolidation *consolidation, struct mutable_folder *folder,
                             const char *member, size_t length, const char *name, bool is_dropped,
                             duct_error *error) {
    char key[PATH_MAX];
    snprintf(key, sizeof key, "%.*s%s%s", (int)length, member, length ? "/" : "", name);
    struct old_object document = {0};
    struct bytes text = {0};
    duct_status status =
        is_dropped ? DUCT_OK
                   : mutable_folder_read(folder, key, LIMIT_HEADER_BYTES, &document, error);
    struct zarr_edits plain = {.all = &(struct zarr_edit){.key = CONSOLIDATED},
                               .count = !consolidation->is_v2};
    if (!status && document.is_there)
        status = named(zarr_edit_object(text_of_object(&document), &plain, &text, error), folder,
                       key, error);
    struct arena *arena = &consolidation->arena;
    struct zarr_edit entry = {
        .key = arena_copy_text(arena, key, consolidation->is_v2 ? strlen(key) : length)};
    if (text.length && (entry.value.start = arena_copy(arena, text.data, text.length)))
        entry.value.end = entry.value.start + text.length;
    if (!status && entry.key && (entry.value.start || !text.length) &&
        array_reserve(&consolidation->entries, &consolidation->capacity, consolidation->count + 1,
                      sizeof entry))
        consolidation->entries[consolidation->count++] = entry;
    else if (!status)
        status = FAIL_MEMORY(error, folder->path);
    old_object_release(&document);
    bytes_free(&text);
    return status;
}

/* A kill can leave attributes without their node, and readers refuse a listing that has those. */
static duct_status add_v2_entries(struct consolidation *consolidation,
                                  struct mutable_folder *folder, const char *member, size_t length,
                                  bool is_dropped, duct_error *error) {
    duct_status status =
        add_entry(consolidation, folder, member, length, ".zarray", is_dropped, error);
    if (status ||
        (status = add_entry(consolidation, folder, member, length, ".zgroup", is_dropped, error)))
        return status;
    const struct zarr_edit *kinds = consolidation->entries + consolidation->count - 2;
    return add_entry(consolidation, folder, member, length, ".zattrs",
                     !kinds[0].value.start && !kinds[1].value.start, error);
}

/* The nodes are read after the document that lists them, so the last writer lists the latest. */
static duct_status read_entries(struct consolidation *consolidation, struct mutable_folder *folder,
                                duct_error *error) {
    const char *member = consolidation->path + strlen(folder->path);
    member += *member == '/';
    duct_status status = DUCT_OK;
    consolidation->count = 0;
    for (size_t length = 0; !status; length++) {
        length += strcspn(member + length, "/");
        bool is_dropped = consolidation->drops_node && !member[length];
        status =
            consolidation->is_v2
                ? add_v2_entries(consolidation, folder, member, length, is_dropped, error)
                : add_entry(consolidation, folder, member, length, "zarr.json", is_dropped, error);
        if (!member[length])
            break;
    }
    return status;
}

static duct_status relist(void *context, struct mutable_folder *folder, struct json_span old,
                          struct bytes *text, duct_error *error) {
    struct consolidation *consolidation = context;
    const char *key = consolidation->is_v2 ? ".zmetadata" : "zarr.json";
    struct json_span listing = old;
    duct_status status = DUCT_OK;
    if (old.start && !consolidation->is_v2)
        status = named(zarr_find_member(old, CONSOLIDATED, &listing, error), folder, key, error);
    if (status || !listing.start || (status = read_entries(consolidation, folder, error)))
        return status;
    struct zarr_edits edits = {
        .all = consolidation->entries, .count = consolidation->count, .are_paths = true};
    struct bytes inner = {0};
    status =
        zarr_edit_member(listing, "metadata", &edits, consolidation->is_v2 ? text : &inner, error);
    if (!status && !consolidation->is_v2)
        status = zarr_set_member(old, CONSOLIDATED, span_of_bytes(&inner), text, error);
    bytes_free(&inner);
    return named(status, folder, key, error);
}

static duct_status update_listings(const struct hierarchy *hierarchy, const char *path, bool is_v2,
                                   bool drops_node, duct_error *error) {
    struct consolidation consolidation = {.path = path, .is_v2 = is_v2, .drops_node = drops_node};
    char *group = strdup(path);
    duct_status status = group ? DUCT_OK : FAIL_MEMORY(error, path);
    for (struct node_kind kind = {.is_v2 = is_v2, .is_group = true};
         !status && kind.is_group && kind.is_v2 == is_v2;) {
        if (is_v2 || strcmp(group, path) != 0)
            status = document_edit(hierarchy->site, group, is_v2 ? ".zmetadata" : "zarr.json",
                                   relist, &consolidation, error);
        if (strlen(group) > strlen(hierarchy->root))
            *strrchr(group, '/') = '\0';
        else if (!status)
            status = go_to_parent_group(hierarchy->site, group, &kind, error);
    }
    free(group);
    free(consolidation.entries);
    arena_free(&consolidation.arena);
    return status;
}

duct_status hierarchy_consolidate(const struct hierarchy *hierarchy, const char *path, bool is_v2,
                                  duct_error *error) {
    return update_listings(hierarchy, path, is_v2, false, error);
}

duct_status hierarchy_unlist(const struct hierarchy *hierarchy, const char *path, bool is_v2,
                             duct_error *error) {
    return update_listings(hierarchy, path, is_v2, true, error);
}

/* ---- Attributes ---- */

duct_status attributes_check(const char *text, struct json_span *span, duct_error *error) {
    *span = (struct json_span){text, text ? text + strlen(text) : NULL};
    json_object *parsed = NULL;
    duct_error failure;
    duct_status status = zarr_parse_attributes(*span, &parsed, &failure);
    if (!parsed)
        *span = (struct json_span){0};
    json_object_put(parsed);
    return status ? FAIL(error, status == DUCT_ERROR_FORMAT ? DUCT_ERROR_ARGUMENT : status,
                         "the attributes: %s", failure.message)
                  : DUCT_OK;
}

struct attribute_change {
    const struct target *target;
    const struct zarr_edits *edits;
    bool is_v2;
};

static duct_status merge_attributes(void *context, struct mutable_folder *folder,
                                    struct json_span old, struct bytes *text, duct_error *error) {
    const struct attribute_change *change = context;
    if (change->is_v2)
        return named(zarr_edit_object(old, change->edits, text, error), folder, ".zattrs", error);
    duct_status status = change->target ? target_check_text(change->target, folder, old, error)
                         : old.start    ? DUCT_OK
                                        : target_fail_replaced(folder->path, error);
    return status ? status
                  : named(zarr_edit_member(old, "attributes", change->edits, text, error), folder,
                          "zarr.json", error);
}

duct_status node_set_attributes(const struct hierarchy *hierarchy, const char *path,
                                const struct target *target, const struct zarr_edits *edits,
                                duct_error *error) {
    struct node_kind kind = {.is_there = true, .is_v2 = target && target->is_v2};
    int lock;
    duct_status status = hierarchy_lock(hierarchy, &lock, error);
    if (!status)
        status = !target      ? node_kind_at(hierarchy->site, path, &kind, error)
                 : kind.is_v2 ? target_check(target, error)
                              : DUCT_OK;
    if (!status && !kind.is_there)
        status = FAIL(error, DUCT_ERROR_NO_TENSOR, "%s: there is no such array or group", path);
    if (!status)
        status = document_edit(hierarchy->site, path, kind.is_v2 ? ".zattrs" : "zarr.json",
                               merge_attributes,
                               &(struct attribute_change){target, edits, kind.is_v2}, error);
    if (!status)
        status = hierarchy_consolidate(hierarchy, path, kind.is_v2, error);
    folder_unlock(lock);
    return status;
}

/* ---- Objects that the caller encodes ---- */

struct exchange {
    const char *key;
    struct json_span old, bytes;
};

static duct_status exchange_bytes(void *context, struct mutable_folder *folder,
                                  struct json_span old, struct bytes *text, duct_error *error) {
    const struct exchange *exchange = context;
    size_t length = (size_t)(old.end - old.start);
    if (length != (size_t)(exchange->old.end - exchange->old.start) ||
        (length && memcmp(old.start, exchange->old.start, length) != 0))
        return FAIL_REPLACED(error, "%s/%s: another writer has changed it", folder->path,
                             exchange->key);
    bytes_add(text, exchange->bytes.start, (size_t)(exchange->bytes.end - exchange->bytes.start));
    return DUCT_OK;
}

duct_status node_replace_key(const struct hierarchy *hierarchy, const char *path, const char *key,
                             struct json_span old, struct json_span bytes, duct_error *error) {
    struct node_kind kind;
    int lock = -1;
    duct_status status = node_kind_at(hierarchy->site, path, &kind, error);
    if (!status && (!kind.is_there || kind.is_group))
        status = FAIL(error, DUCT_ERROR_NO_TENSOR, "%s: there is no such array", path);
    bool is_document = !status && strcmp(key, array_document_name(kind.is_v2)) == 0;
    if (is_document)
        status = hierarchy_lock(hierarchy, &lock, error);
    if (!status)
        status = document_edit(hierarchy->site, path, key, exchange_bytes,
                               &(struct exchange){key, old, bytes}, error);
    if (!status && is_document)
        status = hierarchy_consolidate(hierarchy, path, kind.is_v2, error);
    folder_unlock(lock);
    return status;
}
