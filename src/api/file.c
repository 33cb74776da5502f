/* Opening raw files, and what is done to one as a whole. */
#include "api/file.h"

#include "api/sized.h"
#include "base/error.h"
#include "base/system_file.h"
#include "engine/engine.h"
#include "store/local/io.h"
#include "store/local/local.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>

static duct_status open_file(const char *path, const char *name, int flags,
                             const duct_open_options *options, duct_file **result,
                             duct_error *error) {
    duct_open_options ours = DUCT_OPEN_OPTIONS_INIT;
    duct_status status = sized_import(&ours, options, "duct_open_options", error);
    if (status)
        return status;
    duct_file *file = calloc(1, sizeof *file);
    if (!file)
        return FAIL_MEMORY(error, name);
    status = local_open_raw(path, name, flags, &file->local, error);
    if (status) {
        free(file);
        return status;
    }
    file->references = 1;
    file->engine = engine_retain(ours.engine);
    *result = file;
    return DUCT_OK;
}

static bool flags_agree(unsigned flags) {
    unsigned changing = DUCT_FILE_CREATE | DUCT_FILE_TRUNCATE | DUCT_FILE_EXCLUSIVE;
    if (!(flags & DUCT_FILE_WRITE))
        return flags == DUCT_FILE_READ;
    return !(flags & ~(DUCT_FILE_READ | DUCT_FILE_WRITE | changing)) &&
           (flags & DUCT_FILE_CREATE || !(flags & DUCT_FILE_EXCLUSIVE));
}

duct_status duct_file_open(const char *path, unsigned flags, const duct_open_options *options,
                           duct_file **file, duct_error *error) {
    if (!path || !*path)
        return FAIL(error, DUCT_ERROR_ARGUMENT, "the path is empty");
    if (store_is_url(path))
        return store_refuse_url(path, "raw ranges need a local file; load and save take URLs",
                                error);
    if (!flags_agree(flags))
        return FAIL(error, DUCT_ERROR_ARGUMENT, "%s: the flags %#x do not go together", path,
                    flags);
    int access = !(flags & DUCT_FILE_WRITE) ? O_RDONLY : flags & DUCT_FILE_READ ? O_RDWR : O_WRONLY;
    int changes = (flags & DUCT_FILE_CREATE ? O_CREAT : 0) |
                  (flags & DUCT_FILE_TRUNCATE ? O_TRUNC : 0) |
                  (flags & DUCT_FILE_EXCLUSIVE ? O_EXCL : 0);
    return open_file(path, path, access | changes, options, file, error);
}

duct_status duct_file_open_descriptor(int descriptor, const char *name,
                                      const duct_open_options *options, duct_file **file,
                                      duct_error *error) {
    char link[DESCRIPTOR_LINK_BYTES], target[PATH_MAX];
    descriptor_link(link, descriptor);
    if (!name)
        name = descriptor_path(target, descriptor);
    int flags = fcntl(descriptor, F_GETFL);
    if (flags < 0 || flags & O_PATH)
        return FAIL(error, DUCT_ERROR_ARGUMENT, "%s: descriptor %d is not open for I/O", name,
                    descriptor);
    return open_file(link, name, flags & O_ACCMODE, options, file, error);
}

void duct_file_close(duct_file *file) {
    if (!file || --file->references)
        return;
    store_close(&file->local->object);
    engine_release(file->engine);
    free(file);
}

duct_status file_check_access(const duct_file *file, bool is_write, duct_error *error) {
    if (file->local->access_mode != (is_write ? O_RDONLY : O_WRONLY))
        return DUCT_OK;
    return FAIL(error, DUCT_ERROR_ARGUMENT, "%s: the file is not open for %s",
                file->local->object.path, is_write ? "writing" : "reading");
}

duct_status duct_file_size(duct_file *file, uint64_t *nbytes, duct_error *error) {
    return local_size(file->local, nbytes, error);
}

duct_status duct_file_truncate(duct_file *file, uint64_t nbytes, duct_error *error) {
    duct_status status = file_check_access(file, true, error);
    if (!status && nbytes > INT64_MAX)
        status = fail_errno(error, EFBIG, file->local->object.path, "cannot change the size");
    return status ? status : local_truncate(file->local, nbytes, error);
}

duct_status duct_file_flush(duct_file *file, duct_error *error) {
    return local_flush(file->local, error);
}

duct_status duct_file_sync(duct_file *file, duct_error *error) {
    return local_sync(file->local, error);
}
