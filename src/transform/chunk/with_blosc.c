#include "transform/chunk/coding.h"
#include "transform/chunk/packing.h"

#include <blosc.h>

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

const struct codec blosc_codec = {.name = "blosc", .decode = decode};
