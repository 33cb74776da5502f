#include "codec/strided.h"

#include <string.h>

static inline void gather(char *to, const char *from, size_t row_bytes, size_t rows,
                          ptrdiff_t stride) {
    for (size_t row = 0; row < rows; row++)
        memmove(to + row * row_bytes, from + (ptrdiff_t)row * stride, row_bytes);
}

void strided_gather(void *to, const void *from, size_t row_bytes, size_t rows, ptrdiff_t stride) {
    if (to == from && rows == 1)
        return;
    /* A constant size turns the call for each element into a load and a store. */
    switch (row_bytes) {
    case 1:
        gather(to, from, 1, rows, stride);
        break;
    case 2:
        gather(to, from, 2, rows, stride);
        break;
    case 4:
        gather(to, from, 4, rows, stride);
        break;
    case 8:
        gather(to, from, 8, rows, stride);
        break;
    default:
        gather(to, from, row_bytes, rows, stride);
    }
}
