/* duct_bucket: the objects under one URL, on the calling thread. */
#include "store/bucket.h"

#include "api/sized.h"
#include "base/arithmetic.h"
#include "base/error.h"
#include "base/thread.h"
#include "store/remote.h"
#include "store/store.h"

#include <stdio.h>

#define PART_BYTES (64 * MIB)
enum { PART_THREADS = 4, REMOVING_THREADS = 16 };

_Static_assert(DUCT_BUCKET_VERSION_BYTES > WRITER_ID_BYTES + MOST_TAG_BYTES, "a version fits");

struct duct_bucket {
    struct remote *remote;
    duct_stop_callback *should_stop;
    void *user;
};

duct_status duct_bucket_open(const char *url, const duct_open_options *options,
                             duct_bucket **result, duct_error *error) {
    duct_open_options ours = DUCT_OPEN_OPTIONS_INIT;
    struct remote *remote = NULL;
    if (!url || !store_is_url(url))
        return FAIL(error, DUCT_ERROR_ARGUMENT, "'%s' is no URL", url ? url : "");
    duct_status status = sized_import(&ours, options, "duct_open_options", error);
    if (status || (status = remote_create(&url, 1, &ours, &remote, error)))
        return status;
    duct_bucket *bucket = malloc(sizeof *bucket);
    if (!bucket) {
        remote_destroy(remote);
        return fail_memory(error);
    }
    *bucket = (duct_bucket){remote, ours.should_stop, ours.user};
    *result = bucket;
    return DUCT_OK;
}

void duct_bucket_close(duct_bucket *bucket) {
    if (bucket)
        remote_destroy(bucket->remote);
    free(bucket);
}

/* One call of the interface. */
struct access {
    struct remote *remote;
    const char *folder;
    char *path;
    atomic_bool stopping;
};

static duct_status path_of(const char *folder, const char *name, char **path, duct_error *error) {
    if (!name || store_name_leaves_folder(name))
        return FAIL(error, DUCT_ERROR_ARGUMENT, "%s: the name '%s' is not inside it", folder,
                    name ? name : "");
    *path = store_path_inside(folder, name);
    return *path ? DUCT_OK : FAIL_MEMORY(error, folder);
}

/* Call `leave` also after a failure. */
static duct_status enter(duct_bucket *bucket, const char *name, bool needs_bucket,
                         struct access *access, duct_error *error) {
    *access = (struct access){.remote = bucket->remote, .folder = remote_path(bucket->remote, 0)};
    thread_set_stop_callback(&access->stopping, bucket->should_stop, bucket->user);
    struct bytes location = {0};
    duct_status status = path_of(access->folder, name, &access->path, error);
    if (!status && needs_bucket)
        status = buckets.locate(access->remote, access->path, &location, error);
    bytes_free(&location);
    return status;
}

static duct_status leave(struct access *access, duct_status status) {
    thread_set_stop_flag(NULL);
    free(access->path);
    return status;
}

duct_status duct_bucket_list(duct_bucket *bucket, const char *folder, bool lists_uploads,
                             duct_bucket_callback *visit, void *user, duct_error *error) {
    struct access access;
    struct bucket_listing listing = {0};
    duct_status status = enter(bucket, folder, true, &access, error);
    if (!status)
        status = buckets.list(access.remote, access.path, lists_uploads ? LIST_UPLOADS : LIST_TREE,
                              &listing, error);
    leave(&access, status);
    for (size_t index = 0; !status && index < listing.count; index++) {
        const struct bucket_entry *entry = &listing.entries[index];
        visit(user, entry->name, entry->upload_id, entry->age);
    }
    bucket_listing_free(&listing);
    return status;
}

duct_status duct_bucket_version(duct_bucket *bucket, const char *name,
                                char version[DUCT_BUCKET_VERSION_BYTES], duct_error *error) {
    struct access access;
    struct bucket_version found = {0};
    duct_status status = enter(bucket, name, false, &access, error);
    if (!status)
        status = buckets.stat(access.remote, access.path, &found, error);
    if (!status && found.state == VERSION_UNKNOWN)
        status = FAIL(error, DUCT_ERROR_PERMISSION,
                      "%s: the server refuses the credentials, or they may not read and list",
                      access.path);
    *version = '\0';
    if (!status && found.state == VERSION_PRESENT)
        snprintf(version, DUCT_BUCKET_VERSION_BYTES, "%s/%s", found.writer, found.tag);
    return leave(&access, status);
}

