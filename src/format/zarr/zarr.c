/* Finds the nodes. A local folder is walked, because consolidated metadata may be stale. On a
 * server, consolidated metadata is used if it exists. Where nothing can be listed, the members are
 * those that consolidated metadata further up names, or else OME-Zarr's attributes. */
#include "format/zarr/zarr.h"

#include "base/arithmetic.h"
#include "base/array.h"
#include "base/error.h"
#include "base/limits.h"
#include "base/thread.h"
#include "format/format.h"
#include "format/zarr/consolidated.h"
#include "format/zarr/document.h"
#include "format/zarr/member.h"
#include "format/zarr/ome.h"
#include "format/zarr/watch.h"

#include <limits.h>
#include <search.h>
#include <stdio.h>

/* These threads mostly wait for a disk or a server, so their number does not depend on the CPUs. */
enum { FETCHING_THREADS = 16, PLACES_AT_ONCE = 64, MOST_PARSED_AHEAD_BYTES = 4096 };

/* A path that may be a node. It owns its strings, and has no document if there is no node. */
struct place {
    struct zarr_node node;
    unsigned first_kind, last_kind; /* the kinds of document to look for */
    struct zarr_document parsed;    /* by the thread that fetched it, unless it has no fields */
    bool is_named, is_numbered;     /* as in a `struct ome_member` */
    char *damage;                   /* why its metadata cannot be had; or NULL */
};

struct walk {
    struct catalog *catalog;
    struct place *places; /* a group's members come after it */
    size_t count, capacity, next;
    bool cannot_list;
    void *named_paths; /* a search tree of the places that attributes have led to */
};

