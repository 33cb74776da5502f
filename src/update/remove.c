#include "update/remove.h"

#include "base/arithmetic.h"
#include "base/array.h"
#include "base/error.h"
#include "base/thread.h"
#include "store/local/move.h"
#include "store/path.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

enum { REMOVING_THREADS = 16 };

static const char *const document_keys[] = {".zarray", "zarr.json", ".zattrs"};

struct removal {
    struct mutable_folder folder;
    struct store_listing keys;
};

static duct_status remove_key(struct mutable_folder *folder, const char *key, duct_error *error) {
    return mutable_folder_replace(folder, &(struct replacement){.key = key}, 1, error);
}

static duct_status remove_listed(void *context, size_t index, duct_error *error) {
    struct removal *removal = context;
    const char *key = removal->keys.names[index];
    return is_among(key, document_keys, COUNT_OF(document_keys))
               ? DUCT_OK
               : remove_key(&removal->folder, key, error);
}

static duct_status remove_documents(struct mutable_folder *folder, duct_error *error) {
    duct_status status = mutable_folder_prepare(folder, false, error);
    for (size_t index = 0; !status && index < COUNT_OF(document_keys); index++)
        status = remove_key(folder, document_keys[index], error);
    return status ? status : mutable_folder_sync(folder, error);
}

/* By way of a temporary directory, which the next change sweeps if this one is killed. */
static duct_status remove_folder(struct site site, const char *path, duct_error *error) {
    const char *name = store_last_name(path);
    char *parent = strndup(path, (size_t)(name - path - 1));
    if (!parent)
        return FAIL_MEMORY(error, path);
    struct mutable_folder folder;
    duct_status status = site_open(site, parent, &folder, error);
    if (!status && !(status = mutable_folder_prepare(&folder, true, error))) {
        int number = move_over((struct entry){folder.descriptor, name},
                               (struct entry){folder.temp_dir.descriptor, "removed"});
        if (!number && site.is_durable)
            number = store_sync_folder(parent);
        if (number)
            status = fail_errno(error, number, path, "cannot remove");
        temp_dir_remove(&folder.temp_dir, "removed");
    }
    mutable_folder_close(&folder);
    free(parent);
    return status;
}

/* Another program may have removed it, and left it listed. */
static duct_status fail_absent(const struct hierarchy *hierarchy, const char *path,
                               duct_error *error) {
    struct node_kind root;
    duct_status status = node_kind_at(hierarchy->site, hierarchy->root, &root, error);
    if (status || (status = hierarchy_consolidate(hierarchy, path, root.is_v2, error)))
        return status;
    return FAIL(error, DUCT_ERROR_NO_TENSOR, "%s: there is no such array", path);
}

duct_status hierarchy_remove_array(const struct hierarchy *hierarchy, const char *path,
                                   duct_error *error) {
    struct site site = hierarchy->site;
    struct node_kind kind;
    duct_status status = node_kind_at(site, path, &kind, error);
    if (status || !kind.is_there)
        return status ? status : fail_absent(hierarchy, path, error);
    if (kind.is_group) {
        error_set(error, DUCT_ERROR_IO, EEXIST, "%s: a group is there, and only arrays are removed",
                  path);
        return DUCT_ERROR_IO;
    }
    /* After a kill, opening the store lists it again if it is still there. Another process's
     * opening may do so at once, so it is consolidated once more when it is gone. */
    if ((status = hierarchy_unlist(hierarchy, path, kind.is_v2, error)))
        return status;
    /* What a link leads to may belong to another store too. */
    struct stat about;
    if (!site.remote && lstat(path, &about) == 0 && S_ISLNK(about.st_mode))
        return (status = remove_folder(site, path, error))
                   ? status
                   : hierarchy_consolidate(hierarchy, path, kind.is_v2, error);
    /* Listed first, so that it has no chunk that only an array created meanwhile has. */
    struct removal removal = {0};
    status = site_open(site, path, &removal.folder, error);
    if (!status && site.remote)
        status = mutable_folder_list(&removal.folder, true, &removal.keys, error);
    if (!status && !(status = remove_documents(&removal.folder, error)) &&
        !(status = hierarchy_consolidate(hierarchy, path, kind.is_v2, error)) && site.remote)
        status =
            thread_for_each(removal.keys.count, REMOVING_THREADS, remove_listed, &removal, error);
    store_listing_free(&removal.keys);
    mutable_folder_close(&removal.folder);
    return status || site.remote ? status : remove_folder(site, path, error);
}

duct_status hierarchy_lock_and_remove(const struct hierarchy *hierarchy, const char *path,
                                      const struct target *target, duct_error *error) {
    int lock;
    struct node_kind kind = {0};
    duct_status status = hierarchy_lock(hierarchy, &lock, error);
    if (!status && target)
        status = node_kind_at(hierarchy->site, path, &kind, error);
    if (!status && kind.is_there)
        status = target_check(target, error);
    if (!status)
        status = hierarchy_remove_array(hierarchy, path, error);
    folder_unlock(lock);
    return status;
}
