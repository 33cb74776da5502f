/* The namespace and the reader of objects behind URLs. */
#include "base/arithmetic.h"
#include "base/clock.h"
#include "base/error.h"
#include "base/monitor.h"
#include "base/thread.h"
#include "store/http/download.h"
#include "store/http/listing.h"
#include "store/http/version.h"

#include <stdlib.h>
#include <string.h>

/* One connection to a cloud carries under 100 MB/s, so a large chunk comes in parts. */
#define PART_BYTES (8 * MIB)
enum { PART_THREADS = 8, MOST_WAITS = 3 };

struct remote_object {
    struct store_object base;
    struct remote *remote;
    struct store_version version;
    char *last_redirect;
    unsigned char *head;
    char path[];
};

static void close_object(struct store_object *base) {
    struct remote_object *object = (struct remote_object *)base;
    free(object->last_redirect);
    free(object->head);
    free(object);
}

static duct_status fetch_head(struct remote_object *object, double since, duct_error *error) {
    struct store_fetch fetch = {.length = REMOTE_HEAD_BYTES, .data = object->head, .since = since};
    duct_status status =
        download(object->remote, object->path, &object->last_redirect, &fetch, error);
    object->version = fetch.version;
    return status;
}

/* Whether later answers must be of the same object. An index identifies its shards. */
static bool is_asked_again(const struct remote_object *object) {
    return object->version.size > REMOTE_HEAD_BYTES ||
           url_part_ends_with(url_split(object->path).path, ".index.json");
}

/* Waits until no other object can get this one's version, and takes the head anew. */
static duct_status settle(struct remote_object *object, duct_error *error) {
    for (unsigned waits = 0; object->version.weak_seconds && is_asked_again(object); waits++) {
        if (waits == MOST_WAITS)
            return FAIL(error, DUCT_ERROR_IO,
                        "it keeps changing, and the server tells its versions apart only by the "
                        "second; read it once it has rested for %d s",
                        SETTLING_SECONDS);
        struct store_version young = object->version;
        thread_pause_until(clock_now() + young.weak_seconds);
        duct_status status = fetch_head(object, clock_now(), error);
        if (status || store_is_same_version(&young, &object->version))
            return status;
    }
    return DUCT_OK;
}

/* A small object was not waited for, so only its bytes can tell. */
static bool is_replaced(struct store_object *base) {
    const struct remote_object *object = (struct remote_object *)base;
    if (store_is_hub(base->path)) /* a commit never changes */
        return false;
    unsigned char head[REMOTE_HEAD_BYTES];
    size_t compared = is_asked_again(object) ? 0 : base->size;
    struct store_fetch fetch = {.length = larger(compared, 1), .data = head, .since = clock_now()};
    duct_status status = download(object->remote, base->path, NULL, &fetch, &(duct_error){0});
    if (status)
        return status == DUCT_ERROR_NO_FILE;
    return fetch.version.size != base->size ||
           (compared ? memcmp(head, object->head, compared) != 0
                     : fetch.version.mark != object->version.mark);
}

static duct_status stream_object(struct store_object *base, uint64_t offset, uint64_t length,
                                 struct store_sink *sink, duct_error *error) {
    struct remote_object *object = (struct remote_object *)base;
    struct store_fetch fetch = {.offset = offset, .length = length, .version = object->version};
    duct_status status = DUCT_OK;
    if (offset > base->size || length > base->size - offset)
        status = FAIL(error, DUCT_ERROR_IO, "the data ends early");
    else if (length && offset + length > REMOTE_HEAD_BYTES)
        status = download_to_sink(object->remote, base->path, &object->last_redirect, &fetch, sink,
                                  error);
    else if (length && !sink->take(sink, 0, object->head + offset, length))
        status = FAIL(error, DUCT_ERROR_CANCELLED, "the read was cancelled");
    return WITH_PREFIX(status, error, "%s", base->path);
}

static duct_status read_part(struct store_object *object, uint64_t offset, unsigned char *to,
                             size_t length, duct_error *error) {
    struct memory_sink sink = memory_sink_at(to);
    return stream_object(object, offset, length, &sink.base, error);
}

static duct_status read_object(struct store_object *object, uint64_t offset, struct iovec *parts,
                               size_t count, duct_error *error) {
    return store_each_part(read_part, object, offset, parts, count, error);
}

/* Every answer is checked against the first, so there is nothing to check at the end. */
static const struct store_reader reader = {
    .read = read_object,
    .stream = stream_object,
    .is_replaced = is_replaced,
    .close = close_object,
};

static duct_status open_object(struct remote *remote, const char *path,
                               struct store_object **result, duct_error *error) {
    struct remote_object *object = calloc(1, sizeof *object + strlen(path) + 1);
    if (!object || !(object->head = malloc(REMOTE_HEAD_BYTES))) {
        free(object);
        return FAIL_MEMORY(error, path);
    }
    object->remote = remote;
    memcpy(object->path, path, strlen(path) + 1);
    duct_status status = fetch_head(object, 0, error);
    if (!status && !remote->options->is_immutable)
        status = settle(object, error);
    if (status) {
        error_prefix(error, "%s", path);
        close_object(&object->base);
        return status;
    }
    object->base = (struct store_object){.kind = STORE_REMOTE,
                                         .is_from_server = true,
                                         .reader = &reader,
                                         .path = object->path,
                                         .size = object->version.size};
    *result = &object->base;
    return DUCT_OK;
}

