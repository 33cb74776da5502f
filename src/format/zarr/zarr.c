/* Finds the nodes. A local folder is walked, because consolidated metadata may be stale. On a
 * server, consolidated metadata is used if it exists. */
#include "format/zarr/zarr.h"

#include "base/arithmetic.h"
#include "base/array.h"
#include "base/error.h"
#include "base/limits.h"
#include "base/thread.h"
#include "format/format.h"
#include "format/zarr/consolidated.h"
#include "format/zarr/document.h"
#include "format/zarr/watch.h"

#include <limits.h>
#include <stdio.h>

/* These threads mostly wait for a disk or a server, so their number does not depend on the CPUs. */
enum { FETCHING_THREADS = 16, PLACES_AT_ONCE = 64, MOST_PARSED_AHEAD_BYTES = 4096 };

static const char *const document_names[] = {
    [NODE_V3] = "zarr.json", [NODE_V2_ARRAY] = ".zarray", [NODE_V2_GROUP] = ".zgroup"};

/* A path that may be a node. It owns its strings, and has no document if there is no node. */
struct place {
    struct zarr_node node;
    unsigned first_kind, last_kind; /* the kinds of document to look for */
    struct zarr_document parsed;    /* by the thread that fetched it, unless it has no fields */
};

struct walk {
    struct catalog *catalog;
    struct place *places; /* a group's members come after it */
    size_t count, capacity, next;
};

bool zarr_is_at(const char *folder) {
    bool is_found = false;
    for (size_t kind = 0; !is_found && kind < COUNT_OF(document_names); kind++) {
        char path[PATH_MAX];
        is_found = snprintf(path, sizeof path, "%s/%s", folder, document_names[kind]) < PATH_MAX &&
                   *folder && store_exists(path);
    }
    return is_found;
}

/* On success, also returns the document's key if `key` is not NULL. */
static duct_status fetch_document(struct store_folder *folder, const char *name, const char *file,
                                  const char **key, struct json_span *text, duct_error *error) {
    char *path = store_path_inside(name, file), *bytes = NULL;
    size_t length = 0;
    duct_status status =
        path ? store_fetch_text(folder, path, LIMIT_HEADER_BYTES, &bytes, &length, error)
             : FAIL_MEMORY(error, folder->path);
    *text = (struct json_span){bytes, bytes ? bytes + length : NULL};
    if (key && !status)
        *key = path;
    else
        free(path);
    return status;
}

static duct_status fetch_kind(struct store_folder *folder, struct zarr_node *node, unsigned kind,
                              duct_error *error) {
    node->kind = kind;
    duct_status status = fetch_document(folder, node->name, document_names[kind],
                                        &node->metadata_key, &node->document, error);
    if (status || kind == NODE_V3)
        return status;
    status = fetch_document(folder, node->name, ".zattrs", NULL, &node->attributes, error);
    return status == DUCT_ERROR_NO_FILE ? DUCT_OK : status;
}

static duct_status fetch_place(void *context, size_t index, duct_error *error) {
    const struct walk *walk = context;
    struct place *place = &walk->places[walk->next + index];
    duct_status status = place->node.document.start ? DUCT_OK : DUCT_ERROR_NO_FILE;
    for (unsigned kind = place->first_kind;
         status == DUCT_ERROR_NO_FILE && kind <= place->last_kind; kind++)
        status = fetch_kind(walk->catalog->folder, &place->node, kind, error);
    struct json_span text = place->node.document;
    /* A failure is met again, and named, when the node is added. */
    if (!status && text.end - text.start <= MOST_PARSED_AHEAD_BYTES &&
        zarr_document_read(text, &place->parsed, error)) {
        json_object_put(place->parsed.fields);
        place->parsed.fields = NULL;
    }
    return status == DUCT_ERROR_NO_FILE ? DUCT_OK : status;
}

static void free_place(struct place *place) {
    json_object_put(place->parsed.fields);
    free((char *)place->node.name);
    free((char *)place->node.metadata_key);
    free((char *)place->node.document.start);
    free((char *)place->node.attributes.start);
    *place = (struct place){0};
}

