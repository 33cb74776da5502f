/* Built in place of http/ and services/ where there is no libcurl, libcrypto or expat. */
#include "base/error.h"
#include "store/bucket.h"
#include "store/remote.h"

#include <stdlib.h>

const struct store_namespace remote_namespace = {0}, hub_namespace = {0};
const struct bucket_store buckets = {0};

duct_status remote_create(const char *const *paths, size_t count, const duct_open_options *options,
                          struct remote **remote, duct_error *error) {
    (void)options;
    *remote = NULL;
    for (size_t index = 0; index < count; index++)
        if (store_is_url(paths[index]))
            return store_refuse_url(paths[index],
                                    "this build cannot read URLs; install libcurl4-openssl-dev, "
                                    "libssl-dev and libexpat1-dev, and build tensorduct again",
                                    error);
    return DUCT_OK;
}

duct_status remote_pin_commits(struct remote *remote, duct_error *error) {
    (void)remote, (void)error;
    return DUCT_OK;
}

bool remote_is_known_folder(struct remote *remote, const char *path) {
    (void)remote, (void)path;
    return false;
}

const char *remote_path(const struct remote *remote, size_t index) {
    (void)remote, (void)index;
    abort();
}

void remote_prefer_listing(struct remote *remote) {
    (void)remote;
}

void remote_destroy(struct remote *remote) {
    (void)remote;
}

void remote_trim(void) {}

bool remote_is_bucket(const char *path) {
    (void)path;
    return false;
}
