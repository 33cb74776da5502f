#include "format/zarr/consolidated.h"

#include "base/array.h"
#include "base/error.h"
#include "base/limits.h"
#include "format/foreign.h"
#include "format/format.h"
#include "format/zarr/document.h"
#include "format/zarr/member.h"
#include "store/url.h"

#define PARENT "../"

struct member {
    char *key;
    struct json_span value;
};

struct members {
    const char *document_key;
    struct bytes prefix; /* the folder's path from the document's group, and a slash; or empty */
    struct member *all;
    size_t count, capacity;
    struct arena arena;
};

/* The last `levels` names of a folder's URL. It has no text if the URL has fewer. */
static struct url_part last_names(const char *url, size_t levels) {
    struct url_part path = url_split(url).path;
    const char *end = path.text + path.length;
    while (end > path.text && end[-1] == '/')
        end--;
    const char *start = end;
    while (start && levels--)
        start = memrchr(path.text, '/', (size_t)(start - path.text));
    return start ? (struct url_part){start + 1, (int)(end - start) - 1} : (struct url_part){0};
}

static bool find_prefix(struct members *members, const struct store_folder *folder) {
    size_t levels =
        (size_t)(store_last_name(members->document_key) - members->document_key) / strlen(PARENT);
    if (levels) {
        struct url_part names = last_names(folder->path, levels);
        url_decode(&members->prefix, names.text, (size_t)names.length);
        bytes_add_text(&members->prefix, "/");
    }
    return bytes_text(&members->prefix);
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

/* Takes the node's name as the document has it. */
static duct_status add(const struct members *members, struct zarr_node node,
                       struct catalog *catalog, bool *is_found, duct_error *error) {
    const struct bytes *prefix = &members->prefix;
    if (prefix->length && strlen(node.name) + 1 == prefix->length)
        *is_found |= !strncmp(node.name, prefix->data, prefix->length - 1);
    if (strncmp(node.name, prefix->data, prefix->length) != 0)
        return DUCT_OK;
    *is_found = true;
    node.name += prefix->length;
    node.metadata_key = members->document_key;
    node.is_consolidated = true;
    if (!*node.name && (prefix->length || node.kind == NODE_V3))
        return DUCT_OK;
    duct_status status = zarr_check_path(node.name, catalog, error);
    if (status)
        store_name_key(catalog->folder, node.metadata_key, error);
    return status ? status : zarr_member_add(&node, catalog, &(bool){false}, error);
}

static int compare_keys(const void *left, const void *right) {
    return strcmp(((const struct member *)left)->key, ((const struct member *)right)->key);
}

/* The three file names are equally long. */
static duct_status add_v2(const struct members *members, const struct member *member,
                          struct catalog *catalog, bool *is_found, duct_error *error) {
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
        struct zarr_node node = {.name = name,
                                 .kind = is_array ? NODE_V2_ARRAY : NODE_V2_GROUP,
                                 .document = member->value,
                                 .attributes =
                                     attributes ? attributes->value : (struct json_span){0}};
        status = add(members, node, catalog, is_found, error);
    }
    free(name);
    return status;
}

static duct_status list_v2(struct json_span text, struct members *members, duct_error *error) {
    struct json_span nodes, version;
    duct_status status = zarr_find_member(text, "zarr_consolidated_format", &version, error);
    if (!status && version.start && (*version.start != '1' || version.end != version.start + 1))
        status = FAIL(error, DUCT_ERROR_UNSUPPORTED, "its zarr_consolidated_format is not 1");
    if (!status)
        status = zarr_find_member(text, "metadata", &nodes, error);
    if (!status)
        status = nodes.start ? zarr_each_member(nodes, collect, members, error)
                             : FAIL(error, DUCT_ERROR_FORMAT, "it has no \"metadata\"");
    /* Some writers start each key with a slash. */
    for (size_t index = 0; index < members->count; index++)
        members->all[index].key += *members->all[index].key == '/';
    if (!status && members->count)
        qsort(members->all, members->count, sizeof *members->all, compare_keys);
    return status;
}

