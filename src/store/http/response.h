/* What a server has said, apart from the data. */
#pragma once

#include "store/fetch.h"
#include "store/http/context.h"

#include <time.h>

#define SIZE_UNKNOWN UINT64_MAX

struct response {
    unsigned status;
    uint64_t length;               /* of the body */
    uint64_t start, total;         /* of Content-Range */
    uint64_t tag, modified;        /* hashes of ETag and Last-Modified; 0 without them */
    char tag_text[MOST_TAG_BYTES]; /* empty if it is too long */
    time_t date, modified_date;    /* of Date and Last-Modified; not positive without them */
    bool is_unchanged;             /* a 304 that was asked for */
    double retry_seconds;          /* by Retry-After, or by a RateLimit that is used up */
    bool has_next_page;            /* by Link */
    char next_page[1024];          /* that link's query; empty if it is too long */
    const char *compression;       /* of Content-Encoding; NULL without any */
    bool is_accepted;              /* a write's 201, 202 or 204 */
    bool has_checksum_algorithm;   /* S3's, for a new upload */
    char generation[24];           /* Google's */
    char writer[WRITER_ID_BYTES];  /* from our own metadata */
    char region[REGION_BYTES];
    char code[48]; /* the service's word for its error; only letters and digits */
};

void response_begin(struct response *response);

/* So is 416, which tells the size of the object, `is_unchanged` and `is_accepted`. */
bool response_is_success(const struct response *response);

/* Takes a status line or a header, which is not terminated. */
void response_take_line(struct response *response, const char *line, size_t length);

/* Takes the start of an error's body. One that came with a success changes the status too. */
void response_take_error_body(struct response *response, const char *text);
