#include "store/store.h"

#include "base/error.h"
#include "store/fetch.h"
#include "store/local/local.h"
#include "store/remote.h"

#include <stdlib.h>

static const struct store_namespace *namespace_of(const char *path) {
    return store_is_hub(path)   ? &hub_namespace
           : store_is_url(path) ? &remote_namespace
                                : &local_namespace;
}

/* S3 answers "forbidden" for a missing key if the caller may not list the bucket. */
duct_status store_probe(struct remote *remote, const char *path, bool *is_there,
                        duct_error *error) {
    struct store_object *object = NULL;
    duct_error failure;
    duct_status status = store_open(remote, path, &object, &failure);
    store_close(object);
    *is_there = !status;
    return !status || status == DUCT_ERROR_NO_FILE ||
                   (status == DUCT_ERROR_PERMISSION && store_is_url(path))
               ? DUCT_OK
               : fail_with(error, &failure);
}

bool store_is_folder(const char *path) {
    return namespace_of(path)->is_folder(path);
}

bool store_is_known_folder(struct remote *remote, const char *path) {
    return store_is_url(path) ? remote_is_known_folder(remote, path) : store_is_folder(path);
}

bool store_has(struct remote *remote, const char *folder, const char *name) {
    if (!store_is_url(folder))
        return store_exists_in(folder, name);
    struct store_listing entries;
    bool has = !store_list(remote, folder, &entries, NULL) && store_listing_has(&entries, name);
    store_listing_free(&entries);
    return has;
}

duct_status store_list(struct remote *remote, const char *folder, struct store_listing *listing,
                       duct_error *error) {
    *listing = (struct store_listing){0};
    duct_status status = namespace_of(folder)->list(remote, folder, listing, error);
    store_listing_sort(listing);
    return status;
}

duct_status store_open(struct remote *remote, const char *path, struct store_object **object,
                       duct_error *error) {
    return namespace_of(path)->open(remote, path, object, error);
}

duct_status store_open_folder(struct remote *remote, const char *path, struct store_folder **folder,
                              duct_error *error) {
    const struct store_namespace *names = namespace_of(path);
    duct_status status = names->open_folder(remote, path, folder, error);
    if (!status && !(*folder)->names) /* the hub may give a local one */
        (*folder)->names = names;
    return status;
}

duct_status store_begin(struct remote *remote, const char *path,
                        const struct store_write_options *options, struct store_object **object,
                        duct_error *error) {
    const struct store_namespace *names = namespace_of(path);
    return names->begin ? names->begin(remote, path, options, object, error)
                        : store_refuse_url(path, "a URL can only be read", error);
}

int store_sync_folder(const char *path) {
    const struct store_namespace *names = namespace_of(path);
    return names->sync_folder ? names->sync_folder(path) : 0;
}

duct_status store_read_small(struct remote *remote, const char *folder, const char *name,
                             uint64_t most_bytes, char **text, size_t *length, duct_error *error) {
    char *path = store_path_inside(folder, name);
    struct store_object *object = NULL;
    duct_status status =
        path ? store_open(remote, path, &object, error) : FAIL_MEMORY(error, folder);
    if (!status && object->size > most_bytes)
        status = FAIL(error, DUCT_ERROR_LIMIT, "%s: it is over the limit of %ju bytes", path,
                      (uintmax_t)most_bytes);
    if (!status && !(status = store_read_text(object, 0, object->size, text, error)))
        *length = object->size;
    store_close(object);
    free(path);
    return status;
}