bool zarr_is_at(const char *folder) {
    bool is_found = false;
    for (size_t kind = 0; !is_found && kind < COUNT_OF(zarr_document_names); kind++) {
        char path[PATH_MAX];
        is_found =
            snprintf(path, sizeof path, "%s/%s", folder, zarr_document_names[kind]) < PATH_MAX &&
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
    duct_status status = fetch_document(folder, node->name, zarr_document_names[kind],
                                        &node->metadata_key, &node->document, error);
    if (status || kind == NODE_V3)
        return status;
    status = fetch_document(folder, node->name, ".zattrs", NULL, &node->attributes, error);
    return status == DUCT_ERROR_NO_FILE ? DUCT_OK : status;
}

/* A server that may not be listed often refuses a name that it lacks. */
static bool is_absence(const struct walk *walk, const struct place *place, duct_status status) {
    return status == DUCT_ERROR_NO_FILE ||
           (status == DUCT_ERROR_PERMISSION && walk->cannot_list && !place->node.document.start);
}

static duct_status fetch_place(void *context, size_t index, duct_error *error) {
    const struct walk *walk = context;
    struct place *place = &walk->places[walk->next + index];
    duct_error failure = {.status = DUCT_ERROR_NO_FILE};
    duct_status status = place->node.document.start ? DUCT_OK : DUCT_ERROR_NO_FILE;
    for (unsigned kind = place->first_kind;
         is_absence(walk, place, status) && kind <= place->last_kind; kind++)
        status = fetch_kind(walk->catalog->folder, &place->node, kind, &failure);
    bool is_absent = is_absence(walk, place, status);
    if (is_absent && place->is_named)
        error_prefix(&failure, "a group's attributes name it");
    if (status == DUCT_ERROR_FORMAT || (is_absent && place->is_named))
        return (place->damage = strdup(failure.message))
                   ? DUCT_OK
                   : FAIL_MEMORY(error, walk->catalog->folder->path);
    if (status)
        return is_absent ? DUCT_OK : fail_with(error, &failure);
    struct json_span text = place->node.document;
    /* A failure is met again, and named, when the node is added. */
    if (text.end - text.start <= MOST_PARSED_AHEAD_BYTES &&
        zarr_document_read(text, &place->parsed, &failure)) {
        json_object_put(place->parsed.fields);
        place->parsed.fields = NULL;
    }
    return DUCT_OK;
}

static void free_place(struct place *place) {
    json_object_put(place->parsed.fields);
    free(place->damage);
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

/* Takes ownership of `name`. On a server, only the group's own version is asked for. */
static struct place place_in(const struct walk *walk, const struct zarr_node *group,
                             const char *name) {
    bool asks_all = !walk->catalog->folder->is_remote, is_v3 = group->kind == NODE_V3;
    return (struct place){.node.name = name,
                          .first_kind = asks_all || is_v3 ? NODE_V3 : NODE_V2_ARRAY,
                          .last_kind = asks_all || !is_v3 ? NODE_V2_GROUP : NODE_V3};
}

/* ---- Groups that cannot be listed ---- */

struct naming {
    struct walk *walk;
    const struct zarr_node *group;
};

static int compare_paths(const void *left, const void *right) {
    return strcmp(left, right);
}

static duct_status add_once(const struct naming *naming, const char *path, struct ome_member member,
                            duct_error *error) {
    struct walk *walk = naming->walk;
    struct catalog *catalog = walk->catalog;
    if (tfind(path, &walk->named_paths, compare_paths))
        return DUCT_OK;
    duct_status status = walk->count < LIMIT_TENSORS
                             ? zarr_check_path(path, catalog, error)
                             : FAIL(error, DUCT_ERROR_LIMIT,
                                    "it names more nodes than the limit of %d", LIMIT_TENSORS);
    if (status) {
        store_name_key(catalog->folder, naming->group->name, error);
        return status;
    }
    char *kept = strdup(path);
    if (!kept || !tsearch(kept, &walk->named_paths, compare_paths)) {
        free(kept);
        return FAIL_MEMORY(error, catalog->folder->path);
    }
    struct place place = place_in(walk, naming->group, strdup(path));
    place.is_named = member.is_named;
    place.is_numbered = member.is_numbered;
    return add_place(walk, &place, error);
}

/* Also adds the groups on the way, such as a plate's rows, which need not exist. */
static duct_status add_named(void *context, struct ome_member member, duct_error *error) {
    const struct naming *naming = context;
    const char *group = naming->group->name, *slash = strrchr(group, '/');
    if (member.is_beside && !*group)
        return DUCT_OK;
    struct bytes path = {0};
    bytes_add(&path, group,
              !member.is_beside ? strlen(group)
              : slash           ? (size_t)(slash - group)
                                : 0);
    duct_status status = DUCT_OK;
    for (const char *name = member.path; !status && *(name += strspn(name, "/"));) {
        size_t length = strcspn(name, "/");
        bool is_dot = length == 1 && *name == '.';
        if (!is_dot)
            bytes_print(&path, "%s%.*s", path.length ? "/" : "", (int)length, name);
        name += length;
        bool is_last = !name[strspn(name, "/")];
        if (!bytes_text(&path))
            status = FAIL_MEMORY(error, naming->walk->catalog->folder->path);
        else if (!is_dot)
            status = add_once(naming, path.data, is_last ? member : (struct ome_member){0}, error);
    }
    bytes_free(&path);
    return status;
}

static duct_status add_named_members(struct walk *walk, const struct zarr_node *group,
                                     duct_error *error) {
    struct json_span text = group->attributes;
    json_object *attributes = NULL;
    duct_status status = group->kind == NODE_V3
                             ? zarr_find_member(group->document, "attributes", &text, error)
                             : DUCT_OK;
    if (status || (status = zarr_parse_attributes(text, &attributes, error)))
        store_name_key(walk->catalog->folder, group->name, error);
    else
        status = ome_each_member(attributes, add_named, &(struct naming){walk, group}, error);
    json_object_put(attributes);
    return status;
}

static duct_status add_next_number(struct walk *walk, const struct zarr_node *image,
                                   duct_error *error) {
    char name[24];
    snprintf(name, sizeof name, "%lu", strtoul(store_last_name(image->name), NULL, 10) + 1);
    return add_named(&(struct naming){walk, image},
                     (struct ome_member){name, .is_beside = true, .is_numbered = true}, error);
}

static duct_status fail_not_consolidated(const struct store_folder *folder, duct_error *error) {
    return FAIL(error, DUCT_ERROR_FORMAT,
                "%s: the group has no consolidated metadata, though 'consolidated' is true",
                folder->path);
}

static duct_status add_without_listing(struct walk *walk, const struct zarr_node *root,
                                       duct_error *error) {
    const struct store_folder *folder = walk->catalog->folder;
    bool is_found = false;
    duct_status status =
        folder->consolidated == DUCT_OFF
            ? DUCT_OK
            : zarr_add_from_above(root->kind == NODE_V3, walk->catalog, &is_found, error);
    if (status || is_found)
        return status;
    if (folder->consolidated == DUCT_ON)
        return fail_not_consolidated(folder, error);
    walk->cannot_list = true;
    if ((status = add_named_members(walk, root, error)) || walk->count > 1)
        return status;
    return FAIL(error, DUCT_ERROR_UNSUPPORTED,
                folder->consolidated == DUCT_OFF
                    ? "%s: a web server cannot list the group's arrays, so 'consolidated' "
                      "cannot be false"
                    : "%s: the group has no consolidated metadata, and a web server cannot "
                      "list its arrays; open one of them, or consolidate it",
                folder->path);
}

/* ---- The walk ---- */

static duct_status list_group(const struct catalog *catalog, const char *name,
                              struct store_listing *names, duct_error *error) {
    struct store_folder *folder = catalog->folder;
    if (folder->names->list_inside) {
        duct_status status = folder->names->list_inside(folder, name, names, error);
        store_listing_sort(names);
        return status;
    }
    char *path = store_path_inside(folder->path, name);
    duct_status status =
        path ? store_list(catalog->remote, path, names, error) : FAIL_MEMORY(error, folder->path);
    free(path);
    return status;
}

static duct_status add_members(struct walk *walk, const struct zarr_node *group,
                               duct_error *error) {
    if (walk->cannot_list)
        return add_named_members(walk, group, error);
    const struct store_folder *folder = walk->catalog->folder;
    struct store_listing names = {0};
    duct_status status = list_group(walk->catalog, group->name, &names, error);
    if (status == DUCT_ERROR_UNSUPPORTED && !*group->name)
        status = add_without_listing(walk, group, error);
    else if (folder->consolidated == DUCT_ON)
        status = fail_not_consolidated(folder, error);
    for (size_t index = 0; !status && index < names.count; index++) {
        if (!may_be_node(names.names[index]) ||
            (index && !strcmp(names.names[index], names.names[index - 1])))
            continue;
        struct place place =
            place_in(walk, group, store_path_inside(group->name, names.names[index]));
        status = add_place(walk, &place, error);
    }
    store_listing_free(&names);
    return status;
}

static duct_status enter(struct walk *walk, const struct place *place, duct_error *error) {
    struct catalog *catalog = walk->catalog;
    const struct zarr_node *node = &place->node;
    duct_status status = zarr_check_path(node->name, catalog, error);
    if (status)
        return WITH_PREFIX(status, error, "%s", catalog->folder->path);
    if (place->damage)
        return zarr_add_damaged(node->name, place->damage, catalog, error);
    bool is_group = false, is_consolidated = false;
    if ((status = zarr_member_add(node, catalog, &is_group, error)) || !is_group)
        return status;
    if (place->is_numbered)
        status = add_next_number(walk, node, error);
    else if (!*node->name && node->kind == NODE_V3 && catalog->folder->is_remote &&
             catalog->folder->consolidated != DUCT_OFF)
        status =
            zarr_add_consolidated("zarr.json", node->document, catalog, &is_consolidated, error);
    return status || is_consolidated ? status : add_members(walk, node, error);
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
            if (place.node.document.start || place.damage)
                status = enter(&walk, &place, error);
        }
    }
    for (size_t index = walk.next; index < walk.count; index++)
        free_place(&walk.places[index]);
    free(walk.places);
    tdestroy(walk.named_paths, free);
    return status;
}

