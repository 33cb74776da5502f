#include "format/index.h"

#include "base/array.h"
#include "base/bytes.h"
#include "base/error.h"
#include "base/limits.h"
#include "format/detect.h"
#include "format/json_members.h"

#include <inttypes.h>
#include <stdio.h>

struct placement {
    const char *tensor, *file;
};

struct index {
    const char *path;
    struct json_reader reader;
    bool has_map, has_own_metadata;
    struct placement *placements;
    size_t count, capacity;
    struct arena arena;
    struct store_listing files;
};

struct file_name index_name(const char *whole) {
    struct file_name name;
    snprintf(name.text, sizeof name.text, "%s" INDEX_ENDING, whole);
    return name;
}

struct file_name index_whole(const char *name) {
    size_t length = strlen(name), ending = strlen(INDEX_ENDING);
    if (length > ending && strcmp(name + length - ending, INDEX_ENDING) == 0)
        length -= ending;
    struct file_name whole;
    snprintf(whole.text, sizeof whole.text, "%.*s", (int)length, name);
    return whole;
}

static duct_status add_placement(struct index *index, struct json_text tensor,
                                 struct json_text file, duct_error *error) {
    struct placement placement = {arena_copy_text(&index->arena, tensor.bytes, tensor.length),
                                  arena_copy_text(&index->arena, file.bytes, file.length)};
    if (!placement.tensor || !placement.file ||
        !array_reserve(&index->placements, &index->capacity, index->count + 1, sizeof placement))
        return fail_memory(error);
    if (!file.length || store_name_leaves_folder(placement.file))
        return FAIL(error, DUCT_ERROR_FORMAT,
                    "tensor '%s' is placed in '%s', which is not a file in the index's folder",
                    placement.tensor, placement.file);
    index->placements[index->count++] = placement;
    return DUCT_OK;
}

static duct_status visit_placement(void *context, const struct json_member *member,
                                   duct_error *error) {
    struct index *index = context;
    duct_status status = json_check_name(member->key, error);
    if (status)
        return status;
    if (*member->value.start != '"')
        return FAIL(error, DUCT_ERROR_FORMAT, "the file of tensor '%.*s' must be a string",
                    (int)member->key.length, member->key.bytes);
    struct json_text file;
    status = json_parse_text(&index->reader, member->value, &file, error);
    if (!status)
        status = json_check_name(file, error);
    if (!status)
        status = add_placement(index, member->key, file, error);
    json_object_put(file.owner);
    return status;
}

/* Notes any metadata other than the totals that the libraries write by themselves. */
static duct_status visit_metadata(void *index, const struct json_member *member,
                                  duct_error *error) {
    (void)error;
    ((struct index *)index)->has_own_metadata |=
        !json_text_is(member->key, "total_size") && !json_text_is(member->key, "total_parameters");
    return DUCT_OK;
}

static duct_status visit_section(void *context, const struct json_member *member,
                                 duct_error *error) {
    struct index *index = context;
    if (json_text_is(member->key, "metadata") && *member->value.start == '{')
        json_each_member(&index->reader, member->value, LIMIT_TENSORS, "keys", visit_metadata,
                         index, NULL);
    if (!json_text_is(member->key, "weight_map"))
        return DUCT_OK;
    if (index->has_map)
        return FAIL(error, DUCT_ERROR_FORMAT, "\"weight_map\" appears twice");
    index->has_map = true;
    return json_each_member(&index->reader, member->value, LIMIT_TENSORS, "tensors",
                            visit_placement, index, error);
}

static duct_status parse_index(struct index *index, const char *text, size_t length,
                               duct_error *error) {
    struct json_span whole = {format_text_start(text, length), text + length};
    duct_status status =
        json_reader_begin(&index->reader, whole, (uint64_t)(whole.start - text), error);
    if (!status)
        status = json_each_member(&index->reader, whole, LIMIT_TENSORS, "keys", visit_section,
                                  index, error);
    json_reader_end(&index->reader);
    if (!status && !index->has_map && strstr(text, "\"zarr_format\""))
        status =
            FAIL(error, DUCT_ERROR_FORMAT, "this is Zarr metadata; open the folder that holds it");
    if (!status && !index->has_map)
        status =
            FAIL(error, DUCT_ERROR_FORMAT,
                 "this is JSON without a \"weight_map\", so not an index; it starts with %.60s",
                 whole.start);
    if (!status && !index->count)
        status = FAIL(error, DUCT_ERROR_FORMAT, "the index's \"weight_map\" is empty");
    return WITH_PREFIX(status, error, "%s", index->path);
}

static int compare_files(const void *left, const void *right) {
    return strcmp(((const struct placement *)left)->file, ((const struct placement *)right)->file);
}

static int compare_tensors(const void *left, const void *right) {
    return strcmp(((const struct placement *)left)->tensor,
                  ((const struct placement *)right)->tensor);
}

/* Leaves the placements sorted by tensor. */
static duct_status list_files(struct index *index, duct_error *error) {
    struct placement *placements = index->placements;
    qsort(placements, index->count, sizeof *placements, compare_files);
    for (size_t at = 0; at < index->count; at++)
        if ((!at || compare_files(&placements[at - 1], &placements[at])) &&
            !store_listing_add(&index->files, placements[at].file))
            return FAIL_MEMORY(error, index->path);
    qsort(placements, index->count, sizeof *placements, compare_tensors);
    for (size_t at = 1; at < index->count; at++)
        if (!compare_tensors(&placements[at - 1], &placements[at]) &&
            compare_files(&placements[at - 1], &placements[at]))
            return FAIL(error, DUCT_ERROR_FORMAT, "%s: tensor '%s' is placed in both %s and %s",
                        index->path, placements[at].tensor, placements[at - 1].file,
                        placements[at].file);
    return DUCT_OK;
}

