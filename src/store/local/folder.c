#include "store/local/folder.h"

#include "base/arithmetic.h"
#include "base/digest.h"
#include "base/error.h"
#include "base/retry.h"
#include "store/local/file.h"
#include "store/local/page_cache.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

_Static_assert(FETCH_SLACK >= 2 * LEAST_DIRECT_ALIGNMENT, "a range is widened at both ends");

/* Filling reads whole huge pages, which a smaller range would not repay. */
#define LEAST_FILLED_BYTES (512 * KIB)

struct local_folder {
    struct store_folder base;
    int descriptor;
    char *absolute_path;
    dev_t device;
    ino_t inode;
    bool has_no_server, may_be_mapped;
    char path[];
};

void local_close_folder(struct store_folder *base) {
    struct local_folder *folder = (struct local_folder *)base;
    if (folder->descriptor >= 0)
        close(folder->descriptor);
    free(folder->absolute_path);
    free(folder);
}

/* A user may be let into a folder, and not into those above it. */
static char *resolved(const char *path) {
    char *absolute = RETRY_POINTER(realpath(path, NULL));
    return absolute || errno != EACCES ? absolute : strdup(path);
}

duct_status local_open_folder(struct remote *remote, const char *path, struct store_folder **result,
                              duct_error *error) {
    (void)remote;
    struct local_folder *folder = calloc(1, sizeof *folder + strlen(path) + 1);
    if (!folder)
        return FAIL_MEMORY(error, path);
    folder->base = (struct store_folder){.path = memcpy(folder->path, path, strlen(path) + 1)};
    folder->descriptor = RETRY(open(path, O_PATH | O_DIRECTORY | O_CLOEXEC));
    struct stat about;
    if (folder->descriptor < 0 || RETRY(fstat(folder->descriptor, &about)) != 0 ||
        !(folder->absolute_path = resolved(path))) {
        duct_status status = fail_errno(error, errno, path, "cannot open");
        local_close_folder(&folder->base);
        return status;
    }
    folder->device = about.st_dev;
    folder->inode = about.st_ino;
    folder->has_no_server = page_cache_has_no_server(folder->descriptor);
    folder->may_be_mapped = folder->has_no_server || page_cache_may_map(folder->descriptor);
    *result = &folder->base;
    return DUCT_OK;
}

bool local_is_in_place(struct store_folder *base) {
    const struct local_folder *folder = (struct local_folder *)base;
    struct stat about;
    return RETRY(stat(folder->absolute_path, &about)) == 0 && about.st_dev == folder->device &&
           about.st_ino == folder->inode;
}

const char *store_folder_location(const struct store_folder *folder) {
    return folder->names->close_folder != local_close_folder
               ? NULL
               : ((const struct local_folder *)folder)->absolute_path;
}

/* A link that leads nowhere, as git-annex leaves them, stands for data that is not here. */
static bool has_dangling_link(int folder, const char *key) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s", key);
    for (char *end = path + strlen(path); end; end = strrchr(path, '/')) {
        struct stat about;
        *end = '\0';
        if (RETRY(fstatat(folder, path, &about, AT_SYMLINK_NOFOLLOW)) == 0)
            return S_ISLNK(about.st_mode) && RETRY(fstatat(folder, path, &about, 0)) != 0;
    }
    return false;
}

static duct_status fail_to_open(int folder, const char *key, int number, duct_error *error) {
    if (number == ENOENT && has_dangling_link(folder, key))
        return FAIL(error, DUCT_ERROR_IO, "it is behind a symbolic link that leads nowhere");
    return fail_errno(error, number, "cannot open", NULL);
}

static uint64_t nanoseconds(struct timespec time) {
    return (uint64_t)time.tv_sec * 1000000000 + (uint64_t)time.tv_nsec;
}

