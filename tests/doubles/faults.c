/* Preloaded, it stands between a program and the calls that change files. Call number
 * TENSORDUCT_TEST_FAULT_AT kills the process, or fails with the errno TENSORDUCT_TEST_FAULT. Each
 * call is named on standard error. */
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
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

static long setting(const char *name) {
    const char *text = getenv(name);
    return text ? strtol(text, NULL, 10) : 0;
}

static bool fails(const char *call, const char *path) {
    static atomic_long calls;
    const char *slash = strrchr(path, '/');
    bool is_due = ++calls == setting("TENSORDUCT_TEST_FAULT_AT");
    dprintf(STDERR_FILENO, "%s %s %s\n", is_due ? "fault" : "call", call, slash ? slash + 1 : path);
    errno = (int)setting("TENSORDUCT_TEST_FAULT");
    if (is_due && !errno)
        kill(getpid(), SIGKILL);
    return is_due;
}

static bool fails_on(const char *call, int descriptor) {
    char link[32], path[4096] = "";
    snprintf(link, sizeof link, "/proc/self/fd/%d", descriptor);
    return fails(call, readlink(link, path, sizeof path - 1) > 0 ? path : link);
}

#define REAL(name) ((__typeof__(&(name)))dlsym(RTLD_NEXT, #name))

int open(const char *path, int flags, ...) {
    va_list rest;
    va_start(rest, flags);
    mode_t mode = flags & O_CREAT ? va_arg(rest, mode_t) : 0;
    va_end(rest);
    return flags & O_CREAT && fails("create", path) ? -1 : REAL(open)(path, flags, mode);
}

int mkdir(const char *path, mode_t mode) {
    return fails("mkdir", path) ? -1 : REAL(mkdir)(path, mode);
}

int rmdir(const char *path) {
    return fails("rmdir", path) ? -1 : REAL(rmdir)(path);
}

int fallocate(int descriptor, int mode, off_t offset, off_t length) {
    return fails_on("reserve", descriptor) ? -1 : REAL(fallocate)(descriptor, mode, offset, length);
}

ssize_t pwritev(int descriptor, const struct iovec *parts, int count, off_t offset) {
    return fails_on("write", descriptor) ? -1 : REAL(pwritev)(descriptor, parts, count, offset);
}

int fsync(int descriptor) {
    return fails_on("sync", descriptor) ? -1 : REAL(fsync)(descriptor);
}

int fdatasync(int descriptor) {
    return fails_on("sync", descriptor) ? -1 : REAL(fdatasync)(descriptor);
}

int renameat(int from_folder, const char *from, int to_folder, const char *to) {
    return fails("rename", to) ? -1 : REAL(renameat)(from_folder, from, to_folder, to);
}

int renameat2(int from_folder, const char *from, int to_folder, const char *to, unsigned flags) {
    return fails("exchange", to) ? -1 : REAL(renameat2)(from_folder, from, to_folder, to, flags);
}

int mkdirat(int folder, const char *name, mode_t mode) {
    return fails("mkdir", name) ? -1 : REAL(mkdirat)(folder, name, mode);
}

int unlinkat(int folder, const char *name, int flags) {
    return fails("unlink", name) ? -1 : REAL(unlinkat)(folder, name, flags);
}
