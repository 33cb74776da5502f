#include "format/numpy/typestr.h"

#include "base/arithmetic.h"

#include <string.h>

static const char *after_byte_order(const char *text) {
    return text + (*text && strchr("<>|=", *text));
}

duct_dtype typestr_dtype(const char *text) {
    static const char *const codes[] = {
        [DUCT_BOOL] = "b1",      [DUCT_UINT8] = "u1",      [DUCT_INT8] = "i1",
        [DUCT_UINT16] = "u2",    [DUCT_INT16] = "i2",      [DUCT_UINT32] = "u4",
        [DUCT_INT32] = "i4",     [DUCT_UINT64] = "u8",     [DUCT_INT64] = "i8",
        [DUCT_FLOAT16] = "f2",   [DUCT_FLOAT32] = "f4",    [DUCT_FLOAT64] = "f8",
        [DUCT_COMPLEX64] = "c8", [DUCT_COMPLEX128] = "c16"};
    text = after_byte_order(text);
    for (duct_dtype dtype = DUCT_BOOL; dtype < COUNT_OF(codes); dtype++)
        if (codes[dtype] && strcmp(codes[dtype], text) == 0)
            return dtype;
    return strcmp(text, "?") == 0 ? DUCT_BOOL : 0;
}

bool typestr_is_time(const char *text) {
    text = after_byte_order(text);
    return strncmp(text, "M8", 2) == 0 || strncmp(text, "m8", 2) == 0;
}
