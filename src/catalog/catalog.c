#include "catalog/catalog.h"

#include "base/arithmetic.h"
#include "base/array.h"
#include "base/error.h"
#include "transform/crc_check.h"

bool catalog_add(struct catalog *catalog, const struct catalog_tensor *tensor) {
    if (!array_reserve(&catalog->tensors, &catalog->capacity, catalog->count + 1, sizeof *tensor))
        return false;
    catalog->tensors[catalog->count++] = *tensor;
    return true;
}

bool catalog_add_object(struct catalog *catalog, struct store_object *object) {
    if (!array_reserve(&catalog->objects, &catalog->object_capacity, catalog->object_count + 1,
                       sizeof(struct store_object *)))
        return false;
    catalog->objects[catalog->object_count++] = object;
    return true;
}

bool catalog_add_extent(struct catalog *catalog, const struct catalog_extent *extent) {
    if (!array_reserve(&catalog->extents, &catalog->extent_capacity, catalog->extent_count + 1,
                       sizeof *extent))
        return false;
    catalog->extents[catalog->extent_count++] = *extent;
    return true;
}

bool catalog_add_node(struct catalog *catalog, const duct_node *node) {
    if (!array_reserve(&catalog->nodes, &catalog->node_capacity, catalog->node_count + 1,
                       sizeof *node))
        return false;
    catalog->nodes[catalog->node_count++] = *node;
    return true;
}

bool catalog_add_document(struct catalog *catalog, const duct_document *document) {
    if (!array_reserve(&catalog->documents, &catalog->document_capacity,
                       catalog->document_count + 1, sizeof *document))
        return false;
    catalog->documents[catalog->document_count++] = *document;
    return true;
}

bool catalog_add_sharding(struct catalog *catalog, struct sharding *sharding) {
    if (!array_reserve(&catalog->shardings, &catalog->sharding_capacity,
                       catalog->sharding_count + 1, sizeof(struct sharding *)))
        return false;
    catalog->shardings[catalog->sharding_count++] = sharding;
    return true;
}

/* Both are JSON objects, so one's closing brace and the other's opening one give way to a comma. */
static bool join_versions(struct bytes *all, const struct bytes *more) {
    if (more->length <= strlen("{}"))
        return true;
    bool is_first = all->length <= strlen("{}");
    all->length = is_first ? 0 : all->length - 1;
    bytes_add_text(all, is_first ? "{" : ",");
    bytes_add_text(all, more->data + 1);
    return bytes_text(all);
}

bool catalog_adopt(struct catalog *catalog, struct catalog *shard) {
    if (!join_versions(&catalog->module_versions, &shard->module_versions) ||
        !array_reserve(&catalog->tensors, &catalog->capacity, catalog->count + shard->count,
                       sizeof *catalog->tensors) ||
        !array_reserve(&catalog->extents, &catalog->extent_capacity,
                       catalog->extent_count + shard->extent_count, sizeof *catalog->extents) ||
        !array_reserve(&catalog->shardings, &catalog->sharding_capacity,
                       catalog->sharding_count + shard->sharding_count,
                       sizeof(struct sharding *)) ||
        !array_reserve(&catalog->nodes, &catalog->node_capacity,
                       catalog->node_count + shard->node_count, sizeof *catalog->nodes) ||
        !array_reserve(&catalog->objects, &catalog->object_capacity,
                       catalog->object_count + shard->object_count, sizeof(struct store_object *)))
        return false;
    for (size_t index = 0; index < shard->count; index++)
        catalog->tensors[catalog->count++] = shard->tensors[index];
    for (size_t index = 0; index < shard->object_count; index++)
        catalog->objects[catalog->object_count++] = shard->objects[index];
    for (size_t index = 0; index < shard->extent_count; index++)
        catalog->extents[catalog->extent_count++] = shard->extents[index];
    for (size_t index = 0; index < shard->node_count; index++)
        catalog->nodes[catalog->node_count++] = shard->nodes[index];
    for (size_t index = 0; index < shard->sharding_count; index++)
        catalog->shardings[catalog->sharding_count++] = shard->shardings[index];
    if (!catalog->not_carried)
        catalog->not_carried = shard->not_carried;
    arena_adopt(&catalog->arena, &shard->arena);
    shard->extent_count = 0;
    catalog_free(shard);
    return true;
}

