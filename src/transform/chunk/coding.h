/* How a chunk's elements became its stored bytes, and the way back. A codec is a table, and a line
 * in the list in format/zarr/codecs.c. */
#pragma once

#include "base/buffer_pool.h"
#include "transform/chunk/numbers.h"

struct stage;

/* One stage's work, in either direction. */
struct decoding {
    const unsigned char *input;
    size_t input_bytes;
    unsigned char *output;
    size_t output_bytes; /* the room there, and afterwards what has been used of it */
};

/* What is wrong with the input, to follow the codec's name; or NULL. */
typedef const char *codec_problem;
#define CODEC_DAMAGED "data is damaged"
#define CODEC_TOO_LONG "data decodes to more than the chunk's size"
extern const char codec_lacks_memory[];

struct codec {
    const char *name;
    codec_problem (*decode)(const struct stage *stage, struct decoding *decoding);
    /* In place of `decode`, for a shard, whose inner codings give their own errors. */
    duct_status (*decode_nested)(const struct stage *stage, struct decoding *decoding,
                                 duct_error *error);
    /* It has room for the stage's bound on its output, and fails only for want of memory. */
    bool (*encode)(const struct stage *stage, struct decoding *work);
    bool (*can_encode)(const struct stage *stage); /* with these settings; NULL if it always can */
    bool only_checks;            /* it gets no room, and points `output` into the input */
    const char *missing_package; /* in a build without its library; it has no `decode` then */
};

extern const struct codec blosc_codec, bzip2_codec, lz4_codec, lzma_codec, zstd_codec;
extern const struct codec gzip_codec, zlib_codec, hdf5_lz4_codec;
extern const struct codec adler32_codec, crc32_codec, crc32c_codec, fletcher32_codec;
extern const struct codec astype_codec, delta_codec, packbits_codec, scale_offset_codec;
extern const struct codec shuffle_codec, swap_codec, transpose_codec, shard_codec;
extern const struct codec bitround_codec, quantize_codec; /* these need no decoding */

enum { CHECKSUM_BYTES = 4 };

/* A count of bytes, or after a compressor, a bound on it. */
struct coded_size {
    uint64_t nbytes;
    bool is_exact;
};

struct stage {
    const struct codec *codec;
    struct coded_size decoded;
    /* Each codec uses its own few of the rest. */
    bool is_at_start; /* a checksum, or a shard's index */
    size_t width;     /* of what is shuffled, swapped or transposed */
    struct number_type plain_type, stored_type;
    double scale, offset;
    const struct box *transposition;
    const struct coding *outer, *inner, *index; /* of a shard */
    /* Only encoding needs these. */
    int level;           /* also lz4's acceleration, and the bits that bitround keeps */
    int variant;         /* blosc's shuffle, zstd's checksum, or lzma's check */
    char compressor[12]; /* within blosc; or lzma's container */
    size_t block_bytes;  /* of blosc */
    size_t place;        /* of a rounding: the number of stages before it */
};

enum { MOST_ELEMENT_BYTES = 16 };

/* Decoded, a chunk is dense, but its axes may lie in any order. */
struct coding {
    uint32_t rank;
    const uint64_t *shape;
    const int64_t *strides; /* in bytes */
    size_t item_bytes;
    uint64_t nbytes;
    const unsigned char *fill;  /* one element */
    const struct stage *stages; /* in the order of encoding */
    size_t stage_count;
    struct coded_size stored;
    const struct stage *roundings; /* lossy filters, which decoding passes over */
    size_t rounding_count;
};

/* Whether it is a shard and nothing else, so that its inner chunks can be reached one by one. */
static inline bool coding_is_shard(const struct coding *coding) {
    return coding->stage_count == 1 && coding->stages[0].codec == &shard_codec;
}

/* These messages name no file. */
duct_status coding_check_size(const struct coding *coding, uint64_t stored_bytes,
                              duct_error *error);

/* Fills the `nbytes` at `to`, and whatever the input claims, nothing else. */
duct_status coding_decode(const struct coding *coding, const unsigned char *stored,
                          size_t stored_bytes, unsigned char *to, duct_error *error);

/* Fails with DUCT_ERROR_UNSUPPORTED unless every stage, at any depth, can encode. */
duct_status coding_check_encoders(const struct coding *coding, duct_error *error);

/* Encodes a decoded chunk into `stored`, which must be empty, and which the caller returns to the
 * pool. Check the encoders first. False when out of memory. */
bool coding_encode(const struct coding *coding, const unsigned char *chunk,
                   struct pooled_buffer *stored, size_t *stored_bytes);

/* Whether each element of a decoded chunk has the bits of the fill value. */
bool coding_is_fill(const struct coding *coding, const unsigned char *chunk);

/* Fails in a build that lacks the codec's library. */
duct_status codec_check_presence(const struct codec *codec, duct_error *error);
