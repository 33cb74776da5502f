#include "save/bucket_source.h"

#include "base/error.h"
#include "format/index.h"
#include "store/bucket.h"
#include "store/fetch.h"

static bool is_of(const char *name, const char *whole, bool replaces_set) {
    return whole && (strcmp(name, whole) == 0 ||
                     (replaces_set && (strcmp(name, index_name(whole).text) == 0 ||
                                       shard_name_is_of(name, whole))));
}

static bool lies_in(const char *path, const char *folder) {
    size_t length = strlen(folder);
    length -= length && folder[length - 1] == '/';
    return strncmp(path, folder, length) == 0 && strchr("/", path[length]);
}

static bool overlaps(const char *first, const char *second) {
    return lies_in(first, second) || lies_in(second, first);
}

/* Also for a URL that can only be read, which may be another way to the same object. */
static const char *locate(struct remote *remote, const char *path, struct bytes *location) {
    location->length = 0;
    location->has_failed |= buckets.locate(remote, path, location, NULL) == DUCT_ERROR_MEMORY;
    return bytes_text(location);
}

static bool has_file_of(const struct destination *destination, const struct catalog *source,
                        struct bytes *location) {
    size_t folder_length = strlen(destination->location);
    for (size_t index = 0; index < source->object_count; index++) {
        const char *path = source->objects[index]->path, *name = store_last_name(path);
        if (store_is_url(path) &&
            (is_of(name, destination->name, destination->replaces_set) ||
             is_of(name, destination->preferred_name, true)) &&
            locate(source->remote, path, location) &&
            store_last_name(location->data) == location->data + folder_length &&
            strncmp(location->data, destination->location, folder_length) == 0)
            return true;
    }
    return false;
}

/* One server may have two names. So before a store is removed, the URLs must differ too. */
static bool is_store_of(const struct save *save, const struct catalog *source,
                        struct bytes *location) {
    const struct destination *destination = &save->destination;
    const char *from = source->folder->path;
    struct bytes target = {0}, path = {0};
    bytes_print(&path, "%s%s", destination->folder, destination->name);
    bool is_source = bytes_text(&path) && locate(destination->remote, path.data, &target) &&
                     locate(source->remote, from, location) &&
                     ((location->length && overlaps(location->data, target.data)) ||
                      (save->options.atomic == DUCT_OFF &&
                       overlaps(strstr(from, "://"), strstr(path.data, "://"))));
    location->has_failed |= path.has_failed || target.has_failed;
    bytes_free(&target);
    bytes_free(&path);
    return is_source;
}

duct_status bucket_source_check(const struct save *save, const struct catalog *source,
                                duct_error *error) {
    if (!source->remote)
        return DUCT_OK;
    struct bytes location = {0};
    bool is_source =
        save->destination.writer->is_folder
            ? source->folder && source->folder->is_remote && is_store_of(save, source, &location)
            : has_file_of(&save->destination, source, &location);
    duct_status status = location.has_failed ? fail_memory(error) : DUCT_OK;
    bytes_free(&location);
    return is_source ? FAIL(error, DUCT_ERROR_ARGUMENT,
                            "it would replace its source, which a conversion in a bucket never "
                            "does; convert it to another path")
                     : status;
}
