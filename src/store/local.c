#include "store/local.h"

#include "base/arithmetic.h"
#include "base/error.h"
#include "store/page_cache.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

/* Files that keep their descriptors, two each at most, take a quarter of the process's limit. */
enum { DESCRIPTORS_PER_KEPT_FILE = 8 };
static atomic_ulong kept_files;

static bool may_keep_another_file(void) {
    struct rlimit limit = {0};
    getrlimit(RLIMIT_NOFILE, &limit);
    if (atomic_fetch_add(&kept_files, 1) < limit.rlim_cur / DESCRIPTORS_PER_KEPT_FILE)
        return true;
    kept_files--;
    return false;
}

static int open_for(const char *path, enum local_access access) {
    int descriptor;
    do
        descriptor = open(path, O_RDONLY | O_CLOEXEC | (access == LOCAL_DIRECT ? O_DIRECT : 0));
    while (descriptor < 0 && errno == EINTR);
    /* Readahead would fill the cache under `bypass`, and interleaved readers defeat it anyway.
     * page_cache_fill reads ahead where that is wanted. */
    if (descriptor >= 0 && access == LOCAL_BUFFERED)
        posix_fadvise(descriptor, 0, 0, POSIX_FADV_RANDOM);
    return descriptor;
}

static duct_status reopen(struct local_file *file, enum local_access access, int *descriptor,
                          duct_error *error) {
    int opened = -1;
    if (file->buffered >= 0) { /* reaches the same file even after a rename or an unlink */
        char link[64];
        snprintf(link, sizeof link, "/proc/self/fd/%d", file->buffered);
        opened = open_for(link, access);
    }
    if (opened < 0)
        opened = open_for(file->absolute_path, access);
    if (opened < 0)
        return fail_errno(error, errno, file->object.path, "cannot open it again");
    struct stat now;
    if (fstat(opened, &now) != 0 || now.st_dev != file->device || now.st_ino != file->inode) {
        close(opened);
        return FAIL(error, DUCT_ERROR_IO, "%s: the file was replaced after it was opened",
                    file->object.path);
    }
    *descriptor = opened;
    return DUCT_OK;
}

duct_status local_borrow(struct local_file *file, enum local_access access, int *descriptor,
                         duct_error *error) {
    *descriptor = access == LOCAL_DIRECT ? file->direct : file->buffered;
    if (*descriptor >= 0)
        return DUCT_OK;
    duct_status status = reopen(file, access, descriptor, error);
    if (!status && file->buffered >= 0)
        atomic_compare_exchange_strong(&file->direct, &(int){-1}, *descriptor);
    return status;
}

void local_give_back(struct local_file *file, int descriptor) {
    if (descriptor != file->buffered && descriptor != file->direct)
        close(descriptor);
}

static duct_status compare_with_opening(struct local_file *file, int descriptor,
                                        duct_error *error) {
    struct stat now;
    if (fstat(descriptor, &now) != 0)
        return fail_errno(error, errno, file->object.path, "cannot read");
    if ((uint64_t)now.st_size < file->object.size)
        return FAIL(error, DUCT_ERROR_IO,
                    "%s: the file shrank from %" PRIu64 " to %jd bytes after it was opened",
                    file->object.path, file->object.size, (intmax_t)now.st_size);
    if ((uint64_t)now.st_size != file->object.size || now.st_mtim.tv_sec != file->modified.tv_sec ||
        now.st_mtim.tv_nsec != file->modified.tv_nsec)
        return FAIL(error, DUCT_ERROR_IO, "%s: the file was written to after it was opened",
                    file->object.path);
    return DUCT_OK;
}

static duct_status fail_early_end(struct local_file *file, int descriptor, uint64_t offset,
                                  duct_error *error) {
    duct_status status = compare_with_opening(file, descriptor, error);
    if (status)
        return status;
    return FAIL(error, DUCT_ERROR_IO, "%s: the data ends at byte %" PRIu64 " of %" PRIu64,
                file->object.path, offset, file->object.size);
}

static void skip_filled(struct iovec **parts, size_t *count, size_t filled) {
    for (; *count && filled >= (*parts)->iov_len; ++*parts, --*count)
        filled -= (*parts)->iov_len;
    if (*count) {
        (*parts)->iov_base = (char *)(*parts)->iov_base + filled;
        (*parts)->iov_len -= filled;
    }
}

/* Reads until the parts are full or `needed_end` is reached. */
static duct_status read_parts(struct local_file *file, enum local_access access, uint64_t offset,
                              uint64_t needed_end, struct iovec *parts, size_t count,
                              duct_error *error) {
    int descriptor;
    duct_status status = local_borrow(file, access, &descriptor, error);
    if (status)
        return status;
    skip_filled(&parts, &count, 0);
    while (!status && count && offset < needed_end) {
        ssize_t filled = preadv(descriptor, parts, (int)smaller(count, IOV_MAX), (off_t)offset);
        if (filled > 0) {
            offset += (uint64_t)filled;
            skip_filled(&parts, &count, (size_t)filled);
        } else if (filled == 0) {
            status = fail_early_end(file, descriptor, offset, error);
        } else if (errno != EINTR) {
            /* O_DIRECT answers EINVAL at the odd offset where a shrunken file now ends. */
            int number = errno;
            status = compare_with_opening(file, descriptor, error);
            if (!status)
                status = fail_errno(error, number, file->object.path, "cannot read");
        }
    }
    local_give_back(file, descriptor);
    return status;
}

