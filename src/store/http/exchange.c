#include "store/http/exchange.h"

#include "base/arithmetic.h"
#include "base/clock.h"
#include "base/error.h"
#include "base/settings.h"
#include "base/thread.h"
#include "store/http/connection.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* The first is how long a cancel may go unnoticed. */
enum { POLL_MILLISECONDS = 50, RECEIVE_BYTES = 256 << 10, ERROR_BODY_BYTES = 1024 };
/* libcurl copies a body in steps of this size, which stay in the CPU's cache. */
enum { SEND_BYTES = 256 << 10 };
/* A request that makes something gets this long after a cancel, so that we learn what to remove. */
#define GRACE_SECONDS 1.0
enum { SLOW_TIMEOUTS = 10 };

struct progress {
    struct exchange *exchange;
    duct_error *error;
    duct_status status; /* the receiver's */
    bool has_begun, has_hung_up;
    uint64_t seen_bytes, error_body_bytes;
    size_t piece, piece_offset; /* of the body: the next to be sent */
    char error_body[ERROR_BODY_BYTES + 1];
};

static size_t on_header(char *line, size_t one, size_t length, void *context) {
    struct progress *progress = context;
    progress->seen_bytes += length;
    struct response *response = &progress->exchange->response;
    if (!progress->has_begun)
        response_take_line(response, line, one * length);
    response->is_unchanged = response->status == 304 && progress->exchange->receiver->known_tag;
    response->is_accepted =
        exchange_is_write(progress->exchange) &&
        (response->status == 201 || response->status == 202 || response->status == 204);
    return length;
}

static size_t on_send(char *to, size_t one, size_t room, void *context) {
    struct progress *progress = context;
    const struct part_body *body = &progress->exchange->operation->body;
    size_t done = 0;
    while (done < one * room && progress->piece < body->count) {
        const struct iovec *piece = &body->pieces[progress->piece];
        size_t length = smaller(piece->iov_len - progress->piece_offset, one * room - done);
        memcpy(to + done, (const char *)piece->iov_base + progress->piece_offset, length);
        done += length;
        if ((progress->piece_offset += length) == piece->iov_len) {
            progress->piece++;
            progress->piece_offset = 0;
        }
    }
    progress->seen_bytes += done;
    return done;
}

/* libcurl starts over if a kept connection turns out to be closed. */
static int on_rewind(void *context, curl_off_t offset, int origin) {
    struct progress *progress = context;
    progress->piece = progress->piece_offset = 0;
    return offset == 0 && origin == SEEK_SET ? CURL_SEEKFUNC_OK : CURL_SEEKFUNC_FAIL;
}

static void set_method(CURL *easy, struct progress *progress) {
    const struct operation *operation = progress->exchange->operation;
    curl_easy_setopt(easy, CURLOPT_CUSTOMREQUEST, operation->method);
    curl_easy_setopt(easy, CURLOPT_NOBODY, (long)(strcmp(operation->method, "HEAD") == 0));
    if (strcmp(operation->method, "PUT") != 0 && strcmp(operation->method, "POST") != 0)
        return;
    curl_easy_setopt(easy, CURLOPT_UPLOAD, 1L);
    curl_easy_setopt(easy, CURLOPT_INFILESIZE_LARGE,
                     (curl_off_t)store_length_of(operation->body.pieces, operation->body.count));
    curl_easy_setopt(easy, CURLOPT_UPLOAD_BUFFERSIZE, (long)SEND_BYTES);
    curl_easy_setopt(easy, CURLOPT_READFUNCTION, on_send);
    curl_easy_setopt(easy, CURLOPT_READDATA, progress);
    curl_easy_setopt(easy, CURLOPT_SEEKFUNCTION, on_rewind);
    curl_easy_setopt(easy, CURLOPT_SEEKDATA, progress);
}

