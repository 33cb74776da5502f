/* Preloaded, it stands between a program and the calls that change files, and names each on
 * standard error.
 *
 * TENSORDUCT_TEST_FAULT_AT  the call to hit: its number, or its name or its file's
 * TENSORDUCT_TEST_FAULT     the errno that it fails with; 0 kills the process, and -1 stops it
 * TENSORDUCT_TEST_LACKS     what the file system lacks: "rename", its "flags" as NFS does, or
 *                           "seeking", so that it only appends
 */
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/sendfile.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

static const char *setting(const char *name) {
    const char *text = getenv(name);
    return text ? text : "";
}

static bool fails(const char *call, const char *path) {
    static atomic_long calls;
    const char *slash = strrchr(path, '/'), *name = slash ? slash + 1 : path,
               *due = setting("TENSORDUCT_TEST_FAULT_AT");
    bool is_due = ++calls == strtol(due, NULL, 10) ||
                  (*due > '9' && (strcmp(due, call) == 0 || strcmp(due, name) == 0));
    dprintf(STDERR_FILENO, "%s %s %s\n", is_due ? "fault" : "call", call, name);
    errno = (int)strtol(setting("TENSORDUCT_TEST_FAULT"), NULL, 10);
    if (is_due && !errno)
        kill(getpid(), SIGKILL);
    if (is_due && errno < 0)
        return raise(SIGSTOP);
    return is_due;
}

static bool fails_on(const char *call, int descriptor) {
    char link[32], path[4096] = "";
    snprintf(link, sizeof link, "/proc/self/fd/%d", descriptor);
    bool has_path = readlink(link, path, sizeof path - 1) > 0;
    char *note = strstr(path, " (deleted)"); /* the tests split a line at its spaces */
    if (note)
        *note = '\0';
    return fails(call, has_path ? path : link);
}

static bool lacks(const char *feature, int number) {
    errno = number;
    return strcmp(setting("TENSORDUCT_TEST_LACKS"), feature) == 0;
}

#define REAL(name) ((__typeof__(&(name)))dlsym(RTLD_NEXT, #name))

int open(const char *path, int flags, ...) {
    va_list rest;
    va_start(rest, flags);
    mode_t mode = flags & O_CREAT ? va_arg(rest, mode_t) : 0;
    va_end(rest);
    return flags & O_CREAT && fails("create", path) ? -1 : REAL(open)(path, flags, mode);
}

/* As over quota on NFS, the end of the file is lost. */
int close(int descriptor) {
    struct stat about;
    bool is_written = fstat(descriptor, &about) == 0 && S_ISREG(about.st_mode) &&
                      (fcntl(descriptor, F_GETFL) & O_ACCMODE) == O_WRONLY;
    if (!is_written || !fails_on("close", descriptor))
        return REAL(close)(descriptor);
    int number = errno;
    if (ftruncate(descriptor, about.st_size / 2) != 0)
        abort();
    REAL(close)(descriptor);
    errno = number;
    return -1;
}

ssize_t sendfile(int to, int from, off_t *offset, size_t count) {
    return fails_on("copy", to) ? -1 : REAL(sendfile)(to, from, offset, count);
}

int linkat(int from_folder, const char *from, int to_folder, const char *to, int flags) {
    return fails("link", to) ? -1 : REAL(linkat)(from_folder, from, to_folder, to, flags);
}

/* It changes nothing, so it only fails. A save's journal knows files by what it gives. */
int fstatat(int folder, const char *name, struct stat *about, int flags) {
    return *setting("TENSORDUCT_TEST_FAULT") > '0' && fails("stat", name)
               ? -1
               : REAL(fstatat)(folder, name, about, flags);
}

int mkdir(const char *path, mode_t mode) {
    return fails("mkdir", path) ? -1 : REAL(mkdir)(path, mode);
}

int rmdir(const char *path) {
    return fails("rmdir", path) ? -1 : REAL(rmdir)(path);
}

int fallocate(int descriptor, int mode, off_t offset, off_t length) {
    return lacks("seeking", EOPNOTSUPP) || fails_on("reserve", descriptor)
               ? -1
               : REAL(fallocate)(descriptor, mode, offset, length);
}

static bool cannot_write_at(int descriptor, off_t offset) {
    struct stat about;
    return fstat(descriptor, &about) == 0 && about.st_size != offset && lacks("seeking", EINVAL);
}

ssize_t pwrite(int descriptor, const void *data, size_t length, off_t offset) {
    return cannot_write_at(descriptor, offset) ? -1
                                               : REAL(pwrite)(descriptor, data, length, offset);
}

ssize_t pwritev(int descriptor, const struct iovec *parts, int count, off_t offset) {
    return cannot_write_at(descriptor, offset) || fails_on("write", descriptor)
               ? -1
               : REAL(pwritev)(descriptor, parts, count, offset);
}

int fsync(int descriptor) {
    return fails_on("sync", descriptor) ? -1 : REAL(fsync)(descriptor);
}

int fdatasync(int descriptor) {
    return fails_on("sync", descriptor) ? -1 : REAL(fdatasync)(descriptor);
}

int renameat(int from_folder, const char *from, int to_folder, const char *to) {
    return lacks("rename", ENOSYS) || fails("rename", to)
               ? -1
               : REAL(renameat)(from_folder, from, to_folder, to);
}

int renameat2(int from_folder, const char *from, int to_folder, const char *to, unsigned flags) {
    if (lacks("rename", ENOSYS) || lacks("flags", EINVAL))
        return -1;
    return fails(flags & RENAME_EXCHANGE ? "exchange" : "rename", to)
               ? -1
               : REAL(renameat2)(from_folder, from, to_folder, to, flags);
}

int mkdirat(int folder, const char *name, mode_t mode) {
    return fails("mkdir", name) ? -1 : REAL(mkdirat)(folder, name, mode);
}

int unlinkat(int folder, const char *name, int flags) {
    return fails("unlink", name) ? -1 : REAL(unlinkat)(folder, name, flags);
}
