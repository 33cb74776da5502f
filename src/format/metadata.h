/* A checkpoint's metadata: a JSON object whose values are strings. Messages do not name the file.
 */
#pragma once

#include "base/bytes.h"
#include "format/json_members.h"

duct_status metadata_check_span(struct json_reader *reader, struct json_span text,
                                duct_error *error);
duct_status metadata_check(const char *text, duct_error *error);

/* For formats whose metadata is strings: each other value becomes its JSON text. False when out of
 * memory. */
bool metadata_flatten(const char *text, struct bytes *flat);
