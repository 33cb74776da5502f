#include "format/metadata.h"

#include "base/arithmetic.h"
#include "base/error.h"
#include "base/limits.h"

#include <string.h>

static duct_status check_entry(void *reader, const struct json_member *member, duct_error *error) {
    if (*member->value.start != '"')
        return FAIL(error, DUCT_ERROR_FORMAT, "the metadata value of '%.*s' must be a string",
                    (int)smaller(member->key.length, 200), member->key.bytes);
    struct json_text text;
    duct_status status = json_parse_text(reader, member->value, &text, error);
    json_object_put(text.owner);
    return status;
}

duct_status metadata_check_span(struct json_reader *reader, struct json_span text,
                                duct_error *error) {
    return json_each_member(reader, text, LIMIT_METADATA_ENTRIES, "metadata entries", check_entry,
                            reader, error);
}

duct_status metadata_check(const char *text, duct_error *error) {
    struct json_reader reader;
    struct json_span whole = {text, text + strlen(text)};
    duct_status status = json_reader_begin(&reader, whole, 0, error);
    if (!status)
        status = metadata_check_span(&reader, whole, error);
    json_reader_end(&reader);
    return status;
}