static duct_status try_consolidated(struct catalog *catalog, bool *is_found, duct_error *error) {
    if (catalog->folder->consolidated == DUCT_OFF)
        return FAIL(error, DUCT_ERROR_NO_FILE, "%s: not found", catalog->folder->path);
    struct json_span text;
    duct_status status = fetch_document(catalog->folder, "", ".zmetadata", NULL, &text, error);
    *is_found = !status;
    if (!status)
        status = zarr_add_consolidated(".zmetadata", text, catalog, is_found, error);
    free((char *)text.start);
    return status;
}

static duct_status try_kind(struct catalog *catalog, unsigned kind, bool *is_found,
                            duct_error *error) {
    struct place root = {.node.name = ""};
    duct_status status = fetch_kind(catalog->folder, &root.node, kind, error);
    root.node.name = status ? NULL : strdup("");
    *is_found = root.node.document.start != NULL;
    if (status) {
        free_place(&root);
        return status;
    }
    status = walk_from(&root, catalog, error);
    /* A save that is not atomic removes the root's metadata first, and then the members. */
    duct_status checked =
        catalog->folder->is_remote || status == DUCT_ERROR_MEMORY
            ? DUCT_OK
            : store_check_document(catalog->folder, zarr_document_names[kind], error);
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

duct_status zarr_read(struct catalog *catalog, bool *is_found, duct_error *error) {
    catalog->format = zarr_writer.name;
    duct_status status = find_root(catalog, is_found, error);
    return status ? status : finish(catalog, error);
}

duct_status zarr_open(const char *path, struct catalog *catalog, bool *is_found,
                      duct_error *error) {
    *is_found = false;
    duct_status status = store_open_folder(catalog->remote, path, &catalog->folder, error);
    if (!status)
        status = zarr_read(catalog, is_found, error);
    *is_found |=
        status != DUCT_ERROR_NO_FILE && (status != DUCT_ERROR_PERMISSION || !store_is_url(path));
    if (status)
        format_close(catalog);
    return status;
}
