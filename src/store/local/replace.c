/* A new file is written and synced in a temporary directory, and then renamed over the old one. */
#include "store/local/replace.h"

#include "base/arithmetic.h"
#include "base/error.h"
#include "base/retry.h"
#include "base/thread.h"
#include "store/local/move.h"

#include <dirent.h>
#include <fcntl.h>
#include <limits.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

enum { MOST_UNSYNCED = 1024, RECENT_FOLDERS = 32, SYNCING_THREADS = 16, SYNCS_PER_THREAD = 4 };

/* With `most_bytes` 0, the file is only opened. */
duct_status local_read_old(const struct mutable_folder *folder, const char *key,
                           uint64_t most_bytes, struct old_object *old, duct_error *error) {
    struct stat about;
    old->descriptor = RETRY(openat(folder->descriptor, key, O_RDONLY | O_NONBLOCK | O_CLOEXEC));
    if (!(old->is_open = old->descriptor >= 0)) {
        if (errno != ENOENT)
            return fail_errno(error, errno, "cannot open", NULL);
        return readlinkat(folder->descriptor, key, &(char){0}, 1) < 0
                   ? DUCT_OK
                   : FAIL(error, DUCT_ERROR_IO, "it is a symbolic link that leads nowhere");
    }
    if (RETRY(fstat(old->descriptor, &about)) != 0)
        return fail_errno(error, errno, "cannot read", NULL);
    if (!S_ISREG(about.st_mode) || (most_bytes && (uint64_t)about.st_size > most_bytes))
        return FAIL(error, DUCT_ERROR_FORMAT, "it is no regular file, or is far too large");
    old->is_there = true;
    if (!most_bytes)
        return DUCT_OK;
    if (!buffer_pool_take(&old->memory, (size_t)about.st_size))
        return fail_memory(error);
    while (old->nbytes < (size_t)about.st_size) {
        ssize_t count = RETRY(pread(old->descriptor, old->memory.data + old->nbytes,
                                    (size_t)about.st_size - old->nbytes, (off_t)old->nbytes));
        if (count <= 0)
            return fail_errno(error, count ? errno : ENODATA, "cannot read", NULL);
        old->nbytes += (size_t)count;
    }
    return DUCT_OK;
}

/* `key` is empty, or ends with a slash. Returns an errno. */
static int list_under(int root, char key[PATH_MAX], bool is_deep, struct store_listing *listing) {
    size_t length = strlen(key);
    int descriptor = RETRY(openat(root, length ? key : ".", O_RDONLY | O_DIRECTORY | O_CLOEXEC));
    DIR *entries = descriptor < 0 ? NULL : fdopendir(descriptor);
    int number = entries ? 0 : errno;
    if (!entries && descriptor >= 0)
        close(descriptor);
    for (const struct dirent *entry; entries && !number;) {
        errno = 0;
        if (!(entry = readdir(entries))) {
            number = errno;
            break;
        }
        const char *name = entry->d_name;
        if (!strcmp(name, ".") || !strcmp(name, "..") || temp_dir_has_name(name) ||
            length + strlen(name) + 2 > PATH_MAX)
            continue;
        char *end = stpcpy(key + length, name);
        struct stat about;
        if (is_deep && entry->d_type != DT_REG && fstatat(root, key, &about, 0) == 0 &&
            S_ISDIR(about.st_mode)) {
            memcpy(end, "/", 2);
            number = list_under(root, key, true, listing);
        } else if (!store_listing_add(listing, key)) {
            number = ENOMEM;
        }
    }
    if (entries)
        closedir(entries);
    return number == ENOENT ? 0 : number;
}

duct_status local_list_keys(const struct mutable_folder *folder, bool is_deep,
                            struct store_listing *listing, duct_error *error) {
    int number = list_under(folder->descriptor, (char[PATH_MAX]){""}, is_deep, listing);
    return number ? fail_errno(error, number, folder->path, "cannot list") : DUCT_OK;
}

struct temporary_name {
    char text[12];
};