static void begin(struct progress *progress) {
    struct receiver *receiver = progress->exchange->receiver;
    const struct response *response = &progress->exchange->response;
    if (progress->has_begun)
        return;
    progress->has_begun = true;
    receiver->has_enough = receiver->wants_more = false;
    if (response->compression && response->status <= 206) /* the others bring no data */
        progress->status = FAIL(progress->error, DUCT_ERROR_IO,
                                "the server sends it with Content-Encoding %s, though asked not "
                                "to; store and serve it without that",
                                response->compression);
    else
        progress->status = receiver->begin(receiver, response, progress->error);
}

/* A short body is read to its end, which keeps the connection. */
static bool take_error_body(struct progress *progress, const char *data, size_t length) {
    size_t used = smaller(progress->error_body_bytes, ERROR_BODY_BYTES);
    memcpy(progress->error_body + used, data, smaller(length, ERROR_BODY_BYTES - used));
    return (progress->error_body_bytes += length) < RECEIVE_BYTES;
}

static size_t on_body(char *data, size_t one, size_t length, void *context) {
    struct progress *progress = context;
    struct receiver *receiver = progress->exchange->receiver;
    length *= one;
    progress->seen_bytes += length;
    if (response_is_success(&progress->exchange->response)) {
        begin(progress);
        progress->has_hung_up = progress->status || receiver->has_enough;
        if (!progress->has_hung_up)
            progress->status = receiver->take(receiver, data, length, progress->error);
    } else {
        progress->has_hung_up = !take_error_body(progress, data, length);
    }
    return progress->status || progress->has_hung_up ? 0 : length;
}

/* A wheel's libcurl knows only where the system that built it keeps them. */
static void trust_certificates(CURL *easy, const struct storage_options *options) {
    static const char *const variables[] = {"SSL_CERT_FILE", "CURL_CA_BUNDLE",
                                            "REQUESTS_CA_BUNDLE"};
    static const char *const bundles[] = {"/etc/ssl/certs/ca-certificates.crt",
                                          "/etc/pki/tls/certs/ca-bundle.crt",
                                          "/etc/ssl/ca-bundle.pem", "/etc/ssl/cert.pem"};
    const char *bundle = options->ca_bundle, *folder = from_environment("SSL_CERT_DIR");
    for (size_t index = 0; !bundle && index < COUNT_OF(variables); index++)
        bundle = from_environment(variables[index]);
    for (size_t index = 0; !bundle && index < COUNT_OF(bundles); index++)
        bundle = access(bundles[index], R_OK) == 0 ? bundles[index] : NULL;
    if (bundle || folder) {
        curl_easy_setopt(easy, CURLOPT_CAINFO, bundle);
        curl_easy_setopt(easy, CURLOPT_CAPATH, folder);
        curl_easy_setopt(easy, CURLOPT_PROXY_CAINFO, bundle);
    }
}

static void set_options(CURL *easy, struct progress *progress, struct curl_slist *headers) {
    const struct exchange *exchange = progress->exchange;
    curl_easy_setopt(easy, CURLOPT_HTTPHEADER, headers);
    curl_easy_setopt(
        easy, CURLOPT_RANGE,
        *exchange->receiver->range && !exchange->omits_range ? exchange->receiver->range : NULL);
    curl_easy_setopt(easy, CURLOPT_USERAGENT, "tensorduct/" DUCT_VERSION);
    /* HTTP/2 would gain nothing with a connection for each request, and costs a copy. */
    curl_easy_setopt(easy, CURLOPT_HTTP_VERSION, (long)CURL_HTTP_VERSION_1_1);
    curl_easy_setopt(easy, CURLOPT_NOSIGNAL, 1L);
    curl_easy_setopt(easy, CURLOPT_PATH_AS_IS, 1L);
    curl_easy_setopt(easy, CURLOPT_TCP_KEEPALIVE, 1L);
    curl_easy_setopt(easy, CURLOPT_BUFFERSIZE, (long)RECEIVE_BYTES);
    curl_easy_setopt(easy, CURLOPT_SUPPRESS_CONNECT_HEADERS, 1L);
    curl_easy_setopt(easy, CURLOPT_HEADERFUNCTION, on_header);
    curl_easy_setopt(easy, CURLOPT_HEADERDATA, progress);
    curl_easy_setopt(easy, CURLOPT_WRITEFUNCTION, on_body);
    curl_easy_setopt(easy, CURLOPT_WRITEDATA, progress);
    /* libcurl gives each of a host's addresses a share of this. */
    curl_easy_setopt(easy, CURLOPT_CONNECTTIMEOUT_MS,
                     (long)fmin(ceil(exchange->options->timeout_seconds * 1e3), INT32_MAX));
#if CURL_AT_LEAST_VERSION(7, 87, 0)
    curl_easy_setopt(easy, CURLOPT_QUICK_EXIT, 1L); /* or a cancel waits for a stalled lookup */
#endif
    if (exchange->options->proxy)
        curl_easy_setopt(easy, CURLOPT_PROXY, exchange->options->proxy);
    trust_certificates(easy, exchange->options);
    if (exchange_is_write(exchange))
        set_method(easy, progress);
}