static duct_status list_v3(struct json_span text, struct members *members, bool *is_listed,
                           duct_error *error) {
    duct_status status = zarr_find_member(text, "consolidated_metadata", &text, error);
    if (!status && text.start)
        status = zarr_find_member(text, "metadata", &text, error);
    *is_listed = text.start;
    return status || !text.start ? status : zarr_each_member(text, collect, members, error);
}

duct_status zarr_add_consolidated(const char *key, struct json_span text, struct catalog *catalog,
                                  bool *is_found, duct_error *error) {
    /* Taken for Zarr, such a folder would seem to have no chunks. */
    struct json_span record_size = {0};
    if (memmem(text.start, (size_t)(text.end - text.start), "record_size", strlen("record_size")) &&
        !zarr_find_member(text, "record_size", &record_size, NULL) && record_size.start) {
        *is_found = true;
        return FAIL(error, DUCT_ERROR_FORMAT, "%s: " PARQUET_REFERENCES, catalog->folder->path);
    }
    struct members members = {.document_key = key};
    bool is_v3 = !strcmp(store_last_name(key), "zarr.json"), is_listed = true;
    duct_status status = !find_prefix(&members, catalog->folder) ? fail_memory(error)
                         : is_v3 ? list_v3(text, &members, &is_listed, error)
                                 : list_v2(text, &members, error);
    if (status)
        store_name_key(catalog->folder, key, error);
    *is_found = is_listed && !members.prefix.length;
    for (size_t index = 0; !status && index < members.count; index++) {
        const struct member *member = &members.all[index];
        struct zarr_node node = {.name = member->key, .kind = NODE_V3, .document = member->value};
        status = is_v3 ? add(&members, node, catalog, is_found, error)
                       : add_v2(&members, member, catalog, is_found, error);
    }
    free(members.all);
    bytes_free(&members.prefix);
    arena_free(&members.arena);
    return status;
}

/* Outside the store a server may refuse the request, or answer it with a web page. Then `text` is
 * NULL, as it is for a missing file. */
static duct_status fetch_above(struct store_folder *folder, size_t levels, const char *file,
                               struct bytes *key, struct json_span *text, duct_error *error) {
    key->length = 0;
    while (levels--)
        bytes_add_text(key, PARENT);
    bytes_add_text(key, file);
    char *bytes = NULL;
    size_t length = 0;
    duct_status status = bytes_text(key) ? store_fetch_text(folder, key->data, LIMIT_HEADER_BYTES,
                                                            &bytes, &length, error)
                                         : FAIL_MEMORY(error, folder->path);
    bool is_json = bytes && *format_text_start(bytes, length) == '{';
    *text = is_json ? (struct json_span){bytes, bytes + length} : (struct json_span){0};
    if (!is_json)
        free(bytes);
    return status == DUCT_ERROR_NO_FILE || status == DUCT_ERROR_PERMISSION ? DUCT_OK : status;
}

/* A name that ends in ".zarr" marks the store's root. Without one, the search goes on for as long
 * as the folders are groups. */
duct_status zarr_add_from_above(bool is_v3, struct catalog *catalog, bool *is_found,
                                duct_error *error) {
    struct store_folder *folder = catalog->folder;
    const char *root_end = strcasestr(url_split(folder->path).path.text, ".zarr");
    struct bytes key = {0};
    duct_status status = DUCT_OK;
    bool is_in_store = true;
    *is_found = false;
    for (size_t levels = 1; !status && !*is_found && is_in_store; levels++) {
        const char *names = last_names(folder->path, levels).text;
        if (!names || (root_end && names <= root_end))
            break;
        struct json_span text;
        status =
            fetch_above(folder, levels, is_v3 ? "zarr.json" : ".zmetadata", &key, &text, error);
        if (text.start)
            status = zarr_add_consolidated(key.data, text, catalog, is_found, error);
        else if (!status && !is_v3 && !root_end)
            status = fetch_above(folder, levels, ".zgroup", &key, &text, error);
        is_in_store = text.start || root_end;
        free((char *)text.start);
    }
    bytes_free(&key);
    return status;
}
