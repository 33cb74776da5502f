#pragma once

#include "base/arena.h"

/* How many of the bytes are well-formed UTF-8, from the start. json-c's own check passes overlong
 * forms and surrogates, which Python then refuses. */
size_t utf8_valid_length(const char *text, size_t length);

/* A terminated copy in which any other byte is spelled out, as in "\xe9". NULL when out of memory.
 */
char *utf8_copy(struct arena *arena, const char *text, size_t length);
