#include "format/zarr/node.h"

#include "base/arithmetic.h"
#include "base/error.h"
#include "base/utf8.h"
#include "decode/array_reader.h"
#include "format/format.h"
#include "format/zarr/codecs.h"
#include "format/zarr/validate.h"
#include "format/zarr/verbatim.h"
#include "transform/arrangement.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

struct reading {
    const struct zarr_node *node;
    struct catalog *catalog;
    json_object *fields, *attributes;
    const char *attribute_text;
    bool lacks_memory;
    duct_error *error;
};

static void *allocate(struct reading *reading, size_t nbytes) {
    void *memory = arena_allocate(&reading->catalog->arena, nbytes);
    reading->lacks_memory |= !memory;
    return memory ? memset(memory, 0, nbytes) : NULL;
}

static const char *keep(struct reading *reading, const char *text) {
    char *copy = text ? allocate(reading, strlen(text) + 1) : NULL;
    return copy ? memcpy(copy, text, strlen(text) + 1) : NULL;
}

/* Copies the text into the arena, and frees it. */
static const char *keep_made(struct reading *reading, char *text) {
    const char *copy = keep(reading, text);
    reading->lacks_memory |= !text;
    free(text);
    return copy;
}

static bool is_v3(const struct reading *reading) {
    return reading->node->kind == NODE_V3;
}

static duct_status read_shapes(struct reading *reading, duct_tensor *info,
                               struct chunk_form *form) {
    json_object *shape = zarr_field(reading->fields, "shape"),
                *grid = zarr_field(reading->fields, "chunk_grid");
    size_t rank = json_object_is_type(shape, json_type_array) ? json_object_array_length(shape) : 0;
    if (rank > LIMIT_RANK)
        return FAIL(reading->error, DUCT_ERROR_LIMIT, "its %zu axes are over the limit of %d", rank,
                    LIMIT_RANK);
    uint64_t *lengths = allocate(reading, 2 * rank * sizeof *lengths);
    if (!lengths)
        return fail_memory(reading->error);
    if (!zarr_numbers(shape, lengths, rank))
        return FAIL(reading->error, DUCT_ERROR_FORMAT, "its shape must be a list of whole numbers");
    const char *kind = zarr_extension_name(grid);
    if (is_v3(reading) && kind && strcmp(kind, "regular") != 0)
        return FAIL(reading->error, DUCT_ERROR_UNSUPPORTED,
                    "its chunk grid is '%.60s', not regular", kind);
    bool is_valid = zarr_numbers(is_v3(reading) ? zarr_setting(grid, "chunk_shape")
                                                : zarr_field(reading->fields, "chunks"),
                                 lengths + rank, rank);
    for (size_t axis = 0; is_valid && axis < rank; axis++) {
        is_valid = lengths[rank + axis] || !lengths[axis];
        lengths[rank + axis] = larger(lengths[rank + axis], 1);
    }
    if (!is_valid)
        return FAIL(reading->error, DUCT_ERROR_FORMAT,
                    "its chunk shape must be %zu positive whole numbers", rank);
    info->stored_rank = info->rank = form->rank = (uint32_t)rank;
    info->stored_shape = info->shape = lengths;
    form->shape = lengths + rank;
    struct arrangement whole = {.dtype = info->dtype, .rank = info->rank, .shape = lengths};
    return arrangement_bytes(&whole, &info->nbytes)
               ? DUCT_OK
               : FAIL(reading->error, DUCT_ERROR_LIMIT, "the size of its shape overflows 64 bits");
}

