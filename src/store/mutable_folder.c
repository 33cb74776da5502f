#include "store/mutable_folder.h"

#include "base/arithmetic.h"
#include "base/clock.h"
#include "base/digest.h"
#include "base/error.h"
#include "base/monitor.h"
#include "base/retry.h"
#include "base/thread.h"
#include "store/local/replace.h"

#include <fcntl.h>
#include <limits.h>
#include <sys/stat.h>
#include <unistd.h>

/* Each loss is another writer's success, so only a crowd of them can use the attempts up. */
enum { MOST_ATTEMPTS = 200, LONGEST_PAUSE_MILLISECONDS = 250 };

duct_status mutable_folder_open(struct mutable_folder *folder, duct_error *error) {
    duct_status status = store_open_folder(folder->remote, folder->path, &folder->reader, error);
    if (status)
        return status == DUCT_ERROR_NO_FILE ? DUCT_OK : status;
    pthread_mutex_init(&folder->mutex, NULL);
    folder->descriptor =
        folder->remote ? -1 : RETRY(open(folder->path, O_PATH | O_DIRECTORY | O_CLOEXEC));
    return folder->remote || folder->descriptor >= 0
               ? DUCT_OK
               : fail_errno(error, errno, folder->path, "cannot open");
}

void mutable_folder_close(struct mutable_folder *folder) {
    if (!folder->reader)
        return;
    if (folder->has_temp_dir)
        temp_dir_close(&folder->temp_dir, NULL);
    if (folder->descriptor >= 0)
        close(folder->descriptor);
    store_listing_free(&folder->unsynced);
    pthread_mutex_destroy(&folder->mutex);
    store_close_folder(folder->reader);
    folder->reader = NULL;
    folder->has_temp_dir = false;
}

duct_status mutable_folder_make(const char *path, bool is_durable, duct_error *error) {
    char parent[PATH_MAX];
    const char *slash = strrchr(path, '/');
    snprintf(parent, sizeof parent, "%.*s",
             !slash          ? 1
             : slash == path ? 1
                             : (int)(slash - path),
             slash ? path : ".");
    int number = mkdir(path, ACCESSPERMS) == 0 ? 0 : errno;
    if (number == ENOENT && slash) {
        duct_status status = mutable_folder_make(parent, is_durable, error);
        if (status)
            return status;
        number = mkdir(path, ACCESSPERMS) == 0 ? 0 : errno;
    }
    if (!number && is_durable)
        number = store_sync_folder(parent);
    return number && number != EEXIST ? fail_errno(error, number, path, "cannot make the folder")
                                      : DUCT_OK;
}

uint64_t mutable_folder_identity(const struct mutable_folder *folder) {
    return folder->reader && !folder->remote
               ? folder->reader->names->identify_parent(folder->reader, "")
               : 0;
}

/* The bytes must be of the version that was taken. An ETag that is a hash of the content may come
 * back, and the replacement would then win with bytes from in between. */
static duct_status read_from_bucket(struct mutable_folder *folder, const char *key,
                                    const char *path, uint64_t most_bytes, struct old_object *old,
                                    bool *has_changed, duct_error *error) {
    duct_status status = buckets.stat(folder->remote, path, &old->version, error);
    if (!status && old->version.state == VERSION_UNKNOWN)
        return FAIL(error, DUCT_ERROR_PERMISSION,
                    "%s: the server refuses the credentials, or they may not read and list", path);
    old->is_there = old->version.state == VERSION_PRESENT;
    old->nbytes = old->is_there ? old->version.size : 0;
    if (status || !old->is_there)
        return status;
    if (old->nbytes > most_bytes)
        return FAIL(error, DUCT_ERROR_FORMAT, "%s: it is far too large", path);
    if (!buffer_pool_take(&old->memory, old->nbytes))
        return FAIL_MEMORY(error, path);
    struct store_fetch fetch = {
        .key = key, .length = old->nbytes, .data = old->memory.data, .since = clock_now()};
    duct_error failure;
    status = old->nbytes ? store_fetch(folder->reader, &fetch, &failure) : DUCT_OK;
    *has_changed = status ? status == DUCT_ERROR_NO_FILE || failure.system_error == ESTALE
                          : old->nbytes && (fetch.version.size != old->nbytes ||
                                            fetch.version.mark != old->version.mark);
    return status && !*has_changed ? fail_with(error, &failure) : DUCT_OK;
}

duct_status mutable_folder_read(struct mutable_folder *folder, const char *key, uint64_t most_bytes,
                                struct old_object *old, duct_error *error) {
    if (!folder->reader)
        return DUCT_OK;
    if (!folder->remote) {
        duct_status status = local_read_old(folder, key, most_bytes, old, error);
        if (status)
            store_name_key(folder->reader, key, error);
        return status;
    }
    char *path = store_path_inside(folder->path, key);
    duct_status status = path ? DUCT_OK : FAIL_MEMORY(error, folder->path);
    for (unsigned attempt = 1; !status; attempt++) {
        bool has_changed = false;
        status = read_from_bucket(folder, key, path, most_bytes, old, &has_changed, error);
        if (!has_changed)
            break;
        status = mutable_folder_back_off(folder, key, attempt, error);
    }
    free(path);
    return status;
}

