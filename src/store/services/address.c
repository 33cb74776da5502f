#include "store/services/address.h"

#include "base/error.h"
#include "base/monitor.h"

#include <stdio.h>
#include <string.h>

static void add_listing(const struct target *target, const struct listing_dialect *dialect,
                        const char *key, const char *page, struct bytes *url) {
    key += *key == '/';
    if (url_is_web(&target->url)) { /* which has the container as its first folder */
        size_t length = strcspn(key, "/");
        bytes_print(url, "/%.*s", (int)length, key);
        key += length + (key[length] == '/');
    }
    bytes_add_text(url, dialect->query_start);
    if (*page) {
        bytes_add_text(url, dialect->page_parameter);
        url_encode(url, page, strlen(page), "");
        bytes_add_text(url, "&");
    }
    struct bytes prefix = {0};
    url_decode(&prefix, key, strlen(key));
    if (prefix.length && prefix.data[prefix.length - 1] != '/')
        bytes_add_text(&prefix, "/");
    bytes_print(url, "%sprefix=", dialect->before_prefix);
    if (prefix.length)
        url_encode(url, prefix.data, prefix.length, "");
    url->has_failed |= prefix.has_failed;
    bytes_free(&prefix);
}

/* Encoded, and with a slash before it unless it is empty. */
static void make_key(const struct target *target, const char *path, size_t shared,
                     struct bytes *key) {
    const char *typed = path + (target->url.path.text - target->given->path);
    url_encode(key, typed, (size_t)(path + shared - typed),
               url_is_web(&target->url) ? ENCODED_URL_LETTERS : "/");
    url_encode(key, path + shared, strlen(path + shared), "/");
}

static duct_status add_url(const struct target *target, const struct service *service,
                           size_t shared, const char *path, const char *page,
                           struct address *address, duct_error *error) {
    duct_status status = DUCT_OK;
    if (url_is_web(&target->url))
        bytes_print(&address->url, "%.*s://%.*s", target->url.scheme.length,
                    target->url.scheme.text, target->url.host.length, target->url.host.text);
    else if ((status = service->add_base(target, &address->url, error)))
        return status;
    struct bytes key = {0};
    make_key(target, path, shared, &key);
    if (!bytes_text(&key))
        address->url.has_failed = true;
    else if (page && service->listing)
        add_listing(target, service->listing, key.data, page, &address->url);
    else
        bytes_add_text(&address->url, key.data);
    bytes_free(&key);
    return DUCT_OK;
}

duct_status address_make(const struct storage_options *options, const struct given_path *given,
                         size_t shared, const char *path, const char *page, struct address *address,
                         duct_error *error) {
    struct target target = {.options = options, .given = given, .url = url_split(given->path)};
    const struct service *service = service_of(&target.url);
    *address = (struct address){0};
    process_lock();
    const char *region = *given->region ? given->region : options->region;
    snprintf(target.region, sizeof target.region, "%s", region ? region : "us-east-1");
    process_unlock();
    if (service->has_regions)
        memcpy(address->region, target.region, sizeof address->region);
    duct_status status = service->add_url
                             ? service->add_url(&target, path, page, &address->url, error)
                             : add_url(&target, service, shared, path, page, address, error);
    if (status)
        return status;
    if (bytes_text(&address->url))
        service->authorize(&target, address);
    return bytes_text(&address->url) && bytes_text(&address->headers) ? DUCT_OK
                                                                      : fail_memory(error);
}

void address_free(struct address *address) {
    bytes_free(&address->url);
    bytes_free(&address->headers);
}