static int compare_offsets(const void *left, const void *right) {
    const struct catalog_tensor *first = left, *second = right;
    int order = compare_numbers(first->info.offset, second->info.offset);
    return order ? order : compare_numbers(first->position, second->position);
}

void catalog_sort_by_offset(struct catalog *catalog) {
    for (size_t index = 0; index < catalog->count; index++)
        catalog->tensors[index].position = (uint32_t)index;
    if (catalog->count)
        qsort(catalog->tensors, catalog->count, sizeof *catalog->tensors, compare_offsets);
}

static const char *name_at(const void *position) {
    return (*(const struct catalog_tensor *const *)position)->info.name;
}

static int compare_tensors(const void *left, const void *right) {
    return strcmp(name_at(left), name_at(right));
}

/* Tensors of one name stay in storage order. */
static int compare_names_then_places(const void *left, const void *right) {
    int order = compare_tensors(left, right);
    return order ? order
                 : compare_numbers((uintptr_t)*(const void *const *)left,
                                   (uintptr_t)*(const void *const *)right);
}

static int compare_name_with_tensor(const void *name, const void *position) {
    return strcmp(name, name_at(position));
}

bool catalog_index(struct catalog *catalog) {
    free(catalog->by_name);
    catalog->by_name = calloc(catalog->count + 1, sizeof(struct catalog_tensor *));
    if (!catalog->by_name)
        return false;
    catalog->nbytes = 0;
    for (size_t index = 0; index < catalog->count; index++) {
        catalog->by_name[index] = &catalog->tensors[index];
        /* Broadcast views can claim any size. */
        catalog->nbytes = smaller(catalog->nbytes + catalog->tensors[index].info.nbytes, INT64_MAX);
    }
    qsort(catalog->by_name, catalog->count, sizeof(struct catalog_tensor *),
          compare_names_then_places);
    return true;
}

const struct catalog_tensor *const *catalog_find_duplicates(const struct catalog *catalog) {
    for (size_t index = 0; index + 1 < catalog->count; index++)
        if (compare_tensors(&catalog->by_name[index], &catalog->by_name[index + 1]) == 0)
            return &catalog->by_name[index];
    return NULL;
}

const struct catalog_tensor *catalog_find(const struct catalog *catalog, const char *name) {
    const struct catalog_tensor *const *position =
        bsearch(name, catalog->by_name, catalog->count, sizeof(struct catalog_tensor *),
                compare_name_with_tensor);
    return position ? *position : NULL;
}

duct_status catalog_check_damage(const struct catalog *catalog, const char *name,
                                 duct_error *error) {
    for (size_t index = 0; index < catalog->node_count; index++) {
        const duct_node *node = &catalog->nodes[index];
        size_t length = strlen(node->name);
        if (node->is_damaged && (!name || (!strncmp(name, node->name, length) &&
                                           (!name[length] || name[length] == '/'))))
            return FAIL(error, DUCT_ERROR_FORMAT, "%s", node->problem);
    }
    return DUCT_OK;
}

duct_status catalog_check_crcs(const struct catalog *catalog, duct_error *error) {
    duct_status status = DUCT_OK;
    for (size_t index = 0; !status && index < catalog->extent_count; index++)
        if (catalog->extents[index].check)
            status = crc_check_verdict(catalog->extents[index].check, error);
    return status;
}

void catalog_free(struct catalog *catalog) {
    for (size_t index = 0; index < catalog->extent_count; index++)
        crc_check_free(catalog->extents[index].check);
    free(catalog->metadata);
    bytes_free(&catalog->module_versions);
    free(catalog->tensors);
    free(catalog->by_name);
    free(catalog->objects);
    free(catalog->extents);
    free(catalog->shardings);
    free(catalog->nodes);
    free(catalog->documents);
    arena_free(&catalog->arena);
    *catalog = (struct catalog){
        .remote = catalog->remote, .caches = catalog->caches, .part = catalog->part};
}
