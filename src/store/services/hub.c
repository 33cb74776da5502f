#include "store/services/hub.h"

#include "base/arithmetic.h"
#include "base/error.h"
#include "base/settings.h"
#include "store/store.h"

#include <stdlib.h>
#include <string.h>
#include <strings.h>

#define NAME_LETTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789-._"
enum { MOST_TOKEN_BYTES = 16 << 10 };

/* Frees the text. NULL when out of memory. */
static const char *keep(struct arena *arena, struct bytes *text) {
    const char *kept = bytes_text(text) ? arena_copy_text(arena, text->data, text->length) : NULL;
    bytes_free(text);
    return kept;
}

static const char *first_set(const char *variable, const char *older_variable) {
    const char *text = from_environment(variable);
    return text ? text : from_environment(older_variable);
}

static bool is_true(const char *text) {
    static const char *const words[] = {"1", "on", "yes", "true"};
    for (size_t index = 0; text && index < COUNT_OF(words); index++)
        if (strcasecmp(text, words[index]) == 0)
            return true;
    return false;
}

/* `given`, or else `name` in huggingface_hub's home. False if there is no home. */
static bool find_place(const char *given, const char *name, struct bytes *path) {
    const char *home = from_environment("HOME"), *own = from_environment("HF_HOME");
    const char *caches = from_environment("XDG_CACHE_HOME");
    const char *start = given ? given : own ? own : caches ? caches : "~/.cache";
    bool is_in_home = *start == '~' && (!start[1] || start[1] == '/');
    if (is_in_home && !home)
        return false;
    bytes_print(path, "%s%s", is_in_home ? home : "", start + is_in_home);
    if (!given)
        bytes_print(path, "%s/%s", own ? "" : "/huggingface", name);
    return true;
}

static duct_status find_token(struct hub_repository *hub, struct arena *arena, duct_error *error) {
    if (is_true(from_environment("HF_HUB_DISABLE_IMPLICIT_TOKEN")))
        return DUCT_OK;
    const char *token = first_set("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN");
    struct bytes path = {0};
    char *text = NULL;
    duct_status status = DUCT_OK;
    if (!token && find_place(from_environment("HF_TOKEN_PATH"), "token", &path)) {
        status = bytes_text(&path) ? store_read_small(NULL, "", path.data, MOST_TOKEN_BYTES, &text,
                                                      &(size_t){0}, error)
                                   : fail_memory(error);
        token = text;
    }
    token = token ? token + strspn(token, " \t\r\n") : "";
    if (*token && !(hub->token = arena_copy_text(arena, token, strcspn(token, " \t\r\n"))))
        status = fail_memory(error);
    bytes_free(&path);
    free(text);
    return status == DUCT_ERROR_NO_FILE ? DUCT_OK : status;
}

static duct_status read_variables(struct hub_repository *hub, struct arena *arena,
                                  duct_error *error) {
    const char *endpoint = from_environment("HF_ENDPOINT"), *slash = strchr(hub->name, '/');
    struct bytes text = {0};
    service_add_endpoint(&text, endpoint ? endpoint : "huggingface.co");
    if (!(hub->endpoint = keep(arena, &text)))
        return fail_memory(error);
    if (find_place(first_set("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"), "hub", &text)) {
        bytes_print(&text, "/%s--%.*s--%s", hub->kind, (int)(slash - hub->name), hub->name,
                    slash + 1);
        if (!(hub->cache = keep(arena, &text)))
            return fail_memory(error);
    }
    if (!is_true(first_set("HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE")))
        return find_token(hub, arena, error);
    hub->offline_reason = "HF_HUB_OFFLINE or TRANSFORMERS_OFFLINE is set";
    return DUCT_OK;
}

static bool skip(const char **text, const char *folder) {
    size_t length = strlen(folder);
    bool is_there = strncmp(*text, folder, length) == 0 && (*text)[length] == '/';
    *text += is_there ? length + 1 : 0;
    return is_there;
}

/* Only the hub's own references have slashes that are not encoded. */
static size_t revision_length(const char *text) {
    const char *last = text;
    if (!skip(&last, "refs/pr"))
        skip(&last, "refs/convert");
    return (size_t)(last - text) + strcspn(last, "/");
}

duct_status hub_parse(const char *url, struct arena *arena, struct hub_repository *hub,
                      const char **inner, duct_error *error) {
    const char *name = url + strlen("hf://");
    if (skip(&name, "buckets"))
        return FAIL(error, DUCT_ERROR_UNSUPPORTED, "the hub's buckets cannot be read");
    *hub = (struct hub_repository){.kind = skip(&name, "datasets") ? "datasets"
                                           : skip(&name, "spaces") ? "spaces"
                                                                   : "models"};
    if (*hub->kind == 'm')
        skip(&name, "models");
    size_t owner = strspn(name, NAME_LETTERS);
    size_t own = owner && name[owner] == '/' ? strspn(name + owner + 1, NAME_LETTERS) : 0;
    const char *rest = name + (own ? owner + 1 + own : 0);
    hub->name = arena_copy_text(arena, name, (size_t)(rest - name));
    struct bytes revision = {0};
    if (*rest == '@') {
        size_t length = revision_length(++rest);
        url_decode(&revision, rest, length);
        rest += length;
    } else {
        bytes_add_text(&revision, "main");
    }
    if (!(hub->revision = keep(arena, &revision)) || !hub->name)
        return fail_memory(error);
    *inner = rest + strspn(rest, "/");
    if (!own || (*rest && *rest != '/') || !*hub->revision || store_name_leaves_folder(name) ||
        store_name_leaves_folder(hub->revision) || strstr(*inner, "//"))
        return FAIL(error, DUCT_ERROR_ARGUMENT,
                    "a name on the hub must be hf://org/name[@revision][/path], with datasets/ "
                    "before the org of a dataset");
    return read_variables(hub, arena, error);
}

