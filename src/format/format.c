#include "format/format.h"

#include "base/error.h"
#include "catalog/sharding.h"
#include "format/json_members.h"
#include "store/fetch.h"

#include <stdlib.h>
#include <string.h>

const char *format_text_start(const char *bytes, size_t length) {
    bool marked = length >= 3 && memcmp(bytes, "\xef\xbb\xbf", 3) == 0;
    return json_skip_space(bytes + (marked ? 3 : 0), bytes + length);
}

duct_status format_open_object(const char *path, struct catalog *catalog,
                               struct store_object **object, duct_error *error) {
    duct_status status = store_open(catalog->remote, path, object, error);
    if (status || catalog_add_object(catalog, *object))
        return status;
    store_close(*object);
    return FAIL_MEMORY(error, path);
}

/* store_is_replaced follows a relative path as it led at first, but a link such as "latest" may
 * lead to another folder by now. */
bool format_is_replaced(struct store_object *file) {
    struct store_object *now = NULL;
    if (store_is_replaced(file))
        return true;
    if (!file->reader->identify || store_is_url(file->path) ||
        store_open(NULL, file->path, &now, NULL))
        return false;
    struct store_identity before = file->reader->identify(file), after = now->reader->identify(now);
    store_close(now);
    return before.device != after.device || before.inode != after.inode;
}

duct_status format_fail_replaced(const char *path, duct_error *error) {
    return FAIL_REPLACED(error, "%s: the checkpoint was replaced while it was being opened", path);
}

duct_status format_index_distinct(struct catalog *catalog, const char *path, duct_error *error) {
    if (!catalog_index(catalog))
        return FAIL_MEMORY(error, path);
    const struct catalog_tensor *const *pair = catalog_find_duplicates(catalog);
    return pair ? FAIL(error, DUCT_ERROR_FORMAT, "%s: tensor '%s' appears twice", path,
                       pair[0]->info.name)
                : DUCT_OK;
}

static void close_shards(const struct sharding *sharding) {
    for (size_t index = 0; index < sharding->count; index++) {
        struct shard_contents *contents = sharding->shards[index].contents;
        if (contents)
            format_close(&contents->catalog);
        free(contents);
    }
}

void format_close(struct catalog *catalog) {
    for (size_t index = 0; index < catalog->sharding_count; index++)
        close_shards(catalog->shardings[index]);
    for (size_t index = 0; index < catalog->object_count; index++)
        store_close(catalog->objects[index]);
    store_close_folder(catalog->folder);
    catalog_free(catalog);
}
