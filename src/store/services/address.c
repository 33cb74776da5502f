#include "store/services/address.h"

#include "base/error.h"
#include "base/monitor.h"

#include <stdio.h>
#include <string.h>

static void add_parameter(struct bytes *url, const char *start, const char *value) {
    if (!value || !*value)
        return;
    bytes_add_text(url, start);
    url_encode(url, value, strlen(value), "");
    bytes_add_text(url, "&");
}

static void add_listing(const struct target *target, const struct listing_dialect *dialect,
                        const char *key, struct bytes *url) {
    const struct operation *operation = target->operation;
    bool is_of_uploads = operation->scope == LIST_UPLOADS;
    key += *key == '/';
    if (url_is_web(&target->url)) { /* which has the container as its first folder */
        size_t length = strcspn(key, "/");
        bytes_print(url, "/%.*s", (int)length, key);
        key += length + (key[length] == '/');
    }
    bytes_add_text(url, dialect->query_start);
    add_parameter(url, is_of_uploads ? "key-marker=" : dialect->page_parameter, operation->page);
    add_parameter(url, "delimiter=", operation->scope == LIST_FOLDER ? "/" : "");
    struct bytes prefix = {0};
    url_decode(&prefix, key, strlen(key));
    if (!operation->is_prefix && prefix.length && prefix.data[prefix.length - 1] != '/')
        bytes_add_text(&prefix, "/");
    bytes_print(url, "%sprefix=", is_of_uploads ? "" : dialect->before_prefix);
    if (prefix.length)
        url_encode(url, prefix.data, prefix.length, "");
    if (is_of_uploads) {
        bytes_add_text(url, "&");
        add_parameter(url, "upload-id-marker=", operation->upload_page);
        bytes_add_text(url, "uploads=");
    }
    url->has_failed |= prefix.has_failed;
    bytes_free(&prefix);
}

/* Resolves each "/../" from `start` on, since not every web server does. */
static void go_up(struct bytes *key, size_t start) {
    for (char *dots; bytes_text(key) && (dots = strstr(key->data + start, "/../"));) {
        const char *rest = dots + strlen("/..");
        while (dots > key->data && dots[-1] == '/')
            dots--;
        char *parent = memrchr(key->data, '/', (size_t)(dots - key->data));
        start = parent ? (size_t)(parent - key->data) : 0;
        key->length = start + strlen(rest);
        memmove(key->data + start, rest, strlen(rest) + 1);
    }
}

/* Encoded, and with a slash before it unless it is empty. */
static void make_key(const struct target *target, const char *path, size_t shared,
                     struct bytes *key) {
    const char *typed = path + (target->url.path.text - target->given->path);
    url_encode(key, typed, (size_t)(path + shared - typed),
               url_is_web(&target->url) ? ENCODED_URL_LETTERS : "/");
    size_t typed_length = key->length;
    url_encode(key, path + shared, strlen(path + shared), "/");
    if (url_is_web(&target->url))
        go_up(key, typed_length - (typed_length > 0));
}

static duct_status add_url(const struct target *target, size_t shared, const char *path,
                           struct bytes *url, duct_error *error) {
    const struct service *service = service_of(&target->url);
    const struct operation *operation = target->operation;
    if (service->add_url)
        return service->add_url(target, path, operation->page, url, error);
    duct_status status = DUCT_OK;
    if (url_is_web(&target->url))
        bytes_print(url, "%.*s://%.*s", target->url.scheme.length, target->url.scheme.text,
                    target->url.host.length, target->url.host.text);
    else if ((status = service->add_base(target, url, error)))
        return status;
    struct bytes key = {0};
    make_key(target, path, shared, &key);
    if (!bytes_text(&key))
        url->has_failed = true;
    else if (operation->page && service->listing)
        add_listing(target, service->listing, key.data, url);
    else
        bytes_add_text(url, key.data);
    if (operation->query)
        bytes_print(url, "?%s", operation->query);
    bytes_free(&key);
    return bytes_text(url) ? DUCT_OK : fail_memory(error);
}

static const struct operation plain_get;

duct_status address_locate(const struct storage_options *options, const struct given_path *given,
                           size_t shared, const char *path, struct bytes *url, duct_error *error) {
    struct target target = {
        .options = options, .given = given, .operation = &plain_get, .url = url_split(given->path)};
    return add_url(&target, shared, path, url, error);
}

duct_status address_make(const struct storage_options *options, const struct given_path *given,
                         size_t shared, const char *path, const struct operation *operation,
                         struct address *address, duct_error *error) {
    struct target target = {.options = options,
                            .given = given,
                            .operation = operation ? operation : &plain_get,
                            .url = url_split(given->path)};
    const struct service *service = service_of(&target.url);
    *address = (struct address){0};
    process_lock();
    const char *region = *given->region ? given->region : options->region;
    snprintf(target.region, sizeof target.region, "%s", region ? region : "us-east-1");
    process_unlock();
    if (service->has_regions)
        memcpy(address->region, target.region, sizeof address->region);
    duct_status status = add_url(&target, shared, path, &address->url, error);
    if (status)
        return status;
    service->authorize(&target, address);
    return bytes_text(&address->url) && bytes_text(&address->headers) ? DUCT_OK
                                                                      : fail_memory(error);
}

void address_free(struct address *address) {
    bytes_free(&address->url);
    bytes_free(&address->headers);
}