/* Any other URL may turn out to be one too. */
static bool is_folder(const char *path) {
    struct url_part own = url_split(path).path;
    return !own.length || url_part_ends_with(own, "/");
}

struct remote_folder {
    struct store_folder base;
    struct remote *remote;
    char path[];
};

static duct_status open_folder(struct remote *remote, const char *path,
                               struct store_folder **result, duct_error *error) {
    struct remote_folder *folder = calloc(1, sizeof *folder + strlen(path) + 1);
    if (!folder)
        return FAIL_MEMORY(error, path);
    folder->base = (struct store_folder){.is_remote = true,
                                         .path = memcpy(folder->path, path, strlen(path) + 1),
                                         .is_immutable = remote->options->is_immutable,
                                         .consolidated = remote->options->consolidated};
    if (remote->prefers_listing && folder->base.consolidated != DUCT_ON)
        folder->base.consolidated = DUCT_OFF;
    folder->remote = remote;
    *result = &folder->base;
    return DUCT_OK;
}

static void close_folder(struct store_folder *folder) {
    free(folder);
}

struct large_fetch {
    struct remote *remote;
    const char *path;
    struct store_fetch all; /* with its version, and the length that there is */
};

/* The first part has come already. */
static duct_status fetch_later_part(void *context, size_t index, duct_error *error) {
    const struct large_fetch *large = context;
    uint64_t start = (index + 1) * PART_BYTES;
    struct store_fetch part = {.offset = large->all.offset + start,
                               .length = smaller(PART_BYTES, large->all.length - start),
                               .data = large->all.data + start,
                               .since = large->all.since,
                               .version = large->all.version};
    return download(large->remote, large->path, NULL, &part, error);
}

static duct_status fetch_in_parts(struct remote *remote, const char *path,
                                  struct store_fetch *fetch, duct_error *error) {
    struct store_fetch first = {.offset = fetch->offset,
                                .length = PART_BYTES,
                                .data = fetch->data,
                                .since = fetch->since,
                                .version = fetch->version};
    duct_status status = download(remote, path, NULL, &first, error);
    fetch->version = first.version;
    uint64_t size = first.version.size;
    struct large_fetch large = {remote, path, *fetch};
    large.all.length = smaller(fetch->length, size - smaller(fetch->offset, size));
    if (status || !large.all.length || (fetch->part == FETCH_WHOLE && size > fetch->length))
        return status;
    return thread_for_each((large.all.length - 1) / PART_BYTES, PART_THREADS, fetch_later_part,
                           &large, error);
}

/* For a service that takes no range counted from the end. */
static duct_status fetch_tail_by_size(struct remote *remote, const char *path,
                                      struct store_fetch *fetch, duct_error *error) {
    struct store_fetch range = {
        .length = 1, .data = fetch->data, .since = fetch->since, .version = fetch->version};
    duct_status status = download(remote, path, NULL, &range, error);
    fetch->version = range.version;
    if (status || range.version.size < fetch->length)
        return status;
    range.offset = range.version.size - fetch->length;
    range.length = fetch->length;
    return download(remote, path, NULL, &range, error);
}

static duct_status fetch_key(struct store_folder *folder, struct store_fetch *fetch,
                             duct_error *error) {
    struct remote *remote = ((struct remote_folder *)folder)->remote;
    char *path = store_path_inside(folder->path, fetch->key);
    if (!path)
        return fail_memory(error);
    struct url url = url_split(path);
    const struct service *service = service_of(&url);
    duct_status status;
    if (fetch->part == FETCH_TAIL && service && service->lacks_suffix_ranges)
        status = fetch_tail_by_size(remote, path, fetch, error);
    else if (fetch->part != FETCH_TAIL && fetch->length > 2 * PART_BYTES)
        status = fetch_in_parts(remote, path, fetch, error);
    else
        status = download(remote, path, NULL, fetch, error);
    fetch->has_waited = true;
    free(path);
    return status;
}

static duct_status is_key_current(struct store_folder *folder, const char *key,
                                  const struct store_version *version, bool *is_current,
                                  duct_error *error) {
    char *path = store_path_inside(folder->path, key);
    duct_status status = path ? revalidate(((struct remote_folder *)folder)->remote, path, version,
                                           is_current, error)
                              : fail_memory(error);
    free(path);
    return status;
}

const struct store_namespace remote_namespace = {
    .is_folder = is_folder,
    .list = remote_list,
    .open = open_object,
    .open_folder = open_folder,
    .fetch = fetch_key,
    .is_current = is_key_current,
    .close_folder = close_folder,
};