static struct temporary_name name_of(const struct replacement *replacement) {
    struct temporary_name name;
    snprintf(name.text, sizeof name.text, "%u", replacement->serial);
    return name;
}

/* The rest of the static functions return an errno. */

static int write_parts(int descriptor, struct iovec *parts, size_t count) {
    for (off_t offset = 0; count;) {
        ssize_t done = RETRY(pwritev(descriptor, parts, (int)smaller(count, IOV_MAX), offset));
        if (done <= 0)
            return done ? errno : EIO;
        offset += done;
        for (; count && (size_t)done >= parts->iov_len; count--)
            done -= (ssize_t)parts++->iov_len;
        if (count)
            *parts = (struct iovec){(char *)parts->iov_base + done, parts->iov_len - (size_t)done};
    }
    return 0;
}

/* It keeps the old file's mode, so that a private store stays private. Unless it is synced here,
 * its writing is only begun. */
static int write_temporary(struct mutable_folder *folder, struct replacement *replacement,
                           bool should_sync) {
    replacement->serial = folder->serial++;
    int descriptor = RETRY(openat(folder->temp_dir.descriptor, name_of(replacement).text,
                                  O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, DEFFILEMODE));
    if (descriptor < 0)
        return errno;
    struct stat about;
    if (fstatat(folder->descriptor, replacement->key, &about, AT_SYMLINK_NOFOLLOW) == 0 &&
        S_ISREG(about.st_mode))
        fchmod(descriptor, (about.st_mode & ACCESSPERMS) | S_IRUSR);
    int number = write_parts(descriptor, replacement->parts, replacement->count);
    if (!number && should_sync)
        number = RETRY(fdatasync(descriptor)) == 0 ? 0 : errno;
    else if (!number && folder->is_durable)
        sync_file_range(descriptor, 0, 0, SYNC_FILE_RANGE_WRITE);
    return close(descriptor) != 0 && !number && errno != EINTR ? errno : number;
}

/* Files are opened again for this, since many threads with a batch each would run out of
 * descriptors. Linux reports a failed write to the first sync, by whichever descriptor. */
static int sync_entry(struct entry entry, bool is_folder) {
    int descriptor = RETRY(openat(entry.folder, entry.name, O_RDONLY | O_CLOEXEC));
    if (descriptor < 0)
        return errno;
    int number = RETRY(is_folder ? fsync(descriptor) : fdatasync(descriptor)) == 0 ? 0 : errno;
    close(descriptor);
    return is_folder && number == EINVAL ? 0 : number;
}

static int make_parents(struct entry entry) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s", entry.name);
    for (char *slash = path; (slash = strchr(slash, '/')); *slash++ = '/') {
        *slash = '\0';
        if (mkdirat(entry.folder, path, ACCESSPERMS) != 0 && errno != EEXIST)
            return errno;
    }
    return 0;
}

static int move_into_place(const struct mutable_folder *folder,
                           const struct replacement *replacement) {
    struct entry to = {folder->descriptor, replacement->key};
    if (!replacement->count)
        return unlinkat(to.folder, to.name, 0) == 0 ? 0 : errno;
    struct temporary_name name = name_of(replacement);
    struct entry from = {folder->temp_dir.descriptor, name.text};
    int (*move)(struct entry, struct entry) =
        replacement->old && !replacement->old->is_there ? move_to_free_name : move_over;
    int number = move(from, to);
    if (number == ENOENT && !(number = make_parents(to)))
        number = move(from, to);
    return number;
}

/* Writers that depend on the old file lock it around their check and rename. One that finds it
 * locked has lost already. Gives EEXIST for a loss. */