duct_status duct_bucket_read(duct_bucket *bucket, const char *name, uint64_t offset, void *data,
                             size_t nbytes, uint64_t *object_bytes, duct_error *error) {
    struct access access;
    struct store_object *object = NULL;
    duct_status status = enter(bucket, name, false, &access, error);
    if (!status && !(status = store_open(access.remote, access.path, &object, error))) {
        *object_bytes = object->size;
        if (nbytes && offset < object->size)
            status =
                store_read(object, offset, data, smaller(nbytes, object->size - offset), error);
    }
    store_close(object);
    return leave(&access, status);
}

/* The bytes are those of `source`, or else at `data`. */
struct writing {
    struct store_object *source;
    const char *data;
    uint64_t size;
    struct part_sink *sink;
};

static duct_status send_part(void *context, size_t number, duct_error *error) {
    const struct writing *writing = context;
    struct part_sink *sink = writing->sink;
    uint64_t offset = number * sink->part_bytes;
    size_t length = smaller(sink->part_bytes, writing->size - offset);
    char *read = NULL;
    duct_status status = writing->source && length
                             ? store_read_text(writing->source, offset, length, &read, error)
                             : DUCT_OK;
    struct iovec piece = {read || !length ? read : (char *)writing->data + offset, length};
    struct part_body body = {&piece, length > 0};
    if (!status)
        status = length == writing->size ? sink->finish(sink, &body, error)
                                         : sink->send(sink, number, body, error);
    free(read);
    return status;
}

static duct_status write_object(const struct access *access, struct writing writing,
                                const char *version, duct_error *error) {
    struct bucket_commit commit = {.condition = bucket_version_from(version)};
    /* Google takes no condition for an upload in parts. */
    struct bucket_upload_options options = {.most_bytes = writing.size,
                                            .part_bytes = version ? writing.size : PART_BYTES,
                                            .commit = &commit};
    duct_status status =
        buckets.begin_upload(access->remote, access->path, &options, &writing.sink, error);
    if (status)
        return status;
    size_t count = writing.size ? (writing.size - 1) / writing.sink->part_bytes + 1 : 1;
    status = thread_for_each(count, PART_THREADS, send_part, &writing, error);
    if (!status && count > 1)
        status = writing.sink->finish(writing.sink, NULL, error);
    writing.sink->close(writing.sink);
    return status;
}

duct_status duct_bucket_write(duct_bucket *bucket, const char *name, const void *data,
                              size_t nbytes, const char *version, duct_error *error) {
    struct access access;
    duct_status status = enter(bucket, name, true, &access, error);
    if (!status)
        status =
            write_object(&access, (struct writing){.data = data, .size = nbytes}, version, error);
    return leave(&access, status);
}

duct_status duct_bucket_copy(duct_bucket *bucket, const char *from, const char *to,
                             duct_error *error) {
    struct access access;
    struct store_object *source = NULL;
    char *path = NULL;
    duct_status status = enter(bucket, to, true, &access, error);
    if (!status && !(status = path_of(access.folder, from, &path, error)) &&
        !(status = store_open(access.remote, path, &source, error)))
        status = write_object(&access, (struct writing){.source = source, .size = source->size},
                              NULL, error);
    store_close(source);
    free(path);
    return leave(&access, status);
}

struct removal {
    const struct access *access;
    const char *const *names, *const *uploads;
};

static duct_status remove_one(void *context, size_t index, duct_error *error) {
    const struct removal *removal = context;
    struct remote *remote = removal->access->remote;
    const char *upload = removal->uploads ? removal->uploads[index] : NULL;
    char *path = NULL;
    duct_status status = path_of(removal->access->folder, removal->names[index], &path, error);
    if (!status)
        status = upload ? buckets.abort_upload(remote, path, upload, error)
                        : buckets.remove(remote, path, NULL, error);
    free(path);
    return status;
}

duct_status duct_bucket_remove(duct_bucket *bucket, const char *const *names,
                               const char *const *uploads, size_t count, duct_error *error) {
    struct access access;
    duct_status status = enter(bucket, "", true, &access, error);
    /* An empty name would mean the bucket itself. */
    for (size_t index = 0; !status && index < count; index++)
        if (!names[index] || !*names[index])
            status =
                FAIL(error, DUCT_ERROR_ARGUMENT, "%s: name %zu is empty", access.folder, index);
    if (!status && count)
        status = thread_for_each(count, REMOVING_THREADS, remove_one,
                                 &(struct removal){&access, names, uploads}, error);
    return leave(&access, status);
}
