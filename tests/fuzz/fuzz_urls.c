/* An input is a URL, storage options, AWS's config file, a response's headers and its body, with a
 * NUL after each. Nothing is connected to. */
#include "exercise.h"

#include "base/bytes.h"
#include "store/http/context.h"
#include "store/http/listing.h"
#include "store/http/response.h"

#include <string.h>

enum { URL, OPTIONS, CONFIG, HEADERS, BODY, PARTS };

static void make_address(struct remote *remote, const char *path, const char *page) {
    struct address address;
    duct_error error;
    if (remote_address(remote, remote->options, path, &(struct operation){.page = page}, &address,
                       &error))
        demand_printable(&error);
    else
        DEMAND(!strchr(address.headers.data, '\r'));
    address_free(&address);
}

static void make_addresses(const char *url, const char *options, const char *name,
                           const char *page) {
    struct remote *remote = NULL;
    duct_open_options open_options = {sizeof open_options, .storage_options = options};
    duct_error error;
    if (remote_create(&url, 1, &open_options, &remote, &error))
        demand_printable(&error);
    if (!remote)
        return;
    char *inside = store_path_inside(remote_path(remote, 0), name);
    make_address(remote, remote_path(remote, 0), NULL);
    make_address(remote, remote_path(remote, 0), page);
    make_address(remote, inside, NULL);
    make_address(remote, inside, "");
    free(inside);
    remote_destroy(remote);
}

static void take_response(const char *headers, const char *body) {
    struct response response;
    response_begin(&response);
    for (size_t length; (length = strcspn(headers, "\n") + (strchr(headers, '\n') != NULL));
         headers += length)
        response_take_line(&response, headers, length);
    response_take_error_body(&response, body);
    DEMAND(!strpbrk(response.region, "./:@") && !strpbrk(response.code, " =&"));
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    char *parts[PARTS];
    for (size_t index = 0, at = 0; index < PARTS; index++) {
        parts[index] = strndup(at < size ? (const char *)data + at : "", at < size ? size - at : 0);
        at += strlen(parts[index]) + 1;
    }
    if (strcasestr(parts[CONFIG], "credential_process")) /* it would run the input as a command */
        *parts[CONFIG] = '\0';
    write_input("config", parts[CONFIG], strlen(parts[CONFIG]));
    setenv("AWS_CONFIG_FILE", input_path("config"), 1);
    setenv("AWS_SHARED_CREDENTIALS_FILE", input_path("none"), 1);
    take_response(parts[HEADERS], parts[BODY]);
    struct store_listing listing = {0};
    struct bytes page = {0};
    listing_take_page(parts[BODY], &listing, &page);
    for (size_t index = 0; index < listing.count; index++)
        DEMAND(!strchr(listing.names[index], '/') &&
               !store_name_leaves_folder(listing.names[index]));
    make_addresses(parts[URL], parts[OPTIONS], listing.count ? *listing.names : "c/0",
                   bytes_text(&page));
    store_listing_free(&listing);
    bytes_free(&page);
    for (size_t index = 0; index < PARTS; index++)
        free(parts[index]);
    return 0;
}
