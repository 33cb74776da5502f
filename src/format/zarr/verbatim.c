#include "format/zarr/verbatim.h"

#include "base/arithmetic.h"
#include "base/limits.h"
#include "format/json_string.h"
#include "format/zarr/cf.h"
#include "format/zarr/write.h"

#include <stdlib.h>
#include <string.h>

/* These codecs' streams describe themselves, so the settings matter only to later writes. */
static const struct {
    const char *id, *codec;
} compressors[] = {
    {"blosc", "\"blosc\",\"configuration\":{\"cname\":\"lz4\",\"clevel\":5,\"shuffle\":"
              "\"noshuffle\",\"typesize\":1,\"blocksize\":0}"},
    {"zstd", "\"zstd\",\"configuration\":{\"level\":0,\"checksum\":false}"},
    {"gzip", "\"gzip\",\"configuration\":{\"level\":5}"},
    {"zlib", "\"numcodecs.zlib\",\"configuration\":{}"},
    {"lz4", "\"numcodecs.lz4\",\"configuration\":{}"},
    {"bz2", "\"numcodecs.bz2\",\"configuration\":{}"},
};

static void print_field(struct bytes *text, const char *key, json_object *value) {
    const char *json = json_object_to_json_string_ext(value, JSON_C_TO_STRING_NOSLASHESCAPE);
    text->has_failed |= !json;
    bytes_print(text, ",\"%s\":%s", key, json ? json : "");
}

static bool print_version_3(struct bytes *text, const struct zarr_stored_array *array) {
    static const char *const kept[] = {"data_type", "fill_value", "codecs"};
    for (size_t index = 0; index < COUNT_OF(kept); index++)
        print_field(text, kept[index], zarr_field(array->fields, kept[index]));
    bytes_print(text, ",\"attributes\":%s", array->attribute_text ? array->attribute_text : "{}");
    return true;
}

/* Prints the data type, and opens the list of codecs. */
static bool print_string_type(struct bytes *text, const char *type, json_object *filters) {
    size_t filter_count =
        json_object_is_type(filters, json_type_array) ? json_object_array_length(filters) : 0;
    if (strcmp(type, "|O") == 0) {
        bytes_add_text(text, ",\"data_type\":\"string\",\"codecs\":[{\"name\":\"vlen-utf8\","
                             "\"configuration\":{}}");
        return filter_count == 1 &&
               zarr_text_is(zarr_field(json_object_array_get_idx(filters, 0), "id"), "vlen-utf8");
    }
    char *end;
    bool is_text = type[1] == 'U';
    unsigned long length = strtoul(type + 2, &end, 10);
    bytes_print(text,
                ",\"data_type\":{\"name\":\"%s\",\"configuration\":{\"length_bytes\":%lu}},"
                "\"codecs\":[{\"name\":\"bytes\",\"configuration\":{\"endian\":\"%s\"}}",
                is_text ? "fixed_length_utf32" : "null_terminated_bytes",
                length * (is_text ? 4 : 1), *type == '>' ? "big" : "little");
    return (is_text || type[1] == 'S') && length && length < INT32_MAX && !*end && !filter_count;
}

/* Closes the list of codecs. */
static bool print_compressor(struct bytes *text, json_object *compressor) {
    bool is_known = !compressor;
    for (size_t index = 0; !is_known && index < COUNT_OF(compressors); index++)
        if ((is_known = zarr_text_is(zarr_field(compressor, "id"), compressors[index].id)))
            bytes_print(text, ",{\"name\":%s}", compressors[index].codec);
    bytes_add_text(text, "]");
    return is_known;
}

/* xarray masks a version 2 fill value. In version 3 it reads no _FillValue for strings, but masks a
 * missing_value. That cannot be bytes, so those lose their mask. */
static bool print_fill_and_attributes(struct bytes *text, const struct zarr_stored_array *array,
                                      bool is_text, bool *loses_mask) {
    json_object *fill = zarr_field(array->fields, "fill_value");
    struct bytes quoted = {0};
    bytes_add_json_string(&quoted, fill ? json_object_get_string(fill) : "");
    const char *value = bytes_text(&quoted) ? quoted.data : "";
    bool is_mask = fill && array->dimension_names && is_text;
    *loses_mask = fill && array->dimension_names && !is_text;
    text->has_failed |= quoted.has_failed;
    bytes_print(text, ",\"fill_value\":%s,\"attributes\":", value);
    if (array->dimension_names)
        cf_print_for_version_3(text, array->attribute_text, is_mask ? "missing_value" : NULL,
                               value);
    else
        bytes_add_text(text, array->attribute_text ? array->attribute_text : "{}");
    bytes_free(&quoted);
    return !zarr_field(array->attributes, "_FillValue") &&
           (!is_mask || !zarr_field(array->attributes, "missing_value"));
}

static bool print_version_2(struct bytes *text, const struct zarr_stored_array *array,
                            struct zarr_verbatim *copy) {
    const char *type = zarr_text(zarr_field(array->fields, "dtype"));
    return type && strlen(type) >= 2 &&
           (copy->rank < 2 || !zarr_text_is(zarr_field(array->fields, "order"), "F")) &&
           print_string_type(text, type, zarr_field(array->fields, "filters")) &&
           print_compressor(text, zarr_field(array->fields, "compressor")) &&
           print_fill_and_attributes(text, array, type[1] != 'S', &copy->loses_mask);
}

duct_status zarr_verbatim_describe(struct zarr_verbatim *copy,
                                   const struct zarr_stored_array *array, struct arena *arena) {
    uint64_t *counts = arena_allocate(arena, copy->rank * sizeof *counts);
    if (!counts)
        return DUCT_ERROR_MEMORY;
    copy->counts = counts;
    copy->chunk_count = 1;
    for (uint32_t axis = 0; axis < copy->rank; axis++) {
        counts[axis] = divide_up(array->shape[axis], array->chunk_shape[axis]);
        if (!checked_multiply(copy->chunk_count, counts[axis], &copy->chunk_count) ||
            copy->chunk_count > LIMIT_TENSORS)
            return DUCT_ERROR_UNSUPPORTED;
    }
    struct bytes text = {0};
    zarr_print_array_start(&text, copy->rank, array->shape, array->chunk_shape,
                           array->dimension_names);
    bool has_words =
        array->is_v3 ? print_version_3(&text, array) : print_version_2(&text, array, copy);
    bytes_add_text(&text, "}");
    copy->document = bytes_text(&text) ? arena_copy_text(arena, text.data, text.length) : NULL;
    bytes_free(&text);
    return !copy->document ? DUCT_ERROR_MEMORY : has_words ? DUCT_OK : DUCT_ERROR_UNSUPPORTED;
}

void zarr_verbatim_print_key(const struct zarr_verbatim *copy, const char *path, uint64_t chunk,
                             bool has_key_letter, char separator, struct bytes *key) {
    uint64_t indices[LIMIT_RANK] = {0}, stride = copy->chunk_count;
    for (uint32_t axis = 0; axis < copy->rank; axis++) {
        stride /= copy->counts[axis];
        indices[axis] = chunk / stride % copy->counts[axis];
    }
    char name[ZARR_CHUNK_NAME_BYTES];
    zarr_chunk_name(name, has_key_letter, separator, copy->rank, indices);
    bytes_print(key, "%s/%s", path, name);
}
