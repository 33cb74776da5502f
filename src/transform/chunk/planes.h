/* Undoing a byte shuffle. */
#pragma once

#include <stddef.h>

enum { MOST_JOINED_PLANES = 8 };

/* Makes `count` elements of `width` bytes, each with one byte from each plane. */
void planes_join(unsigned char *to, const unsigned char *const *planes, size_t count, size_t width);
