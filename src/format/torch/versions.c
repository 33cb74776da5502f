#include "format/torch/versions.h"

#include "base/error.h"
#include "base/limits.h"
#include "base/utf8.h"
#include "catalog/part.h"
#include "format/json_members.h"
#include "format/json_string.h"
#include "format/torch/opcodes.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

/* torch's own entries are nested two deep, for spectral_norm. */
enum { DEEPEST = 8 };

/* ---- From a pickle ---- */

struct reading {
    struct bytes *text;
    size_t spent; /* the work done: bytes and values, including those left out */
    bool is_partial;
};

struct pairs {
    const struct pickle_list *list; /* NULL if the value is not a dictionary */
    bool are_lists;                 /* of two items each, as Python 2 pickled an OrderedDict */
};

static struct pairs pairs_of(struct pickle_value value) {
    if (value.kind != PICKLE_OBJECT)
        return (struct pairs){value.kind == PICKLE_DICT ? value.list : NULL, false};
    if (!pickle_text_is(pickle_global_in(value.object->callable, "collections"), "OrderedDict"))
        return (struct pairs){0};
    struct pickle_value listed = pickle_item(value.object->arguments, 0);
    return listed.kind == PICKLE_SEQUENCE ? (struct pairs){listed.list, true}
                                          : (struct pairs){&value.object->pairs, false};
}

static bool is_text(struct reading *reading, struct pickle_value value) {
    reading->spent += value.kind == PICKLE_TEXT ? value.length : 0;
    return value.kind == PICKLE_TEXT && !memchr(value.text, 0, value.length) &&
           utf8_valid_length(value.text, value.length) == value.length;
}

/* json-c prints the number independently of the locale, and always as a float. */
static void add_real(struct bytes *text, double real) {
    json_object *number = json_object_new_double(real);
    const char *printed = number ? json_object_to_json_string(number) : NULL;
    text->has_failed |= !printed;
    bytes_add_text(text, printed ? printed : "");
    json_object_put(number);
}

static void add_pairs(struct reading *reading, struct pairs pairs, const char *prefix,
                      unsigned depth);

static bool add_value(struct reading *reading, struct pickle_value value, unsigned depth) {
    struct bytes *text = reading->text;
    struct pairs pairs = pairs_of(value);
    if (!pairs.list && !depth) /* a module's entry is a dictionary */
        return false;
    if (pairs.list && depth < DEEPEST) {
        bytes_add_text(text, "{");
        add_pairs(reading, pairs, "", depth + 1);
        bytes_add_text(text, "}");
    } else if (value.kind == PICKLE_INTEGER) {
        bytes_print(text, "%" PRId64, value.integer);
    } else if (value.kind == PICKLE_NONE || value.kind == PICKLE_BOOL) {
        bytes_add_text(text, !value.kind ? "null" : value.integer ? "true" : "false");
    } else if (value.kind == PICKLE_FLOAT && isfinite(value.real)) {
        add_real(text, value.real);
    } else if (is_text(reading, value)) {
        bytes_add_json_text(text, value.text, value.length);
    } else {
        return false;
    }
    return true;
}

static void add_key(struct bytes *text, const char *prefix, struct pickle_value key) {
    if (!*prefix) {
        bytes_add_json_text(text, key.text, key.length);
        return;
    }
    struct bytes path = {0};
    bytes_print(&path, "%s%s%.*s", prefix, key.length ? "." : "", (int)key.length, key.text);
    text->has_failed |= path.has_failed;
    bytes_add_json_string(text, bytes_text(&path) ? path.data : "");
    bytes_free(&path);
}

