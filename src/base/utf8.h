#pragma once

#include <stddef.h>

/* How many of the bytes are well-formed UTF-8, from the start. json-c's own check passes overlong
 * forms and surrogates, which Python then refuses. */
size_t utf8_valid_length(const char *text, size_t length);