static bool is_placed_elsewhere(const struct index *index, const duct_tensor *tensor) {
    const struct placement *placement =
        bsearch(&(struct placement){.tensor = tensor->name}, index->placements, index->count,
                sizeof *placement, compare_tensors);
    const char *slash = strrchr(index->path, '/');
    size_t folder_length = slash ? (size_t)(slash - index->path) + 1 : 0;
    return placement && strcmp(tensor->file + folder_length, placement->file) != 0;
}

/* If several shards hold a name, keeps the tensor in the shard that the index names. */
static bool drop_superseded(const struct index *index, struct catalog *catalog) {
    bool *dropped = calloc(catalog->count, sizeof *dropped);
    if (!dropped)
        return false;
    for (size_t at = 1; at < catalog->count; at++) {
        const struct catalog_tensor *const *pair = &catalog->by_name[at - 1];
        for (int side = 0; side < 2 && !strcmp(pair[0]->info.name, pair[1]->info.name); side++)
            dropped[pair[side] - catalog->tensors] = is_placed_elsewhere(index, &pair[side]->info);
    }
    size_t kept = 0;
    for (size_t at = 0; at < catalog->count; at++)
        if (!dropped[at])
            catalog->tensors[kept++] = catalog->tensors[at];
    catalog->count = kept;
    free(dropped);
    return catalog_index(catalog);
}

/* Some published indexes name tensors that were removed from their shards. */
static bool omit_absent(const struct placement *placement, struct catalog *catalog) {
    struct bytes why = {0};
    bytes_print(&why, "the index places it in %s, which does not hold it", placement->file);
    duct_node node = {
        .name = arena_copy_text(&catalog->arena, placement->tensor, strlen(placement->tensor)),
        .problem =
            bytes_text(&why) ? arena_copy_text(&catalog->arena, why.data, why.length) : NULL};
    bytes_free(&why);
    return node.name && node.problem && catalog_add_node(catalog, &node);
}

/* Skips the tensors that a shard has already omitted, with its own reason. */
static bool omit_all_absent(const struct index *index, struct catalog *catalog) {
    struct store_listing omitted = {0};
    bool has_memory = true;
    for (size_t at = 0; has_memory && at < catalog->node_count; at++)
        has_memory = store_listing_add(&omitted, catalog->nodes[at].name);
    store_listing_sort(&omitted);
    for (size_t at = 0; has_memory && at < index->count; at++) {
        const struct placement *placement = &index->placements[at];
        if ((!at || compare_tensors(placement - 1, placement)) &&
            !catalog_find(catalog, placement->tensor) &&
            !store_listing_has(&omitted, placement->tensor))
            has_memory = omit_absent(placement, catalog);
    }
    store_listing_free(&omitted);
    return has_memory;
}

static duct_status reconcile(const struct index *index, struct catalog *catalog,
                             duct_error *error) {
    if (catalog_find_duplicates(catalog) && !drop_superseded(index, catalog))
        return FAIL_MEMORY(error, index->path);
    const struct catalog_tensor *const *pair = catalog_find_duplicates(catalog);
    if (pair)
        return FAIL(error, DUCT_ERROR_FORMAT,
                    "%s: tensor '%s' is in both %s and %s, and the index does not say which counts",
                    index->path, pair[0]->info.name, pair[0]->info.file, pair[1]->info.file);
    return omit_all_absent(index, catalog) ? DUCT_OK : FAIL_MEMORY(error, index->path);
}

static duct_status load_index(struct store_object *object, struct index *index, duct_error *error) {
    *index = (struct index){.path = object->path};
    if (object->size > LIMIT_HEADER_BYTES)
        return FAIL(error, DUCT_ERROR_LIMIT,
                    "%s: an index of %" PRIu64 " bytes is over the limit of %d", object->path,
                    object->size, LIMIT_HEADER_BYTES);
    char *text = NULL;
    duct_status status = store_read_text(object, 0, object->size, &text, error);
    if (!status)
        status = parse_index(index, text, object->size, error);
    free(text);
    return status ? status : list_files(index, error);
}

static void free_placements(struct index *index) {
    free(index->placements);
    arena_free(&index->arena);
}

static duct_status read_index(struct store_object *object, struct catalog *catalog,
                              duct_error *error) {
    struct index index;
    duct_status status = load_index(object, &index, error);
    if (!status) {
        status = format_open_shards(index.path, &index.files, catalog, error);
        /* A save removes the index before its shards, and a later save may reuse the shards'
         * names. */
        if (format_is_replaced(object))
            status = format_fail_replaced(index.path, error);
    }
    if (!status)
        status = reconcile(&index, catalog, error);
    if (!status && index.has_own_metadata)
        catalog->not_carried = "metadata of its own in its index";
    free_placements(&index);
    store_listing_free(&index.files);
    return status;
}

duct_status index_list_files(struct remote *remote, const char *path, struct store_listing *files,
                             duct_error *error) {
    struct index index = {0};
    struct store_object *object = NULL;
    duct_status status = store_open(remote, path, &object, error);
    if (!status)
        status = load_index(object, &index, error);
    store_close(object);
    free_placements(&index);
    *files = index.files;
    return status;
}

static bool recognises_index(const struct file_head *head) {
    const char *start = format_text_start(head->bytes, head->length);
    return start < head->bytes + head->length && *start == '{' &&
           !memchr(head->bytes, '\0', head->length);
}

const struct format index_format = {"index", recognises_index, read_index};
