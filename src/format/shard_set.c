#include "format/shard_set.h"

#include "base/error.h"
#include "base/limits.h"
#include "base/thread.h"

#include <json.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

/* Cold headers wait for the disk, so this does not depend on the CPUs. */
enum { OPENING_THREADS = 8 };

struct opening {
    const char *neighbour;
    const struct store_listing *names;
    struct catalog *shards;
    atomic_size_t tensors;
    pthread_mutex_t mutex;
    size_t first_failed; /* the lowest, so that the message does not depend on timing */
    duct_error error;
};

static bool open_shard(void *context, size_t index) {
    struct opening *opening = context;
    duct_error error;
    char *path = store_path_beside(opening->neighbour, opening->names->names[index]);
    duct_status status = path ? format_open_shard(path, &opening->shards[index], &error)
                              : FAIL_MEMORY(&error, opening->neighbour);
    free(path);
    if (!status && (opening->tensors += opening->shards[index].count) > LIMIT_TENSORS)
        status = FAIL(&error, DUCT_ERROR_LIMIT, "%s: there are more tensors than the limit of %d",
                      opening->neighbour, LIMIT_TENSORS);
    pthread_mutex_lock(&opening->mutex);
    if (status && index < opening->first_failed) {
        opening->first_failed = index;
        opening->error = error;
    }
    pthread_mutex_unlock(&opening->mutex);
    return !status;
}

static bool add_missing_keys(json_object *merged, const char *text) {
    json_object *object = json_tokener_parse(text);
    if (!object)
        return false;
    bool added = true;
    struct json_object_iter entry;
    json_object_object_foreachC(object, entry) {
        if (added && !json_object_object_get_ex(merged, entry.key, NULL))
            added = json_object_object_add(merged, entry.key, json_object_get(entry.val)) == 0;
    }
    json_object_put(object);
    return added;
}

static duct_status merge_metadata(const struct opening *opening, char **text, duct_error *error) {
    json_object *merged = json_object_new_object();
    duct_status status = merged ? DUCT_OK : FAIL_MEMORY(error, opening->neighbour);
    const char *previous = NULL;
    for (size_t index = 0; !status && index < opening->names->count; index++) {
        const char *own = opening->shards[index].metadata;
        if (!own || (previous && strcmp(own, previous) == 0))
            continue;
        previous = own;
        if (!add_missing_keys(merged, own))
            status = FAIL_MEMORY(error, opening->neighbour);
        else if (json_object_object_length(merged) > LIMIT_METADATA_ENTRIES)
            status = FAIL(error, DUCT_ERROR_LIMIT,
                          "%s: there are more metadata entries than the limit of %d",
                          opening->neighbour, LIMIT_METADATA_ENTRIES);
    }
    if (!status && previous) {
        const char *joined = json_object_to_json_string_ext(merged, JSON_C_TO_STRING_NOSLASHESCAPE);
        *text = joined ? strdup(joined) : NULL;
        if (!*text)
            status = FAIL_MEMORY(error, opening->neighbour);
    }
    json_object_put(merged);
    return status;
}

static duct_status join_shards(struct opening *opening, struct catalog *catalog,
                               duct_error *error) {
    if (opening->first_failed != SIZE_MAX) {
        if (opening->error.status == DUCT_ERROR_NO_FILE)
            error_prefix(&opening->error, "%s: a shard is missing", opening->neighbour);
        if (error)
            *error = opening->error;
        return opening->error.status;
    }
    catalog->format = opening->shards[0].format;
    duct_status status = merge_metadata(opening, &catalog->metadata, error);
    for (size_t index = 0; !status && index < opening->names->count; index++)
        if (!catalog_adopt(catalog, &opening->shards[index]))
            status = FAIL_MEMORY(error, opening->neighbour);
    if (!status && !catalog_index(catalog))
        status = FAIL_MEMORY(error, opening->neighbour);
    return status;
}

duct_status shard_set_read(const char *neighbour, const struct store_listing *names,
                           struct catalog *catalog, duct_error *error) {
    if (names->count > LIMIT_SHARDS)
        return FAIL(error, DUCT_ERROR_LIMIT, "%s: there are more shards than the limit of %d",
                    neighbour, LIMIT_SHARDS);
    struct opening opening = {.neighbour = neighbour,
                              .names = names,
                              .shards = calloc(names->count, sizeof(struct catalog)),
                              .mutex = PTHREAD_MUTEX_INITIALIZER,
                              .first_failed = SIZE_MAX};
    if (!opening.shards)
        return FAIL_MEMORY(error, neighbour);
    thread_for_each(names->count, OPENING_THREADS, open_shard, &opening);
    duct_status status = join_shards(&opening, catalog, error);
    for (size_t index = 0; index < names->count; index++)
        format_close(&opening.shards[index]);
    free(opening.shards);
    return status;
}