static void add_pairs(struct reading *reading, struct pairs pairs, const char *prefix,
                      unsigned depth) {
    enum { BYTES_A_PAIR = 32 };
    struct bytes *text = reading->text;
    for (size_t index = 0; index < pairs.list->count; index += pairs.are_lists ? 1 : 2) {
        const struct pickle_value *at = &pairs.list->values[index];
        struct pickle_value key = pairs.are_lists ? pickle_item(*at, 0) : at[0],
                            value = pairs.are_lists ? pickle_item(*at, 1) : at[1];
        reading->spent += BYTES_A_PAIR + strlen(prefix);
        if (reading->spent > LIMIT_HEADER_BYTES || text->has_failed)
            return;
        size_t start = text->length;
        bool is_kept = is_text(reading, key);
        if (is_kept) {
            bytes_add_text(text, text->data[start - 1] == '{' ? "" : ",");
            add_key(text, prefix, key);
            bytes_add_text(text, ":");
            is_kept = add_value(reading, value, depth);
        }
        text->length = is_kept ? text->length : start;
        reading->is_partial |= !is_kept;
    }
}

duct_status versions_read(struct catalog *catalog, const char *prefix, struct pickle_value metadata,
                          size_t *spent, duct_error *error) {
    struct pairs pairs = pairs_of(metadata);
    struct reading reading = {&catalog->module_versions, *spent, !pairs.list && metadata.kind};
    if (pairs.list) {
        if (reading.text->length)
            reading.text->length--; /* removes an earlier state_dict's closing brace */
        else
            bytes_add_text(reading.text, "{");
        add_pairs(&reading, pairs, prefix, 0);
        bytes_add_text(reading.text, "}");
        if (!bytes_text(reading.text))
            return fail_memory(error);
    }
    if (reading.is_partial)
        catalog->not_carried = "more than numbers, text and dictionaries in its `_metadata`";
    *spent = reading.spent;
    return *spent > LIMIT_HEADER_BYTES
               ? FAIL(error, DUCT_ERROR_LIMIT,
                      "the versions of its modules are over the limit of %d bytes",
                      LIMIT_HEADER_BYTES)
               : DUCT_OK;
}

/* ---- From the text ---- */

static duct_status each_module(const char *versions, json_visitor *visit, void *context,
                               duct_error *error) {
    struct json_reader reader;
    struct json_span whole = {versions, versions + strlen(versions)};
    duct_status status = json_reader_begin(&reader, whole, 0, error);
    if (!status)
        status =
            json_each_member(&reader, whole, LIMIT_HEADER_BYTES, "modules", visit, context, error);
    json_reader_end(&reader);
    return status;
}

static bool span_is(struct json_span span, const char *text) {
    return (size_t)(span.end - span.start) == strlen(text) &&
           !memcmp(span.start, text, strlen(text));
}

/* Nearly every module has this entry, so it is compared as text and not parsed. */
static bool is_first_version(struct json_span entry) {
    return span_is(entry, "{\"version\":1}");
}

static void pickle_real(struct bytes *out, double real) {
    uint64_t bits;
    memcpy(&bits, &real, sizeof bits);
    bytes_add_text(out, BINFLOAT);
    bytes_add_number(out, __builtin_bswap64(bits), sizeof bits);
}

/* Fails for a list. */
static bool pickle_json(struct bytes *out, json_object *value) {
    json_type type = json_object_get_type(value);
    if (type == json_type_null || type == json_type_boolean)
        bytes_add_text(out, !value ? NONE : json_object_get_boolean(value) ? NEWTRUE : NEWFALSE);
    else if (type == json_type_int)
        pickle_number(out, (uint64_t)json_object_get_int64(value));
    else if (type == json_type_double)
        pickle_real(out, json_object_get_double(value));
    else if (type == json_type_string)
        pickle_counted_text(out, json_object_get_string(value),
                            (size_t)json_object_get_string_len(value));
    if (type != json_type_object)
        return type != json_type_array;
    bytes_add_text(out, EMPTY_DICT);
    struct json_object_iterator at = json_object_iter_begin(value),
                                end = json_object_iter_end(value);
    for (; !json_object_iter_equal(&at, &end); json_object_iter_next(&at)) {
        const char *key = json_object_iter_peek_name(&at);
        pickle_counted_text(out, key, strlen(key));
        if (!pickle_json(out, json_object_iter_peek_value(&at)))
            return false;
        bytes_add_text(out, SETITEM);
    }
    return true;
}