static struct store_version version_of(const struct stat *about) {
    return (struct store_version){
        .size = (uint64_t)about->st_size,
        .mark = nanoseconds(about->st_mtim) + about->st_ino * 0x9e3779b97f4a7c15,
        .stamp = nanoseconds(about->st_ctim),
        .is_known = true,
        .is_settled = about->st_mtim.tv_sec < time(NULL) - SETTLING_SECONDS};
}

static duct_status take_version(int descriptor, struct store_fetch *fetch, struct stat *about,
                                duct_error *error) {
    if (RETRY(fstat(descriptor, about)) != 0)
        return fail_errno(error, errno, "cannot read", NULL);
    if (!S_ISREG(about->st_mode))
        return FAIL(error, DUCT_ERROR_FORMAT, "this is %s, not a regular file",
                    S_ISDIR(about->st_mode) ? "a folder" : "a pipe or a device");
    return store_meet_version(&fetch->version, version_of(about), error);
}

/* A file that loses its name meanwhile gets a new ctime, and is none the worse for it. */
static duct_status check_after_reading(int descriptor, struct store_fetch *fetch,
                                       duct_error *error) {
    struct stat about;
    if (RETRY(fstat(descriptor, &about)) != 0)
        return fail_errno(error, errno, "cannot read", NULL);
    struct store_version found = version_of(&about);
    found.stamp = fetch->version.stamp;
    return store_meet_version(&fetch->version, found, error);
}

/* Returns an errno, or ENODATA if the file ends within the first `needed` bytes. */
static int read_all(int descriptor, uint64_t offset, unsigned char *data, size_t length,
                    size_t needed) {
    for (size_t done = 0; done < needed;) {
        ssize_t count = pread(descriptor, data + done, length - done, (off_t)(offset + done));
        if (count > 0)
            done += (size_t)count;
        else if (!count || errno != EINTR)
            return count ? errno : ENODATA;
    }
    return 0;
}

/* `number` is what read_all gave. A change to the file is the better explanation. */
static duct_status judge_read(int descriptor, int number, struct store_fetch *fetch,
                              duct_error *error) {
    duct_status status = check_after_reading(descriptor, fetch, error);
    return status || !number ? status : fail_errno(error, number, "cannot read", NULL);
}

/* If O_DIRECT fails, a buffered read succeeds or finds the reason. */
duct_status local_finish_fetch(struct store_fetch *fetch, duct_error *error) {
    int descriptor = fetch->direct.descriptor, number = 0;
    size_t head = fetch->direct.head, needed = fetch->direct.needed;
    fetch->has_bypassed =
        (fetch->direct.result > 0 && (size_t)fetch->direct.result >= needed) ||
        !read_all(descriptor, fetch->direct.offset, fetch->data, fetch->direct.length, needed);
    if (fetch->has_bypassed) {
        fetch->data += head;
    } else {
        fcntl(descriptor, F_SETFL, 0);
        number = read_all(descriptor, fetch->direct.offset + head, fetch->data, needed - head,
                          needed - head);
    }
    duct_status status = judge_read(descriptor, number, fetch, error);
    close(descriptor);
    fetch->direct.is_pending = false;
    return status;
}

static duct_status read_part(int descriptor, bool may_map, struct store_fetch *fetch,
                             duct_error *error) {
    uint64_t size = fetch->version.size;
    if (fetch->part == FETCH_WHOLE ? size > fetch->length
                                   : fetch->part == FETCH_TAIL && size < fetch->length)
        return DUCT_OK;
    uint64_t offset = fetch->part == FETCH_TAIL ? size - fetch->length : fetch->offset;
    size_t length = smaller(fetch->length, size - smaller(offset, size));
    if (length && fetch->should_bypass &&
        (fetch->must_bypass || !may_map || !page_cache_holds(descriptor, offset, length)) &&
        fcntl(descriptor, F_SETFL, O_DIRECT) == 0) {
        fetch->direct.is_pending = true;
        fetch->direct.descriptor = descriptor;
        fetch->direct.head = offset % LEAST_DIRECT_ALIGNMENT;
        fetch->direct.offset = offset - fetch->direct.head;
        fetch->direct.needed = fetch->direct.head + length;
        fetch->direct.length = round_up(fetch->direct.needed, LEAST_DIRECT_ALIGNMENT);
        fetch->direct.result = 0;
        return DUCT_OK;
    }
    if (!fetch->data)
        return DUCT_OK;
    if (may_map && fetch->is_likely_cold && length >= LEAST_FILLED_BYTES)
        page_cache_fill_once(descriptor, size, offset, length);
    return judge_read(descriptor, read_all(descriptor, offset, fetch->data, length, length), fetch,
                      error);
}

