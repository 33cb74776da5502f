/* Asking until there is an answer: redirects, retries, regions and fresh credentials. Messages name
 * no file. */
#pragma once

#include "store/http/exchange.h"

struct request {
    struct remote *remote;
    const char *path;
    const struct operation *operation; /* NULL to get the object */
    struct receiver *receiver;
    /* Where the path led the last time, kept under the process lock, for its owner to free; or
     * NULL. A hub that redirects each range would double the requests, and soon limit their rate.
     */
    char **last_redirect;
};

duct_status request_run(const struct request *request, duct_error *error);
