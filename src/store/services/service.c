#include "store/services/service.h"

#include <openssl/evp.h>
#include <string.h>

/* The first that matches a URL serves it. */
const struct service *const all_services[] = {&azure_service, &s3_service,  &google_service,
                                              &hub_service,   &web_service, NULL};

static bool serves(const struct service *service, const struct url *url) {
    for (const char *const *scheme = service->schemes; *scheme; scheme++)
        if (url_part_is(url->scheme, *scheme))
            return true;
    return service->web_host_ending && url_is_web(url) &&
           url_part_ends_with(url->host, service->web_host_ending);
}

const struct service *service_of(const struct url *url) {
    for (const struct service *const *service = all_services; url->host.length && *service;
         service++)
        if (serves(*service, url))
            return *service;
    return NULL;
}

void service_add_endpoint(struct bytes *url, const char *endpoint) {
    size_t length = strlen(endpoint);
    while (length && endpoint[length - 1] == '/')
        length--;
    bytes_print(url, "%s%.*s", memmem(endpoint, length, "://", 3) ? "" : "https://", (int)length,
                endpoint);
}

void service_add_bucket(struct bytes *url, struct url_part bucket) {
    bytes_add_text(url, "/");
    url_encode(url, bucket.text, (size_t)bucket.length, "");
}

void service_add_query(struct bytes *url, const char *query, size_t length) {
    if (!length || !url->length)
        return;
    bytes_add_text(url, memchr(url->data, '?', url->length) ? "&" : "?");
    url_encode(url, query, length, ENCODED_URL_LETTERS);
}

/* As a header it follows a redirect to the same host, and no other. */
static void add_password(struct bytes *headers, const char *user) {
    struct bytes plain = {0};
    url_decode(&plain, user, strlen(user));
    bytes_add_text(&plain, strchr(user, ':') ? "" : ":");
    bytes_add_text(headers, "Authorization: Basic ");
    size_t start = headers->length;
    bytes_add_repeated(headers, '\0', (plain.length + 2) / 3 * 4);
    if (!(headers->has_failed |= plain.has_failed))
        EVP_EncodeBlock((unsigned char *)headers->data + start, (unsigned char *)plain.data,
                        (int)plain.length);
    bytes_add_text(headers, "\n");
    bytes_free(&plain);
}

void service_add_headers(const struct target *target, struct bytes *headers) {
    const char *given = target->options->headers ? target->options->headers : "";
    bytes_add_text(headers, given);
    bytes_add_text(headers, target->operation->headers ? target->operation->headers : "");
    if (url_is_web(&target->url) && *target->given->user && !strcasestr(given, "authorization:"))
        add_password(headers, target->given->user);
}