static void add_repository(struct bytes *url, const struct hub_repository *hub) {
    if (*hub->kind != 'm')
        bytes_print(url, "%s/", hub->kind);
    bytes_add_text(url, hub->name);
}

duct_status hub_set_commit(struct hub_repository *hub, const char *text, struct arena *arena) {
    if (!text || strspn(text, "0123456789abcdef") != COMMIT_LETTERS || text[COMMIT_LETTERS])
        return DUCT_ERROR_FORMAT;
    memcpy(hub->commit, text, sizeof hub->commit);
    struct bytes root = {0};
    bytes_add_text(&root, "hf://");
    add_repository(&root, hub);
    bytes_print(&root, "@%s/", hub->commit);
    return (hub->root = keep(arena, &root)) ? DUCT_OK : DUCT_ERROR_MEMORY;
}

/* Until there is a commit, the only request is the one for it. */
static duct_status add_url(const struct target *target, const char *path, const char *page,
                           struct bytes *url, duct_error *error) {
    const struct hub_repository *hub = target->given->hub;
    if (!hub)
        return FAIL(error, DUCT_ERROR_UNSUPPORTED, HUB_IS_READ_ONLY);
    if (hub->offline_reason)
        return FAIL(error, DUCT_ERROR_IO, "the Hugging Face cache lacks all or part of it, and %s",
                    hub->offline_reason);
    bytes_print(url, "%s/", hub->endpoint);
    if (!hub->root) {
        bytes_print(url, "api/%s/%s/revision/", hub->kind, hub->name);
        url_encode(url, hub->revision, strlen(hub->revision), "");
        return DUCT_OK;
    }
    const char *inner = path + strlen(hub->root);
    size_t length = strlen(inner);
    if (page) {
        bytes_print(url, "api/%s/%s/tree/%s%s", hub->kind, hub->name, hub->commit,
                    length ? "/" : "");
        url_encode(url, inner, length - (length && inner[length - 1] == '/'), "");
        service_add_query(url, page, strlen(page));
    } else {
        add_repository(url, hub);
        bytes_print(url, "/resolve/%s/", hub->commit);
        url_encode(url, inner, length, "/");
    }
    return DUCT_OK;
}

static void authorize(const struct target *target, struct address *address) {
    const struct storage_options *options = target->options;
    const char *token = target->given->hub->token;
    service_add_headers(target, &address->headers);
    if (token && !options->is_anonymous &&
        !(options->headers && strcasestr(options->headers, "authorization:")))
        bytes_print(&address->headers, "Authorization: Bearer %s\n", token);
}

#define LOG_IN "run `hf auth login`, or set HF_TOKEN"

/* The hub does not tell a private repository from a missing one. */
duct_status hub_explain(const struct hub_repository *hub, unsigned status, const char *code,
                        duct_error *error) {
    bool is_refused = status == 401 || status == 403;
    if (strcmp(code, "GatedRepo") == 0) {
        error_set(error, DUCT_ERROR_PERMISSION, EACCES,
                  "the repository is gated; ask for access at %s/%s%s%s, and %s", hub->endpoint,
                  *hub->kind == 'm' ? "" : hub->kind, *hub->kind == 'm' ? "" : "/", hub->name,
                  hub->token ? "use a token that may read gated repositories" : LOG_IN);
        return DUCT_ERROR_PERMISSION;
    }
    /* Not "no such file", which would give a Zarr chunk its fill value. */
    if (hub->root && (status == 404 || status == 410) &&
        (hub->has_all_files || strcmp(code, "EntryNotFound") != 0))
        return FAIL(error, DUCT_ERROR_IO, "the hub no longer serves it: it answers %u %s", status,
                    code);
    if (hub->root || !(is_refused || status == 404))
        return DUCT_OK;
    if (strcmp(code, "RevisionNotFound") == 0) {
        error_set(error, DUCT_ERROR_NO_FILE, ENOENT,
                  "the repository has no branch, tag or commit '%s'", hub->revision);
        return DUCT_ERROR_NO_FILE;
    }
    duct_status result = is_refused ? DUCT_ERROR_PERMISSION : DUCT_ERROR_NO_FILE;
    error_set(error, result, is_refused ? EACCES : ENOENT,
              "the hub answers %u: the repository does not exist, or is private; check its name%s, "
              "and %s",
              status, *hub->kind == 'm' ? " (a dataset's starts with hf://datasets/)" : "",
              hub->token ? "that your token is valid and may read it"
                         : "if it is private, " LOG_IN);
    return result;
}

/* It takes the storage options of any web server. */
const struct service hub_service = {
    .bit = SERVICE_WEB,
    .name = "the Hugging Face hub",
    .schemes = {"hf"},
    .add_url = add_url,
    .authorize = authorize,
};
