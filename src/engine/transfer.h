/* The engine's unit of work, and the generators that produce it. */
#pragma once

#include "catalog/grid.h"
#include "transform/arrangement.h"
#include "transform/cast.h"

struct crc_check;
struct store_object;
struct channel;

/* A range lies in its slot as far behind a multiple of this as it does in its object, so that it
 * can be widened to the alignment of O_DIRECT. */
enum { SLOT_GRAIN = 65536 };

/* Bytes of an object. From that multiple on, they fit one block, also once a cast has grown them.
 * Of a STORE_CHUNKS object the range is empty, since the pieces name the chunks. */
struct range_end {
    struct store_object *object;
    uint64_t offset;
    size_t length;
};

/* Rows of the range. Those of one owner follow each other in the order of its memory. */
struct piece {
    size_t offset; /* of the first row, within the range */
    size_t row_bytes, rows, row_stride;
    unsigned char *data; /* NULL if the bytes are only summed, or a write takes them from: */
    struct store_object *source;
    uint64_t source_offset;
    /* If not NULL, `data` is the first element of this, and the rows start at byte `scatter_offset`
     * of its values. Otherwise they lie back to back. */
    const struct arrangement *scatter;
    uint64_t scatter_offset;
    struct chunk_use chunk; /* of a STORE_CHUNKS object: its one row is what this selects */
    /* If not 0, its one row holds what `chunk` selects of a plain tensor: this many bytes. */
    uint64_t listed_bytes;
    void *owner;             /* the plan's own; pieces of one owner lie in one allocation */
    struct crc_check *check; /* over what a load reads, or NULL */
    bool adds_to_check;      /* its one row is stored bytes that may complete the check */
    bool is_stable;          /* a write may read `data` until its job ends */
};

/* As stored. */
static inline uint64_t piece_bytes(const struct piece *piece) {
    return piece->listed_bytes ? piece->listed_bytes : piece->rows * piece->row_bytes;
}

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
    struct cast cast; /* zeroed for the plan; if a read sets it, its rows are whole elements */
    struct memory_end memory;
};

/* A resumable generator of at least one transfer. */
struct plan {
    /* Fills in the next transfer, and returns whether more follow. Runs under the engine's lock,
     * so it must be brief. */
    bool (*next)(struct plan *plan, size_t block_bytes, struct transfer *transfer);
    /* The transfer's bytes are in place. Runs on any thread, with no lock held. */
    void (*arrived)(struct plan *plan, const struct transfer *transfer);
    /* If not NULL, gets each piece's CRC-32, once. Runs on a worker. */
    void (*add_crc)(struct plan *plan, const struct transfer *transfer, const struct piece *piece,
                    uint32_t crc);
    void (*destroy)(struct plan *plan);
    /* If not NULL, a write's transfers are steps of the plan's own, which this runs on a thread
     * that may wait. Their one piece only counts bytes, and names the object that they read. */
    duct_status (*run)(struct plan *plan, const struct transfer *transfer, duct_error *error);
    /* If not 0, its next transfer starts only while the job has fewer under way. */
    size_t most_in_flight;
    uint64_t nbytes;
    uint64_t transformed_bytes; /* those that are decoded, cast or spread out */
    /* Of a read of local files: `nbytes` with the short gaps between rows. Otherwise 0. */
    uint64_t spanned_bytes;
    /* Of a read of chunks: the size of all that it touches, each once for every request. */
    uint64_t chunk_bytes;
    bool has_remote_chunks;
    bool may_change;    /* its sources, so the host must sum the very bytes that it writes */
    bool is_all_remote; /* its ranges are all of objects behind URLs, and are read */
};
