#include "transform/chunk/coding.h"
#include "transform/chunk/packing.h"

#include <blosc.h>
#include <string.h>

/* c-blosc trusts the header for the length of its input, and for the size of its work space. */
static codec_problem decode(const struct stage *stage, struct decoding *decoding) {
    (void)stage;
    size_t nbytes, stored_bytes, block_bytes;
    if (decoding->input_bytes < BLOSC_MIN_HEADER_LENGTH)
        return CODEC_DAMAGED;
    blosc_cbuffer_sizes(decoding->input, &nbytes, &stored_bytes, &block_bytes);
    if (stored_bytes > decoding->input_bytes ||
        blosc_cbuffer_validate(decoding->input, stored_bytes, &nbytes) != 0)
        return CODEC_DAMAGED;
    if (nbytes > decoding->output_bytes)
        return CODEC_TOO_LONG;
    decoding->output_bytes = nbytes;
    if (packing_try_decompress(decoding->output, decoding->input))
        return NULL;
    int count = blosc_decompress_ctx(decoding->input, decoding->output, nbytes, 1);
    return count >= 0 && (size_t)count == nbytes ? NULL : CODEC_DAMAGED;
}

static bool can_encode(const struct stage *stage) {
    return blosc_compname_to_compcode(stage->compressor) >= 0 && stage->level >= 0 &&
           stage->level <= 9 && stage->variant >= BLOSC_NOSHUFFLE &&
           stage->variant <= BLOSC_BITSHUFFLE && stage->width;
}

/* The settings that `compress` states stand for our own frames. */
static bool is_packing(const struct stage *stage, size_t nbytes) {
    return zstd_codec.encode && strcmp(stage->compressor, "zstd") == 0 &&
           stage->level == PACKING_LEVEL && stage->variant == BLOSC_SHUFFLE &&
           stage->block_bytes == PACKING_PLANE_BYTES * stage->width &&
           MOST_ELEMENT_BYTES % stage->width == 0 && nbytes % stage->width == 0;
}

static bool encode(const struct stage *stage, struct decoding *work) {
    size_t nbytes = work->input_bytes;
    if (is_packing(stage, nbytes)) {
        work->output_bytes = packing_compress(work->output, work->input, nbytes, stage->width);
        return work->output_bytes != 0;
    }
    int length = blosc_compress_ctx(stage->level, stage->variant, stage->width, nbytes, work->input,
                                    work->output, nbytes + BLOSC_MAX_OVERHEAD, stage->compressor,
                                    stage->block_bytes, 1);
    work->output_bytes = (size_t)length;
    return length > 0;
}

const struct codec blosc_codec = {
    .name = "blosc", .decode = decode, .encode = encode, .can_encode = can_encode};