static duct_status pickle_module(void *context, const struct json_member *member,
                                 duct_error *error) {
    struct bytes *out = context;
    pickle_counted_text(out, member->key.bytes, member->key.length);
    if (is_first_version(member->value)) {
        bytes_add_text(out, EMPTY_DICT);
        pickle_counted_text(out, "version", strlen("version"));
        pickle_number(out, 1);
        bytes_add_text(out, SETITEM SETITEM);
        return DUCT_OK;
    }
    json_tokener *tokener = json_tokener_new();
    if (!tokener)
        return fail_memory(error);
    json_object *entry = json_tokener_parse_ex(tokener, member->value.start,
                                               (int)(member->value.end - member->value.start));
    bool is_valid = json_object_is_type(entry, json_type_object) && pickle_json(out, entry);
    bytes_add_text(out, SETITEM);
    json_object_put(entry);
    json_tokener_free(tokener);
    return is_valid ? DUCT_OK
                    : FAIL(error, DUCT_ERROR_ARGUMENT, "each must be a JSON object without lists");
}

duct_status versions_pickle(const char *versions, struct bytes *out, duct_error *error) {
    bytes_add_text(out, EMPTY_ORDERED_DICT);
    duct_status status = each_module(versions, pickle_module, out, error);
    return WITH_PREFIX(status, error, "the versions of the modules");
}

/* Succeeds if the module loads the same without its version. A missing version means version 1. A
 * batch norm has version 2, but uses it only to supply a counter that an old checkpoint lacks. */
static duct_status check_dispensable(void *catalog, const struct json_member *member,
                                     duct_error *error) {
    (void)error;
    if (is_first_version(member->value) || span_is(member->value, "{}"))
        return DUCT_OK;
    struct bytes name = {0};
    bytes_add(&name, member->key.bytes, member->key.length);
    bytes_print(&name, "%snum_batches_tracked", member->key.length ? "." : "");
    bool is_norm = span_is(member->value, "{\"version\":2}") && bytes_text(&name) &&
                   catalog_find(catalog, name.data);
    bytes_free(&name);
    return is_norm ? DUCT_OK : DUCT_ERROR_UNSUPPORTED;
}

bool versions_matter(const struct catalog *catalog) {
    duct_error error;
    return catalog->module_versions.length &&
           each_module(catalog->module_versions.data, check_dispensable, (void *)catalog, &error);
}

struct part_versions {
    const char *part;
    struct bytes path, text;
    bool has_others;
};

static duct_status keep_in_part(void *context, const struct json_member *member,
                                duct_error *error) {
    struct part_versions *kept = context;
    kept->path.length = 0;
    bytes_add(&kept->path, member->key.bytes, member->key.length);
    if (member->key.length == part_length(kept->part)) /* perhaps the part's own module */
        bytes_add_text(&kept->path, ".");
    if (!bytes_text(&kept->path))
        return fail_memory(error);
    const char *path = part_inner_name(kept->part, kept->path.data);
    if (!path) {
        kept->has_others |= !is_first_version(member->value);
        return DUCT_OK;
    }
    bytes_add_text(&kept->text, kept->text.length ? "," : "{");
    bytes_add_json_string(&kept->text, path);
    bytes_add_text(&kept->text, ":");
    bytes_add(&kept->text, member->value.start, (size_t)(member->value.end - member->value.start));
    return DUCT_OK;
}

duct_status versions_take_part(struct catalog *catalog, const char *part, duct_error *error) {
    if (!catalog->module_versions.length)
        return DUCT_OK;
    struct part_versions kept = {.part = part};
    duct_status status = each_module(catalog->module_versions.data, keep_in_part, &kept, error);
    if (kept.text.length || kept.text.has_failed) {
        bytes_add_text(&kept.text, "}");
        status = status || bytes_text(&kept.text) ? status : fail_memory(error);
    }
    bytes_free(&kept.path);
    bytes_free(&catalog->module_versions);
    catalog->module_versions = kept.text;
    catalog->has_other_parts |= kept.has_others;
    return status;
}
