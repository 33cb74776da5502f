/* numcodecs' lz4 is the decoded size in four bytes, and then one block. HDF5's has its own framing.
 */
#include "base/arithmetic.h"
#include "base/bytes.h"
#include "transform/chunk/coding.h"

#include <lz4.h>
#include <string.h>

enum { SIZE_BYTES = 4 };

static codec_problem decode(const struct stage *stage, struct decoding *decoding) {
    (void)stage;
    if (decoding->input_bytes <= SIZE_BYTES || decoding->input_bytes > INT32_MAX)
        return CODEC_DAMAGED;
    uint64_t stated = number_at(decoding->input, SIZE_BYTES);
    if (stated > decoding->output_bytes || stated > INT32_MAX)
        return CODEC_TOO_LONG;
    decoding->output_bytes = stated;
    int count =
        LZ4_decompress_safe((const char *)decoding->input + SIZE_BYTES, (char *)decoding->output,
                            (int)decoding->input_bytes - SIZE_BYTES, (int)stated);
    return count == (int)stated ? NULL : CODEC_DAMAGED;
}

static bool encode(const struct stage *stage, struct decoding *work) {
    int nbytes = (int)work->input_bytes;
    memcpy(work->output, &nbytes, SIZE_BYTES);
    int length = LZ4_compress_fast((const char *)work->input, (char *)work->output + SIZE_BYTES,
                                   nbytes, LZ4_compressBound(nbytes), stage->level);
    work->output_bytes = SIZE_BYTES + (size_t)length;
    return length > 0;
}

static uint64_t big_endian_at(const unsigned char *at, size_t width) {
    return __builtin_bswap64(number_at(at, width)) >> (64 - 8 * width);
}

/* The decoded size in eight bytes and a block's in four, and then each block after its own length.
 * A block that is as long as its contents is not compressed. */
static codec_problem decode_hdf5(const struct stage *stage, struct decoding *decoding) {
    (void)stage;
    const unsigned char *at = decoding->input, *end = at + decoding->input_bytes;
    if (decoding->input_bytes < sizeof(uint64_t) + SIZE_BYTES || decoding->input_bytes > INT32_MAX)
        return CODEC_DAMAGED;
    uint64_t stated = big_endian_at(at, sizeof(uint64_t));
    uint64_t block_bytes = big_endian_at(at + sizeof(uint64_t), SIZE_BYTES);
    if (stated > decoding->output_bytes || stated > INT32_MAX)
        return CODEC_TOO_LONG;
    at += sizeof(uint64_t) + SIZE_BYTES;
    for (uint64_t done = 0; done < stated; done += block_bytes) {
        if (!block_bytes || end - at < SIZE_BYTES)
            return CODEC_DAMAGED;
        uint64_t length = big_endian_at(at, SIZE_BYTES),
                 nbytes = smaller(block_bytes, stated - done);
        at += SIZE_BYTES;
        if (length > (uint64_t)(end - at))
            return CODEC_DAMAGED;
        if (length == nbytes)
            memcpy(decoding->output + done, at, length);
        else if (LZ4_decompress_safe((const char *)at, (char *)decoding->output + done, (int)length,
                                     (int)nbytes) != (int)nbytes)
            return CODEC_DAMAGED;
        at += length;
    }
    decoding->output_bytes = stated;
    return NULL;
}

const struct codec lz4_codec = {.name = "lz4", .decode = decode, .encode = encode};
const struct codec hdf5_lz4_codec = {.name = "hdf5_lz4", .decode = decode_hdf5};
