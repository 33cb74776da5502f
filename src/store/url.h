/* The parts of a URL, and percent-encoding. */
#pragma once

#include "base/bytes.h"

/* Not terminated. */
struct url_part {
    const char *text;
    int length;
};

struct url {
    struct url_part scheme, user, host, path, query; /* the host has its port, the path its slash */
};

/* The text must contain "://". Only web and Azure URLs have a query, and only web URLs a user: an
 * S3 key may hold any character. */
struct url url_split(const char *text);

bool url_part_is(struct url_part part, const char *text);
bool url_part_ends_with(struct url_part part, const char *ending);
bool url_is_web(const struct url *url);

/* Whether what was meant for the first may be shown to the second. */
bool url_has_same_host(const char *first, const char *second);

/* Encodes all but letters, digits, "-._~" and the characters in `kept`. */
void url_encode(struct bytes *to, const char *text, size_t length, const char *kept);
void url_decode(struct bytes *to, const char *text, size_t length);

/* Whether a query, with or without its question mark, is a shared access signature. */
bool url_has_azure_signature(const char *query);
