#include "store/http/listing.h"

#include "base/arithmetic.h"
#include "base/array.h"
#include "base/error.h"
#include "base/limits.h"
#include "base/system_file.h"
#include "store/http/call.h"
#include "store/http/context.h"
#include "store/http/xml.h"

#include <curl/curl.h>

/* The services' answers differ only in the names of their elements. */
static const char *const roots[] = {"ListBucketResult", "EnumerationResults",
                                    "ListMultipartUploadsResult"};
static const char *const entries[] = {"Contents", "CommonPrefixes", "Blob", "BlobPrefix", "Upload"};
static const char *const names[] = {"Key", "Prefix", "Name"};
static const char *const sizes[] = {"Size", "Content-Length"};
static const char *const times[] = {"LastModified", "Last-Modified", "Initiated"};
static const char *const tokens[] = {"NextContinuationToken", "NextMarker", "NextKeyMarker"};
#define IS_AMONG(name, table) is_among(name, table, COUNT_OF(table))

struct page {
    struct bucket_listing *listing;
    time_t now;
    struct bytes *token, *upload_token;
    struct bucket_entry entry; /* being read */
    size_t folder_bytes;       /* of the prefix, with which each name starts */
    bool is_listing, is_truncated, lacks_memory;
};

/* Azure's times are as in HTTP. */
static double age_of(const char *text, time_t now) {
    struct tm parts = {0};
    time_t then =
        strptime(text, "%Y-%m-%dT%H:%M:%S", &parts) ? timegm(&parts) : curl_getdate(text, NULL);
    return then > 0 && then < now ? difftime(now, then) : 0;
}

static const char *keep(struct page *page, const char *text) {
    const char *copy = arena_copy_text(&page->listing->arena, text, strlen(text));
    page->lacks_memory |= !copy;
    return copy;
}

static void end_entry(struct page *page) {
    struct bucket_listing *listing = page->listing;
    if (!array_reserve(&listing->entries, &listing->capacity, listing->count + 1,
                       sizeof page->entry))
        page->lacks_memory = true;
    else if (page->entry.name)
        listing->entries[listing->count++] = page->entry;
    page->entry = (struct bucket_entry){0};
}

static void take_of_root(struct page *page, struct xml_element element) {
    if (strcmp(element.name, "Prefix") == 0 && *element.text)
        page->folder_bytes = (size_t)(store_last_name(element.text) - element.text);
    else if (strcmp(element.name, "IsTruncated") == 0)
        page->is_truncated = strcmp(element.text, "true") == 0;
    else if (strcmp(element.name, "NextUploadIdMarker") == 0)
        bytes_add_text(page->upload_token, element.text);
    else if (IS_AMONG(element.name, tokens) && !page->token->length)
        bytes_add_text(page->token, element.text);
}

static void take_element(void *context, struct xml_element element) {
    struct page *page = context;
    page->is_listing = IS_AMONG(element.root, roots);
    if (IS_AMONG(element.name, entries))
        end_entry(page);
    else if (strcmp(element.parent, element.root) == 0)
        take_of_root(page, element);
    else if (IS_AMONG(element.parent, entries) && IS_AMONG(element.name, names))
        page->entry.name = keep(page, element.text);
    else if (strcmp(element.name, "UploadId") == 0)
        page->entry.upload_id = keep(page, element.text);
    else if (IS_AMONG(element.name, sizes))
        page->entry.size = number_or(element.text, 0);
    else if (IS_AMONG(element.name, times))
        page->entry.age = age_of(element.text, page->now);
    page->entry.is_dated |= IS_AMONG(element.name, times);
}

/* Some servers state the prefix last. An empty object may mark the folder itself. */
static void shorten_names(struct bucket_listing *listing, size_t first, size_t folder_bytes) {
    size_t count = first;
    for (struct bucket_entry *entry = listing->entries + first; first < listing->count;
         first++, entry++) {
        entry->name += smaller(folder_bytes, strlen(entry->name));
        if (*entry->name && !store_name_leaves_folder(entry->name))
            listing->entries[count++] = *entry;
    }
    listing->count = count;
}

static duct_status take_page(const char *text, struct page page, duct_error *error) {
    size_t first = page.listing->count;
    page.token->length = page.upload_token->length = 0;
    enum xml_outcome outcome = xml_read(text, take_element, &page);
    if (page.listing->count)
        shorten_names(page.listing, first, page.folder_bytes);
    if (page.upload_token->length && !page.is_truncated)
        page.token->length = 0;
    if (outcome == XML_LACKS_MEMORY || page.lacks_memory || !bytes_text(page.token) ||
        !bytes_text(page.upload_token))
        return fail_memory(error);
    return outcome == XML_IS_WHOLE && page.is_listing && (page.token->length || !page.is_truncated)
               ? DUCT_OK
               : FAIL(error, DUCT_ERROR_IO, "the server's answer is no listing");
}

