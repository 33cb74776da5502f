#include "store/http/hub_index.h"

#include "base/arithmetic.h"
#include "base/error.h"
#include "base/limits.h"
#include "base/monitor.h"
#include "store/http/request.h"
#include "store/store.h"

#include <json.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define MOST_ANSWER_BYTES (64 * MIB)
/* The list of files that comes with a commit may be cut short in a large repository. This is where
 * huggingface_hub stopped trusting it. */
enum { MOST_TRUSTED_FILES = 1000 };

struct answer {
    struct receiver base;
    struct bytes text;
    struct response response;
};

static duct_status begin(struct receiver *base, const struct response *response,
                         duct_error *error) {
    (void)error;
    ((struct answer *)base)->text.length = 0;
    ((struct answer *)base)->response = *response;
    return DUCT_OK;
}

static duct_status take(struct receiver *base, const char *data, size_t length, duct_error *error) {
    struct bytes *text = &((struct answer *)base)->text;
    bytes_add(text, data, length);
    return text->length <= MOST_ANSWER_BYTES
               ? DUCT_OK
               : FAIL(error, DUCT_ERROR_LIMIT, "the hub's list of files is too long");
}

/* Replaces `response`, whose `next_page` says what to ask for. */
static duct_status ask(struct remote *remote, const char *path, struct response *response,
                       json_object **json, duct_error *error) {
    struct answer answer = {.base = {.begin = begin, .take = take}};
    struct request request = {.remote = remote,
                              .path = path,
                              .operation = &(struct operation){.page = response->next_page},
                              .receiver = &answer.base};
    duct_status status = request_run(&request, error);
    if (!status && !bytes_text(&answer.text))
        status = fail_memory(error);
    *json = status ? NULL : json_tokener_parse(answer.text.data);
    *response = answer.response;
    bytes_free(&answer.text);
    return status;
}

static const char *text_of(json_object *object, const char *key) {
    json_object *value = json_object_object_get(object, key);
    return json_object_is_type(value, json_type_string) ? json_object_get_string(value) : NULL;
}

static duct_status fail_answer(duct_error *error) {
    return FAIL(error, DUCT_ERROR_IO, "the server does not answer as the hub does");
}

static duct_status add_name(struct store_listing *listing, const char *name, duct_error *error) {
    if (!name || !*name || store_name_leaves_folder(name))
        return fail_answer(error);
    return store_listing_add(listing, name) ? DUCT_OK : fail_memory(error);
}

/* NULL if the cache has no such file, or none that can be read. */
static duct_status read_cached(const struct hub_repository *hub, const char *folder,
                               const char *name, const char *ending, char **text,
                               duct_error *error) {
    char *path;
    *text = NULL;
    if (!hub->cache)
        return DUCT_OK;
    if (asprintf(&path, "%s/%s%s", folder, name, ending) < 0)
        return fail_memory(error);
    duct_status status =
        store_read_small(NULL, hub->cache, path, MOST_ANSWER_BYTES, text, &(size_t){0}, NULL);
    free(path);
    return status == DUCT_ERROR_MEMORY ? fail_memory(error) : DUCT_OK;
}

/* huggingface_hub's snapshot_download records all files of a commit, also those that it skips. */
static duct_status read_cached_files(struct hub_repository *hub, duct_error *error) {
    char *text;
    duct_status status = read_cached(hub, "trees", hub->commit, ".json", &text, error);
    json_object *tree = text ? json_tokener_parse(text) : NULL;
    json_object *files = json_object_object_get(tree, "files");
    if (json_object_get_int(json_object_object_get(tree, "format_version")) == 1 &&
        json_object_is_type(files, json_type_object)) {
        hub->has_all_files = true;
        struct json_object_iter entry;
        json_object_object_foreachC(files, entry) {
            status = status ? status : add_name(&hub->files, entry.key, error);
        }
    }
    json_object_put(tree);
    free(text);
    return status;
}