static duct_status read_keys(struct reading *reading, uint32_t rank, struct chunked_array *array) {
    json_object *encoding = zarr_field(reading->fields, "chunk_key_encoding");
    const char *style = is_v3(reading) ? zarr_extension_name(encoding) : "v2";
    json_object *separator = is_v3(reading) ? zarr_setting(encoding, "separator")
                                            : zarr_field(reading->fields, "dimension_separator");
    if (!style || (separator && !zarr_text_is(separator, "/") && !zarr_text_is(separator, ".")))
        return FAIL(reading->error, DUCT_ERROR_FORMAT, "it does not say how its chunks are named");
    bool has_letter = strcmp(style, "default") == 0;
    if (!has_letter && strcmp(style, "v2") != 0)
        return FAIL(reading->error, DUCT_ERROR_UNSUPPORTED, "its chunk key encoding is '%.60s'",
                    style);
    char mark = (separator ? zarr_text_is(separator, "/") : has_letter) ? '/' : '.';
    /* Before dimension_separator existed, zarr-python nested some stores without recording it. */
    if (!separator && !is_v3(reading) && rank > 1)
        mark = SEPARATOR_UNKNOWN;
    struct zarr_keys *keys = allocate(reading, sizeof *keys);
    if (!keys)
        return fail_memory(reading->error);
    zarr_keys_init(keys, keep_made(reading, store_path_inside(reading->node->name, "")), has_letter,
                   mark);
    array->locator = &keys->locator;
    array->folder = reading->catalog->folder;
    array->caches = caches_or_default(reading->catalog->caches);
    array->metadata_key = keep(reading, reading->node->metadata_key);
    array->layout = zarr_layout_digest(reading->fields);
    return DUCT_OK;
}

/* Version 2 has no field for dimension names, so xarray and netCDF each use an attribute. */
static const char *const *read_dimension_names(struct reading *reading, uint32_t rank) {
    json_object *names = zarr_field(reading->fields, "dimension_names");
    names = names ? names : zarr_field(reading->attributes, "_ARRAY_DIMENSIONS");
    bool are_paths = !names;
    names = names ? names : zarr_field(zarr_field(reading->fields, "_NCZARR_ARRAY"), "dimrefs");
    names = names ? names : zarr_field(zarr_field(reading->fields, "_nczarr_array"), "dimrefs");
    if (!json_object_is_type(names, json_type_array) || json_object_array_length(names) != rank)
        return NULL;
    const char **kept = allocate(reading, rank * sizeof *kept);
    for (uint32_t axis = 0; kept && axis < rank; axis++) {
        const char *name = zarr_text(json_object_array_get_idx(names, axis));
        kept[axis] = keep(reading, name && are_paths ? store_last_name(name) : name);
    }
    return kept;
}

static void restore_name_and_dtype(struct reading *reading, duct_tensor *info) {
    json_object *own = zarr_field(reading->attributes, ZARR_OWN_ATTRIBUTE);
    const char *name = zarr_text(zarr_field(own, "name"));
    duct_dtype dtype;
    if (name && *reading->node->name && utf8_valid_length(name, strlen(name)) == strlen(name))
        info->name = keep(reading, name);
    if (!duct_dtype_parse(zarr_text(zarr_field(own, "dtype")), &dtype, NULL) &&
        zarr_storage_dtype(dtype) == info->dtype)
        info->dtype = dtype;
}

/* In version 2, xarray ignores _FillValue if there is a fill value, so a conversion overwrites
 * it. */
static void note_second_fill_value(struct reading *reading, const duct_tensor *info) {
    json_object *stated = zarr_field(reading->attributes, "_FillValue");
    unsigned char second[MOST_ELEMENT_BYTES];
    if (stated && !is_v3(reading) && info->fill_value && info->dimension_names &&
        (zarr_fill_parse(stated, info->dtype, second, NULL) ||
         memcmp(second, info->fill_value, duct_dtype_size(info->dtype)) != 0))
        reading->catalog->not_carried = "a _FillValue that differs from its array's fill value";
}

