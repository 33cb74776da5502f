/* Presents a chunked array as an object of its values in C order, which a conversion reads. */
#pragma once

#include "decode/chunked_array.h"

/* Completes an array of which the grid's shape, the first coding and all after that are set.
 * Messages name no file. */
duct_status chunked_array_finish(struct chunked_array *array, const char *path, uint64_t nbytes,
                                 duct_error *error);

/* Comes before reading `object`, which then gives no chunk that is older than this call. */
void chunked_array_begin_conversion(struct chunked_array *array);

/* Follows each read of a conversion that does not go through `object`. */
void chunked_array_note_converted(struct chunked_array *array);

/* The most decoded bytes that reading its values in C order comes back to. */
uint64_t chunked_array_row_bytes(const struct chunked_array *array);
