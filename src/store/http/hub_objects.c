/* The namespace of hf:// URLs. A file comes from the Hugging Face cache if that has it for the
 * commit, and otherwise as from any server. Nothing is written to the cache. */
#include "base/error.h"
#include "base/monitor.h"
#include "store/fetch.h"
#include "store/http/hub_index.h"
#include "store/local/local.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static duct_status find_hub(struct remote *remote, const char *path, struct hub_repository **hub,
                            duct_error *error) {
    *hub = remote_hub(remote, path);
    return *hub ? DUCT_OK : store_refuse_url(path, HUB_IS_READ_ONLY, error);
}

/* huggingface_hub links a file into the snapshot only once it is whole. */
static bool find_cached(const struct hub_repository *hub, const char *inner, char path[PATH_MAX]) {
    return hub->cache &&
           snprintf(path, PATH_MAX, "%s/snapshots/%s/%s", hub->cache, hub->commit, inner) <
               PATH_MAX &&
           store_exists(path);
}

static duct_status fail_missing(const char *why, const char *more, duct_error *error) {
    error_set(error, DUCT_ERROR_NO_FILE, ENOENT, "not found: %s%s", why, more);
    return DUCT_ERROR_NO_FILE;
}

static duct_status check_listed(const struct hub_repository *hub, const char *path,
                                duct_error *error) {
    return !hub->has_all_files || hub_has_file(hub, path + strlen(hub->root))
               ? DUCT_OK
               : fail_missing("the repository has no such file", "", error);
}

/* A cached file keeps its URL as its name, so that the files beside it are found in either place.
 */
static duct_status open_cached(struct remote *remote, const char *path, const char *cached,
                               struct store_object **object, duct_error *error) {
    const struct remote_file *file = remote_note_file(remote, path);
    duct_status status =
        file ? local_namespace.open(NULL, cached, object, error) : FAIL_MEMORY(error, path);
    if (!status)
        (*object)->path = file->path;
    return status;
}

static duct_status open_object(struct remote *remote, const char *path,
                               struct store_object **object, duct_error *error) {
    struct hub_repository *hub;
    duct_status status = find_hub(remote, path, &hub, error);
    if (status)
        return status;
    if ((status = check_listed(hub, path, error)))
        return WITH_PREFIX(status, error, "%s", path);
    char cached[PATH_MAX];
    if (find_cached(hub, path + strlen(hub->root), cached) && !local_namespace.is_folder(cached) &&
        (status = open_cached(remote, path, cached, object, error)) != DUCT_ERROR_NO_FILE)
        return status;
    if (!hub->offline_reason || hub->has_all_files)
        return remote_namespace.open(remote, path, object, error);
    status =
        fail_missing("the Hugging Face cache does not have it, and ", hub->offline_reason, error);
    return WITH_PREFIX(status, error, "%s", path);
}

static duct_status list(struct remote *remote, const char *folder, struct store_listing *listing,
                        duct_error *error) {
    struct hub_repository *hub;
    duct_status status = find_hub(remote, folder, &hub, error);
    if (status)
        return status;
    status = hub_list(remote, hub, folder, listing, error);
    return WITH_PREFIX(status, error, "%s", folder);
}

static bool is_wholly_cached(const struct hub_repository *hub, const char *inner) {
    char cached[PATH_MAX];
    size_t next = 0;
    while (hub_next_file(hub, inner, &next))
        if (!find_cached(hub, hub->files.names[next - 1], cached) ||
            access(cached, F_OK) != 0) /* a link may have lost its blob */
            return false;
    return hub->has_all_files;
}

struct hub_folder {
    struct store_folder base;
    struct store_folder *served;
    const struct hub_repository *hub;
};

/* A chunk that the cache lacks would read as fill values, so only a whole folder is taken from it.
 */
static duct_status open_folder(struct remote *remote, const char *path,
                               struct store_folder **result, duct_error *error) {
    struct hub_repository *hub;
    duct_status status = find_hub(remote, path, &hub, error);
    if (status)
        return status;
    char cached[PATH_MAX];
    const char *inner = path + strlen(hub->root);
    if (hub_has_folder(hub, inner) && is_wholly_cached(hub, inner) &&
        find_cached(hub, inner, cached))
        return store_open_folder(NULL, cached, result, error);
    if (hub->offline_reason && !hub->has_all_files) {
        status = fail_missing("the Hugging Face cache may hold only a part of it, and ",
                              hub->offline_reason, error);
        return WITH_PREFIX(status, error, "%s", path);
    }
    struct hub_folder *folder = calloc(1, sizeof *folder);
    status = folder ? remote_namespace.open_folder(remote, path, &folder->served, error)
                    : FAIL_MEMORY(error, path);
    if (status) {
        free(folder);
        return status;
    }
    folder->hub = hub;
    folder->base = *folder->served;
    folder->base.is_immutable = true;
    *result = &folder->base;
    return DUCT_OK;
}

static duct_status fetch(struct store_folder *base, struct store_fetch *wanted, duct_error *error) {
    const struct hub_folder *folder = (struct hub_folder *)base;
    char *path = store_path_inside(base->path, wanted->key);
    duct_status status = path ? check_listed(folder->hub, path, error) : fail_memory(error);
    free(path);
    return status ? status : remote_namespace.fetch(folder->served, wanted, error);
}

static duct_status is_current(struct store_folder *folder, const char *key,
                              const struct store_version *version, bool *result,
                              duct_error *error) {
    (void)folder, (void)key, (void)error;
    *result = version->is_known;
    return DUCT_OK;
}

static void close_folder(struct store_folder *folder) {
    remote_namespace.close_folder(((struct hub_folder *)folder)->served);
    free(folder);
}

static bool is_folder(const char *path) {
    return remote_namespace.is_folder(path);
}

bool remote_is_known_folder(struct remote *remote, const char *path) {
    struct hub_repository *hub = remote_hub(remote, path);
    if (!hub)
        return is_folder(path) || (remote && remote_has_noted(remote, path));
    const char *inner = path + strlen(hub->root);
    process_lock();
    store_listing_sort(&hub->folders);
    bool was_listed = store_listing_has(&hub->folders, inner);
    process_unlock();
    return was_listed || hub_has_folder(hub, inner);
}

const struct store_namespace hub_namespace = {
    .is_folder = is_folder,
    .list = list,
    .open = open_object,
    .open_folder = open_folder,
    .fetch = fetch,
    .is_current = is_current,
    .close_folder = close_folder,
};