static duct_status read_array(struct reading *reading, struct catalog_tensor *tensor,
                              struct chunked_array *array, unsigned char *fill) {
    duct_tensor *info = &tensor->info;
    json_object *fields = reading->fields, *fill_value = zarr_field(fields, "fill_value");
    struct chunk_form form = {.arena = &reading->catalog->arena, .fill = fill};
    duct_status status = zarr_type_parse(zarr_field(fields, is_v3(reading) ? "data_type" : "dtype"),
                                         &form.type, reading->error);
    info->dtype = form.type.dtype;
    if (!status)
        status = read_shapes(reading, info, &form);
    if (!status && !fill_value && is_v3(reading))
        status = FAIL(reading->error, DUCT_ERROR_FORMAT, "it has no fill value");
    if (!status)
        status = zarr_fill_parse(fill_value, info->dtype, fill, reading->error);
    if (!status && !fill_value && form.type.is_time) /* NaT, as zarr-python reads it */
        memcpy(fill, &(int64_t){INT64_MIN}, sizeof(int64_t));
    if (!status)
        status = (is_v3(reading) ? zarr_coding_v3 : zarr_coding_v2)(&form, fields, array->codings,
                                                                    reading->error);
    if (!status)
        status = read_keys(reading, info->rank, array);
    array->grid = (struct grid){.rank = info->rank, .shape = info->shape};
    if (status || (status = chunked_array_finish(array, info->file, info->nbytes, reading->error)))
        return status;
    info->stored_dtype = keep(reading, form.type.name);
    info->chunk_shape = chunked_array_coding(array)->shape;
    info->fill_value = fill_value ? fill : NULL;
    info->dimension_names = read_dimension_names(reading, info->rank);
    tensor->chunk = (struct chunk){&array->object, 0, info->nbytes};
    tensor->grid = &array->grid;
    tensor->is_disguised = form.type.is_time;
    tensor->is_zarr_v2 = !is_v3(reading);
    note_second_fill_value(reading, info);
    restore_name_and_dtype(reading, info);
    return DUCT_OK;
}

static duct_status add_array(struct reading *reading) {
    struct catalog *catalog = reading->catalog;
    const char *name = reading->node->name, *folder = catalog->folder->path;
    struct catalog_tensor tensor = {
        .info = {.name = keep(reading, name),
                 .file = *name ? keep_made(reading, store_path_inside(folder, name)) : folder,
                 .attributes = reading->attribute_text}};
    struct chunked_array *array = allocate(reading, sizeof *array);
    unsigned char *fill = allocate(reading, MOST_ELEMENT_BYTES);
    if (!array || !fill)
        return fail_memory(reading->error);
    duct_status status = read_array(reading, &tensor, array, fill);
    if (!status && (reading->lacks_memory || !catalog_add_object(catalog, &array->object) ||
                    !catalog_add(catalog, &tensor)))
        return fail_memory(reading->error);
    return status;
}

static duct_status add_other(struct reading *reading, const char *problem) {
    duct_node node = {.name = keep(reading, reading->node->name),
                      .attributes = reading->attribute_text,
                      .problem = keep(reading, problem)};
    return !reading->lacks_memory && catalog_add_node(reading->catalog, &node)
               ? DUCT_OK
               : fail_memory(reading->error);
}

/* Lets a conversion copy the array that was just omitted, as it is stored. Fails only when out of
 * memory. */
static duct_status offer_verbatim(struct reading *reading) {
    struct catalog *catalog = reading->catalog;
    duct_tensor info = {.dtype = DUCT_UINT8};
    struct chunk_form form = {0};
    struct chunked_array keys = {0};
    struct zarr_verbatim *copy = allocate(reading, sizeof *copy);
    if (!copy || read_shapes(reading, &info, &form) || read_keys(reading, info.rank, &keys))
        return reading->lacks_memory ? fail_memory(reading->error) : DUCT_OK;
    *copy = (struct zarr_verbatim){.previous = catalog->verbatim,
                                   .node = catalog->node_count - 1,
                                   .name = catalog->nodes[catalog->node_count - 1].name,
                                   .stored_name = catalog->nodes[catalog->node_count - 1].name,
                                   .metadata_key = keys.metadata_key,
                                   .rank = info.rank,
                                   .has_key_letter = ((struct zarr_keys *)keys.locator)->has_letter,
                                   .separator = ((struct zarr_keys *)keys.locator)->separator};
    struct zarr_stored_array stored = {.is_v3 = is_v3(reading),
                                       .fields = reading->fields,
                                       .attributes = reading->attributes,
                                       .attribute_text = reading->attribute_text,
                                       .dimension_names = read_dimension_names(reading, info.rank),
                                       .shape = info.shape,
                                       .chunk_shape = form.shape};
    duct_status status = zarr_verbatim_describe(copy, &stored, &catalog->arena);
    if (!status)
        catalog->verbatim = copy;
    return status == DUCT_ERROR_MEMORY || reading->lacks_memory ? fail_memory(reading->error)
                                                                : DUCT_OK;
}

