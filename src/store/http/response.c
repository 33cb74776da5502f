#include "store/http/response.h"

#include "base/arithmetic.h"
#include "base/system_file.h"
#include "store/http/xml.h"

#include <ctype.h>
#include <curl/curl.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

enum { MOST_LINE_BYTES = 2048 };

void response_begin(struct response *response) {
    *response =
        (struct response){.length = SIZE_UNKNOWN, .start = SIZE_UNKNOWN, .total = SIZE_UNKNOWN};
}

bool response_is_success(const struct response *response) {
    unsigned status = response->status;
    return status == 200 || status == 203 || status == 206 || status == 416 ||
           response->is_unchanged || response->is_accepted;
}

static const char *value_of(const char *line, const char *name) {
    size_t length = strlen(name);
    return strncasecmp(line, name, length) == 0 && line[length] == ':'
               ? line + length + 1 + strspn(line + length + 1, " \t")
               : NULL;
}

/* FNV-1a. */
static uint64_t hash_of(const char *text) {
    uint64_t hash = 0xcbf29ce484222325;
    for (; *text; text++)
        if (*text != '"')
            hash = (hash ^ (unsigned char)*text) * 0x100000001b3;
    return hash | 1;
}

static void take_word(char *to, size_t capacity, const char *text) {
    size_t length = 0;
    while (length + 1 < capacity && (isalnum((unsigned char)text[length]) || text[length] == '-'))
        length++;
    memcpy(to, text, length);
    to[length] = '\0';
}

/* "bytes 0-99/1000", with a star for what is not known. */
static void take_range(struct response *response, const char *text) {
    const char *slash = strchr(text, '/');
    response->start = number_or(text + strcspn(text, "*0123456789"), SIZE_UNKNOWN);
    response->total = slash ? number_or(slash + 1, SIZE_UNKNOWN) : SIZE_UNKNOWN;
}

/* Uploaders leave other words there that change no byte, such as "aws-chunked" and "utf-8". */
static const char *compression_in(const char *encodings) {
    static const char *const names[] = {"gzip", "deflate", "br", "zstd", "compress"};
    for (size_t index = 0; index < COUNT_OF(names); index++)
        if (strcasestr(encodings, names[index]))
            return names[index];
    return NULL;
}

/* `"resolvers";r=0;t=55` has no requests remaining, for 55 s. There may be several such limits. */
static void take_rate_limit(struct response *response, char *text) {
    for (char *limit; (limit = strsep(&text, ","));) {
        uint64_t remaining = 1, seconds = 0;
        for (char *field; (field = strsep(&limit, ";"));) {
            field += strspn(field, " ");
            if (strncmp(field, "r=", 2) == 0)
                remaining = number_or(field + 2, 1);
            else if (strncmp(field, "t=", 2) == 0)
                seconds = number_or(field + 2, 0);
        }
        if (!remaining) /* the time is rounded down */
            response->retry_seconds = fmax(response->retry_seconds, (double)seconds + 1);
    }
}

/* `<https://host/path?cursor=1>; rel="next"`. Only the query is used, so it leads to no other host.
 */
static void take_link(struct response *response, char *text, bool is_cut) {
    response->has_next_page |= is_cut;
    char *end = strstr(text, "rel=\"next\"");
    if (!end)
        return;
    *end = '\0';
    response->has_next_page = true;
    const char *link = strrchr(text, '<'), *query = link ? strchr(link, '?') : NULL;
    size_t length = query ? strcspn(query + 1, ">") : 0;
    if (length && length < sizeof response->next_page)
        snprintf(response->next_page, length + 1, "%s", query + 1);
}

void response_take_line(struct response *response, const char *bytes, size_t length) {
    char line[MOST_LINE_BYTES + 1] = "";
    memcpy(line, bytes, smaller(length, MOST_LINE_BYTES));
    line[strcspn(line, "\r\n")] = '\0';
    const char *value = strchr(line, ' ');
    if (strncmp(line, "HTTP/", strlen("HTTP/")) == 0 && value) {
        response_begin(response);
        response->status = (unsigned)number_or(value + 1, 0);
    } else if ((value = value_of(line, "content-length"))) {
        response->length = number_or(value, SIZE_UNKNOWN);
    } else if ((value = value_of(line, "content-range"))) {
        take_range(response, value);
    } else if ((value = value_of(line, "content-encoding")) && !response->compression) {
        response->compression = compression_in(value);
    } else if ((value = value_of(line, "etag"))) {
        response->tag = hash_of(value + (strncmp(value, "W/", 2) == 0 ? 2 : 0));
        if (strlen(value) < sizeof response->tag_text)
            memcpy(response->tag_text, value, strlen(value) + 1);
    } else if ((value = value_of(line, "last-modified"))) {
        response->modified = hash_of(value);
        response->modified_date = curl_getdate(value, NULL);
    } else if ((value = value_of(line, "date"))) {
        response->date = curl_getdate(value, NULL);
    } else if ((value = value_of(line, "retry-after"))) {
        response->retry_seconds = isdigit((unsigned char)*value)
                                      ? (double)number_or(value, 0)
                                      : difftime(curl_getdate(value, NULL), time(NULL));
    } else if ((value = value_of(line, "ratelimit"))) {
        take_rate_limit(response, line + (value - line));
    } else if ((value = value_of(line, "link"))) {
        take_link(response, line + (value - line), length > MOST_LINE_BYTES);
    } else if ((value = value_of(line, "x-amz-bucket-region"))) {
        take_word(response->region, sizeof response->region, value);
    } else if (value_of(line, "x-amz-checksum-algorithm")) {
        response->has_checksum_algorithm = true;
    } else if ((value = value_of(line, "x-goog-generation"))) {
        take_word(response->generation, sizeof response->generation, value);
    } else if ((value = value_of(line, "x-amz-meta-tensorduct")) ||
               (value = value_of(line, "x-goog-meta-tensorduct")) ||
               (value = value_of(line, "x-ms-meta-tensorduct"))) {
        take_word(response->writer, sizeof response->writer, value);
    } else if ((value = value_of(line, "x-ms-error-code")) ||
               (value = value_of(line, "x-error-code"))) {
        take_word(response->code, sizeof response->code, value);
    }
}

/* The rest of it may quote the request, secrets and all. */
static void take_of_error(void *context, struct xml_element element) {
    struct response *response = context;
    if (strcmp(element.name, "Code") == 0)
        take_word(response->code, sizeof response->code, element.text);
    else if (strcmp(element.name, "Region") == 0 && !*response->region)
        take_word(response->region, sizeof response->region, element.text);
}

static unsigned status_of(const char *code) {
    if (strcmp(code, "PreconditionFailed") == 0)
        return 412;
    if (strncmp(code, "NoSuch", strlen("NoSuch")) == 0)
        return 404;
    return strncmp(code, "Invalid", strlen("Invalid")) == 0 ? 400 : 500;
}

void response_take_error_body(struct response *response, const char *text) {
    xml_read(text, take_of_error, response);
    if (response_is_success(response))
        response->status = status_of(response->code);
    response->is_accepted = false;
}
