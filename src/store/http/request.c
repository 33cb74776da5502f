#include "store/http/request.h"

#include "base/clock.h"
#include "base/error.h"
#include "base/monitor.h"
#include "base/thread.h"
#include "store/http/context.h"
#include "store/services/hub.h"

#include <errno.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#define FIRST_PAUSE_SECONDS 0.1
#define LONGEST_PAUSE_SECONDS 10.0
/* The hub counts requests in windows of five minutes. */
#define LONGEST_ASKED_PAUSE_SECONDS 301.0
/* A server that has never answered is more likely mistyped than busy. */
enum { MOST_REDIRECTS = 10, MOST_CORRECTIONS = 3, RETRIES_BEFORE_ANY_ANSWER = 2 };

struct attempt {
    const struct request *request;
    const struct storage_options *options;
    struct response response;
    bool is_worth_retrying, used_last_redirect;
};

static bool is_redirect(unsigned status) {
    return (status >= 301 && status <= 303) || status == 307 || status == 308;
}

static char *copy_last_redirect(const struct request *request) {
    if (!request->last_redirect)
        return NULL;
    process_lock();
    char *url = *request->last_redirect ? strdup(*request->last_redirect) : NULL;
    process_unlock();
    return url;
}

/* Takes the URL, which may be NULL. */
static void set_last_redirect(const struct request *request, char *url) {
    if (request->last_redirect) {
        process_lock();
        char *old = *request->last_redirect;
        *request->last_redirect = url;
        process_unlock();
        url = old;
    }
    free(url);
}

/* A server may pass the whole query on to where it points. */
static duct_status check_redirect(const struct address *address, const char *from, char *to,
                                  duct_error *error) {
    struct url target = strstr(to, "://") ? url_split(to) : url_split("://");
    if (!url_is_web(&target))
        return FAIL(error, DUCT_ERROR_IO, "the server redirects to something other than HTTP");
    if (url_part_is(url_split(from).scheme, "https") && !url_part_is(target.scheme, "https"))
        return FAIL(error, DUCT_ERROR_IO, "the server redirects from HTTPS to plain HTTP");
    const char *secret = address->secret_query;
    char *echo = secret && target.query.length && !url_has_same_host(address->url.data, to)
                     ? strstr(to + (target.query.text - to), secret)
                     : NULL;
    if (echo)
        memmove(echo, echo + strlen(secret), strlen(echo + strlen(secret)) + 1);
    return DUCT_OK;
}

/* The hub signs a redirect for the Range that it was asked with, and for any if there was none. Its
 * mirrors, and its own https URLs, are told by their path. */
static bool binds_redirect_to_range(const struct request *request, const struct address *address) {
    struct url url = url_split(request->path);
    return request->last_redirect && *request->receiver->range &&
           (store_is_hub(request->path) || url_is_web(&url)) &&
           strstr(address->url.data, "/resolve/");
}

static duct_status hang_up(struct receiver *receiver, const struct response *response,
                           duct_error *error) {
    (void)response, (void)error;
    receiver->has_enough = true;
    return DUCT_OK;
}

/* Asks without the range. If the file itself comes, its start is of use, and otherwise it is asked
 * for again. */
static duct_status exchange_without_range(struct exchange *exchange, duct_error *error) {
    struct receiver *receiver = exchange->receiver;
    bool is_from_start = strncmp(receiver->range, "0-", 2) == 0;
    struct receiver probe = {.begin = hang_up};
    exchange->receiver = is_from_start ? receiver : &probe;
    exchange->omits_range = true;
    duct_status status = exchange_run(exchange, error);
    exchange->receiver = receiver;
    exchange->omits_range = false;
    return status || is_from_start || !response_is_success(&exchange->response)
               ? status
               : exchange_run(exchange, error);
}

static duct_status follow(struct attempt *attempt, const struct address *address,
                          duct_error *error) {
    const struct request *request = attempt->request;
    char *url = copy_last_redirect(request);
    attempt->used_last_redirect = url != NULL;
    bool resolves = !url && binds_redirect_to_range(request, address);
    duct_status status = DUCT_OK;
    for (int redirects = 0; !status; redirects++) {
        bool is_trusted = !url || url_has_same_host(address->url.data, url);
        struct exchange exchange = {.url = url ? url : address->url.data,
                                    .headers = is_trusted ? address->headers.data : NULL,
                                    .options = attempt->options,
                                    .operation = request->operation,
                                    .receiver = request->receiver};
        status = (resolves && is_trusted ? exchange_without_range : exchange_run)(&exchange, error);
        if (!*address->region || strcmp(address->region, exchange.response.region) == 0)
            *exchange.response.region = '\0';
        attempt->response = exchange.response;
        attempt->is_worth_retrying = exchange.is_worth_retrying;
        if (exchange.response.status)
            request->remote->has_answered = true;
        if (status || !exchange.location || !is_redirect(exchange.response.status) ||
            *exchange.response.region || exchange_is_write(&exchange)) {
            free(exchange.location);
            break;
        }
        status = redirects == MOST_REDIRECTS
                     ? FAIL(error, DUCT_ERROR_IO, "the server redirects too many times")
                     : check_redirect(address, exchange.url, exchange.location, error);
        free(url);
        url = exchange.location;
    }
    if (!status && response_is_success(&attempt->response))
        set_last_redirect(request, resolves && !url ? strdup(address->url.data) : url);
    else
        free(url);
    return status;
}

