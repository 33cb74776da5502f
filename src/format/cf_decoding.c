#include "format/cf_decoding.h"

#include "base/error.h"
#include "format/zarr/cf.h"
#include "format/zarr/document.h"
#include "transform/mask_scale.h"

#include <math.h>
#include <string.h>

#define FILL_VALUE "_FillValue"

struct variable {
    const struct catalog_tensor *tensor;
    json_object *attributes, *types;
    struct mask_scale step;
    bool has_only_nan_mask; /* it names a missing value, but NaN alone */
};

static bool is_number(json_object *value) {
    return json_object_is_type(value, json_type_double) ||
           json_object_is_type(value, json_type_int) ||
           json_object_is_type(value, json_type_boolean);
}

/* A lone value counts as a list of one. */

static size_t length_of(json_object *values) {
    return json_object_is_type(values, json_type_array) ? json_object_array_length(values)
                                                        : values != NULL;
}

static json_object *item_of(json_object *values, size_t index) {
    return json_object_is_type(values, json_type_array) ? json_object_array_get_idx(values, index)
                                                        : values;
}

/* NetCDF-3 has no unsigned integers, and OPeNDAP no signed bytes. */
static duct_dtype with_stated_sign(duct_dtype dtype, json_object *attributes) {
    json_object *stated = zarr_field(attributes, "_Unsigned");
    if (dtype_is_signed(dtype))
        return zarr_text_is(stated, "true") ? dtype - 1 : dtype;
    return dtype_is_integer(dtype) && zarr_text_is(stated, "false") ? dtype + 1 : dtype;
}

static duct_status add_mask(struct variable *variable, const char *key, double value,
                            duct_error *error) {
    struct mask_scale *step = &variable->step;
    duct_dtype stored = variable->tensor->info.dtype;
    if (isnan(value)) {
        variable->has_only_nan_mask = !step->mask_count;
        return DUCT_OK;
    }
    /* Only the fill value changes its sign with the data. */
    double range = ldexp(1, 8 * (int)duct_dtype_size(stored));
    if (step->from != stored && strcmp(key, FILL_VALUE) == 0)
        value += dtype_is_signed(stored) ? (value < 0) * range : (value >= range / 2) * -range;
    variable->has_only_nan_mask = false;
    for (uint32_t index = 0; index < step->mask_count; index++)
        if (step->masks[index] == value)
            return DUCT_OK;
    if (step->mask_count == MASK_SCALE_VALUES)
        return FAIL(error, DUCT_ERROR_LIMIT, "it has more than %d missing values",
                    MASK_SCALE_VALUES);
    step->masks[step->mask_count++] = value;
    return DUCT_OK;
}

/* Other text equals no number. */
static duct_status read_masks(struct variable *variable, const char *key, duct_error *error) {
    json_object *stated = zarr_field(variable->attributes, key);
    duct_status status = DUCT_OK;
    for (size_t index = 0; !status && index < length_of(stated); index++) {
        json_object *item = item_of(stated, index);
        double value = is_number(item) ? json_object_get_double(item) : NAN;
        if (is_number(item) ||
            (strcmp(key, FILL_VALUE) == 0 && cf_parse_base64(zarr_text(item), &value)))
            status = add_mask(variable, key, value, error);
    }
    return status;
}

/* In Zarr's version 2, the array's own fill value takes the attribute's place. */
static duct_status read_fill_value(struct variable *variable, duct_error *error) {
    const duct_tensor *info = &variable->tensor->info;
    if (!variable->tensor->is_zarr_v2 || !info->fill_value)
        return read_masks(variable, FILL_VALUE, error);
    struct mask_scale plain = mask_scale_of_cast(info->dtype, DUCT_FLOAT64);
    double value;
    mask_scale_elements(&plain, &value, info->fill_value, 1);
    return add_mask(variable, FILL_VALUE, value, error);
}

struct constant {
    bool is_given;
    bool is_typed; /* as in HDF5. A number in JSON takes the type of the data that it meets */
    bool is_single;
    double value;
};

