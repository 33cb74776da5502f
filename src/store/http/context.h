/* The inside of a remote. */
#pragma once

#include "store/remote.h"
#include "store/services/address.h"

#include <stdatomic.h>

struct remote {
    _Atomic(struct storage_options *) options;
    unsigned services; /* of the given paths */
    const char *json;  /* the options as given; or NULL */
    duct_credentials_callback *on_expired;
    void *user;
    atomic_bool has_answered; /* any server, ever */
    bool prefers_listing;
    _Atomic double renew_at;           /* in seconds since 1970 */
    _Atomic duct_switch verifies_crcs; /* of an S3 server; DEFAULT until an upload has shown it */

    /* Under the process lock. */
    duct_error renewal_failure; /* of the last renewal; its status is DUCT_OK if there was none */
    bool is_renewing;
    unsigned renewing_generation;
    struct spool *spools;
    void *files; /* a search tree of `struct remote_file` */

    struct arena arena;
    size_t count;
    struct given_path given[];
};

/* The given path that `path` is, or lies in or beside; and how much of it they share. */
struct given_path *remote_find_given(struct remote *remote, const char *path, size_t *shared);

/* The repository that an hf:// path lies in, once that has a commit; or NULL. */
struct hub_repository *remote_hub(struct remote *remote, const char *path);

/* What is kept of a file on the hub, or of a folder that a bucket has listed, for as long as the
 * remote lives. */
struct remote_file {
    const char *path;
    char *last_redirect; /* as in `struct request` */
};

/* Finds it, or adds it. NULL when out of memory. */
struct remote_file *remote_note_file(struct remote *remote, const char *path);
bool remote_has_noted(struct remote *remote, const char *path);
void remote_free_files(struct remote *remote);

/* address_make, for any path at or near a given one. */
duct_status remote_address(struct remote *remote, const struct storage_options *options,
                           const char *path, const struct operation *operation,
                           struct address *address, duct_error *error);

/* For credentials that expire then, or with 0 never. */
void remote_plan_renewal(struct remote *remote, double expires);

/* The options for the next request. Renews them first if they are about to expire. */
const struct storage_options *remote_current_options(struct remote *remote);

/* Adds to the message of a refusal why the credentials could not be renewed, or that there are
 * none. */
void remote_explain_refusal(struct remote *remote, const char *path, duct_error *refusal);

/* After a refusal of `used`. Whether there are other credentials to try now. */
bool remote_renew(struct remote *remote, const struct storage_options *used);
