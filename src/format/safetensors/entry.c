#include "format/safetensors/entry.h"

#include "base/arithmetic.h"
#include "base/error.h"
#include "base/limits.h"

#include <inttypes.h>
#include <string.h>

static const struct stored_type {
    const char *name;
    duct_dtype dtype;
    unsigned bits;
} stored_types[] = {
    {"BF16", DUCT_BFLOAT16, 16},
    {"F16", DUCT_FLOAT16, 16},
    {"F32", DUCT_FLOAT32, 32},
    {"F64", DUCT_FLOAT64, 64},
    {"C64", DUCT_COMPLEX64, 64},
    {"BOOL", DUCT_BOOL, 8},
    {"U8", DUCT_UINT8, 8},
    {"I8", DUCT_INT8, 8},
    {"U16", DUCT_UINT16, 16},
    {"I16", DUCT_INT16, 16},
    {"U32", DUCT_UINT32, 32},
    {"I32", DUCT_INT32, 32},
    {"U64", DUCT_UINT64, 64},
    {"I64", DUCT_INT64, 64},
    {"F8_E4M3", DUCT_FLOAT8_E4M3FN, 8},
    {"F8_E4M3FNUZ", DUCT_FLOAT8_E4M3FNUZ, 8},
    {"F8_E5M2", DUCT_FLOAT8_E5M2, 8},
    {"F8_E5M2FNUZ", DUCT_FLOAT8_E5M2FNUZ, 8},
    {"F8_E8M0", DUCT_FLOAT8_E8M0FNU, 8},
    {"F4", DUCT_FLOAT4_E2M1FN_X2, 4},
    {"F6_E2M3", DUCT_UINT8, 6}, /* no framework has a packed 6-bit type */
    {"F6_E3M2", DUCT_UINT8, 6},
};

static json_object *field(json_object *entry, const char *name, json_type type) {
    json_object *value = json_object_object_get(entry, name);
    return json_object_is_type(value, type) ? value : NULL;
}

static duct_status read_type(json_object *entry, const struct stored_type **type,
                             duct_error *error) {
    json_object *value = field(entry, "dtype", json_type_string);
    if (!value)
        return FAIL(error, DUCT_ERROR_FORMAT, "\"dtype\" is missing or not a string");
    const char *name = json_object_get_string(value);
    for (*type = stored_types; *type < stored_types + COUNT_OF(stored_types); ++*type)
        if (!strcmp(name, (*type)->name) &&
            strlen(name) == (size_t)json_object_get_string_len(value))
            return DUCT_OK;
    return FAIL(error, DUCT_ERROR_FORMAT, "unknown dtype '%.40s'", name);
}

static duct_status read_numbers(json_object *array, const char *name, uint64_t *numbers,
                                size_t count, duct_error *error) {
    for (size_t index = 0; index < count; index++) {
        json_object *item = json_object_array_get_idx(array, index);
        int64_t value = json_object_is_type(item, json_type_int) ? json_object_get_int64(item) : -1;
        if (value < 0 || value == INT64_MAX) /* where json-c clamps */
            return FAIL(error, DUCT_ERROR_FORMAT,
                        "\"%s\" must hold whole numbers from 0 to 2^63, but holds %.40s", name,
                        json_object_to_json_string(item));
        numbers[index] = (uint64_t)value;
    }
    return DUCT_OK;
}

static duct_status read_range(json_object *entry, struct chunk *chunk, duct_error *error) {
    json_object *array = field(entry, "data_offsets", json_type_array);
    if (!array || json_object_array_length(array) != 2)
        return FAIL(error, DUCT_ERROR_FORMAT, "\"data_offsets\" is missing or not a pair");
    uint64_t ends[2];
    duct_status status = read_numbers(array, "data_offsets", ends, 2, error);
    if (status)
        return status;
    if (ends[0] > ends[1])
        return FAIL(error, DUCT_ERROR_FORMAT,
                    "its data_offsets [%" PRIu64 ", %" PRIu64 "] run backwards", ends[0], ends[1]);
    chunk->offset = ends[0];
    chunk->length = ends[1] - ends[0];
    return DUCT_OK;
}

static duct_status read_shape(json_object *entry, struct arena *arena, duct_tensor *info,
                              duct_error *error) {
    json_object *array = field(entry, "shape", json_type_array);
    if (!array)
        return FAIL(error, DUCT_ERROR_FORMAT, "\"shape\" is missing or not a list");
    size_t rank = json_object_array_length(array);
    if (rank > LIMIT_RANK)
        return FAIL(error, DUCT_ERROR_LIMIT, "its %zu axes are over the limit of %d", rank,
                    LIMIT_RANK);
    uint64_t *shape = arena_allocate(arena, rank * sizeof *shape);
    if (!shape)
        return FAIL(error, DUCT_ERROR_MEMORY, "out of host memory");
    info->rank = info->stored_rank = (uint32_t)rank;
    info->shape = info->stored_shape = shape;
    return read_numbers(array, "shape", shape, rank, error);
}

/* An empty axis does not excuse the others: their product becomes a stride. */
static duct_status count_bytes(duct_tensor *info, unsigned element_bits, duct_error *error) {
    uint64_t bits = element_bits;
    bool empty = false;
    for (uint32_t axis = 0; axis < info->rank; axis++) {
        empty |= info->shape[axis] == 0;
        if (!checked_multiply(bits, larger(info->shape[axis], 1), &bits))
            return FAIL(error, DUCT_ERROR_FORMAT, "the size of its shape overflows 64 bits");
    }
    if (!empty && bits % 8)
        return FAIL(error, DUCT_ERROR_FORMAT, "its %" PRIu64 " bits are no whole number of bytes",
                    bits);
    info->nbytes = empty ? 0 : bits / 8;
    return DUCT_OK;
}

/* Counts the last axis in bytes; if a row is no whole number of them, the tensor becomes flat. */
static duct_status pack_shape(duct_tensor *info, unsigned element_bits, struct arena *arena,
                              duct_error *error) {
    uint64_t *shape = arena_allocate(arena, info->rank * sizeof *shape);
    if (!shape)
        return FAIL(error, DUCT_ERROR_MEMORY, "out of host memory");
    memcpy(shape, info->shape, info->rank * sizeof *shape);
    uint64_t row_bits = shape[info->rank - 1] * element_bits;
    if (row_bits % 8)
        info->rank = 1;
    shape[info->rank - 1] = row_bits % 8 ? info->nbytes : row_bits / 8;
    info->shape = shape;
    return DUCT_OK;
}

duct_status safetensors_read_entry(json_object *entry, struct arena *arena,
                                   struct catalog_tensor *tensor, duct_error *error) {
    duct_tensor *info = &tensor->info;
    const struct stored_type *type = NULL;
    duct_status status = read_type(entry, &type, error);
    if (!status)
        status = read_shape(entry, arena, info, error);
    if (!status)
        status = read_range(entry, &tensor->chunk, error);
    if (!status)
        status = count_bytes(info, type->bits, error);
    if (status)
        return status;
    info->dtype = type->dtype;
    info->stored_dtype = type->name;
    if (info->nbytes != tensor->chunk.length)
        return FAIL(error, DUCT_ERROR_FORMAT,
                    "its dtype and shape need %" PRIu64
                    " bytes, but its data_offsets span %" PRIu64,
                    info->nbytes, tensor->chunk.length);
    /* A narrow scalar failed above, so there is a last axis. */
    return type->bits < 8 ? pack_shape(info, type->bits, arena, error) : DUCT_OK;
}
