/* Zarr's data types and fill values. Messages name no file. */
#pragma once

#include "base/bytes.h"
#include "codec/chunk/coding.h"
#include "format/zarr/document.h"

struct zarr_type {
    duct_dtype dtype;
    bool is_big_endian;
    bool is_time; /* delivered as int64 */
    char name[48];
};

/* Takes either version's way of naming one. Fails with DUCT_ERROR_UNSUPPORTED for strings, say. */
duct_status zarr_type_parse(json_object *value, struct zarr_type *type, duct_error *error);

/* The bytes whose order matters. */
size_t zarr_number_bytes(duct_dtype dtype);

/* The type in which a dtype that Zarr lacks is stored; for any other, itself. */
duct_dtype zarr_carrier(duct_dtype dtype);

/* NULL gives zeros. */
duct_status zarr_fill_parse(json_object *value, duct_dtype dtype,
                            unsigned char fill[MOST_ELEMENT_BYTES], duct_error *error);

/* As version 3 has it. NULL stands for zeros. */
void zarr_fill_print(struct bytes *text, duct_dtype dtype, const unsigned char *fill);
