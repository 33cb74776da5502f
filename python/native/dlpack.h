/* The layouts behind DLPack's capsules. tests/c/dlpack_declarations.c checks them. */
#pragma once

#include <stdint.h>

struct dlpack_tensor {
    void *data;
    int32_t device_type, device_id;
    int32_t rank;
    uint8_t type_code, bits;
    uint16_t lanes;
    int64_t *shape, *strides; /* strides count elements, and may be NULL for C order */
    uint64_t byte_offset;
};

/* In a "dltensor_versioned" capsule. A "dltensor" one starts with the tensor. */
struct dlpack_versioned {
    uint32_t major, minor;
    void *manager, *deleter;
    uint64_t flags;
    struct dlpack_tensor tensor;
};

enum { DLPACK_READ_ONLY = 1, DLPACK_IS_COPY = 2 };