/* Takes ownership of the place's strings. */
static duct_status add_place(struct walk *walk, struct place *place, duct_error *error) {
    if (place->node.name &&
        array_reserve(&walk->places, &walk->capacity, walk->count + 1, sizeof *place)) {
        walk->places[walk->count++] = *place;
        return DUCT_OK;
    }
    free_place(place);
    return FAIL_MEMORY(error, walk->catalog->folder->path);
}

static bool may_be_node(const char *name) {
    static const char *const others[] = {"zarr.json", ".zgroup", ".zattrs", ".zmetadata",
                                         "lost+found"};
    return !is_among(name, others, COUNT_OF(others));
}

static duct_status add_members(struct walk *walk, struct zarr_node group, duct_error *error) {
    const struct store_folder *folder = walk->catalog->folder;
    if (folder->consolidated == DUCT_ON)
        return FAIL(error, DUCT_ERROR_FORMAT,
                    "%s: the group has no consolidated metadata, though 'consolidated' is true",
                    folder->path);
    struct store_listing names = {0};
    char *path = store_path_inside(folder->path, group.name);
    duct_status status = path ? store_list(walk->catalog->remote, path, &names, error)
                              : FAIL_MEMORY(error, folder->path);
    if (status == DUCT_ERROR_UNSUPPORTED)
        status = FAIL(error, status,
                      folder->consolidated == DUCT_OFF
                          ? "%s: a web server cannot list the group's arrays, so 'consolidated' "
                            "cannot be false"
                          : "%s: the group has no consolidated metadata, and a web server cannot "
                            "list its arrays; open one of them, or consolidate it",
                      folder->path);
    bool asks_all = !folder->is_remote, is_v3 = group.kind == NODE_V3;
    for (size_t index = 0; !status && index < names.count; index++) {
        if (!may_be_node(names.names[index]) ||
            (index && !strcmp(names.names[index], names.names[index - 1])))
            continue;
        struct place place = {.node.name = store_path_inside(group.name, names.names[index]),
                              .first_kind = asks_all || is_v3 ? NODE_V3 : NODE_V2_ARRAY,
                              .last_kind = asks_all || !is_v3 ? NODE_V2_GROUP : NODE_V3};
        status = add_place(walk, &place, error);
    }
    store_listing_free(&names);
    free(path);
    return status;
}

static duct_status enter(struct walk *walk, struct zarr_node node, duct_error *error) {
    struct catalog *catalog = walk->catalog;
    bool is_group = false;
    duct_status status = zarr_check_path(node.name, catalog, error);
    if (status)
        error_prefix(error, "%s", catalog->folder->path);
    else
        status = zarr_node_add(&node, catalog, &is_group, error);
    if (status || !is_group)
        return status;
    struct json_span found = {0};
    if (!*node.name && node.kind == NODE_V3 && catalog->folder->is_remote &&
        catalog->folder->consolidated != DUCT_OFF)
        status = zarr_find_member(node.document, "consolidated_metadata", &found, error);
    if (!status && found.start && (status = zarr_find_member(found, "metadata", &found, error)))
        store_name_key(catalog->folder, node.metadata_key, error);
    if (status)
        return status;
    return found.start ? zarr_add_consolidated_v3(found, catalog, error)
                       : add_members(walk, node, error);
}

static duct_status walk_from(struct place *root, struct catalog *catalog, duct_error *error) {
    struct walk walk = {.catalog = catalog};
    duct_status status = add_place(&walk, root, error);
    while (!status && walk.next < walk.count) {
        size_t count = smaller(walk.count - walk.next, PLACES_AT_ONCE);
        unsigned threads = catalog->folder->is_remote ? FETCHING_THREADS : (unsigned)count / 16 + 1;
        status = thread_for_each(count, threads, fetch_place, &walk, error);
        for (; !status && count--; free_place(&walk.places[walk.next++])) {
            struct place place = walk.places[walk.next]; /* since a group moves the list */
            place.node.parsed = place.parsed.fields ? &place.parsed : NULL;
            if (place.node.document.start)
                status = enter(&walk, place.node, error);
        }
    }
    for (size_t index = walk.next; index < walk.count; index++)
        free_place(&walk.places[index]);
    free(walk.places);
    return status;
}

