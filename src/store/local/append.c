#include "store/local/append.h"

#include "base/arithmetic.h"
#include "base/error.h"
#include "base/retry.h"

#include <fcntl.h>
#include <stdlib.h>
#include <unistd.h>

#define TRIAL_FILE "appending"
#define PART_BYTES (8 * MIB)

struct appender {
    struct part_sink sink;
    struct store_object *file;
};

/* Such a file system can write anywhere in a file. This way of asking changes no folder. */
static bool can_reserve(const struct temp_dir *temp_dir) {
    int file = RETRY(openat(temp_dir->descriptor, ".", O_WRONLY | O_TMPFILE | O_CLOEXEC, 0600));
    bool is_reserved = file >= 0 && fallocate(file, 0, 0, 1) == 0;
    if (file >= 0)
        close(file);
    return is_reserved;
}

bool temp_dir_only_appends(const struct temp_dir *temp_dir) {
    if (can_reserve(temp_dir))
        return false;
    int file =
        RETRY(openat(temp_dir->descriptor, TRIAL_FILE, O_WRONLY | O_CREAT | O_CLOEXEC, 0600));
    if (file < 0)
        return false;
    bool is_refused = RETRY(pwrite(file, "", 1, 1)) < 0 &&
                      (errno == EINVAL || errno == ESPIPE || errno == EOPNOTSUPP);
    close(file);
    unlinkat(temp_dir->descriptor, TRIAL_FILE, 0);
    return is_refused;
}

static duct_status send_part(struct part_sink *sink, size_t number, struct part_body body,
                             duct_error *error) {
    struct store_object *file = ((struct appender *)sink)->file;
    return file->writer->put(file, number * PART_BYTES, body.pieces, body.count, error);
}

static duct_status finish(struct part_sink *sink, const struct part_body *whole,
                          duct_error *error) {
    duct_status status = whole ? send_part(sink, 0, *whole, error) : DUCT_OK;
    return status ? status : store_commit(((struct appender *)sink)->file, error);
}

static void close_appender(struct part_sink *sink) {
    store_close(((struct appender *)sink)->file);
    free(sink);
}

duct_status temp_dir_begin_appending(const struct temp_dir *temp_dir, const char *file_name,
                                     struct part_sink **sink, duct_error *error) {
    struct appender *appender = malloc(sizeof *appender);
    duct_status status = appender
                             ? temp_dir_begin(temp_dir, file_name, 0, false, &appender->file, error)
                             : FAIL_MEMORY(error, temp_dir->name);
    if (status) {
        free(appender);
        return status;
    }
    appender->sink = (struct part_sink){.send = send_part,
                                        .finish = finish,
                                        .close = close_appender,
                                        .path = temp_dir->name,
                                        .part_bytes = PART_BYTES,
                                        .needs_order = true};
    *sink = &appender->sink;
    return DUCT_OK;
}
