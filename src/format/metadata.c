#include "format/metadata.h"

#include "base/arithmetic.h"
#include "base/error.h"
#include "base/limits.h"
#include "format/writer.h"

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

bool metadata_flatten(const char *text, struct bytes *flat) {
    json_object *object = json_tokener_parse(text);
    if (!object)
        return false;
    struct json_object_iter entry;
    bytes_add_text(flat, "{");
    json_object_object_foreachC(object, entry) {
        bool is_text = json_object_is_type(entry.val, json_type_string);
        const char *value =
            json_object_to_json_string_ext(entry.val, JSON_C_TO_STRING_NOSLASHESCAPE);
        bytes_add_text(flat, flat->length > 1 ? "," : "");
        bytes_add_json_string(flat, entry.key);
        bytes_add_text(flat, ":");
        flat->has_failed |= !value;
        if (value)
            (is_text ? bytes_add_text : bytes_add_json_string)(flat, value);
    }
    bytes_add_text(flat, "}");
    json_object_put(object);
    return bytes_text(flat);
}