/* Leaves the repository without a commit if the cache does not know the revision's. */
static duct_status resolve_by_cache(struct hub_repository *hub, struct arena *arena,
                                    duct_error *error) {
    char *text = NULL;
    duct_status status = read_cached(hub, "refs", hub->revision, "", &text, error);
    if (text)
        text[strcspn(text, " \r\n")] = '\0';
    if (!status && hub_set_commit(hub, text ? text : hub->revision, arena) == DUCT_ERROR_MEMORY)
        status = fail_memory(error);
    free(text);
    return status;
}

static duct_status resolve_by_hub(struct remote *remote, const struct given_path *given,
                                  duct_error *error) {
    struct hub_repository *hub = given->hub;
    json_object *about;
    duct_status status = ask(remote, given->path, &(struct response){0}, &about, error);
    if (!status && (status = hub_set_commit(hub, text_of(about, "sha"), &remote->arena)))
        status = status == DUCT_ERROR_MEMORY ? fail_memory(error) : fail_answer(error);
    json_object *files = json_object_object_get(about, "siblings");
    size_t count =
        json_object_is_type(files, json_type_array) ? json_object_array_length(files) : 0;
    hub->has_all_files = !status && count && count < MOST_TRUSTED_FILES;
    for (size_t index = 0; hub->has_all_files && !status && index < count; index++)
        status = add_name(&hub->files,
                          text_of(json_object_array_get_idx(files, index), "rfilename"), error);
    json_object_put(about);
    return status;
}

static bool has_cached_commit(const struct hub_repository *hub, const char *folder,
                              const char *ending) {
    char name[128];
    snprintf(name, sizeof name, "%s/%s%s", folder, hub->revision, ending);
    return hub->cache && strlen(hub->revision) == COMMIT_LETTERS &&
           store_exists_in(hub->cache, name);
}

/* As in huggingface_hub, the cache stands in for a hub that is down, but not for one that refuses.
 */
static duct_status resolve(struct remote *remote, const struct given_path *given,
                           duct_error *error) {
    struct hub_repository *hub = given->hub;
    duct_status status = hub->offline_reason || has_cached_commit(hub, "trees", ".json")
                             ? resolve_by_cache(hub, &remote->arena, error)
                             : DUCT_OK;
    if (!status && !hub->root && hub->offline_reason) {
        error_set(error, DUCT_ERROR_NO_FILE, ENOENT,
                  "the Hugging Face cache does not have it, and %s", hub->offline_reason);
        return DUCT_ERROR_NO_FILE;
    }
    if (!status && !hub->root && (status = resolve_by_hub(remote, given, error)) == DUCT_ERROR_IO &&
        !hub->root && !resolve_by_cache(hub, &remote->arena, NULL) && hub->root &&
        (strcmp(hub->commit, hub->revision) != 0 || has_cached_commit(hub, "snapshots", ""))) {
        hub->offline_reason = "the hub could not be reached";
        status = DUCT_OK;
    }
    if (!status && !hub->has_all_files)
        status = read_cached_files(hub, error);
    store_listing_sort(&hub->files);
    return status;
}

static bool is_same(const struct hub_repository *first, const struct hub_repository *second) {
    return first && strcmp(first->kind, second->kind) == 0 &&
           strcmp(first->name, second->name) == 0 && strcmp(first->revision, second->revision) == 0;
}

/* Paths that name one revision share its commit. */
static duct_status pin(struct remote *remote, struct given_path *given, duct_error *error) {
    struct hub_repository parsed;
    const char *inner;
    duct_status status = hub_parse(given->path, &remote->arena, &parsed, &inner, error);
    for (const struct given_path *other = remote->given; !status && other < given; other++)
        if (is_same(other->hub, &parsed))
            given->hub = other->hub;
    if (!status && !given->hub)
        status = (given->hub = arena_copy(&remote->arena, &parsed, sizeof parsed))
                     ? resolve(remote, given, error)
                     : fail_memory(error);
    if (status)
        return status;
    char *path = store_path_inside(given->hub->root, inner);
    const char *kept = path ? arena_copy_text(&remote->arena, path, strlen(path)) : NULL;
    free(path);
    given->path = kept ? kept : given->path;
    return kept ? DUCT_OK : fail_memory(error);
}

