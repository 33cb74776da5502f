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
#include <time.h>

enum { RENEWED_OPTIONS_BYTES = 64 << 10 };
/* Enough for a slow request, and for a clock that is a little behind. */
#define RENEWAL_MARGIN_SECONDS 300.0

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

bool remote_has_noted(struct remote *remote, const char *path) {
    process_lock();
    bool is_noted = tfind(&(struct remote_file){.path = path}, &remote->files, compare_files);
    process_unlock();
    return is_noted;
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
                           const char *path, const struct operation *operation,
                           struct address *address, duct_error *error) {
    size_t shared;
    const struct given_path *given = remote_find_given(remote, path, &shared);
    *address = (struct address){0};
    return given ? address_make(options, given, shared, path, operation, address, error)
                 : FAIL(error, DUCT_ERROR_ARGUMENT, "this URL lies outside what was opened");
}

/* Short lives are renewed halfway. So a renewal that fails, or brings nothing new, is repeated ever
 * more often, but at most once a second. */
void remote_plan_renewal(struct remote *remote, double expires) {
    double now = (double)time(NULL), left = expires - now;
    remote->renew_at =
        expires > 0 ? now + fmax(1, fmax(left / 2, left - RENEWAL_MARGIN_SECONDS)) : INFINITY;
}

/* Without a callback, AWS's files may still have been rewritten, or name a command. */
static duct_status make_fresh_options(struct remote *remote, struct storage_options **fresh,
                                      duct_error *error) {
    if (!remote->on_expired)
        return storage_options_make(remote->json, remote->services, remote->options, fresh, error);
    char *text = calloc(1, RENEWED_OPTIONS_BYTES + 1);
    if (!text)
        return fail_memory(error);
    duct_status status = DUCT_OK;
    if (remote->on_expired(remote->user, text, RENEWED_OPTIONS_BYTES))
        status = storage_options_make(text, remote->services, remote->options, fresh, error);
    else if (*text && text[strspn(text, " \t\r\n")] != '{') /* half-written options are secret */
        status = FAIL(error, DUCT_ERROR_PERMISSION, "%s", text);
    free(text);
    return status;
}

static void replace_options(struct remote *remote, duct_error *failure) {
    struct storage_options *fresh = NULL, *old = remote->options;
    duct_status status = make_fresh_options(remote, &fresh, failure);
    if (fresh && !fresh->is_anonymous && !storage_options_have_secrets(fresh) &&
        storage_options_have_secrets(old))
        status = FAIL(failure, DUCT_ERROR_PERMISSION, "they are no longer found");
    bool is_usable = fresh && !status;
    remote_plan_renewal(remote, is_usable ? fresh->expires : old->expires);
    if (is_usable && !storage_options_have_same_secrets(fresh, old)) {
        fresh->replaced = old;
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
        duct_error failure = {.status = DUCT_OK};
        replace_options(remote, &failure);
        process_lock();
        remote->renewal_failure = failure;
        remote->is_renewing = false;
        process_wake();
    }
    while (is_renewing(remote) && process_wait(INFINITY))
        continue;
    process_unlock();
    return remote->options != used;
}

/* While one request renews them, the others go on with credentials that are still good. */
const struct storage_options *remote_current_options(struct remote *remote) {
    const struct storage_options *options = remote->options;
    double now = (double)time(NULL);
    if (now < remote->renew_at)
        return options;
    process_lock();
    bool can_go_on = is_renewing(remote) && now < options->expires;
    process_unlock();
    if (!can_go_on)
        remote_renew(remote, options);
    return remote->options;
}

static bool lacks_credentials(struct remote *remote, const char *path) {
    const struct storage_options *options = remote->options;
    const struct given_path *given = remote_find_given(remote, path, &(size_t){0});
    return given && !*given->query && remote_is_bucket(path) && !options->is_anonymous &&
           !options->is_anonymous_for_google && !storage_options_have_secrets(options);
}

void remote_explain_refusal(struct remote *remote, const char *path, duct_error *refusal) {
    duct_error plain = *refusal;
    process_lock();
    duct_error failure = remote->renewal_failure;
    process_unlock();
    if (failure.status)
        error_set(refusal, plain.status, plain.system_error,
                  "%s, and the credentials could not be renewed: %s", plain.message,
                  failure.message);
    else if (lacks_credentials(remote, path))
        error_set(refusal, plain.status, plain.system_error,
                  "%s; no credentials were found, so the request was anonymous", plain.message);
}
