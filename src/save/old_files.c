#include "save/old_files.h"

#include "base/error.h"
#include "base/retry.h"
#include "format/index.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

static bool is_index(const char *name) {
    return strcmp(index_whole(name).text, name) != 0;
}

/* An index may also name files that belong to something else. Those stay, as do the shards of an
 * index that cannot be read. */
static duct_status add_shards(const struct destination *destination, const char *whole,
                              struct store_listing *shards, duct_error *error) {
    struct store_listing named;
    duct_error failure;
    duct_status status = index_list_files(
        NULL, file_path(destination->folder, index_name(whole).text).text, &named, &failure);
    for (size_t at = 0; !status && at < named.count; at++)
        if (shard_name_is_of(named.names[at], whole) && !store_listing_add(shards, named.names[at]))
            status = FAIL_MEMORY(&failure, destination->path);
    store_listing_free(&named);
    return status == DUCT_ERROR_MEMORY || status == DUCT_ERROR_IO ? fail_with(error, &failure)
                                                                  : DUCT_OK;
}

static duct_status add_entry(const struct destination *destination, const char *name,
                             struct store_listing *entries, duct_error *error) {
    struct stat about;
    if (RETRY(lstat(file_path(destination->folder, name).text, &about)) == 0)
        return store_listing_add(entries, name) ? DUCT_OK : FAIL_MEMORY(error, destination->path);
    return errno == ENOENT || errno == ENAMETOOLONG || errno == ENOTDIR
               ? DUCT_OK
               : fail_errno(error, errno, destination->path, "cannot save there");
}

static duct_status add_set(const struct destination *destination, const char *whole,
                           struct old_files *old, duct_error *error) {
    size_t count = old->entries.count;
    duct_status status = destination->replaces_set
                             ? add_entry(destination, index_name(whole).text, &old->entries, error)
                             : DUCT_OK;
    return status || old->entries.count == count
               ? status
               : add_shards(destination, whole, &old->shards, error);
}

static duct_status add_checkpoint(const struct destination *destination, const char *whole,
                                  struct old_files *old, duct_error *error) {
    bool is_set_last = index_is_preferred(whole);
    duct_status status = is_set_last ? DUCT_OK : add_set(destination, whole, old, error);
    if (!status)
        status = add_entry(destination, whole, &old->entries, error);
    return status || !is_set_last ? status : add_set(destination, whole, old, error);
}

duct_status old_files_list(const struct destination *destination, struct old_files *old,
                           duct_error *error) {
    *old = (struct old_files){0};
    duct_status status = add_checkpoint(destination, destination->name, old, error);
    return status || !destination->preferred_name
               ? status
               : add_checkpoint(destination, destination->preferred_name, old, error);
}

void old_files_free(struct old_files *old) {
    store_listing_free(&old->entries);
    store_listing_free(&old->shards);
}

static duct_status check_entry(const struct destination *destination, const char *name,
                               duct_error *error) {
    struct file_path path = file_path(destination->folder, name);
    struct stat about;
    if (lstat(path.text, &about) != 0 || S_ISLNK(about.st_mode))
        return DUCT_OK;
    if (S_ISDIR(about.st_mode))
        return fail_errno(error, EISDIR, destination->path, "cannot save a file there");
    if (!S_ISREG(about.st_mode))
        return FAIL(error, DUCT_ERROR_ARGUMENT,
                    "%s: this is a pipe or a device, not a regular file", destination->path);
    return faccessat(AT_FDCWD, path.text, W_OK, AT_EACCESS) == 0 || errno == ENOENT
               ? DUCT_OK
               : fail_errno(error, errno, destination->path, "cannot replace it");
}

duct_status old_files_check(const struct destination *destination, const struct old_files *old,
                            duct_error *error) {
    duct_status status = DUCT_OK;
    for (size_t index = 0; !status && index < old->entries.count; index++)
        status = check_entry(destination, old->entries.names[index], error);
    return status;
}

/* Tensors move between shards, so each new one is as closed as any old one was. */
static int read_shards(const struct destination *destination, const struct store_listing *shards,
                       struct permissions *permissions) {
    int number = permissions_read(destination->folder, shards->names[0], permissions);
    for (size_t index = 1; index < shards->count; index++) {
        struct stat about;
        if (RETRY(stat(file_path(destination->folder, shards->names[index]).text, &about)) == 0)
            permissions->mode &= about.st_mode | S_IRWXU;
    }
    return number;
}

duct_status old_files_permissions(const struct destination *destination,
                                  const struct old_files *old, struct permissions *of_tensors,
                                  struct permissions *of_index, duct_error *error) {
    const char *current = old->entries.count ? old->entries.names[old->entries.count - 1]
                                             : destination->superseded_name;
    if (!current || (!old->entries.count && of_tensors->is_known))
        return DUCT_OK;
    int number = permissions_read(destination->folder, current, of_index);
    if (!number)
        number = permissions_read(destination->folder, current, of_tensors);
    mode_t of_entry = of_tensors->mode;
    if (!number && is_index(current) && old->shards.count)
        number = read_shards(destination, &old->shards, of_tensors);
    of_tensors->mode &= of_entry | S_IRWXU;
    return number ? fail_errno(error, number, destination->path, "cannot read its permissions")
                  : DUCT_OK;
}

static int remove_all(int folder, const struct store_listing *files) {
    for (size_t index = 0; index < files->count; index++)
        if (unlinkat(folder, files->names[index], 0) != 0 && errno != ENOENT)
            return errno;
    return 0;
}

/* In an order that never uncovers an older checkpoint. */
duct_status old_files_remove(const struct destination *destination, const struct old_files *old,
                             int folder, duct_error *error) {
    int number = remove_all(folder, &old->entries);
    if (!number)
        number = remove_all(folder, &old->shards);
    return number ? fail_errno(error, number, destination->path, "cannot remove the old checkpoint")
                  : DUCT_OK;
}
