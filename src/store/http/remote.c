#include "store/remote.h"

#include "base/error.h"
#include "store/http/spool.h"
#include "store/services/azure.h"
#include "store/services/options_parse.h"

#include <stdlib.h>
#include <string.h>

static const char *keep_part(struct remote *remote, struct url_part part) {
    return arena_copy_text(&remote->arena, part.text, (size_t)part.length);
}

static duct_status add_given(struct remote *remote, const char *path, duct_error *error) {
    struct given_path *given = &remote->given[remote->count++];
    char *shown = store_path_to_show(path);
    *given = (struct given_path){.user = "", .query = ""};
    given->path = shown ? arena_copy_text(&remote->arena, shown, strlen(shown)) : NULL;
    free(shown);
    if (store_is_url(path)) {
        struct url url = url_split(path);
        const struct service *service = service_of(&url);
        if (!service)
            return store_refuse_url(
                path, "a URL must start with http, https, s3, gs, az, abfs or hf, and name a host",
                error);
        remote->services |= service->bit;
        given->user = keep_part(remote, url.user);
        given->query = keep_part(remote, url.query);
    }
    return given->path && given->user && given->query ? DUCT_OK : fail_memory(error);
}

static duct_status check_sas_token(const struct remote *remote,
                                   const struct storage_options *options, duct_error *error) {
    bool is_used = !options->sas_token || options->is_from_environment;
    for (const struct given_path *given = remote->given;
         !is_used && given < remote->given + remote->count; given++)
        is_used = store_is_url(given->path) && azure_takes_sas_token(options, given);
    return is_used ? DUCT_OK
                   : FAIL(error, DUCT_ERROR_ARGUMENT,
                          "the SAS token among the storage options is not for this URL, which is "
                          "not of Azure, or not of the account in 'account_name'");
}

static duct_status take_options(struct remote *remote, const duct_open_options *options,
                                duct_error *error) {
    const char *json = options->storage_options;
    remote->on_expired = options->on_expired;
    remote->user = options->user;
    if (json && !(remote->json = arena_copy_text(&remote->arena, json, strlen(json))))
        return FAIL_MEMORY(error, remote->given->path);
    struct storage_options *made = NULL;
    duct_status status = storage_options_make(json, remote->services, NULL, &made, error);
    if (!status)
        status = check_sas_token(remote, made, error);
    for (size_t index = 0; !status && index < remote->count; index++)
        if (store_is_url(remote->given[index].path))
            status = azure_check_identity(made, &remote->given[index], error);
    if (status)
        error_prefix(error, "%s", remote->given->path);
    remote->options = made;
    if (made)
        remote_plan_renewal(remote, made->expires);
    return status;
}

duct_status remote_create(const char *const *paths, size_t count, const duct_open_options *options,
                          struct remote **result, duct_error *error) {
    bool has_url = false;
    for (size_t index = 0; index < count; index++)
        has_url |= store_is_url(paths[index]);
    *result = NULL;
    if (!has_url)
        return DUCT_OK;
    struct remote *remote = calloc(1, sizeof *remote + count * sizeof *remote->given);
    duct_status status = remote ? DUCT_OK : fail_memory(error);
    for (size_t index = 0; !status && index < count; index++)
        status = add_given(remote, paths[index], error);
    if (!status)
        status = take_options(remote, options, error);
    if (status)
        remote_destroy(remote);
    else
        *result = remote;
    return status;
}

void remote_prefer_listing(struct remote *remote) {
    if (remote)
        remote->prefers_listing = true;
}

const char *remote_path(const struct remote *remote, size_t index) {
    return remote->given[index].path;
}

void remote_destroy(struct remote *remote) {
    if (!remote)
        return;
    spools_free(remote->spools);
    remote_free_files(remote);
    storage_options_free(remote->options);
    arena_free(&remote->arena);
    free(remote);
}