static duct_status local_read(struct store_object *object, uint64_t offset, struct iovec *parts,
                              size_t count, duct_error *error) {
    return read_parts(local_file_of(object), LOCAL_BUFFERED, offset, UINT64_MAX, parts, count,
                      error);
}

duct_status local_read_direct(struct local_file *file, uint64_t offset, void *data, size_t length,
                              size_t needed, duct_error *error) {
    return read_parts(file, LOCAL_DIRECT, offset, offset + needed, &(struct iovec){data, length}, 1,
                      error);
}

/* Some file systems accept the flag and refuse the read, so only a read proves it. */
size_t local_direct_alignment(struct local_file *file) {
    enum { LEAST = 4096, MOST = 65536 };
    int alignment = file->direct_alignment;
    for (int trial = LEAST; !alignment; trial *= 2) {
        duct_error error;
        void *block = aligned_alloc((size_t)trial, (size_t)trial);
        if (!block)
            return MOST;
        duct_status status = local_read_direct(file, 0, block, (size_t)trial, 1, &error);
        free(block);
        if (!status)
            file->direct_alignment = alignment = trial;
        else if (error.system_error != EINVAL && error.system_error != EOPNOTSUPP)
            return MOST; /* no verdict: the real read will report what is wrong */
        else if (trial == MOST)
            file->direct_alignment = alignment = -1;
    }
    return alignment < 0 ? 0 : (size_t)alignment;
}

static duct_status local_check_unchanged(struct store_object *object, duct_error *error) {
    struct local_file *file = local_file_of(object);
    int descriptor;
    duct_status status = local_borrow(file, LOCAL_BUFFERED, &descriptor, error);
    if (status)
        return status;
    status = compare_with_opening(file, descriptor, error);
    local_give_back(file, descriptor);
    return status;
}

static void local_close(struct store_object *object) {
    struct local_file *file = local_file_of(object);
    page_cache_detach(file);
    if (file->direct >= 0)
        close(file->direct);
    if (file->buffered >= 0) {
        close(file->buffered);
        kept_files--;
    }
    free(file->absolute_path);
    free(file);
}

static duct_status fail_to_open(const char *path, int number, duct_error *error) {
    struct stat link;
    bool dangling = number == ENOENT && lstat(path, &link) == 0;
    return fail_errno(error, number, path,
                      dangling ? "cannot follow the symbolic link" : "cannot open");
}

static duct_status describe(const char *path, int descriptor, struct local_file **result,
                            duct_error *error) {
    struct stat about;
    if (fstat(descriptor, &about) != 0)
        return fail_to_open(path, errno, error);
    struct local_file *file = malloc(sizeof *file + strlen(path) + 1);
    if (!file)
        return FAIL_MEMORY(error, path);
    *file = (struct local_file){
        .object = {&local_store, memcpy(file + 1, path, strlen(path) + 1), (uint64_t)about.st_size},
        .buffered = -1,
        .direct = -1,
        .absolute_path = realpath(path, NULL),
        .device = about.st_dev,
        .inode = about.st_ino,
        .modified = about.st_mtim,
    };
    if (!file->absolute_path) /* /proc/self/fd/N of an unlinked file has none */
        file->absolute_path = strdup(path);
    if (!file->absolute_path) {
        free(file);
        return FAIL_MEMORY(error, path);
    }
    *result = file;
    return DUCT_OK;
}

static duct_status local_open(const char *path, struct store_object **object, duct_error *error) {
    struct stat about; /* first, since opening a pipe would block */
    if (stat(path, &about) != 0)
        return fail_to_open(path, errno, error);
    if (!S_ISREG(about.st_mode))
        return FAIL(error, DUCT_ERROR_FORMAT, "%s: this is %s, not a regular file", path,
                    S_ISDIR(about.st_mode) ? "a folder" : "a pipe or a device");
    int descriptor = open_for(path, LOCAL_BUFFERED);
    if (descriptor < 0)
        return fail_to_open(path, errno, error);
    struct local_file *file = NULL;
    duct_status status = describe(path, descriptor, &file, error);
    if (status) {
        close(descriptor);
        return status;
    }
    page_cache_attach(file, descriptor);
    if (may_keep_another_file())
        file->buffered = descriptor;
    else
        close(descriptor);
    *object = &file->object;
    return DUCT_OK;
}

static duct_status local_list(const char *folder, struct store_listing *listing,
                              duct_error *error) {
    DIR *directory = opendir(folder);
    if (!directory)
        return fail_errno(error, errno, folder, "cannot list");
    duct_status status = DUCT_OK;
    for (struct dirent *entry; !status && (errno = 0, entry = readdir(directory));)
        if (strcmp(entry->d_name, ".") != 0 && strcmp(entry->d_name, "..") != 0 &&
            !store_listing_add(listing, entry->d_name))
            status = FAIL_MEMORY(error, folder);
    if (!status && errno)
        status = fail_errno(error, errno, folder, "cannot list");
    closedir(directory);
    return status;
}

static bool local_is_folder(const char *path) {
    struct stat about;
    return stat(path, &about) == 0 && S_ISDIR(about.st_mode);
}

const struct store local_store = {
    .is_folder = local_is_folder,
    .list = local_list,
    .open = local_open,
    .read = local_read,
    .check_unchanged = local_check_unchanged,
    .close = local_close,
};
