/* The header of an array: a Python literal, of which nothing is run. Messages name no file. */
#pragma once

#include "base/limits.h"

#include <tensorduct.h>

struct npy_header {
    char typestr[32];
    duct_dtype dtype;
    bool is_fortran;
    uint32_t rank;
    uint64_t shape[LIMIT_RANK];
};

bool npy_has_magic(const char *start, size_t length);

/* From the first bytes of an array: how many come before its data. */
duct_status npy_header_length(const char *start, size_t length, uint64_t *header_bytes,
                              duct_error *error);

/* `start` is terminated. Fails with DUCT_ERROR_UNSUPPORTED if the elements are no numbers. */
duct_status npy_header_parse(const char *start, struct npy_header *header, duct_error *error);