duct_status mutable_folder_look(struct mutable_folder *folder, const char *key,
                                struct old_object *old, duct_error *error) {
    if (!folder->remote)
        return mutable_folder_read(folder, key, 0, old, error);
    char *path = store_path_inside(folder->path, key);
    duct_status status = path ? buckets.stat(folder->remote, path, &old->version, error)
                              : FAIL_MEMORY(error, folder->path);
    free(path);
    old->is_there = old->version.state != VERSION_ABSENT;
    folder->was_missing = !old->is_there;
    return status;
}

void old_object_release(struct old_object *old) {
    if (old->is_open)
        close(old->descriptor);
    buffer_pool_return(&old->memory);
    *old = (struct old_object){0};
}

duct_status mutable_folder_list(struct mutable_folder *folder, bool is_deep,
                                struct store_listing *listing, duct_error *error) {
    if (!folder->remote)
        return folder->reader ? local_list_keys(folder, is_deep, listing, error) : DUCT_OK;
    struct bucket_listing found = {0};
    char *prefix = store_path_inside(folder->path, "");
    duct_status status = prefix ? buckets.list(folder->remote, prefix,
                                               is_deep ? LIST_TREE : LIST_FOLDER, &found, error)
                                : FAIL_MEMORY(error, folder->path);
    for (size_t index = 0; !status && index < found.count; index++)
        if (*found.entries[index].name && !store_listing_add(listing, found.entries[index].name))
            status = FAIL_MEMORY(error, folder->path);
    bucket_listing_free(&found);
    free(prefix);
    return status;
}

duct_status mutable_folder_prepare(struct mutable_folder *folder, bool should_sweep,
                                   duct_error *error) {
    if (folder->remote || folder->has_temp_dir)
        return DUCT_OK;
    if (!folder->reader)
        return fail_errno(error, ENOENT, folder->path, "cannot open");
    /* Two links mean that it has no folders, which spares the listing of all an array's chunks. */
    struct stat about;
    should_sweep = should_sweep && (fstat(folder->descriptor, &about) != 0 || about.st_nlink != 2);
    folder->temp_dir = (struct temp_dir){.name = folder->path,
                                         .folder_path = folder->path,
                                         .folder = -1,
                                         .descriptor = -1,
                                         .skips_sweep = !should_sweep};
    folder->has_temp_dir = true;
    return temp_dir_open(&folder->temp_dir, error);
}

/* In one request, since Google takes no condition for an upload in parts. */
static duct_status upload(const struct mutable_folder *folder, const char *path,
                          const struct replacement *replacement, duct_error *error) {
    struct bucket_commit commit = {0};
    if (replacement->old)
        commit.condition = replacement->old->version;
    uint64_t nbytes = store_length_of(replacement->parts, replacement->count);
    struct bucket_upload_options options = {
        .most_bytes = nbytes, .part_bytes = nbytes, .crc32c = folder->crc32c, .commit = &commit};
    struct part_sink *sink = NULL;
    duct_status status = buckets.begin_upload(folder->remote, path, &options, &sink, error);
    if (status)
        return status;
    status = sink->finish(sink, &(struct part_body){replacement->parts, replacement->count}, error);
    sink->close(sink);
    return status;
}

static duct_status replace_in_bucket(const struct mutable_folder *folder,
                                     struct replacement *replacement, duct_error *error) {
    const struct old_object *old = replacement->old;
    char *path = store_path_inside(folder->path, replacement->key);
    if (!path)
        return FAIL_MEMORY(error, folder->path);
    duct_error failure;
    duct_status status = replacement->count ? upload(folder, path, replacement, &failure)
                                            : buckets.remove(folder->remote, path,
                                                             old ? &old->version : NULL, &failure);
    free(path);
    replacement->has_lost = status && old && failure.system_error == ESTALE;
    return status && !replacement->has_lost ? fail_with(error, &failure) : DUCT_OK;
}

duct_status mutable_folder_replace(struct mutable_folder *folder, struct replacement *replacements,
                                   size_t count, duct_error *error) {
    duct_status status =
        folder->remote ? DUCT_OK : local_replace(folder, replacements, count, error);
    for (size_t index = 0; folder->remote && !status && index < count; index++)
        status = replace_in_bucket(folder, &replacements[index], error);
    return status;
}

duct_status mutable_folder_sync(struct mutable_folder *folder, duct_error *error) {
    return folder->has_temp_dir ? local_sync_changed(folder, error) : DUCT_OK;
}

duct_status mutable_folder_back_off(const struct mutable_folder *folder, const char *key,
                                    unsigned attempt, duct_error *error) {
    if (attempt >= MOST_ATTEMPTS)
        return FAIL_REPLACED(error, "%s/%s: other writers keep changing it", folder->path, key);
    double now = clock_now();
    uint64_t longest = smaller((uint64_t)attempt * attempt, LONGEST_PAUSE_MILLISECONDS) * 1000;
    thread_pause_until(now + 1e-6 * (double)(digest_of(&now, sizeof now) % longest));
    return thread_should_stop()
               ? FAIL(error, DUCT_ERROR_CANCELLED, "%s: the write was cancelled", folder->path)
               : DUCT_OK;
}
