#include "store/services/credentials.h"

#include "base/arithmetic.h"
#include "base/array.h"
#include "base/error.h"
#include "store/path.h"
#include "store/services/service.h"

#include <string.h>

#define GOOGLE_TOKEN_START "ya29."
#define TOKEN_LETTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789-._"

static bool is_googles(const char *token) {
    return strncmp(token, GOOGLE_TOKEN_START, strlen(GOOGLE_TOKEN_START)) == 0;
}

/* gcsfs's `token` may also be a way to find one, or a key file. AWS's tokens are in base64, with
 * its slashes and plus signs. Other words pass, since emulators take any. */
static bool may_be_access_token(const char *token) {
    static const char *const methods[] = {"google_default", "cache", "cloud", "browser"};
    if (is_among(token, methods, COUNT_OF(methods)))
        return false;
    const char *ending = strrchr(token, '.');
    return is_googles(token) || (!token[strspn(token, TOKEN_LETTERS)] && !store_exists(token) &&
                                 !(ending && strcmp(ending, ".json") == 0));
}

/* To s3fs, `token` is the session token of the key beside it. */
static duct_status assign_token(struct storage_options *options, unsigned services,
                                duct_error *error) {
    const char *token = options->token;
    options->is_anonymous_for_google = token && strcmp(token, "anon") == 0;
    if (!token || options->is_anonymous_for_google)
        return DUCT_OK;
    if ((options->key || options->secret || options->profile) && !options->aws_token &&
        !options->is_key_found && !is_googles(token)) {
        options->aws_token = token;
        return DUCT_OK;
    }
    if (!(services & SERVICE_GOOGLE))
        return options->is_from_environment
                   ? DUCT_OK
                   : FAIL(error, DUCT_ERROR_ARGUMENT,
                          "for S3, the storage option 'token' must be the session token of the "
                          "'key' and 'secret' beside it");
    if (options->is_anonymous)
        return DUCT_OK;
    if (!may_be_access_token(token))
        return FAIL(error, DUCT_ERROR_ARGUMENT,
                    "for Google Cloud Storage, the storage option 'token' must be an OAuth access "
                    "token or \"anon\"; `gcloud auth print-access-token` prints one. Python also "
                    "takes a key file, \"google_default\" and \"cloud\"");
    options->google_token = token;
    options->owners |= SERVICE_GOOGLE;
    return DUCT_OK;
}

/* An endpoint must belong to one service, or it would get another's credentials. */
static duct_status check_endpoint(const struct storage_options *options, unsigned services,
                                  duct_error *error) {
    unsigned clouds = services & ~(unsigned)SERVICE_WEB, claimants = clouds | options->owners;
    if (options->endpoint_url && clouds && claimants & (claimants - 1))
        return FAIL(error, DUCT_ERROR_ARGUMENT,
                    "the storage option 'endpoint_url'%s stands among the options or URLs of more "
                    "than one service; give each service storage options of its own",
                    options->is_from_environment ? " in TENSORDUCT_STORAGE_OPTIONS" : "");
    if ((options->endpoint_url || options->account_name) && !clouds && !options->sas_token &&
        !options->is_from_environment)
        return FAIL(error, DUCT_ERROR_ARGUMENT,
                    "the storage option '%s' cannot be used with a URL that names its own server",
                    options->endpoint_url ? "endpoint_url" : "account_name");
    return DUCT_OK;
}

duct_status options_assign(struct storage_options *options, unsigned services, duct_error *error) {
    duct_status status = assign_token(options, services, error);
    if (!status)
        status = check_endpoint(options, services, error);
    for (const struct service *const *service = all_services; !status && *service; service++)
        if (services & (*service)->bit && (*service)->complete_options)
            status = (*service)->complete_options(options, error);
    return status;
}

bool credentials_are_in_headers(const struct storage_options *options) {
    return options->headers && strcasestr(options->headers, "authorization:");
}

duct_status credentials_fail_without_library(const char *identity, const char *extra,
                                             const char *remedy, duct_error *error) {
    return FAIL(error, DUCT_ERROR_PERMISSION,
                "%s can be used only from Python, after `pip install 'tensorduct[%s]'`; otherwise "
                "%s, or set the storage option 'anon' for public data",
                identity, extra, remedy);
}
