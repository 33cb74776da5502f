/* numcodecs' lz4: the decoded size in four bytes, and then one block. */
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

const struct codec lz4_codec = {.name = "lz4", .decode = decode, .encode = encode};
