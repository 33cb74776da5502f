/* One request and its answer. Messages name no file. */
#pragma once

#include "store/http/response.h"

/* Gets the answers that are successes, or 416. It may be begun again after a broken one. */
struct receiver {
    duct_status (*begin)(struct receiver *receiver, const struct response *response,
                         duct_error *error);
    duct_status (*take)(struct receiver *receiver, const char *data, size_t length,
                        duct_error *error);
    /* The body is over, or has been cut short by `has_enough`. May be NULL. */
    duct_status (*end)(struct receiver *receiver, duct_error *error);

    /* The receiver's to set. */
    char range[48];         /* what to ask for next, such as "0-99"; or empty */
    const char *known_tag;  /* for If-None-Match; or NULL */
    bool has_enough;        /* hang up if more comes */
    bool wants_more;        /* after `end` */
    uint64_t kept_bytes;    /* that need not be asked for again */
    const char *late_error; /* after `end`: the body, if that is an error in spite of the status */
    struct response *last_response; /* where to copy each answer, errors too; or NULL */

    /* Set by the exchanges of a write. */
    bool was_tried;
    bool is_in_doubt; /* one has had no clear answer */
};

struct exchange {
    const char *url, *headers;
    const struct storage_options *options;
    const struct operation *operation; /* or NULL */
    struct receiver *receiver;
    bool omits_range;

    struct response response;
    char *location;         /* of a redirect, for the caller to free */
    bool is_worth_retrying; /* after a failure */
};

static inline bool exchange_is_write(const struct exchange *exchange) {
    return exchange->operation && exchange->operation->method;
}

/* Succeeds if any answer came, and the receiver took it or it was none for the receiver. */
duct_status exchange_run(struct exchange *exchange, duct_error *error);
