#include "store/url.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

static struct url_part part_up_to(const char *text, const char *stops) {
    return (struct url_part){text, (int)strcspn(text, stops)};
}

bool url_part_is(struct url_part part, const char *text) {
    return (size_t)part.length == strlen(text) && url_part_ends_with(part, text);
}

bool url_part_ends_with(struct url_part part, const char *ending) {
    size_t length = strlen(ending);
    return (size_t)part.length >= length &&
           strncasecmp(part.text + part.length - length, ending, length) == 0;
}

bool url_is_web(const struct url *url) {
    return url_part_is(url->scheme, "http") || url_part_is(url->scheme, "https");
}

struct url url_split(const char *text) {
    const char *rest = strstr(text, "://") + 3;
    struct url url = {.scheme = {text, (int)(rest - text) - 3}, .user = {"", 0}, .query = {"", 0}};
    bool is_azure = tolower((unsigned char)*text) == 'a';
    bool has_query = is_azure || !(url_part_is(url.scheme, "s3") || url_part_is(url.scheme, "gs") ||
                                   url_part_is(url.scheme, "gcs") || url_part_is(url.scheme, "hf"));
    url.host = part_up_to(rest, has_query ? "/?#" : "/");
    const char *at = is_azure ? NULL : memrchr(rest, '@', (size_t)url.host.length);
    if (at) {
        url.user = (struct url_part){rest, (int)(at - rest)};
        url.host = (struct url_part){at + 1, url.host.length - url.user.length - 1};
    }
    url.path = part_up_to(url.host.text + url.host.length, is_azure ? "?" : has_query ? "?#" : "");
    if (url.path.text[url.path.length] == '?')
        url.query = part_up_to(url.path.text + url.path.length + 1, "#");
    return url;
}

static bool is_same(struct url_part first, struct url_part second) {
    return first.length == second.length &&
           strncasecmp(first.text, second.text, (size_t)first.length) == 0;
}

bool url_has_same_host(const char *first, const char *second) {
    struct url one = url_split(first), other = url_split(second);
    return is_same(one.host, other.host) &&
           (is_same(one.scheme, other.scheme) || url_part_is(other.scheme, "https"));
}

void url_encode(struct bytes *to, const char *text, size_t length, const char *kept) {
    for (const char *end = text + length; text < end; text++) {
        unsigned char letter = (unsigned char)*text;
        if ((letter < 0x80 && isalnum(letter)) ||
            (letter && (strchr("-._~", letter) || strchr(kept, letter))))
            bytes_add(to, text, 1);
        else
            bytes_print(to, "%%%02X", letter);
    }
}

void url_decode(struct bytes *to, const char *text, size_t length) {
    for (const char *end = text + length; text < end; text++) {
        char letter = *text;
        if (letter == '%' && end - text > 2 && isxdigit((unsigned char)text[1]) &&
            isxdigit((unsigned char)text[2])) {
            letter = (char)strtol((char[]){text[1], text[2], '\0'}, NULL, 16);
            text += 2;
        }
        bytes_add(to, &letter, 1);
    }
}

bool url_has_azure_signature(const char *query) {
    return strncmp(query + (*query == '?'), "sig=", 4) == 0 || strstr(query, "&sig=");
}
