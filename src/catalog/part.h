/* A part of a checkpoint is all that is named with one prefix, followed by a dot or a slash. */
#pragma once

#include <stddef.h>

/* The length of `part` without a separator at its end. */
size_t part_length(const char *part);

/* What follows the part and its separator, or NULL if the name lies outside the part. A NULL part
 * holds every name. */
const char *part_inner_name(const char *part, const char *name);
