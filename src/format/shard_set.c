#include "format/shard_set.h"

#include "base/error.h"
#include "base/limits.h"
#include "base/thread.h"
#include "format/metadata.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

/* These threads mostly wait for the disk, so their number does not depend on the CPUs. */
enum { OPENING_THREADS = 8 };

struct opening {
    const char *name;
    size_t count;
    shard_reader *read;
    void *context;
    struct catalog *shards;
    atomic_size_t tensors;
};

static duct_status open_shard(void *context, size_t index, duct_error *error) {
    struct opening *opening = context;
    duct_status status = opening->read(opening->context, index, &opening->shards[index], error);
    size_t count = opening->shards[index].count;
    if (!status && atomic_fetch_add(&opening->tensors, count) + count > LIMIT_TENSORS)
        return FAIL(error, DUCT_ERROR_LIMIT, "%s: there are more tensors than the limit of %d",
                    opening->name, LIMIT_TENSORS);
    return status;
}

static duct_status merge_metadata(const struct opening *opening, char **text, duct_error *error) {
    struct metadata_builder merged = {.most_values = SIZE_MAX};
    duct_status status = DUCT_OK;
    const char *previous = NULL;
    for (size_t index = 0; !status && index < opening->count; index++) {
        const char *own = opening->shards[index].metadata;
        if (own && (!previous || strcmp(own, previous) != 0))
            status = metadata_add(&merged, previous = own, error);
    }
    if (previous && (status = metadata_finish(&merged, status, text, error)))
        error_prefix(error, "%s", opening->name);
    return status;
}

static bool is_gguf(const struct catalog *shard) {
    return shard->format && strcmp(shard->format, "gguf") == 0;
}

/* Skips the views of the first part, which are also among its objects and have its path. */
static bool list_later_parts(const struct catalog *first, struct store_listing *paths) {
    for (size_t index = 1; index < first->object_count; index++) {
        const char *path = first->objects[index]->path;
        if (strcmp(path, first->objects[0]->path) != 0 && !store_listing_add(paths, path))
            return false;
    }
    return true;
}

/* Opening the first part of a GGUF set opens the others too, so drop those that were also
 * listed. */
static bool drop_parts_held_twice(struct opening *opening) {
    struct catalog *shards = opening->shards, *stop = shards + opening->count;
    struct store_listing brought = {0};
    bool has_memory = true;
    for (const struct catalog *shard = shards; has_memory && shard < stop; shard++)
        has_memory = !is_gguf(shard) || list_later_parts(shard, &brought);
    store_listing_sort(&brought);
    for (struct catalog *shard = shards; shard < stop; shard++)
        if (is_gguf(shard) && store_listing_has(&brought, shard->objects[0]->path))
            format_close(shard);
    store_listing_free(&brought);
    return has_memory;
}

static duct_status join_shards(struct opening *opening, struct catalog *catalog,
                               duct_error *error) {
    catalog->format = opening->shards[0].format;
    duct_status status = drop_parts_held_twice(opening)
                             ? merge_metadata(opening, &catalog->metadata, error)
                             : FAIL_MEMORY(error, opening->name);
    for (size_t index = 0; !status && index < opening->count; index++)
        if (!catalog_adopt(catalog, &opening->shards[index]))
            status = FAIL_MEMORY(error, opening->name);
    if (!status && !catalog_index(catalog))
        status = FAIL_MEMORY(error, opening->name);
    return status;
}

duct_status shard_set_join(const char *name, size_t count, shard_reader *read, void *context,
                           struct catalog *catalog, duct_error *error) {
    struct opening opening = {name, count, read, context, calloc(count + 1, sizeof(struct catalog)),
                              0};
    if (!opening.shards)
        return FAIL_MEMORY(error, name);
    for (size_t index = 0; index < count; index++)
        opening.shards[index] = (struct catalog){
            .remote = catalog->remote, .caches = catalog->caches, .part = catalog->part};
    duct_status status = thread_for_each(count, OPENING_THREADS, open_shard, &opening, error);
    if (!status)
        status = join_shards(&opening, catalog, error);
    for (size_t index = 0; index < count; index++)
        format_close(&opening.shards[index]);
    free(opening.shards);
    return status;
}

duct_status shard_set_join_files(const char *name, size_t count, shard_reader *read, void *context,
                                 struct catalog *catalog, duct_error *error) {
    if (count > LIMIT_SHARDS)
        return FAIL(error, DUCT_ERROR_LIMIT, "%s: there are more shards than the limit of %d", name,
                    LIMIT_SHARDS);
    return shard_set_join(name, count, read, context, catalog, error);
}