static duct_status read_constant(const struct variable *variable, const char *key,
                                 struct constant *constant, duct_error *error) {
    json_object *stated = zarr_field(variable->attributes, key);
    json_object *type = zarr_field(variable->types, key);
    if (!stated)
        return DUCT_OK;
    json_object *number = length_of(stated) == 1 ? item_of(stated, 0) : NULL;
    if (!is_number(number) || !isfinite(json_object_get_double(number)))
        return FAIL(error, DUCT_ERROR_FORMAT, "its %s is not one finite number", key);
    *constant = (struct constant){true, type != NULL, zarr_text_is(type, "float32"),
                                  json_object_get_double(number)};
    return DUCT_OK;
}

/* The float type in which xarray scales. */
static duct_dtype choose_precision(const struct variable *variable, struct constant scale,
                                   struct constant offset) {
    duct_dtype from = (duct_dtype)variable->step.from;
    if (variable->has_only_nan_mask && !dtype_is_integer(from))
        return from == DUCT_BFLOAT16 ? DUCT_FLOAT32 : from;
    bool is_wide_integer = from == DUCT_INT32 || from == DUCT_UINT32;
    return scale.is_single && (!offset.is_given || (offset.is_single && !is_wide_integer))
               ? DUCT_FLOAT32
               : DUCT_FLOAT64;
}

/* Says whether there is anything to do besides a cast. */
static duct_status interpret(struct variable *variable, duct_dtype to, bool *is_coded,
                             duct_error *error) {
    duct_dtype stored = variable->tensor->info.dtype;
    struct mask_scale *step = &variable->step;
    *step = mask_scale_of_cast(with_stated_sign(stored, variable->attributes), to);
    struct constant scale = {.value = step->scale}, offset = {.value = step->offset};
    duct_status status;
    if ((status = read_masks(variable, "missing_value", error)) ||
        (status = read_fill_value(variable, error)) ||
        (status = read_constant(variable, "scale_factor", &scale, error)) ||
        (status = read_constant(variable, "add_offset", &offset, error)))
        return status;
    bool is_scaled = scale.is_given || offset.is_given;
    *is_coded = is_scaled || step->mask_count || step->from != stored;
    if (is_scaled || step->mask_count)
        step->precision = is_scaled ? choose_precision(variable, scale, offset) : DUCT_FLOAT64;
    step->scale = scale.is_typed ? scale.value : round_to_precision(step->precision, scale.value);
    step->offset =
        offset.is_typed ? offset.value : round_to_precision(step->precision, offset.value);
    if (!isfinite(step->scale) || !isfinite(step->offset))
        return FAIL(error, DUCT_ERROR_FORMAT, "its scale_factor or add_offset does not fit %s",
                    duct_dtype_name((duct_dtype)step->precision));
    return DUCT_OK;
}

static duct_status parse(const char *text, json_object **object, duct_error *error) {
    return zarr_parse_attributes((struct json_span){text, text ? text + strlen(text) : NULL},
                                 object, error);
}

duct_status cf_decoding_cast(const struct catalog_tensor *tensor, duct_dtype to,
                             struct arena *arena, struct cast *cast, duct_error *error) {
    const duct_tensor *info = &tensor->info;
    if (!dtype_is_castable(to))
        return FAIL(error, DUCT_ERROR_ARGUMENT,
                    "values are decoded to float64, float32, float16 or bfloat16");
    struct variable variable = {.tensor = tensor};
    bool is_coded = false;
    duct_status status = cast_make(info->dtype, to, cast, error);
    if (!status)
        status = parse(info->attributes, &variable.attributes, error);
    if (!status)
        status = parse(info->attribute_types, &variable.types, error);
    if (!status)
        status = interpret(&variable, to, &is_coded, error);
    json_object_put(variable.attributes);
    json_object_put(variable.types);
    if (status || !is_coded)
        return status;
    *cast = (struct cast){info->dtype, to, arena_copy(arena, &variable.step, sizeof variable.step)};
    return cast->mask_scale ? DUCT_OK : fail_memory(error);
}