static duct_status try_consolidated(struct catalog *catalog, bool *is_found, duct_error *error) {
    if (catalog->folder->consolidated == DUCT_OFF)
        return FAIL(error, DUCT_ERROR_NO_FILE, "%s: not found", catalog->folder->path);
    struct json_span text;
    duct_status status = fetch_document(catalog->folder, "", ".zmetadata", NULL, &text, error);
    *is_found = !status;
    if (!status)
        status = zarr_add_consolidated_v2(text, catalog, error);
    free((char *)text.start);
    return status;
}

static duct_status try_kind(struct catalog *catalog, unsigned kind, bool *is_found,
                            duct_error *error) {
    struct place root = {.node.name = strdup("")};
    duct_status status = root.node.name ? fetch_kind(catalog->folder, &root.node, kind, error)
                                        : FAIL_MEMORY(error, catalog->folder->path);
    *is_found = root.node.document.start != NULL;
    if (status) {
        free_place(&root);
        return status;
    }
    status = walk_from(&root, catalog, error);
    /* A save that is not atomic removes the root's metadata first, and then the members. */
    duct_status checked = catalog->folder->is_remote || status == DUCT_ERROR_MEMORY
                              ? DUCT_OK
                              : store_check_document(catalog->folder, document_names[kind], error);
    return checked ? checked : status;
}

/* S3 denies access to a missing key if the caller may not list, so the search goes on after a
 * denial. */
static duct_status find_root(struct catalog *catalog, bool *is_found, duct_error *error) {
    enum { CONSOLIDATED = NODE_V2_GROUP + 1 };
    static const unsigned orders[][4] = {{NODE_V3, NODE_V2_ARRAY, NODE_V2_GROUP, CONSOLIDATED},
                                         {NODE_V3, CONSOLIDATED, NODE_V2_ARRAY, NODE_V2_GROUP}};
    bool is_remote = catalog->folder->is_remote;
    duct_status status = DUCT_ERROR_NO_FILE;
    for (const unsigned *kind = orders[is_remote], *end = kind + COUNT_OF(*orders);
         kind < end && !*is_found &&
         (status == DUCT_ERROR_NO_FILE || (is_remote && status == DUCT_ERROR_PERMISSION));
         kind++)
        status = *kind == CONSOLIDATED ? try_consolidated(catalog, is_found, error)
                                       : try_kind(catalog, *kind, is_found, error);
    return status;
}

static duct_status finish(struct catalog *catalog, duct_error *error) {
    const struct store_folder *folder = catalog->folder;
    if (!catalog_index(catalog))
        return FAIL_MEMORY(error, folder->path);
    const struct catalog_tensor *const *pair = catalog_find_duplicates(catalog);
    if (pair)
        return FAIL(error, DUCT_ERROR_FORMAT, "%s: tensor '%s' is also %s", pair[0]->info.file,
                    pair[0]->info.name, pair[1]->info.file);
    /* The members were listed by path, so check that the folder has not been replaced meanwhile. */
    duct_status status = store_check_folder(catalog->folder, error);
    return status ? status : zarr_watch(catalog, error);
}

duct_status zarr_open(const char *path, struct catalog *catalog, bool *is_found,
                      duct_error *error) {
    *is_found = false;
    catalog->format = zarr_writer.name;
    duct_status status = store_open_folder(catalog->remote, path, &catalog->folder, error);
    if (!status)
        status = find_root(catalog, is_found, error);
    *is_found |=
        status != DUCT_ERROR_NO_FILE && (status != DUCT_ERROR_PERMISSION || !store_is_url(path));
    if (!status)
        status = finish(catalog, error);
    if (status)
        format_close(catalog);
    return status;
}
