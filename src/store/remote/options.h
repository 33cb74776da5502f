/* Storage options, as docs/cloud.md lists them. Messages name keys, but never a value or a file. */
#pragma once

#include "base/arena.h"

#include <tensorduct.h>

/* Never changed once it is made. Texts are NULL if not given. */
struct storage_options {
    const char *key, *secret, *token, *profile, *region, *endpoint_url, *addressing_style;
    const char *account_name, *sas_token;
    const char *ca_bundle, *proxy;
    const char *headers; /* lines, each ended by a line feed */
    bool is_anonymous, requester_pays;
    double timeout_seconds;
    unsigned retries;

    /* From AWS's variables and files, for s3:// only. */
    const char *aws_endpoint_url, *aws_token;

    struct storage_options *replaced; /* kept, since a request may still be using it */
    struct arena arena;
};

/* With NULL for `json` they come from the environment. */
duct_status storage_options_make(const char *json, bool is_for_s3, struct storage_options **options,
                                 duct_error *error);

bool storage_options_have_same_secrets(const struct storage_options *first,
                                       const struct storage_options *second);

/* Also those that it replaced. */
void storage_options_free(struct storage_options *options);
