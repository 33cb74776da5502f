/* A request whose answer is small: a listing, or any that writes. Messages name no file. */
#pragma once

#include "store/http/request.h"

struct call {
    struct receiver base;
    struct operation operation; /* the caller's to fill in; zero all else */
    bool expects_xml;           /* likewise */
    bool expects_tag;           /* likewise: the object's ETag */

    const struct response *answer; /* only while it is being received */
    struct response response;      /* the last, also after a failure */
    struct bytes text;             /* its body, terminated */
};

/* Free the call's text also after a failure. */
duct_status call_run(struct remote *remote, const char *path, struct call *call, duct_error *error);

/* Whether it has failed with this status unless that is 0, or with this word of the service. */
bool call_got(const struct call *call, unsigned status, const char *code);
