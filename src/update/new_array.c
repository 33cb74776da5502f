#include "update/new_array.h"

#include "base/arithmetic.h"
#include "base/error.h"
#include "base/settings.h"
#include "base/utf8.h"
#include "format/json_string.h"
#include "format/zarr/types.h"
#include "format/zarr/write.h"
#include "store/save_id.h"
#include "transform/chunk/packing.h"
#include "transform/masked_cast.h"
#include "update/documents.h"

#include <inttypes.h>
#include <math.h>

#define USUAL_NAN_BITS 0x7ff8000000000000
#define DEFAULT_CHUNK_BYTES (2 * MIB)
/* Taken for the length of an empty axis, which is going to grow. */
enum { GROWING_LENGTH = 1024 };

/* Whole later axes, and equal parts of the first that does not fit. */
static void choose_chunks(const duct_array_options *options, uint64_t *chunks) {
    uint64_t room = DEFAULT_CHUNK_BYTES / duct_dtype_size(options->dtype);
    for (uint32_t axis = options->rank; axis-- > 0;) {
        uint64_t length = options->shape[axis] ? options->shape[axis] : GROWING_LENGTH;
        chunks[axis] = divide_up(length, divide_up(length, room));
        room = chunks[axis] < length ? 1 : room / length;
    }
}

static duct_status check_shapes(const duct_array_options *options, duct_error *error) {
    const uint64_t *chunks = options->chunk_shape, *shards = options->shard_shape;
    if (options->rank > LIMIT_RANK)
        return FAIL(error, DUCT_ERROR_LIMIT, "its %" PRIu32 " axes are over the limit of %d",
                    options->rank, LIMIT_RANK);
    if (options->rank && (!options->shape || (shards && !chunks)))
        return FAIL(error, DUCT_ERROR_ARGUMENT, "it needs a shape, and chunks if it has shards");
    for (uint32_t axis = 0; axis < options->rank; axis++) {
        const char *name = options->dimension_names ? options->dimension_names[axis] : NULL;
        if (name && utf8_valid_length(name, strlen(name)) < strlen(name))
            return FAIL(error, DUCT_ERROR_ARGUMENT, "a dimension's name is not UTF-8");
        if (chunks && (!chunks[axis] || (shards && (!shards[axis] || shards[axis] % chunks[axis]))))
            return FAIL(error, DUCT_ERROR_ARGUMENT,
                        "on axis %" PRIu32 ", chunks must have a length above 0%s", axis,
                        shards ? ", of which that of shards is a multiple" : "");
    }
    return DUCT_OK;
}

/* In the words that every reader knows. Only version 3 can state the bits of an unusual NaN. */
static void print_float(struct bytes *text, duct_dtype dtype, const unsigned char *element,
                        bool is_v2) {
    double value = cast_to_double(dtype, element);
    if (isnan(value) && !is_v2 && number_at(&value, sizeof value) != USUAL_NAN_BITS) {
        zarr_fill_print(text, dtype, element);
    } else if (!isfinite(value)) {
        bytes_add_text(text, isnan(value) ? "\"NaN\""
                             : value > 0  ? "\"Infinity\""
                                          : "\"-Infinity\"");
    } else {
        json_object *number = json_object_new_double(value); /* which ignores the locale */
        const char *printed = number ? json_object_to_json_string(number) : NULL;
        bytes_add_text(text, printed ? printed : "");
        text->has_failed |= !printed;
        json_object_put(number);
    }
}

static void print_fill(struct bytes *text, duct_dtype dtype, const unsigned char *fill,
                       bool is_v2) {
    if (!fill && is_v2) { /* xarray would take a 0 for a missing value */
        bytes_add_text(text, "null");
    } else if (fill && dtype_is_castable(dtype)) {
        print_float(text, dtype, fill, is_v2);
    } else if (fill && (dtype == DUCT_COMPLEX64 || dtype == DUCT_COMPLEX128)) {
        duct_dtype part = dtype == DUCT_COMPLEX64 ? DUCT_FLOAT32 : DUCT_FLOAT64;
        for (size_t index = 0; index < 2; index++) {
            bytes_add_text(text, index ? "," : "[");
            print_float(text, part, fill + index * duct_dtype_size(part), is_v2);
        }
        bytes_add_text(text, "]");
    } else {
        zarr_fill_print(text, dtype, fill);
    }
}

