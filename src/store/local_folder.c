#include "store/local_folder.h"

#include "base/arithmetic.h"
#include "base/error.h"
#include "store/local.h"
#include "store/page_cache.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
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
    bool has_no_server;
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
    char *absolute = realpath(path, NULL);
    return absolute || errno != EACCES ? absolute : strdup(path);
}

duct_status local_open_folder(struct remote *remote, const char *path, struct store_folder **result,
                              duct_error *error) {
    (void)remote;
    struct local_folder *folder = calloc(1, sizeof *folder + strlen(path) + 1);
    if (!folder)
        return FAIL_MEMORY(error, path);
    folder->base =
        (struct store_folder){&local_store, memcpy(folder->path, path, strlen(path) + 1)};
    folder->descriptor = open(path, O_PATH | O_DIRECTORY | O_CLOEXEC);
    struct stat about;
    if (folder->descriptor < 0 || fstat(folder->descriptor, &about) != 0 ||
        !(folder->absolute_path = resolved(path))) {
        duct_status status = fail_errno(error, errno, path, "cannot open");
        local_close_folder(&folder->base);
        return status;
    }
    folder->device = about.st_dev;
    folder->inode = about.st_ino;
    folder->has_no_server = page_cache_has_no_server(folder->descriptor);
    *result = &folder->base;
    return DUCT_OK;
}

bool local_is_in_place(struct store_folder *base) {
    const struct local_folder *folder = (struct local_folder *)base;
    struct stat about;
    return stat(folder->absolute_path, &about) == 0 && about.st_dev == folder->device &&
           about.st_ino == folder->inode;
}

bool store_folder_lies_in(const struct store_folder *folder, const char *path) {
    if (folder->store != &local_store)
        return false;
    const char *own = ((const struct local_folder *)folder)->absolute_path;
    return strncmp(own, path, strlen(path)) == 0 && strchr("/", own[strlen(path)]);
}

/* A link that leads nowhere, as git-annex leaves them, stands for data that is not here. */
static bool has_dangling_link(int folder, const char *key) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s", key);
    for (char *end = path + strlen(path); end; end = strrchr(path, '/')) {
        struct stat about;
        *end = '\0';
        if (fstatat(folder, path, &about, AT_SYMLINK_NOFOLLOW) == 0)
            return S_ISLNK(about.st_mode) && fstatat(folder, path, &about, 0) != 0;
    }
    return false;
}

static duct_status fail_to_open(int folder, const char *key, int number, duct_error *error) {
    if (number == ENOENT && has_dangling_link(folder, key))
        return FAIL(error, DUCT_ERROR_IO, "it is behind a symbolic link that leads nowhere");
    return fail_errno(error, number, "cannot open", NULL);
}

static duct_status take_version(int descriptor, struct store_fetch *fetch, duct_error *error) {
    struct stat about;
    if (fstat(descriptor, &about) != 0)
        return fail_errno(error, errno, "cannot read", NULL);
    if (!S_ISREG(about.st_mode))
        return FAIL(error, DUCT_ERROR_FORMAT, "this is %s, not a regular file",
                    S_ISDIR(about.st_mode) ? "a folder" : "a pipe or a device");
    uint64_t modified =
        (uint64_t)about.st_mtim.tv_sec * 1000000000 + (uint64_t)about.st_mtim.tv_nsec;
    struct store_version found = {(uint64_t)about.st_size,
                                  modified + about.st_ino * 0x9e3779b97f4a7c15, true};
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

/* A failure is left for the buffered read to meet. */
static bool read_direct(int descriptor, struct store_fetch *fetch, uint64_t offset, size_t length) {
    size_t head = offset % LEAST_DIRECT_ALIGNMENT;
    if (page_cache_holds(descriptor, offset, length) || fcntl(descriptor, F_SETFL, O_DIRECT) != 0)
        return false;
    if (read_all(descriptor, offset - head, fetch->data,
                 round_up(head + length, LEAST_DIRECT_ALIGNMENT), head + length)) {
        fcntl(descriptor, F_SETFL, 0);
        return false;
    }
    fetch->data += head;
    return true;
}

static duct_status read_part(int descriptor, struct store_fetch *fetch, duct_error *error) {
    uint64_t size = fetch->version.size;
    if (fetch->part == FETCH_WHOLE ? size > fetch->length
                                   : fetch->part == FETCH_TAIL && size < fetch->length)
        return DUCT_OK;
    uint64_t offset = fetch->part == FETCH_TAIL ? size - fetch->length : fetch->offset;
    size_t length = smaller(fetch->length, size - smaller(offset, size));
    fetch->has_bypassed =
        length && fetch->should_bypass && read_direct(descriptor, fetch, offset, length);
    if (!fetch->has_bypassed && fetch->is_likely_cold && length >= LEAST_FILLED_BYTES)
        page_cache_fill_once(descriptor, size, offset, length);
    int number =
        fetch->has_bypassed ? 0 : read_all(descriptor, offset, fetch->data, length, length);
    duct_status status = take_version(descriptor, fetch, error);
    return status || !number ? status : fail_errno(error, number, "cannot read", NULL);
}

duct_status local_fetch(struct store_folder *base, struct store_fetch *fetch, duct_error *error) {
    int folder = ((struct local_folder *)base)->descriptor, descriptor;
    bool has_no_server = ((struct local_folder *)base)->has_no_server;
    long accesses = page_cache_storage_accesses(has_no_server);
    do /* without O_NONBLOCK, opening a pipe would block */
        descriptor = openat(folder, fetch->key, O_RDONLY | O_NONBLOCK | O_CLOEXEC);
    while (descriptor < 0 && errno == EINTR);
    if (descriptor < 0)
        return fail_to_open(folder, fetch->key, errno, error);
    duct_status status = take_version(descriptor, fetch, error);
    if (!status)
        status = read_part(descriptor, fetch, error);
    close(descriptor);
    fetch->has_waited = page_cache_storage_accesses(has_no_server) != accesses;
    return status;
}
