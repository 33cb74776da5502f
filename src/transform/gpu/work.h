/* What the host asks of the kernels. Both compilers read this file, so it holds only plain data.
 * All pointers are to GPU memory. */
#pragma once

#include "transform/mask_scale.h"

#include <tensorduct.h>

/* Offsets within a chunk take 27 bits. */
enum { GPU_MOST_CHUNK_BYTES = 1 << 27, GPU_RANK = 6 };

/* Kernels may read, but not write, from the multiple of this before a chunk's `stored`, `decoded`
 * or the heap, to the multiple after its end. `decoded` and the heap start at such a multiple. */
enum { GPU_GRAIN = 16 };

enum gpu_codec { GPU_RAW, GPU_ZSTD, GPU_LZ4, GPU_BLOSC };

/* The kernels accept only what the host's decoder accepts. They need not say what is wrong with the
 * rest, because the host decodes it again. Of two verdicts, the larger counts. */
enum gpu_verdict {
    GPU_DECODED,
    GPU_NO_ROOM, /* in the heap */
    GPU_REFUSED, /* damaged, or of a kind that only the host decodes */
};

enum gpu_shuffle_kind { GPU_UNSHUFFLED, GPU_BYTE_SHUFFLE, GPU_BIT_SHUFFLE };

/* Each block is shuffled apart, as c-blosc does it. The last block may be short. */
struct gpu_shuffle {
    uint32_t kind, width, block_bytes;
};

/* Stored bytes that must decode to exactly `decoded_bytes`. Neither count is 0. */
struct gpu_chunk {
    const unsigned char *stored;
    unsigned char *decoded; /* still shuffled. Of GPU_RAW it is `stored`, at any alignment */
    uint32_t stored_bytes, decoded_bytes;
    uint32_t codec;
    struct gpu_shuffle shuffle; /* of GPU_BLOSC, the kernels take it from the header */
    uint32_t verdict;           /* starts as GPU_DECODED */
};

enum gpu_checksum { GPU_CRC32, GPU_CRC32C };

/* `data` may be the caller's memory, so nothing around it is read. */
struct gpu_sum {
    const unsigned char *data;
    uint32_t length, kind;
    uint32_t value; /* starts as 0, and ends as the usual CRC of the bytes */
    /* If `stated` is not NULL, that chunk is refused unless the 4 bytes there are `value`. */
    uint32_t chunk;
    const unsigned char *stated;
};

/* Elements in C order, from number `start` on. Strides are in bytes, and may be 0 or negative. */
struct gpu_layout {
    uint32_t rank; /* at least 1 */
    uint64_t start;
    uint64_t shape[GPU_RANK];
    int64_t strides[GPU_RANK];
};

/* What becomes of each element, in this order. The dtypes are duct_dtype. */
struct gpu_conversion {
    uint32_t item_bytes; /* as stored: 1, 2, 4, 8 or 16 */
    uint32_t swap_bytes; /* if not 0, each part of this width has its bytes reversed */
    /* If not 0, an integer of this dtype becomes a `float_dtype`, which is float32 or float64. If
     * it is scaled, that is value / scale + offset in float64, as in numcodecs' fixedscaleoffset.
     */
    uint32_t integer_dtype, is_scaled;
    double scale, offset;
    uint32_t float_dtype, cast_dtype; /* as cast_elements, unless `cast_dtype` is 0 */
    struct mask_scale mask_scale;     /* of that cast, unless its `from` is 0 */
};

/* The size of an element after its conversion. A macro, since both sides use it. */
#define GPU_CONVERTED_BYTES(conversion)                                                            \
    ((conversion)->cast_dtype      ? GPU_FLOAT_BYTES((conversion)->cast_dtype)                     \
     : (conversion)->integer_dtype ? GPU_FLOAT_BYTES((conversion)->float_dtype)                    \
                                   : (conversion)->item_bytes)
#define GPU_FLOAT_BYTES(dtype) ((dtype) == DUCT_FLOAT64 ? 8U : (dtype) == DUCT_FLOAT32 ? 4U : 2U)

enum { GPU_NO_CHUNK = -1 };

/* Copies `count` elements, at any alignment. It writes no other byte, and around a source that is
 * not a chunk it reads none. Nothing is moved from a chunk whose verdict is not GPU_DECODED. */
struct gpu_move {
    int32_t chunk;
    uint32_t count;
    /* Of element 0: its offset among the chunk's unshuffled bytes, or without one, its address. */
    uint64_t from;
    unsigned char *to; /* element 0 */
    struct gpu_layout from_layout, to_layout;
    struct gpu_conversion conversion;
};

enum { GPU_COUNTERS = 16 };

/* The decoders' own; it starts as zeros. */
struct gpu_progress {
    uint64_t heap_demand; /* the bytes that they asked for, which may be more than there are */
    uint32_t counters[GPU_COUNTERS];
};

/* The argument of every kernel. Sums come first, then chunks are decoded, and then come the moves.
 */
struct gpu_work {
    struct gpu_sum *sums;
    struct gpu_chunk *chunks;
    const struct gpu_move *moves;
    uint32_t sum_count, chunk_count, move_count;
    struct gpu_progress *progress;
    unsigned char *heap; /* for the decoders' tables, literals and sequences; it starts as noise */
    uint64_t heap_bytes;
};