static void print_version_3(const duct_array_options *options, const uint64_t *chunks,
                            struct json_span attributes, struct bytes *text) {
    bool has_shards = options->rank && options->shard_shape;
    zarr_print_array_start(text, options->rank, options->shape,
                           has_shards ? options->shard_shape : chunks, options->dimension_names);
    bytes_print(text, ",\"data_type\":\"%s\",\"fill_value\":", duct_dtype_name(options->dtype));
    print_fill(text, options->dtype, options->fill_value, false);
    bytes_add_text(text, ",\"codecs\":");
    zarr_print_codecs(text, options->dtype, options->rank, has_shards ? chunks : NULL,
                      options->compress != DUCT_OFF);
    bytes_add_text(text, ",\"attributes\":");
    if (attributes.start)
        bytes_add(text, attributes.start, (size_t)(attributes.end - attributes.start));
    bytes_add_text(text, attributes.start ? "}" : "{}}");
    save_id_add(text);
}

/* NumPy's letter for the kind of dtype, or 0 if it has none. */
static char kind_letter(duct_dtype dtype) {
    struct number_type type;
    if (dtype == DUCT_COMPLEX64 || dtype == DUCT_COMPLEX128)
        return 'c';
    static const char letters[] = {
        [NUMBER_SIGNED] = 'i', [NUMBER_UNSIGNED] = 'u', [NUMBER_FLOAT] = 'f', [NUMBER_BOOL] = 'b'};
    return number_type_of(dtype, &type) ? letters[type.kind] : (char)0;
}

static void print_version_2(const duct_array_options *options, const uint64_t *chunks,
                            struct bytes *text) {
    size_t width = duct_dtype_size(options->dtype);
    bytes_add_text(text, "{\"zarr_format\":2,\"shape\":");
    zarr_print_numbers(text, options->shape, options->rank);
    bytes_add_text(text, ",\"chunks\":");
    zarr_print_numbers(text, chunks, options->rank);
    bytes_print(text, ",\"dtype\":\"%c%c%zu\",\"fill_value\":", width == 1 ? '|' : '<',
                kind_letter(options->dtype), width);
    print_fill(text, options->dtype, options->fill_value, true);
    bytes_add_text(
        text, ",\"order\":\"C\",\"filters\":null,\"dimension_separator\":\".\",\"compressor\":");
    if (options->compress != DUCT_OFF)
        bytes_print(text,
                    "{\"id\":\"blosc\",\"cname\":\"zstd\",\"clevel\":%d,\"shuffle\":1,"
                    "\"blocksize\":%zu}",
                    PACKING_LEVEL, PACKING_PLANE_BYTES * width);
    bytes_add_text(text, options->compress != DUCT_OFF ? "}" : "null}");
    save_id_add(text);
}

static duct_status print_version_2_attributes(const duct_array_options *options,
                                              struct json_span given, struct bytes *text,
                                              duct_error *error) {
    struct bytes names = {0};
    bool are_named = options->dimension_names || !options->rank;
    bytes_add_text(&names, "[");
    for (uint32_t axis = 0; are_named && axis < options->rank; axis++) {
        are_named = options->dimension_names[axis] != NULL;
        bytes_add_text(&names, axis ? "," : "");
        bytes_add_json_string(&names, are_named ? options->dimension_names[axis] : "");
    }
    bytes_add_text(&names, "]");
    struct zarr_edits edits = {
        .all = &(struct zarr_edit){"_ARRAY_DIMENSIONS", span_of_bytes(&names)}, .count = are_named};
    duct_status status =
        names.has_failed ? fail_memory(error) : zarr_edit_object(given, &edits, text, error);
    bytes_free(&names);
    return status;
}

duct_status new_array_describe(const duct_array_options *options, bool is_v2,
                               struct bytes *document, struct bytes *attributes,
                               duct_error *error) {
    duct_dtype dtype = options->dtype;
    if (!duct_dtype_size(dtype))
        return FAIL(error, DUCT_ERROR_ARGUMENT, "%d is no dtype", (int)dtype);
    if (is_v2 ? !kind_letter(dtype) : zarr_storage_dtype(dtype) != dtype)
        return FAIL(error, DUCT_ERROR_UNSUPPORTED, "Zarr version %d has no %s", is_v2 ? 2 : 3,
                    duct_dtype_name(dtype));
    if (is_v2 && options->shard_shape)
        return FAIL(error, DUCT_ERROR_UNSUPPORTED,
                    "its group is of Zarr version 2, which has no shards");
    struct json_span given;
    duct_status status = settings_check_switch(options->compress, "compress", error);
    if (status || (status = check_shapes(options, error)) ||
        (status = attributes_check(options->attributes, &given, error)))
        return status;
    uint64_t chosen[LIMIT_RANK];
    choose_chunks(options, chosen);
    const uint64_t *chunks = options->chunk_shape ? options->chunk_shape : chosen;
    if (is_v2) {
        print_version_2(options, chunks, document);
        status = print_version_2_attributes(options, given, attributes, error);
    } else {
        print_version_3(options, chunks, given, document);
    }
    return status || !document->has_failed ? status : fail_memory(error);
}