/* Only "not found" says that an object is missing. */
static duct_status explain_status(struct attempt *attempt, duct_error *error) {
    const struct response *response = &attempt->response;
    unsigned code = response->status;
    const struct given_path *given =
        remote_find_given(attempt->request->remote, attempt->request->path, &(size_t){0});
    duct_status refusal =
        given && given->hub ? hub_explain(given->hub, code, response->code, error) : DUCT_OK;
    if (refusal)
        return refusal;
    bool has_expired = strstr(response->code, "Expired") || strstr(response->code, "Token");
    duct_status status = code == 404 || code == 410                  ? DUCT_ERROR_NO_FILE
                         : code == 401 || code == 403 || has_expired ? DUCT_ERROR_PERMISSION
                                                                     : DUCT_ERROR_IO;
    attempt->is_worth_retrying = code == 408 || code == 429 || (code >= 500 && code != 501) ||
                                 strcmp(response->code, "RequestTimeout") == 0 ||
                                 strcmp(response->code, "BadDigest") == 0 ||
                                 strcmp(response->code, "Md5Mismatch") == 0 ||
                                 strcmp(response->code, "XAmzContentChecksumMismatch") == 0;
    error_set(error, status,
              status == DUCT_ERROR_NO_FILE ? ENOENT
              : status == DUCT_ERROR_IO    ? 0
                                           : EACCES,
              "%sthe server answers %u%s%s",
              status == DUCT_ERROR_NO_FILE ? "not found: "
              : status == DUCT_ERROR_IO    ? ""
                                           : "access is refused: ",
              code, *response->code ? " " : "", response->code);
    return status;
}

static duct_status try_once(struct attempt *attempt, duct_error *error) {
    const struct request *request = attempt->request;
    struct address address;
    duct_status status = remote_address(request->remote, attempt->options, request->path,
                                        request->operation, &address, error);
    if (!status)
        status = follow(attempt, &address, error);
    address_free(&address);
    if (status || !response_is_success(&attempt->response))
        return status ? status : explain_status(attempt, error);
    attempt->is_worth_retrying = true;
    return request->receiver->wants_more
               ? FAIL(error, DUCT_ERROR_IO, "the server's answer was cut short%s",
                      request->operation && request->operation->body.count
                          ? ", or does not confirm the write"
                          : "")
               : DUCT_OK;
}

static bool learn_region(const struct attempt *attempt) {
    const struct response *response = &attempt->response;
    size_t shared;
    struct given_path *given =
        remote_find_given(attempt->request->remote, attempt->request->path, &shared);
    if (!given || !*response->region || !(is_redirect(response->status) || response->status == 400))
        return false;
    process_lock();
    memcpy(given->region, response->region, sizeof given->region);
    process_unlock();
    return true;
}

/* Whether something has been learnt that is worth another try at once. */
static bool correct(const struct attempt *attempt, duct_status status) {
    /* A signed redirect expires, and a mirror may be down. */
    if (attempt->used_last_redirect && status != DUCT_ERROR_CANCELLED &&
        (attempt->is_worth_retrying || !response_is_success(&attempt->response))) {
        set_last_redirect(attempt->request, NULL);
        if (!attempt->is_worth_retrying)
            return true;
    }
    return learn_region(attempt) || (status == DUCT_ERROR_PERMISSION &&
                                     remote_renew(attempt->request->remote, attempt->options));
}

/* The clock's low digits keep requests that failed together from retrying together. */
static void back_off(unsigned failures, double asked_seconds) {
    double now = clock_now(), chance = fmod(now * 1e6, 1);
    double pause = fmin(ldexp(FIRST_PAUSE_SECONDS, (int)failures - 1), LONGEST_PAUSE_SECONDS);
    thread_pause_until(
        now + fmax(pause * (1 + chance) / 2, fmin(asked_seconds, LONGEST_ASKED_PAUSE_SECONDS)));
}

static duct_status run(const struct request *request, duct_error *error) {
    for (unsigned failures = 0, corrections = 0;;) {
        if (thread_should_stop())
            return FAIL(error, DUCT_ERROR_CANCELLED, "the read was cancelled");
        struct attempt attempt = {.request = request,
                                  .options = remote_current_options(request->remote)};
        uint64_t kept_bytes = request->receiver->kept_bytes;
        duct_error failure;
        duct_status status = try_once(&attempt, &failure);
        if (!status)
            return DUCT_OK;
        if (attempt.is_worth_retrying && request->receiver->kept_bytes > kept_bytes) {
            failures = corrections = 0;
            continue;
        }
        if (corrections < MOST_CORRECTIONS && correct(&attempt, status)) {
            corrections++;
            continue;
        }
        if (status == DUCT_ERROR_PERMISSION)
            remote_explain_refusal(request->remote, request->path, &failure);
        bool is_unreachable =
            !request->remote->has_answered && failures == RETRIES_BEFORE_ANY_ANSWER;
        if (!attempt.is_worth_retrying || is_unreachable || failures >= attempt.options->retries) {
            error_set(error, status, failure.system_error, failures ? "%s (tried %u times)" : "%s",
                      failure.message, failures + 1);
            return status;
        }
        back_off(++failures, attempt.response.retry_seconds);
    }
}

/* The ranges of a Zarr shard have no open object that would keep their redirect. */
duct_status request_run(const struct request *request, duct_error *error) {
    if (request->last_redirect || !*request->receiver->range || !store_is_hub(request->path))
        return run(request, error);
    struct remote_file *file = remote_note_file(request->remote, request->path);
    struct request remembering = *request;
    remembering.last_redirect = file ? &file->last_redirect : NULL;
    return run(&remembering, error);
}
