/* The engine's unit of work, and the generators that produce it. */
#pragma once

#include <tensorduct.h>

struct store_object;
struct channel;

/* Bytes of an object. The range never crosses a multiple of the block size, so it fits a slot also
 * when widened to the alignment of O_DIRECT. */
struct range_end {
    struct store_object *object;
    uint64_t offset;
    size_t length;
};

/* Rows of the range that lie back to back in memory. */
struct piece {
    size_t offset; /* of the first row, within the range */
    size_t row_bytes, rows, row_stride;
    unsigned char *data; /* NULL if the bytes are only inspected, or a write takes them from: */
    struct store_object *object;
    uint64_t position;
    void *owner; /* the plan's own; pieces of one owner lie in one allocation */
};

enum { MOST_PIECES = 256 };

/* Pieces of one memory, in the order of their offsets. */
struct memory_end {
    struct channel *channel;
    size_t count;
    struct piece pieces[MOST_PIECES];
};

/* Its job says which end is the source. For a write the pieces cover the range, a row each, and the
 * range is either whole grains of the file or lies within one. */
struct transfer {
    struct range_end range;
    struct memory_end memory;
};

/* A resumable generator of at least one transfer. */
struct plan {
    /* Fills in the next transfer, and returns whether more follow. Runs under the engine's lock,
     * so it must be brief. */
    bool (*next)(struct plan *plan, size_t block_bytes, struct transfer *transfer);
    /* The transfer's bytes are in place. Runs on any thread, with no lock held. */
    void (*arrived)(struct plan *plan, const struct transfer *transfer);
    /* If not NULL, sees each piece once while it is in host memory. Runs on a worker. */
    void (*inspect)(const struct transfer *transfer, const struct piece *piece, const void *bytes);
    void (*destroy)(struct plan *plan);
    uint64_t nbytes;
};
