#include "decode/table_file.h"

#include "base/arithmetic.h"
#include "base/clock.h"
#include "base/error.h"
#include "base/monitor.h"
#include "base/queue.h"
#include "base/thread.h"
#include "store/local/file.h"
#include "store/remote.h"
#include "store/store.h"

#include <stdlib.h>
#include <string.h>
#include <time.h>

/* The kernel dates files by a clock that ticks at least this often. */
#define TICK_SECONDS 0.011

struct file_access {
    struct remote *own_remote;
    struct store_object *object; /* or NULL */
    struct store_folder *own_folder;
    struct store_folder *folder; /* NULL if fetches read the object */
    const char *key;
    bool is_immutable;
    /* The object's own reader, and the one that it is given, which also checks the version. */
    const struct store_reader *plain_reader;
    struct store_reader reader;
    struct table_file *file;
};

static void free_access(struct file_access *access) {
    if (!access)
        return;
    store_close(access->object);
    store_close_folder(access->own_folder);
    remote_destroy(access->own_remote);
    free(access);
}

static duct_status open_parent(struct file_access *access, struct remote *remote, const char *url,
                               duct_error *error) {
    char *parent = store_path_beside(url, "");
    duct_status status = parent ? store_open_folder(remote, parent, &access->own_folder, error)
                                : FAIL_MEMORY(error, url);
    free(parent);
    access->key = store_last_name(url);
    access->is_immutable = !status && access->own_folder->is_immutable;
    return status;
}

/* An open file outlives its name, and a small remote object is read from memory. So their reads
 * would not show every change. */
static duct_status check_unchanged(struct store_object *object, duct_error *error) {
    const struct file_access *access = CONTAINER_OF(object->reader, struct file_access, reader);
    duct_status status = access->plain_reader->check_unchanged
                             ? access->plain_reader->check_unchanged(object, error)
                             : DUCT_OK;
    return status || (!access->folder && object->size > REMOTE_HEAD_BYTES)
               ? status
               : table_file_confirm(access->file, clock_now(), error);
}

/* A file on the hub is always opened, since it may turn out to be in the local cache. */
static duct_status fill_access(struct table_file *file, bool wants_object,
                               struct file_access *access, duct_error *error) {
    struct remote *remote = file->shared_remote;
    const char *path = file->path;
    duct_status status = DUCT_OK;
    if (!store_is_url(path)) {
        access->folder = file->local;
        access->key = path = file->given;
    } else if (!remote) {
        status = remote_create(&file->given, 1, file->options, &access->own_remote, error);
        if (status || (status = remote_pin_commits(remote = access->own_remote, error)))
            return status;
        path = remote_path(remote, 0);
    }
    access->is_immutable = store_is_hub(path);
    if (store_is_url(path) && !store_is_hub(path)) {
        status = open_parent(access, remote, path, error);
        access->folder = wants_object ? NULL : access->own_folder;
    }
    if (status || (!wants_object && access->folder) ||
        (status = store_open(remote, path, &access->object, error)))
        return status;
    if (access->object->kind == STORE_LOCAL_FILE) {
        access->object->path = file->path;
        access->folder = file->local;
        access->key = local_file_of(access->object)->absolute_path;
    }
    access->file = file;
    access->plain_reader = access->object->reader;
    access->reader = *access->plain_reader;
    access->reader.check_unchanged = check_unchanged;
    access->object->reader = &access->reader;
    return DUCT_OK;
}

static duct_status take_access(struct table_file *file, bool wants_object,
                               struct file_access **result, duct_error *error) {
    if ((*result = file->access))
        return DUCT_OK;
    struct file_access *made = calloc(1, sizeof *made);
    duct_status status =
        made ? fill_access(file, wants_object, made, error) : FAIL_MEMORY(error, file->path);
    if (!status && atomic_compare_exchange_strong(&file->access, result, made))
        *result = made;
    else
        free_access(made);
    return status;
}

static duct_status fail_changed(const struct table_file *file, duct_error *error) {
    return FAIL_REPLACED(error,
                         "%s: it was changed, replaced or removed after it was opened, so its "
                         "chunks may have moved; open it again",
                         file->path);
}

