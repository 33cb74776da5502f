/* Google Cloud Storage, by its XML interface. */
#include "base/error.h"
#include "base/settings.h"
#include "store/services/credentials.h"
#include "store/services/service.h"

#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

/* Where google-auth looks before it asks the metadata server. */
static bool has_default_credentials(void) {
    const char *folder = from_environment("CLOUDSDK_CONFIG"), *home = from_environment("HOME");
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s%s/application_default_credentials.json",
             folder ? folder
             : home ? home
                    : "",
             folder ? "" : "/.config/gcloud");
    return from_environment("GOOGLE_APPLICATION_CREDENTIALS") || access(path, F_OK) == 0;
}

static duct_status complete_options(struct storage_options *options, duct_error *error) {
    if (options->requester_pays && !options->project && !options->is_from_environment)
        return FAIL(error, DUCT_ERROR_ARGUMENT,
                    "for Google Cloud Storage, the storage option 'requester_pays' needs the "
                    "'project' that pays");
    if (!options->google_token && !options->is_anonymous && !options->is_anonymous_for_google &&
        !options->is_searched && !credentials_are_in_headers(options) && has_default_credentials())
        return credentials_fail_without_library(
            "Google's default credentials", "gcs",
            "give what `gcloud auth print-access-token` prints as the storage option 'token'",
            error);
    return DUCT_OK;
}

static duct_status add_base(const struct target *target, struct bytes *url, duct_error *error) {
    (void)error;
    const char *endpoint = target->options->endpoint_url;
    const char *emulator = endpoint ? NULL : from_environment("STORAGE_EMULATOR_HOST");
    if (emulator && strcmp(emulator, "default") != 0)
        bytes_print(url, "%s%.*s", strstr(emulator, "://") ? "" : "http://",
                    (int)strlen(emulator) - (emulator[strlen(emulator) - 1] == '/'), emulator);
    else
        service_add_endpoint(url, endpoint ? endpoint : "storage.googleapis.com");
    service_add_bucket(url, target->url.host);
    return DUCT_OK;
}

static void authorize(const struct target *target, struct address *address) {
    const struct storage_options *options = target->options;
    service_add_headers(target, &address->headers);
    if (options->google_token && !options->is_anonymous)
        bytes_print(&address->headers, "Authorization: Bearer %s\n", options->google_token);
    if (options->requester_pays && options->project)
        bytes_print(&address->headers, "x-goog-user-project: %s\n", options->project);
}

/* Google refuses conditions on multipart uploads. */
static const struct upload_dialect upload = {
    .has_upload_ids = true,
    .has_generations = true,
    .completes_unconditionally = true,
    .if_absent = "x-goog-if-generation-match: 0",
    .if_version = "x-goog-if-generation-match: ",
    .writer_header = "x-goog-meta-tensorduct: ",
    .put_headers = "",
    .crc_header = "x-goog-hash: crc32c=",
};

const struct service google_service = {
    .bit = SERVICE_GOOGLE,
    .name = "Google Cloud Storage",
    .schemes = {"gs", "gcs"},
    .listing = &s3_listing,
    .upload = &upload,
    .complete_options = complete_options,
    .add_base = add_base,
    .authorize = authorize,
};