/* The text is kept as it was written, so that no number loses a digit. */
static duct_status read_attributes(struct reading *reading, struct json_span text) {
    duct_status status = zarr_parse_attributes(text, &reading->attributes, reading->error);
    if (status || !reading->attributes || !json_object_object_length(reading->attributes))
        return status;
    const char *start = format_text_start(text.start, (size_t)(text.end - text.start));
    const char *last = memrchr(start, '}', (size_t)(text.end - start));
    reading->attribute_text =
        arena_copy_text(&reading->catalog->arena, start, (size_t)(last - start) + 1);
    if (reading->attribute_text && !*reading->node->name)
        reading->catalog->metadata = strdup(reading->attribute_text);
    return reading->attribute_text && (*reading->node->name || reading->catalog->metadata)
               ? DUCT_OK
               : fail_memory(reading->error);
}

static duct_status read_kind(const struct reading *reading, bool *is_group) {
    json_object *version = zarr_field(reading->fields, "zarr_format"),
                *type = zarr_field(reading->fields, "node_type");
    int expected = is_v3(reading) ? 3 : 2;
    if ((version || is_v3(reading)) && json_object_get_int(version) != expected)
        return FAIL(reading->error, DUCT_ERROR_FORMAT, "its zarr_format must be %d", expected);
    *is_group = is_v3(reading) ? zarr_text_is(type, "group") : reading->node->kind == NODE_V2_GROUP;
    return !is_v3(reading) || *is_group || zarr_text_is(type, "array")
               ? DUCT_OK
               : FAIL(reading->error, DUCT_ERROR_FORMAT, "its node_type must be array or group");
}

duct_status zarr_node_add(const struct zarr_node *node, struct catalog *catalog, bool *is_group,
                          duct_error *error) {
    duct_error failure;
    struct zarr_document document;
    struct reading reading = {.node = node, .catalog = catalog, .error = &failure};
    *is_group = false;
    duct_status status =
        node->parsed ? DUCT_OK : zarr_document_read(node->document, &document, &failure);
    if (node->parsed) {
        document = *node->parsed;
        json_object_get(document.fields);
    }
    reading.fields = document.fields;
    if (!status)
        status = read_kind(&reading, is_group);
    if (!status && node->kind == NODE_V3)
        status = zarr_validate(&document, *is_group, &failure);
    if (!status && (status = read_attributes(&reading, node->kind == NODE_V3 ? document.attributes
                                                                             : node->attributes)))
        error_prefix(&failure, "its attributes%s", node->kind == NODE_V3 ? "" : " (.zattrs)");
    bool is_understood = !status;
    if (!status)
        status = *is_group ? add_other(&reading, NULL) : add_array(&reading);
    /* The members of a group that needs an unknown extension may need it too, but consolidated
     * metadata still lists them. */
    bool is_refused_group = *is_group && status == DUCT_ERROR_UNSUPPORTED;
    if (*node->name && !(is_refused_group && node->is_consolidated) &&
        (status == DUCT_ERROR_UNSUPPORTED || status == DUCT_ERROR_LIMIT)) {
        *is_group &= !is_refused_group;
        if (!(status = add_other(&reading, failure.message)) && is_understood)
            status = offer_verbatim(&reading);
    }
    if (document.has_other_fields || zarr_field(reading.attributes, "_nczarr_attr") ||
        zarr_field(reading.attributes, "_NCZARR_ATTR"))
        catalog->not_carried = "metadata of netCDF or of a Zarr extension";
    if (node->kind == NODE_V2_GROUP && zarr_field(reading.attributes, "multiscales"))
        catalog->not_carried = "an OME image whose metadata is valid only in Zarr version 2";
    json_object_put(reading.fields);
    json_object_put(reading.attributes);
    if (!status)
        return DUCT_OK;
    if (*node->name && strncmp(node->metadata_key, node->name, strlen(node->name)) != 0)
        error_prefix(&failure, "'%s'", node->name);
    store_name_key(catalog->folder, node->metadata_key, &failure);
    return fail_with(error, &failure);
}