/* Nothing is tried again at another version, so the fetch is never left marked as outdated. */
static duct_status conclude(struct table_file *file, struct store_fetch *fetch, duct_status status,
                            duct_error *error) {
    process_lock();
    if (!status && !file->version.is_known)
        file->version = fetch->version;
    bool has_changed = status ? fetch->version.is_outdated
                              : !store_is_same_version(&file->version, &fetch->version);
    process_unlock();
    fetch->version.is_outdated = false;
    fetch->version.is_settled = true;
    if (has_changed)
        return fail_changed(file, error);
    if (!status && file->checked < fetch->since)
        file->checked = fetch->since;
    return WITH_PREFIX(status, error, "%s", file->path);
}

static duct_status fetch_from_object(struct table_file *file, const struct file_access *access,
                                     struct store_fetch *fetch, duct_error *error) {
    struct store_object *object = access->object;
    uint64_t offset = smaller(fetch->offset, object->size);
    uint64_t length = smaller(fetch->length, object->size - offset);
    fetch->version = (struct store_version){.size = object->size, .is_known = true};
    fetch->has_waited = true;
    if (offset + length <= REMOTE_HEAD_BYTES && file->checked < fetch->since &&
        !access->is_immutable && store_is_replaced(object))
        return fail_changed(file, error);
    duct_error failure;
    if (store_read(object, offset, fetch->data, length, &failure))
        return failure.system_error == ESTALE ? fail_changed(file, error)
                                              : fail_with(error, &failure);
    return conclude(file, fetch, DUCT_OK, error);
}

duct_status table_file_fetch(struct table_file *file, struct store_fetch *fetch,
                             duct_error *error) {
    struct file_access *access;
    duct_status status = take_access(file, false, &access, error);
    if (status)
        return status;
    if (access->is_immutable)
        fetch->since = 0;
    if (!access->folder)
        return fetch_from_object(file, access, fetch, error);
    fetch->key = access->key;
    process_lock();
    fetch->version = file->version;
    process_unlock();
    return conclude(file, fetch, access->folder->names->fetch(access->folder, fetch, error), error);
}

duct_status table_file_finish_fetch(struct table_file *file, struct store_fetch *fetch,
                                    duct_error *error) {
    return conclude(file, fetch, file->local->names->finish_fetch(fetch, error), error);
}

static duct_status look(struct table_file *file, double since, duct_error *error) {
    unsigned char byte;
    struct store_fetch fetch = {
        .length = 1, .data = store_is_url(file->path) ? &byte : NULL, .since = since};
    return table_file_fetch(file, &fetch, error);
}

duct_status table_file_confirm(struct table_file *file, double since, duct_error *error) {
    const struct file_access *access = file->access;
    return file->checked >= since || (access && access->is_immutable) ? DUCT_OK
                                                                      : look(file, since, error);
}

/* A write within the same tick as the last one would leave the version as it is. A time without a
 * fraction is of a file system that counts in seconds, or in twos of them. */
static void await_next_tick(const struct table_file *file) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    double age = (double)now.tv_sec + (double)now.tv_nsec / 1e9 - (double)file->version.stamp / 1e9;
    double tick = TICK_SECONDS + (file->version.stamp % 1000000000 ? 0 : 2);
    if (age > -tick && age < tick)
        thread_pause_until(clock_now() + tick - age);
}

void table_file_note_version(struct table_file *file) {
    if (!look(file, 0, NULL))
        await_next_tick(file);
}

duct_status table_file_open(struct table_file *file, struct store_object **object,
                            duct_error *error) {
    struct file_access *access = file->access;
    if (access && !access->object)
        free_access(atomic_exchange(&file->access, NULL));
    duct_status status = take_access(file, true, &access, error);
    if (status || (status = look(file, 0, error)))
        return status;
    *object = access->object;
    if (!access->folder)
        return DUCT_OK;
    await_next_tick(file);
    return store_is_replaced(*object) ? fail_changed(file, error) : DUCT_OK;
}

void table_file_close(struct table_file *file) {
    free_access(file->access);
    if (file->owns_shared_remote)
        remote_destroy(file->shared_remote);
}