/* A listing of uploads may state no prefix. Their URLs have no encoding. */
static size_t folder_bytes_of(const char *url) {
    struct url_part own = url_split(url).path;
    return own.length ? (size_t)(store_last_name(own.text) - own.text) - 1 : 0;
}

static duct_status list_pages(struct remote *remote, const char *path, struct operation operation,
                              struct bucket_listing *listing, duct_error *error) {
    struct call call = {.operation = operation};
    struct bytes token = {0}, upload_token = {0};
    duct_status status = DUCT_OK;
    for (size_t count = 0; !status && (!count || token.length); count++) {
        call.operation.page = count ? token.data : "";
        call.operation.upload_page = count ? upload_token.data : "";
        status = call_run(remote, path, &call, error);
        struct page page = {.listing = listing,
                            .now = call.response.date > 0 ? call.response.date : time(NULL),
                            .folder_bytes =
                                operation.scope == LIST_UPLOADS ? folder_bytes_of(path) : 0,
                            .token = &token,
                            .upload_token = &upload_token};
        if (!status)
            status = take_page(call.text.data, page, error);
        if (!status && (listing->count > LIMIT_TENSORS || count > LIMIT_SHARDS))
            status = FAIL(error, DUCT_ERROR_LIMIT,
                          "the listing is over the limit of %d names or %d pages", LIMIT_TENSORS,
                          LIMIT_SHARDS);
    }
    if (status == DUCT_ERROR_PERMISSION && error) {
        duct_error plain = *error;
        error_set(error, status, plain.system_error, "%s; this needs permission to list the bucket",
                  plain.message);
    }
    bytes_free(&call.text);
    bytes_free(&token);
    bytes_free(&upload_token);
    return status;
}

/* Folders lose their slashes. */
static bool add_names(const struct bucket_listing *found, struct store_listing *listing) {
    bool has_memory = true;
    for (size_t index = 0; has_memory && index < found->count; index++) {
        char *name = (char *)found->entries[index].name;
        name[strcspn(name, "/")] = '\0';
        has_memory = strcmp(name, ".") == 0 || store_listing_add(listing, name);
    }
    return has_memory;
}

bool listing_take_page(const char *text, struct store_listing *listing, struct bytes *next_page) {
    struct bucket_listing found = {0};
    struct bytes upload_token = {0};
    struct page page = {.listing = &found, .token = next_page, .upload_token = &upload_token};
    bool is_taken = !take_page(text, page, NULL) && add_names(&found, listing);
    bytes_free(&upload_token);
    bucket_listing_free(&found);
    return is_taken;
}

bool remote_is_bucket(const char *path) {
    struct url url = url_split(path);
    const struct service *service = service_of(&url);
    return service && service->upload;
}

/* So that telling files from folders takes no further request. */
static bool note_folders(struct remote *remote, const char *folder,
                         const struct bucket_listing *found) {
    for (size_t index = 0; index < found->count; index++) {
        if (!strchr(found->entries[index].name, '/'))
            continue;
        char *path = store_path_inside(folder, found->entries[index].name);
        if (path)
            path[strlen(path) - 1] = '\0';
        bool is_noted = path && remote_note_file(remote, path);
        free(path);
        if (!is_noted)
            return false;
    }
    return true;
}

duct_status remote_list(struct remote *remote, const char *folder, struct store_listing *listing,
                        duct_error *error) {
    struct url url = url_split(folder);
    const struct service *service = service_of(&url);
    struct bucket_listing found = {0};
    duct_status status =
        service && !service->listing
            ? FAIL(error, DUCT_ERROR_UNSUPPORTED, "a web server's folders cannot be listed")
            : list_pages(remote, folder, (struct operation){0}, &found, error);
    if (!status && !(note_folders(remote, folder, &found) && add_names(&found, listing)))
        status = fail_memory(error);
    bucket_listing_free(&found);
    return WITH_PREFIX(status, error, "%s", folder);
}

duct_status remote_list_prefix(struct remote *remote, const char *prefix, enum bucket_scope scope,
                               struct bucket_listing *listing, duct_error *error) {
    struct url url = url_split(prefix);
    *listing = (struct bucket_listing){0};
    duct_status status =
        scope == LIST_UPLOADS && !service_of(&url)->upload->has_upload_ids
            ? DUCT_OK
            : list_pages(remote, prefix, (struct operation){.scope = scope, .is_prefix = true},
                         listing, error);
    return WITH_PREFIX(status, error, "%s", prefix);
}
