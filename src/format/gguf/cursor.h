/* Goes through a header that does not state its length, reading more of the file as needed. After
 * a failure everything reads as zero, so callers check once for each entry. */
#pragma once

#include "store/store.h"

struct gguf_cursor {
    struct store_object *file;
    char *bytes; /* from the file's start; for the caller to free; moves as more is read */
    uint64_t length, at;
    bool is_big_endian;
    duct_status status;
    duct_error *error;
};

/* Keeps the first failure, and names the file in it. */
__attribute__((format(printf, 3, 4))) void gguf_fail(struct gguf_cursor *cursor, duct_status status,
                                                     const char *format, ...);

/* Passes over `count` things, and gives where they start in `bytes`. */
uint64_t gguf_skip(struct gguf_cursor *cursor, uint64_t count, size_t width);

uint64_t gguf_number(struct gguf_cursor *cursor, size_t width);

/* It is not terminated, and lasts until more is read. */
const char *gguf_string(struct gguf_cursor *cursor, size_t *length);