duct_status remote_pin_commits(struct remote *remote, duct_error *error) {
    for (size_t index = 0; remote && index < remote->count; index++) {
        struct given_path *given = &remote->given[index];
        duct_status status = store_is_hub(given->path) ? pin(remote, given, error) : DUCT_OK;
        if (status)
            return WITH_PREFIX(status, error, "%s", given->path);
    }
    return DUCT_OK;
}

bool hub_has_file(const struct hub_repository *hub, const char *inner) {
    return store_listing_has(&hub->files, inner);
}

const char *hub_next_file(const struct hub_repository *hub, const char *folder, size_t *start) {
    size_t length = strlen(folder);
    length -= length && folder[length - 1] == '/';
    while (*start < hub->files.count) {
        const char *name = hub->files.names[(*start)++];
        if (!length || (strncmp(name, folder, length) == 0 && name[length] == '/'))
            return name + length + (length > 0);
    }
    return NULL;
}

bool hub_has_folder(const struct hub_repository *hub, const char *inner) {
    return hub_next_file(hub, inner, &(size_t){0}) != NULL;
}

static duct_status list_known(const struct hub_repository *hub, const char *inner,
                              struct store_listing *listing, duct_error *error) {
    size_t next = 0;
    for (const char *name; (name = hub_next_file(hub, inner, &next));) {
        char *own = strndup(name, strcspn(name, "/"));
        bool has_memory =
            own && ((listing->count && strcmp(listing->names[listing->count - 1], own) == 0) ||
                    store_listing_add(listing, own));
        free(own);
        if (!has_memory)
            return fail_memory(error);
    }
    return DUCT_OK;
}

static duct_status take_entry(struct hub_repository *hub, json_object *entry,
                              struct store_listing *listing, duct_error *error) {
    const char *path = text_of(entry, "path"), *type = text_of(entry, "type");
    duct_status status = add_name(listing, path ? store_last_name(path) : NULL, error);
    if (status || !type || strcmp(type, "directory") != 0)
        return status;
    process_lock();
    status = add_name(&hub->folders, path, error);
    process_unlock();
    return status;
}

static duct_status list_pages(struct remote *remote, struct hub_repository *hub, const char *folder,
                              struct store_listing *listing, duct_error *error) {
    struct response response = {0};
    duct_status status = DUCT_OK;
    for (size_t pages = 0; !status && (!pages || response.has_next_page); pages++) {
        if (listing->count > LIMIT_TENSORS || pages > LIMIT_SHARDS ||
            (pages && !*response.next_page))
            return FAIL(error, DUCT_ERROR_LIMIT, "the listing, or a link in it, is too long");
        json_object *entries;
        status = ask(remote, folder, &response, &entries, error);
        if (!status && !json_object_is_type(entries, json_type_array))
            status = fail_answer(error);
        for (size_t index = 0; !status && index < json_object_array_length(entries); index++)
            status = take_entry(hub, json_object_array_get_idx(entries, index), listing, error);
        json_object_put(entries);
    }
    return status;
}

/* The files in the cache are no listing: a part of them could pass for a whole model. */
duct_status hub_list(struct remote *remote, struct hub_repository *hub, const char *folder,
                     struct store_listing *listing, duct_error *error) {
    if (hub->has_all_files)
        return list_known(hub, folder + strlen(hub->root), listing, error);
    return hub->offline_reason
               ? FAIL(error, DUCT_ERROR_UNSUPPORTED,
                      "the Hugging Face cache may hold only a part of it, and %s; `hf download` "
                      "completes the cache",
                      hub->offline_reason)
               : list_pages(remote, hub, folder, listing, error);
}
