#include "format/zarr/consolidated.h"

#include "base/array.h"
#include "base/error.h"
#include "base/limits.h"
#include "base/utf8.h"
#include "format/zarr/document.h"

struct member {
    char *key;
    struct json_span value;
};

struct members {
    struct member *all;
    size_t count, capacity;
    struct arena arena;
};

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

static duct_status collect(void *context, const struct json_member *member, duct_error *error) {
    struct members *members = context;
    duct_status status = json_check_name(member->key, error);
    if (status)
        return status;
    struct member kept = {arena_copy_text(&members->arena, member->key.bytes, member->key.length),
                          member->value};
    if (!kept.key ||
        !array_reserve(&members->all, &members->capacity, members->count + 1, sizeof kept))
        return fail_memory(error);
    members->all[members->count++] = kept;
    return DUCT_OK;
}

static duct_status add(const struct zarr_node *node, struct catalog *catalog, duct_error *error) {
    duct_status status = zarr_check_path(node->name, catalog, error);
    if (status)
        store_name_key(catalog->folder, node->metadata_key, error);
    return status ? status : zarr_node_add(node, catalog, &(bool){false}, error);
}

duct_status zarr_add_consolidated_v3(struct json_span nodes, struct catalog *catalog,
                                     duct_error *error) {
    struct members members = {0};
    duct_status status = zarr_each_member(nodes, collect, &members, error);
    if (status)
        store_name_key(catalog->folder, "zarr.json", error);
    for (size_t index = 0; !status && index < members.count; index++) {
        const struct member *member = &members.all[index];
        if (*member->key)
            status = add(
                &(struct zarr_node){
                    member->key, "zarr.json", NODE_V3, member->value, {0}, true, NULL},
                catalog, error);
    }
    free(members.all);
    arena_free(&members.arena);
    return status;
}

static int compare_keys(const void *left, const void *right) {
    return strcmp(((const struct member *)left)->key, ((const struct member *)right)->key);
}

/* The three file names are equally long. */
static duct_status add_v2(const struct members *members, const struct member *member,
                          struct catalog *catalog, duct_error *error) {
    char *name = strdup(member->key);
    if (!name)
        return FAIL_MEMORY(error, catalog->folder->path);
    char *slash = strrchr(name, '/'), *file = slash ? slash + 1 : name;
    bool is_array = strcmp(file, ".zarray") == 0;
    duct_status status = DUCT_OK;
    if ((is_array || strcmp(file, ".zgroup") == 0) &&
        (member == members->all || compare_keys(member, member - 1))) {
        memcpy(file, ".zattrs", sizeof ".zattrs");
        const struct member *attributes = bsearch(&(struct member){.key = name}, members->all,
                                                  members->count, sizeof *member, compare_keys);
        *(slash ? slash : name) = '\0';
        status = add(&(struct zarr_node){name, ".zmetadata",
                                         is_array ? NODE_V2_ARRAY : NODE_V2_GROUP, member->value,
                                         attributes ? attributes->value : (struct json_span){0},
                                         true, NULL},
                     catalog, error);
    }
    free(name);
    return status;
}

duct_status zarr_add_consolidated_v2(struct json_span text, struct catalog *catalog,
                                     duct_error *error) {
    struct members members = {0};
    struct json_span nodes, version;
    duct_status status = zarr_find_member(text, "zarr_consolidated_format", &version, error);
    if (!status && version.start && (*version.start != '1' || version.end != version.start + 1))
        status = FAIL(error, DUCT_ERROR_UNSUPPORTED, "its zarr_consolidated_format is not 1");
    if (!status)
        status = zarr_find_member(text, "metadata", &nodes, error);
    if (!status)
        status = nodes.start ? zarr_each_member(nodes, collect, &members, error)
                             : FAIL(error, DUCT_ERROR_FORMAT, "it has no \"metadata\"");
    /* Some writers start each key with a slash. */
    for (size_t index = 0; index < members.count; index++)
        members.all[index].key += *members.all[index].key == '/';
    if (status)
        store_name_key(catalog->folder, ".zmetadata", error);
    else if (members.count)
        qsort(members.all, members.count, sizeof *members.all, compare_keys);
    for (size_t index = 0; !status && index < members.count; index++)
        status = add_v2(&members, &members.all[index], catalog, error);
    free(members.all);
    arena_free(&members.arena);
    return status;
}
