#include "store/http/context.h"

#include "base/error.h"
#include "base/monitor.h"
#include "store/path.h"
#include "store/services/hub.h"
#include "store/services/options_parse.h"

#include <math.h>
#include <search.h>
#include <stdlib.h>
#include <string.h>

enum { RENEWED_OPTIONS_BYTES = 64 << 10 };

/* A shared part always ends with the host, or after it, so no secret reaches another. */
static size_t shared_length(const char *given, const char *path) {
    if (!store_is_url(given))
        return 0;
    size_t same = 0, folder = (size_t)(strrchr(given, '/') - given) + 1;
    while (given[same] && given[same] == path[same])
        same++;
    bool has_path = url_split(given).path.length > 0;
    if (!given[same] && (has_path || !path[same] || path[same] == '/'))
        return same;
    return has_path && same >= folder ? folder : 0;
}

struct given_path *remote_find_given(struct remote *remote, const char *path, size_t *shared) {
    struct given_path *best = NULL;
    *shared = 0;
    for (struct given_path *given = remote->given; given < remote->given + remote->count; given++) {
        size_t length = shared_length(given->path, path);
        if (length > *shared) {
            best = given;
            *shared = length;
        }
    }
    return best;
}

struct hub_repository *remote_hub(struct remote *remote, const char *path) {
    for (size_t index = 0; remote && index < remote->count; index++) {
        struct hub_repository *hub = remote->given[index].hub;
        if (hub && hub->root && strncmp(path, hub->root, strlen(hub->root)) == 0)
            return hub;
    }
    return NULL;
}

static int compare_files(const void *left, const void *right) {
    return strcmp(((const struct remote_file *)left)->path,
                  ((const struct remote_file *)right)->path);
}

struct remote_file *remote_note_file(struct remote *remote, const char *path) {
    struct remote_file *fresh = calloc(1, sizeof *fresh + strlen(path) + 1);
    if (!fresh)
        return NULL;
    fresh->path = memcpy(fresh + 1, path, strlen(path) + 1);
    process_lock();
    struct remote_file *const *node = tsearch(fresh, &remote->files, compare_files);
    struct remote_file *file = node ? *node : NULL;
    process_unlock();
    if (file != fresh)
        free(fresh);
    return file;
}

static void free_file(void *file) {
    free(((struct remote_file *)file)->last_redirect);
    free(file);
}

void remote_free_files(struct remote *remote) {
    tdestroy(remote->files, free_file);
    for (size_t index = 0; index < remote->count; index++)
        if (remote->given[index].hub) {
            store_listing_free(&remote->given[index].hub->files);
            store_listing_free(&remote->given[index].hub->folders);
        }
}

duct_status remote_address(struct remote *remote, const struct storage_options *options,
                           const char *path, const char *page, struct address *address,
                           duct_error *error) {
    size_t shared;
    const struct given_path *given = remote_find_given(remote, path, &shared);
    *address = (struct address){0};
    return given ? address_make(options, given, shared, path, page, address, error)
                 : FAIL(error, DUCT_ERROR_ARGUMENT, "this URL lies outside what was opened");
}

/* Without a callback, AWS's files may still have been rewritten. */
static void make_fresh_options(struct remote *remote) {
    char *json = remote->on_expired ? calloc(1, RENEWED_OPTIONS_BYTES + 1) : NULL;
    struct storage_options *fresh = NULL;
    if (!remote->on_expired ||
        (json && remote->on_expired(remote->user, json, RENEWED_OPTIONS_BYTES)))
        storage_options_make(json ? json : remote->json, remote->services, remote->options, &fresh,
                             NULL);
    free(json);
    if (fresh && !storage_options_have_same_secrets(fresh, remote->options)) {
        fresh->replaced = remote->options;
        remote->options = fresh;
    } else {
        storage_options_free(fresh);
    }
}

static bool is_renewing(const struct remote *remote) {
    return remote->is_renewing && remote->renewing_generation == process_generation();
}

/* Requests that are refused together wait for one renewal. */
bool remote_renew(struct remote *remote, const struct storage_options *used) {
    process_lock();
    bool is_ours = !is_renewing(remote) && remote->options == used;
    if (is_ours) {
        remote->is_renewing = true;
        remote->renewing_generation = process_generation();
        process_unlock();
        make_fresh_options(remote);
        process_lock();
        remote->is_renewing = false;
        process_wake();
    }
    while (is_renewing(remote) && process_wait(INFINITY))
        continue;
    process_unlock();
    return remote->options != used;
}
