/* Storage options, as docs/cloud.md lists them. */
#pragma once

#include "base/arena.h"

#include <tensorduct.h>

/* For sets of services. */
enum service_bit { SERVICE_WEB = 1, SERVICE_S3 = 2, SERVICE_GOOGLE = 4, SERVICE_AZURE = 8 };

/* Never changed once it is made. Texts are NULL if not given. */
struct storage_options {
    const char *key, *secret, *aws_token, *profile, *region, *addressing_style;
    const char *google_token, *project;
    const char *account_name, *sas_token, *azure_token;
    const char *endpoint_url, *ca_bundle, *proxy;
    const char *headers; /* lines, each ended by a line feed */
    bool is_anonymous, requester_pays, is_immutable;
    duct_switch consolidated;
    bool is_anonymous_for_google;
    duct_switch use_ssl;
    double expires; /* the credentials, in seconds since 1970; or 0 */
    double timeout_seconds;
    unsigned retries;

    const char *aws_endpoint_url; /* or from AWS's variables and files; for s3:// only */

    /* Those of the environment meet every URL, so they may well be meant for another. */
    bool is_from_environment;
    bool is_key_found; /* by botocore, so that `token` is not its own */
    bool is_searched;  /* the clouds' libraries have looked for an identity */
    const char *token; /* as given, until it is known whose it is. Never sent */
    unsigned owners;   /* the services for which it has options of their own */

    struct storage_options *replaced; /* kept, since a request may still be using it */
    struct arena arena;
};

bool storage_options_have_same_secrets(const struct storage_options *first,
                                       const struct storage_options *second);

bool storage_options_have_secrets(const struct storage_options *options);

/* ISO 8601, to seconds since 1970. A time without a zone is in UTC. */
bool storage_options_read_time(const char *text, double *seconds);

/* Also those that it replaced. */
void storage_options_free(struct storage_options *options);