/* Without Accept-Encoding, a server is free to compress. */
static bool make_headers(const struct exchange *exchange, struct curl_slist **headers) {
    const char *lines = exchange->headers, *tag = exchange->receiver->known_tag;
    if (!(*headers = curl_slist_append(NULL, "Accept-Encoding: identity")))
        return false;
    for (const char *end; lines && (end = strchr(lines, '\n')); lines = end + 1) {
        char *line = strndup(lines, (size_t)(end - lines));
        struct curl_slist *longer = line ? curl_slist_append(*headers, line) : NULL;
        free(line);
        if (!longer)
            return false;
        *headers = longer;
    }
    /* Asking leave to send a body costs a round trip. A retry does ask, since a server that refuses
     * a body half way may hang up before its reason has been read. */
    if (exchange_is_write(exchange) && !exchange->receiver->was_tried)
        return curl_slist_append(*headers, "Expect:") != NULL;
    if (!tag)
        return true;
    char condition[sizeof "If-None-Match: " + MOST_TAG_BYTES];
    snprintf(condition, sizeof condition, "If-None-Match: %s", tag);
    return curl_slist_append(*headers, condition) != NULL;
}

static double timeout_of(const struct exchange *exchange) {
    return exchange->options->timeout_seconds *
           (exchange->operation && exchange->operation->is_slow ? SLOW_TIMEOUTS : 1);
}

/* Not curl_easy_perform, which looks for a cancel only once a second. */
static CURLcode perform(const struct connection *connection, const struct progress *progress) {
    if (curl_multi_add_handle(connection->multi, connection->easy))
        return CURLE_OUT_OF_MEMORY;
    CURLcode code = CURLE_OK;
    const struct operation *operation = progress->exchange->operation;
    bool is_slow = operation && operation->is_slow;
    double timeout = timeout_of(progress->exchange), deadline = clock_now() + timeout;
    double grace_end =
        is_slow || (operation && operation->makes_object) ? clock_now() + GRACE_SECONDS : 0;
    for (int running = 1; running && !code;) {
        uint64_t seen_bytes = progress->seen_bytes;
        if (curl_multi_perform(connection->multi, &running))
            code = CURLE_OUT_OF_MEMORY;
        else if (running && thread_should_stop() && clock_now() > grace_end)
            code = CURLE_ABORTED_BY_CALLBACK;
        else if (seen_bytes != progress->seen_bytes)
            deadline = clock_now() + timeout;
        else if (running && clock_now() > deadline)
            code = CURLE_OPERATION_TIMEDOUT;
        if (running && !code)
            curl_multi_poll(connection->multi, NULL, 0, POLL_MILLISECONDS, NULL);
    }
    int left;
    const CURLMsg *message = code ? NULL : curl_multi_info_read(connection->multi, &left);
    code = code ? code : message ? message->data.result : CURLE_RECV_ERROR;
    curl_multi_remove_handle(connection->multi, connection->easy);
    return code;
}

