#include "store/local/file.h"

#include "base/error.h"
#include "base/retry.h"
#include "base/system_file.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

int local_open_descriptor(const char *path, int flags, enum local_access access) {
    int descriptor =
        RETRY(open(path, flags | O_CLOEXEC | (access == LOCAL_DIRECT ? O_DIRECT : 0), 0666));
    /* Readahead would fill the cache under `bypass`, and interleaved readers defeat it anyway.
     * page_cache_fill reads ahead where that is wanted. */
    if (descriptor >= 0 && access == LOCAL_BUFFERED)
        posix_fadvise(descriptor, 0, 0, POSIX_FADV_RANDOM);
    return descriptor;
}

static duct_status reopen(struct local_file *file, enum local_access access, int *descriptor,
                          duct_error *error) {
    int opened = -1;
    if (file->buffered >= 0) {
        char link[DESCRIPTOR_LINK_BYTES];
        opened =
            local_open_descriptor(descriptor_link(link, file->buffered), file->access_mode, access);
    }
    if (opened < 0 && (file->buffered < 0 || errno != EINVAL)) /* which refuses O_DIRECT */
        opened = local_open_descriptor(file->absolute_path, file->access_mode, access);
    if (opened < 0 && errno == ENOENT && !file->is_raw)
        return FAIL_REPLACED(error, "%s: the file was removed after it was opened",
                             file->object.path);
    if (opened < 0)
        return fail_errno(error, errno, file->object.path, "cannot open it again");
    struct stat now;
    if (RETRY(fstat(opened, &now)) != 0 || now.st_dev != file->device ||
        now.st_ino != file->inode) {
        close(opened);
        return FAIL_REPLACED(error, "%s: the file was replaced after it was opened",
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
    int kept = -1;
    if (!status && file->buffered >= 0 &&
        !atomic_compare_exchange_strong(&file->direct, &kept, *descriptor)) {
        local_close_descriptor(file, *descriptor);
        *descriptor = kept;
    }
    return status;
}

duct_status local_borrow_own(struct local_file *file, int *descriptor, duct_error *error) {
    if (file->opens_cheaply && !reopen(file, LOCAL_BUFFERED, descriptor, NULL))
        return DUCT_OK;
    return local_borrow(file, LOCAL_BUFFERED, descriptor, error);
}

/* NFS and FUSE may report a full disk or quota only now, also for what other descriptors wrote. */
void local_close_descriptor(struct local_file *file, int descriptor) {
    if (close(descriptor) != 0 && errno != EINTR && file->access_mode != O_RDONLY)
        atomic_compare_exchange_strong(&file->sync_errno, &(int){0}, errno);
}

void local_give_back(struct local_file *file, int descriptor) {
    if (descriptor != file->buffered && descriptor != file->direct)
        local_close_descriptor(file, descriptor);
}
