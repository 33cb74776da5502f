#include "format/zarr/cf.h"

#include "base/arithmetic.h"
#include "base/array.h"
#include "base/error.h"
#include "format/json_string.h"
#include "format/zarr/types.h"
#include "store/path.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#define FILL_VALUE "_FillValue"

static duct_status parse(const char *text, json_object **attributes, duct_error *error) {
    return zarr_parse_attributes((struct json_span){text, text ? text + strlen(text) : NULL},
                                 attributes, error);
}

bool cf_is_dataset(const struct catalog *catalog) {
    for (size_t index = 0; index < catalog->count; index++)
        if (catalog->tensors[index].info.dimension_names)
            return true;
    return false;
}

/* ---- In version 3, xarray writes a float's _FillValue as the base64 of a double ---- */

static const char base64[] = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
enum { BASE64_DIGITS = 11 }; /* and then "=" */

static void print_base64(struct bytes *text, double value) {
    uint64_t bits;
    memcpy(&bits, &value, sizeof bits);
    bits = __builtin_bswap64(bits);
    bytes_add_text(text, "\"");
    for (size_t digit = 0; digit < BASE64_DIGITS; digit++, bits <<= 6)
        bytes_add(text, &base64[bits >> 58], 1);
    bytes_add_text(text, "=\"");
}

bool cf_parse_base64(const char *text, double *value) {
    if (!text || strspn(text, base64) != BASE64_DIGITS || strcmp(text + BASE64_DIGITS, "=") != 0)
        return false;
    uint64_t bits = 0;
    for (size_t digit = 0; digit < BASE64_DIGITS; digit++)
        bits |= (uint64_t)(strchr(base64, text[digit]) - base64) << 58 >> 6 * digit;
    bits = __builtin_bswap64(bits);
    memcpy(value, &bits, sizeof bits);
    return true;
}

static void print_fill_value(struct bytes *text, duct_dtype dtype, const unsigned char *element) {
    size_t width = zarr_number_bytes(dtype);
    if (dtype_is_castable(dtype)) {
        print_base64(text, cast_to_double(dtype, element));
    } else if (width < duct_dtype_size(dtype)) {
        duct_dtype part = dtype == DUCT_COMPLEX64 ? DUCT_FLOAT32 : DUCT_FLOAT64;
        for (size_t index = 0; index < 2; index++) {
            bytes_add_text(text, index ? "," : "[");
            print_base64(text, cast_to_double(part, element + index * width));
        }
        bytes_add_text(text, "]");
    } else {
        zarr_fill_print(text, dtype, element);
    }
}

/* ---- From version 2 to version 3 ---- */

struct upgrade {
    struct bytes *text;
    const char *replaced;
    size_t count;
};

static duct_status copy_member(void *context, const struct json_member *member, duct_error *error) {
    (void)error;
    static const char netcdf[] = "_nczarr_";
    struct upgrade *upgrade = context;
    struct json_text key = member->key;
    if (json_text_is(key, "_ARRAY_DIMENSIONS") ||
        (upgrade->replaced && json_text_is(key, upgrade->replaced)) ||
        (key.length >= strlen(netcdf) && strncasecmp(key.bytes, netcdf, strlen(netcdf)) == 0))
        return DUCT_OK;
    bytes_add_text(upgrade->text, upgrade->count++ ? "," : "");
    bytes_add_json_text(upgrade->text, key.bytes, key.length);
    bytes_add_text(upgrade->text, ":");
    bytes_add(upgrade->text, member->value.start,
              (size_t)(member->value.end - member->value.start));
    return DUCT_OK;
}

void cf_print_for_version_3(struct bytes *text, const char *attributes, const char *key,
                            const char *value) {
    struct upgrade upgrade = {text, key, 0};
    bytes_add_text(text, "{");
    if (attributes &&
        zarr_each_member((struct json_span){attributes, attributes + strlen(attributes)},
                         copy_member, &upgrade, NULL))
        text->has_failed = true;
    if (key)
        bytes_print(text, "%s\"%s\":%s", upgrade.count ? "," : "", key, value);
    bytes_add_text(text, "}");
}

/* In version 2, xarray masks the array's fill value, and uses the attribute only if there is no
 * fill value. In version 3, it masks only the attribute. */
static void print_version_2_mask(struct bytes *text, const duct_tensor *info, json_object *stored) {
    json_object *stated = zarr_field(stored, FILL_VALUE);
    if (json_object_is_type(stated, json_type_array) && json_object_array_length(stated) == 1)
        stated = json_object_array_get_idx(stated, 0);
    /* xarray compares with the number as written, without rounding it to the array's dtype. */
    duct_dtype dtype = dtype_is_castable(info->dtype) ? DUCT_FLOAT64 : info->dtype;
    unsigned char element[MOST_ELEMENT_BYTES];
    if (info->fill_value)
        print_fill_value(text, info->dtype, info->fill_value);
    else if (stated && !zarr_fill_parse(stated, dtype, element, NULL))
        print_fill_value(text, dtype, element);
}

static duct_status upgrade(const struct catalog_tensor *tensor, struct arena *arena,
                           const char **attributes, duct_error *error) {
    const duct_tensor *info = &tensor->info;
    json_object *stored;
    struct bytes mask = {0}, text = {0};
    duct_status status = parse(info->attributes, &stored, error);
    if (!tensor->is_disguised) /* xarray masks none of NumPy's dates */
        print_version_2_mask(&mask, info, stored);
    if (bytes_text(&mask))
        cf_print_for_version_3(&text, info->attributes, mask.length ? FILL_VALUE : NULL, mask.data);
    *attributes = !mask.has_failed && bytes_text(&text)
                      ? arena_copy_text(arena, text.data, text.length)
                      : NULL;
    json_object_put(stored);
    bytes_free(&mask);
    bytes_free(&text);
    return status || *attributes ? status : fail_memory(error);
}

