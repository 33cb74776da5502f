#include "base/arithmetic.h"
#include "base/error.h"

#include <string.h>

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__ || __SIZEOF_POINTER__ != 8
#error "tensorduct needs a 64-bit little-endian machine"
#endif

static const struct {
    const char *name;
    size_t size;
} dtypes[] = {
    [DUCT_BOOL] = {"bool", 1},
    [DUCT_UINT8] = {"uint8", 1},
    [DUCT_INT8] = {"int8", 1},
    [DUCT_UINT16] = {"uint16", 2},
    [DUCT_INT16] = {"int16", 2},
    [DUCT_UINT32] = {"uint32", 4},
    [DUCT_INT32] = {"int32", 4},
    [DUCT_UINT64] = {"uint64", 8},
    [DUCT_INT64] = {"int64", 8},
    [DUCT_FLOAT16] = {"float16", 2},
    [DUCT_BFLOAT16] = {"bfloat16", 2},
    [DUCT_FLOAT32] = {"float32", 4},
    [DUCT_FLOAT64] = {"float64", 8},
    [DUCT_COMPLEX64] = {"complex64", 8},
    [DUCT_FLOAT8_E4M3FN] = {"float8_e4m3fn", 1},
    [DUCT_FLOAT8_E4M3FNUZ] = {"float8_e4m3fnuz", 1},
    [DUCT_FLOAT8_E5M2] = {"float8_e5m2", 1},
    [DUCT_FLOAT8_E5M2FNUZ] = {"float8_e5m2fnuz", 1},
    [DUCT_FLOAT8_E8M0FNU] = {"float8_e8m0fnu", 1},
    [DUCT_FLOAT4_E2M1FN_X2] = {"float4_e2m1fn_x2", 1},
    [DUCT_COMPLEX32] = {"complex32", 4},
    [DUCT_COMPLEX128] = {"complex128", 16},
};

const char *duct_dtype_name(duct_dtype dtype) {
    return (size_t)dtype < COUNT_OF(dtypes) ? dtypes[dtype].name : NULL;
}

size_t duct_dtype_size(duct_dtype dtype) {
    return (size_t)dtype < COUNT_OF(dtypes) ? dtypes[dtype].size : 0;
}

duct_status duct_dtype_parse(const char *name, duct_dtype *dtype, duct_error *error) {
    for (size_t index = DUCT_BOOL; name && index < COUNT_OF(dtypes); index++) {
        if (strcmp(dtypes[index].name, name) == 0) {
            *dtype = (duct_dtype)index;
            return DUCT_OK;
        }
    }
    return FAIL(error, DUCT_ERROR_ARGUMENT,
                "dtype is '%s', but must have one of PyTorch's names, such as bfloat16",
                name ? name : "");
}
