#include "save/members.h"

#include "base/error.h"
#include "base/limits.h"
#include "base/thread.h"
#include "base/utf8.h"
#include "format/zarr/document.h"
#include "format/zarr/inventory.h"
#include "store/path.h"

#include <string.h>

enum { WRITING_THREADS = 16 };

static int compare_paths(const void *left, const void *right) {
    return strcmp(((const struct zarr_group *)left)->path,
                  ((const struct zarr_group *)right)->path);
}

static const struct zarr_group *find_node(const struct save *save, const char *path) {
    const struct zarr_tree *tree = &save->tree;
    return tree->given_count ? bsearch(&(struct zarr_group){.path = path}, tree->given,
                                       tree->given_count, sizeof *tree->given, compare_paths)
                             : NULL;
}

bool members_have(const struct save *save, const char *path) {
    return find_node(save, path);
}

/* NULL when out of memory. */
static const char *attributes_of(struct save *save, const struct zarr_document *document) {
    struct json_span text = document->attributes;
    return text.start ? arena_copy_text(&save->arena, text.start, (size_t)(text.end - text.start))
                      : "{}";
}

static duct_status take_document(struct save *save, const duct_member *member, const char *path,
                                 duct_error *error) {
    const char *text = member->data;
    struct zarr_document document;
    duct_status status =
        zarr_document_read((struct json_span){text, text + member->nbytes}, &document, error);
    json_object *type = zarr_field(document.fields, "node_type");
    bool is_array = zarr_text_is(type, "array");
    if (!status && !is_array && !zarr_text_is(type, "group"))
        status = FAIL(error, DUCT_ERROR_ARGUMENT, "its node_type must be array or group");
    json_object_put(document.fields);
    if (status)
        return status == DUCT_ERROR_FORMAT ? FAIL(error, DUCT_ERROR_ARGUMENT, "it is not JSON")
                                           : status;
    struct zarr_group *node = &save->tree.given[save->tree.given_count++];
    *node = (struct zarr_group){.path = path, .document = is_array ? text : NULL};
    return is_array || (node->attributes = attributes_of(save, &document)) ? DUCT_OK
                                                                           : fail_memory(error);
}

/* NULL when out of memory. */
static const char *node_of(struct save *save, const char *key) {
    const char *slash = strrchr(key, '/');
    return arena_copy_text(&save->arena, key, slash ? (size_t)(slash - key) : 0);
}

static duct_status take_member(struct save *save, const duct_member *given, duct_error *error) {
    size_t length = strlen(given->key);
    duct_member member = {
        arena_copy_text(&save->arena, given->key, length),
        arena_copy_text(&save->arena, given->nbytes ? given->data : "", given->nbytes),
        given->nbytes};
    const char *path = node_of(save, given->key), *name = store_last_name(given->key);
    if (!member.key || !member.data || !path)
        return fail_memory(error);
    if (utf8_valid_length(member.key, length) < length || !zarr_keeps_path(path))
        return FAIL(error, DUCT_ERROR_ARGUMENT, "not every reader takes its name; rename it");
    if (strcmp(name, "zarr.json") == 0)
        return take_document(save, &member, path, error);
    save->members[save->member_count++] = member;
    return DUCT_OK;
}

static duct_status check_chunk(struct save *save, const char *key, duct_error *error) {
    const char *path = node_of(save, key), *name = store_last_name(key);
    const struct zarr_group *node = path ? find_node(save, path) : NULL;
    return !path ? fail_memory(error)
           : node && node->document && *name == 'c' && zarr_is_chunk_name(name)
               ? DUCT_OK
               : FAIL(error, DUCT_ERROR_ARGUMENT,
                      "member '%s' is no zarr.json, and no chunk of an array among the members",
                      key);
}

duct_status members_take(struct save *save, duct_error *error) {
    const duct_member *given = save->options.members;
    size_t count = given ? save->options.member_count : 0;
    struct zarr_tree *tree = &save->tree;
    if (!count)
        return DUCT_OK;
    if (!(save->members = arena_allocate(&save->arena, count * sizeof *save->members)) ||
        !(tree->given = arena_allocate(&save->arena, count * sizeof *tree->given)))
        return fail_memory(error);
    duct_status status = DUCT_OK;
    for (size_t index = 0; index < count; index++) {
        if (!given[index].key || (given[index].nbytes && !given[index].data))
            return FAIL(error, DUCT_ERROR_ARGUMENT, "member %zu has no key or no data", index);
        if ((status = take_member(save, &given[index], error)))
            return WITH_PREFIX(status, error, "member '%.400s'", given[index].key);
    }
    qsort(tree->given, tree->given_count, sizeof *tree->given, compare_paths);
    for (size_t index = 1; index < tree->given_count; index++)
        if (!compare_paths(&tree->given[index - 1], &tree->given[index]))
            return FAIL(error, DUCT_ERROR_ARGUMENT, "member '%s/zarr.json' appears twice",
                        tree->given[index].path);
    for (size_t index = 0; !status && index < save->member_count; index++)
        status = check_chunk(save, save->members[index].key, error);
    return status;
}

