/* A checkpoint's metadata: a JSON object. Messages do not name the file. */
#pragma once

#include "base/bytes.h"
#include "format/json_members.h"

/* These two demand that the values are strings. */
duct_status metadata_check_span(struct json_reader *reader, struct json_span text,
                                duct_error *error);
duct_status metadata_check(const char *text, duct_error *error);

/* Makes one object of several, without parsing their values. Of a key that repeats, the first
 * counts. */
struct metadata_builder {
    /* A value that is no string, and holds more values than this, becomes its JSON text. */
    size_t most_values;
    struct bytes text; /* zero at first, as is the rest */
    json_object *keys;
};

duct_status metadata_add(struct metadata_builder *builder, const char *object, duct_error *error);

/* Frees the builder. Unless `status` is a failure already, gives the text for the caller to free.
 */
duct_status metadata_finish(struct metadata_builder *builder, duct_status status, char **text,
                            duct_error *error);
