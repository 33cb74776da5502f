/* The process's connections, which are kept alive between requests. */
#pragma once

#include <curl/curl.h>

/* One request at a time. */
struct line {
    struct line *next;
    CURLM *multi; /* holds the connections */
    CURL *easy;
};

/* With its options reset. NULL when out of memory or descriptors. */
struct line *line_take(void);
void line_give_back(struct line *line);