/* Leaves the tensor's own if the member has none. */
static duct_status take_chunks(struct save *save, json_object *fields, duct_tensor *info,
                               duct_error *error) {
    json_object *grid = zarr_field(fields, "chunk_grid");
    if (!grid)
        return DUCT_OK;
    json_object *given = zarr_field(zarr_field(grid, "configuration"), "chunk_shape");
    uint64_t *lengths = arena_allocate(&save->arena, info->rank * sizeof *lengths);
    if (!lengths)
        return fail_memory(error);
    bool is_valid = json_object_is_type(given, json_type_array) &&
                    json_object_array_length(given) == info->rank;
    for (uint32_t axis = 0; is_valid && axis < info->rank; axis++) {
        json_object *length = json_object_array_get_idx(given, axis);
        is_valid = json_object_is_type(length, json_type_int) && json_object_get_int64(length) > 0;
        lengths[axis] = (uint64_t)json_object_get_int64(length);
    }
    if (!is_valid)
        return FAIL(error, DUCT_ERROR_ARGUMENT,
                    "member '%s/zarr.json' must give each axis of that tensor a positive chunk "
                    "length",
                    info->name);
    info->chunk_shape = lengths;
    return DUCT_OK;
}

static duct_status describe(struct save *save, const char *text, duct_tensor *info,
                            duct_error *error) {
    struct zarr_document document;
    duct_status status =
        zarr_document_read((struct json_span){text, text + strlen(text)}, &document, error);
    json_object *given = zarr_field(document.fields, "dimension_names");
    if (!status && (!json_object_is_type(given, json_type_array) ||
                    json_object_array_length(given) != info->rank))
        status = FAIL(error, DUCT_ERROR_ARGUMENT,
                      "member '%s/zarr.json' must name each dimension of that tensor", info->name);
    const char **names = (const char **)arena_allocate(&save->arena, info->rank * sizeof *names);
    bool has_memory = names && (info->attributes = attributes_of(save, &document));
    for (uint32_t axis = 0; !status && has_memory && axis < info->rank; axis++) {
        const char *name = zarr_text(json_object_array_get_idx(given, axis));
        names[axis] = name ? arena_copy_text(&save->arena, name, strlen(name)) : NULL;
        has_memory = names[axis] || !name;
    }
    if (!status)
        status = take_chunks(save, document.fields, info, error);
    json_object_put(document.fields);
    info->dimension_names = names;
    return status || has_memory ? status : fail_memory(error);
}

duct_status members_describe_tensors(struct save *save, duct_error *error) {
    struct zarr_tree *tree = &save->tree;
    duct_status status = DUCT_OK;
    size_t kept = 0;
    for (size_t index = 0; !status && index < tree->given_count; index++) {
        const struct zarr_group *node = &tree->given[index];
        const struct catalog_tensor *tensor = catalog_find(save->source, node->path);
        if (tensor && node->document)
            status = describe(save, node->document,
                              &save->tensors[tensor - save->source->tensors].info, error);
        else
            tree->given[kept++] = *node;
    }
    tree->given_count = kept;
    for (size_t index = 0; !status && index < save->member_count; index++)
        status = check_chunk(save, save->members[index].key, error);
    return status;
}

struct writing {
    const struct save *save;
    member_writer *write;
};

static duct_status write_chunk(void *context, size_t index, duct_error *error) {
    const struct writing *writing = context;
    const duct_member *member = &writing->save->members[index];
    struct bytes contents = {.data = (char *)member->data, .length = member->nbytes};
    return writing->write(writing->save, member->key, &contents, error);
}

duct_status members_write(struct save *save, member_writer *write, duct_error *error) {
    return thread_for_each(save->member_count, WRITING_THREADS, write_chunk,
                           &(struct writing){save, write}, error);
}