static int move_if_unchanged(const struct mutable_folder *folder,
                             const struct replacement *replacement) {
    int old = replacement->old->descriptor;
    if (flock(old, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK)
        return EEXIST;
    struct stat then, now;
    int number =
        fstat(old, &then) == 0 && fstatat(folder->descriptor, replacement->key, &now, 0) == 0
            ? 0
            : errno;
    if (!number)
        number = then.st_ino == now.st_ino && then.st_dev == now.st_dev
                     ? move_into_place(folder, replacement)
                     : EEXIST;
    else if (number == ENOENT || number == ESTALE)
        number = EEXIST;
    flock(old, LOCK_UN);
    return number;
}

/* All the folders above it, since whoever made one may not have synced its name yet. */
static int note_parents(struct mutable_folder *folder, const char *key) {
    struct store_listing *noted = &folder->unsynced;
    char path[PATH_MAX];
    snprintf(path, sizeof path, "./%s", key);
    int number = 0;
    pthread_mutex_lock(&folder->mutex);
    for (char *slash; !number && (slash = strrchr(path, '/'));) {
        *slash = '\0';
        size_t index = noted->count - smaller(noted->count, RECENT_FOLDERS);
        while (index < noted->count && strcmp(noted->names[index], path) != 0)
            index++;
        if (index < noted->count)
            break;
        number = store_listing_add(noted, path) ? 0 : ENOMEM;
    }
    pthread_mutex_unlock(&folder->mutex);
    return number;
}

static int commit(struct mutable_folder *folder, struct replacement *replacement) {
    const struct old_object *old = replacement->old;
    int number = old && old->is_there ? move_if_unchanged(folder, replacement)
                                      : move_into_place(folder, replacement);
    replacement->has_lost = old && number == EEXIST;
    if (replacement->has_lost && replacement->count)
        temp_dir_remove(&folder->temp_dir, name_of(replacement).text);
    if (replacement->has_lost || (number == ENOENT && !replacement->count))
        return 0;
    return number || !folder->is_durable ? number : note_parents(folder, replacement->key);
}

duct_status local_replace(struct mutable_folder *folder, struct replacement *replacements,
                          size_t count, duct_error *error) {
    enum { WRITE, SYNC, COMMIT };
    bool is_batch = folder->is_durable && count > 1;
    for (int step = WRITE; step <= COMMIT; step++) {
        for (struct replacement *each = replacements; each < replacements + count; each++) {
            int number = 0;
            if (step == COMMIT)
                number = commit(folder, each);
            else if (step == WRITE && each->count)
                number = write_temporary(folder, each, folder->is_durable && !is_batch);
            else if (is_batch && each->count)
                number = sync_entry((struct entry){folder->temp_dir.descriptor, name_of(each).text},
                                    false);
            if (number) {
                duct_status status = fail_errno(error, number, "cannot write", NULL);
                store_name_key(folder->reader, each->key, error);
                return status;
            }
        }
    }
    pthread_mutex_lock(&folder->mutex);
    bool is_full = folder->unsynced.count > MOST_UNSYNCED;
    pthread_mutex_unlock(&folder->mutex);
    return is_full ? local_sync_changed(folder, error) : DUCT_OK;
}

struct syncing {
    const struct mutable_folder *folder;
    struct store_listing names;
};

static duct_status sync_one(void *context, size_t index, duct_error *error) {
    const struct syncing *syncing = context;
    const char **name = &syncing->names.names[index];
    int number = index && strcmp(*name, name[-1]) == 0
                     ? 0
                     : sync_entry((struct entry){syncing->folder->descriptor, *name}, true);
    return number ? fail_errno(error, number, syncing->folder->path, "cannot sync") : DUCT_OK;
}

duct_status local_sync_changed(struct mutable_folder *folder, duct_error *error) {
    pthread_mutex_lock(&folder->mutex);
    struct syncing syncing = {folder, folder->unsynced};
    folder->unsynced = (struct store_listing){0};
    pthread_mutex_unlock(&folder->mutex);
    store_listing_sort(&syncing.names);
    size_t count = syncing.names.count;
    duct_status status =
        thread_for_each(count, (unsigned)smaller(1 + count / SYNCS_PER_THREAD, SYNCING_THREADS),
                        sync_one, &syncing, error);
    store_listing_free(&syncing.names);
    return status;
}