/* Without O_NONBLOCK, opening a pipe would block. */
static int open_key(const struct local_folder *folder, const char *key) {
    return RETRY(openat(folder->descriptor, key, O_RDONLY | O_NONBLOCK | O_CLOEXEC));
}

/* A link may lead to another file system. */
static bool may_map(const struct local_folder *folder, int descriptor, const struct stat *about) {
    return about->st_dev == folder->device ? folder->may_be_mapped : page_cache_may_map(descriptor);
}

duct_status local_fetch(struct store_folder *base, struct store_fetch *fetch, duct_error *error) {
    const struct local_folder *folder = (struct local_folder *)base;
    long accesses = page_cache_storage_accesses(folder->has_no_server);
    int descriptor = open_key(folder, fetch->key);
    if (descriptor < 0) {
        fetch->version.is_outdated = fetch->version.is_known && errno == ENOENT;
        return fail_to_open(folder->descriptor, fetch->key, errno, error);
    }
    struct stat about;
    duct_status status = take_version(descriptor, fetch, &about, error);
    bool wants_map = fetch->should_bypass || fetch->is_likely_cold;
    if (!status)
        status =
            read_part(descriptor, wants_map && may_map(folder, descriptor, &about), fetch, error);
    if (!fetch->direct.is_pending)
        close(descriptor);
    else if (!fetch->may_queue)
        status = local_finish_fetch(fetch, error);
    fetch->has_waited =
        fetch->direct.is_pending || page_cache_storage_accesses(folder->has_no_server) != accesses;
    return status;
}

/* NFS answers a stat from what it remembers, and asks its server at an open. A failure is left for
 * the fetch to meet. */
duct_status local_is_current(struct store_folder *base, const char *key,
                             const struct store_version *version, bool *is_current,
                             duct_error *error) {
    (void)error;
    const struct local_folder *folder = (struct local_folder *)base;
    struct stat about;
    int descriptor = folder->has_no_server ? -1 : open_key(folder, key);
    *is_current = folder->has_no_server ? RETRY(fstatat(folder->descriptor, key, &about, 0)) == 0
                                        : descriptor >= 0 && RETRY(fstat(descriptor, &about)) == 0;
    if (descriptor >= 0)
        close(descriptor);
    if (*is_current) {
        struct store_version found = version_of(&about);
        *is_current = store_is_same_version(version, &found);
    }
    return DUCT_OK;
}

/* A folder that is removed and made again often gets its old inode number. */
uint64_t local_identify_parent(struct store_folder *base, const char *key) {
    char parent[PATH_MAX];
    const char *slash = strrchr(key, '/');
    snprintf(parent, sizeof parent, "%.*s", slash ? (int)(slash - key) : 0, key);
    struct statx about;
    if (statx(((struct local_folder *)base)->descriptor, parent, AT_EMPTY_PATH,
              STATX_INO | STATX_BTIME, &about) != 0)
        return 0;
    struct timespec born = {about.stx_btime.tv_sec, about.stx_btime.tv_nsec};
    return digest_add_number(digest_add_number(1, about.stx_ino),
                             about.stx_mask & STATX_BTIME ? nanoseconds(born) : 0);
}