/* ---- What the attributes mean ---- */

static void add_mask_value(struct cf_variable *variable, const char *key, json_object *stated) {
    double value = NAN;
    if (!cf_parse_base64(zarr_text(stated), &value) && stated && !zarr_text(stated))
        value = json_object_get_double(stated);
    if (isnan(value))
        return;
    variable->encoding = key;
    if (variable->mask.count < MASK_MOST_VALUES)
        variable->mask.values[variable->mask.count++] = value;
    else
        variable->must_stay_exact = true;
}

static void read_mask(struct cf_variable *variable, json_object *attributes, const char *key) {
    json_object *stated = zarr_field(attributes, key);
    if (!json_object_is_type(stated, json_type_array))
        add_mask_value(variable, key, stated);
    else
        for (size_t index = 0; index < json_object_array_length(stated); index++)
            add_mask_value(variable, key, json_object_array_get_idx(stated, index));
}

static bool is_duration(const char *units) {
    static const char *const words[] = {"days",         "hours",        "minutes",    "seconds",
                                        "milliseconds", "microseconds", "nanoseconds"};
    return is_among(units, words, COUNT_OF(words));
}

static void read_meaning(struct cf_variable *variable, json_object *attributes) {
    static const char *const packings[] = {"_Unsigned", "add_offset", "scale_factor"};
    const char *units = zarr_text(zarr_field(attributes, "units")), *packing = NULL;
    units = units ? units : "";
    read_mask(variable, attributes, "missing_value");
    read_mask(variable, attributes, FILL_VALUE);
    for (size_t index = 0; index < COUNT_OF(packings); index++)
        packing = zarr_field(attributes, packings[index]) ? packings[index] : packing;
    if (strstr(units, " since "))
        packing = "units";
    variable->encoding = packing ? packing : variable->encoding;
    /* Latitudes and longitudes are "degrees_north" or "degrees_east", in several spellings. */
    bool is_position =
        !strncmp(units, "degree", strlen("degree")) &&
        (strstr(units, "north") || strstr(units, "east") || strchr("NE", units[strlen(units) - 1]));
    variable->must_stay_exact |= packing || is_position || is_duration(units) ||
                                 zarr_field(attributes, "axis") ||
                                 zarr_field(attributes, "flag_values");
}

/* ---- Coordinates. A name counts in every group, since groups inherit them ---- */

/* Values are lists of names, some with a role and a colon before them. */
static bool note_coordinates(json_object *names, json_object *attributes) {
    static const char *const keys[] = {"coordinates",   "bounds",           "climatology",
                                       "grid_mapping",  "cell_measures",    "formula_terms",
                                       "geometry",      "node_coordinates", "node_count",
                                       "interior_ring", "part_node_count"};
    bool is_valid = true;
    for (size_t index = 0; is_valid && index < COUNT_OF(keys); index++) {
        const char *list = zarr_text(zarr_field(attributes, keys[index]));
        char *copy = list ? strdup(list) : NULL, *rest = copy;
        is_valid = copy || !list;
        for (const char *name; is_valid && (name = strsep(&rest, " \t\n:"));)
            is_valid = !*name || json_object_object_add(names, store_last_name(name), NULL) == 0;
        free(copy);
    }
    return is_valid;
}

static bool is_coordinate(const duct_tensor *info, json_object *names) {
    const char *name = store_last_name(info->name);
    for (uint32_t axis = 0; info->dimension_names && axis < info->rank; axis++)
        if (info->dimension_names[axis] && strcmp(info->dimension_names[axis], name) == 0)
            return true;
    return json_object_object_get_ex(names, name, NULL);
}

/* `variable` is NULL for a group. */
static duct_status read_attributes(const char *text, struct cf_variable *variable,
                                   json_object *coordinates, duct_error *error) {
    json_object *attributes;
    duct_status status = parse(text, &attributes, error);
    if (!status && !note_coordinates(coordinates, attributes))
        status = fail_memory(error);
    if (variable)
        read_meaning(variable, attributes);
    json_object_put(attributes);
    return status;
}

duct_status cf_describe(const struct catalog *catalog, struct arena *arena,
                        struct cf_variable *variables, duct_error *error) {
    json_object *coordinates = json_object_new_object();
    duct_status status = coordinates ? DUCT_OK : fail_memory(error);
    for (size_t index = 0; !status && index < catalog->node_count; index++)
        status = read_attributes(catalog->nodes[index].attributes, NULL, coordinates, error);
    for (size_t index = 0; !status && index < catalog->count; index++) {
        const struct catalog_tensor *tensor = &catalog->tensors[index];
        struct cf_variable *variable = &variables[index];
        *variable = (struct cf_variable){.attributes = tensor->info.attributes};
        if (tensor->is_zarr_v2 && tensor->info.dimension_names)
            status = upgrade(tensor, arena, &variable->attributes, error);
        if (!status)
            status = read_attributes(variable->attributes, variable, coordinates, error);
    }
    for (size_t index = 0; !status && index < catalog->count; index++)
        variables[index].must_stay_exact |=
            is_coordinate(&catalog->tensors[index].info, coordinates);
    json_object_put(coordinates);
    return status;
}
