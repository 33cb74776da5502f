/* Host memory for chunks on their way. Large blocks are kept for the next taker, since faulting a
 * fresh one in costs as much as decoding into it. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

/* A zeroed one holds nothing. */
struct spare {
    unsigned char *data; /* aligned to a page, from SPARE_ALIGNED_BYTES on */
    size_t capacity;
};

enum { SPARE_ALIGNED_BYTES = 64 << 10 };

/* Makes it hold at least `nbytes`, without keeping its contents. False when out of memory. */
bool spare_take(struct spare *spare, size_t nbytes);
void spare_give_back(struct spare *spare);

/* Frees the blocks that nobody holds. */
void spare_trim(void);
