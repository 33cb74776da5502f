#include "save/scratch_file.h"

#include "base/error.h"
#include "base/retry.h"
#include "store/path.h"

#include <fcntl.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

struct scratch_file {
    struct store_object object;
    int descriptor;
    const char *folder;
};

static duct_status fail(const struct scratch_file *file, int number, duct_error *error) {
    duct_status status = fail_errno(error, number, file->folder ? file->folder : "memory",
                                    "cannot keep the scratch file for rechunking");
    return WITH_PREFIX(status, error, "%s", file->object.path);
}

static duct_status move(const struct scratch_file *file, bool is_write, uint64_t offset,
                        unsigned char *data, size_t length, duct_error *error) {
    while (length) {
        ssize_t count = is_write ? RETRY(pwrite(file->descriptor, data, length, (off_t)offset))
                                 : RETRY(pread(file->descriptor, data, length, (off_t)offset));
        if (count <= 0)
            return fail(file, count ? errno : EIO, error);
        offset += (size_t)count, data += count, length -= (size_t)count;
    }
    return DUCT_OK;
}

static duct_status read_part(struct store_object *object, uint64_t offset, unsigned char *data,
                             size_t length, duct_error *error) {
    return move((struct scratch_file *)object, false, offset, data, length, error);
}

static duct_status write_part(struct store_object *object, uint64_t offset, unsigned char *data,
                              size_t length, duct_error *error) {
    return move((struct scratch_file *)object, true, offset, data, length, error);
}

static duct_status read_parts(struct store_object *object, uint64_t offset, struct iovec *parts,
                              size_t count, duct_error *error) {
    return store_each_part(read_part, object, offset, parts, count, error);
}

static duct_status write_parts(struct store_object *object, uint64_t offset, struct iovec *parts,
                               size_t count, duct_error *error) {
    return store_each_part(write_part, object, offset, parts, count, error);
}

static void close_file(struct store_object *object) {
    close(((struct scratch_file *)object)->descriptor);
    free(object);
}

static const struct store_reader scratch_reader = {.read = read_parts};
static const struct store_writer scratch_writer = {.put = write_parts, .close = close_file};

/* Not O_TMPFILE, which NFS lacks. */
static int open_unnamed(const char *folder) {
    char *name = store_path_inside(folder, "tensorduct-XXXXXX");
    int descriptor = name ? mkostemp(name, O_CLOEXEC) : -1, number = name ? errno : ENOMEM;
    if (descriptor >= 0)
        unlink(name);
    free(name);
    errno = number;
    return descriptor;
}

duct_status scratch_file_open(const char *folder, const char *path, struct store_object **object,
                              duct_error *error) {
    struct scratch_file *file = malloc(sizeof *file);
    if (!file)
        return FAIL_MEMORY(error, path);
    *file = (struct scratch_file){
        {.reader = &scratch_reader, .writer = &scratch_writer, .path = path},
        folder ? open_unnamed(folder) : memfd_create("tensorduct", MFD_CLOEXEC),
        folder};
    duct_status status = file->descriptor < 0 ? fail(file, errno, error) : DUCT_OK;
    if (status)
        free(file);
    else
        *object = &file->object;
    return status;
}