static bool is_transient(CURLcode code) {
    static const CURLcode transient[] = {
        CURLE_COULDNT_RESOLVE_PROXY, CURLE_COULDNT_RESOLVE_HOST, CURLE_COULDNT_CONNECT,
        CURLE_WEIRD_SERVER_REPLY,    CURLE_UNSUPPORTED_PROTOCOL, /* a stray body of a 304 is taken
                                                                    for HTTP/0.9 */
        CURLE_PARTIAL_FILE,          CURLE_OPERATION_TIMEDOUT,   CURLE_SSL_CONNECT_ERROR,
        CURLE_GOT_NOTHING,           CURLE_SEND_ERROR,           CURLE_RECV_ERROR};
    for (size_t index = 0; index < COUNT_OF(transient); index++)
        if (transient[index] == code)
            return true;
    return false;
}

/* Not libcurl's own message, which may quote a proxy's password. */
static duct_status explain(struct exchange *exchange, CURLcode code, duct_error *error) {
    exchange->is_worth_retrying = is_transient(code);
    switch (code) {
    case CURLE_OUT_OF_MEMORY:
        return FAIL(error, DUCT_ERROR_MEMORY, "out of host memory, or of descriptors");
    case CURLE_ABORTED_BY_CALLBACK:
        return FAIL(error, DUCT_ERROR_CANCELLED, "the read was cancelled");
    case CURLE_OPERATION_TIMEDOUT:
        return FAIL(error, DUCT_ERROR_IO, "the server sent nothing for %g s", timeout_of(exchange));
    case CURLE_PARTIAL_FILE:
        return FAIL(error, DUCT_ERROR_IO, "the server's answer was cut short");
    case CURLE_PEER_FAILED_VERIFICATION:
        return FAIL(error, DUCT_ERROR_IO,
                    "the server's certificate is not trusted, or is for another name; the storage "
                    "option 'ca_bundle' names other authorities");
    default:
        return FAIL(error, DUCT_ERROR_IO, "the request failed: %s", curl_easy_strerror(code));
    }
}

static duct_status conclude(struct progress *progress, CURL *easy) {
    struct exchange *exchange = progress->exchange;
    if (response_is_success(&exchange->response)) {
        begin(progress);
        struct receiver *receiver = exchange->receiver;
        duct_status status = progress->status || !receiver->end
                                 ? progress->status
                                 : receiver->end(receiver, progress->error);
        if (!status && receiver->late_error)
            response_take_error_body(&exchange->response, receiver->late_error);
        return status;
    }
    response_take_error_body(&exchange->response, progress->error_body);
    const char *location = NULL;
    curl_easy_getinfo(easy, CURLINFO_REDIRECT_URL, &location);
    return !location || (exchange->location = strdup(location))
               ? DUCT_OK
               : explain(exchange, CURLE_OUT_OF_MEMORY, progress->error);
}

duct_status exchange_run(struct exchange *exchange, duct_error *error) {
    struct progress progress = {.exchange = exchange, .error = error};
    struct curl_slist *headers = NULL;
    struct connection *connection = connection_take();
    response_begin(&exchange->response);
    CURLcode code = connection && make_headers(exchange, &headers)
                        ? curl_easy_setopt(connection->easy, CURLOPT_URL, exchange->url)
                        : CURLE_OUT_OF_MEMORY;
    if (!code) {
        set_options(connection->easy, &progress, headers);
        struct pipe_guard guard = pipe_guard_begin();
        code = perform(connection, &progress);
        pipe_guard_end(&guard);
    }
    duct_status status = progress.status;
    if (!status)
        status = !connection || (code && !progress.has_hung_up)
                     ? explain(exchange, code, error)
                     : conclude(&progress, connection->easy);
    if (connection)
        connection_give_back(connection);
    curl_slist_free_all(headers);
    struct receiver *receiver = exchange->receiver;
    receiver->was_tried = true;
    receiver->is_in_doubt |= status || exchange->response.status / 100 != 4;
    if (receiver->last_response)
        *receiver->last_response = exchange->response;
    return status;
}
