#include "transform/chunk/coding.h"

#include <bzlib.h>

/* Parallel compressors write several streams, one after the other. */
static codec_problem decode(const struct stage *stage, struct decoding *decoding) {
    (void)stage;
    bz_stream stream = {.next_in = (char *)decoding->input,
                        .avail_in = (unsigned)decoding->input_bytes,
                        .next_out = (char *)decoding->output,
                        .avail_out = (unsigned)decoding->output_bytes};
    int result;
    do {
        result = BZ2_bzDecompressInit(&stream, 0, 0);
        if (result == BZ_OK) {
            result = BZ2_bzDecompress(&stream);
            BZ2_bzDecompressEnd(&stream);
        }
    } while (result == BZ_STREAM_END && stream.avail_in && *stream.next_in);
    decoding->output_bytes -= stream.avail_out;
    if (result == BZ_STREAM_END || result == BZ_MEM_ERROR)
        return result == BZ_MEM_ERROR ? codec_lacks_memory : NULL;
    return result == BZ_OK && !stream.avail_out && stream.avail_in ? CODEC_TOO_LONG : CODEC_DAMAGED;
}

static bool can_encode(const struct stage *stage) {
    return stage->level >= 1 && stage->level <= 9;
}

static bool encode(const struct stage *stage, struct decoding *work) {
    unsigned length = (unsigned)work->output_bytes;
    int result = BZ2_bzBuffToBuffCompress((char *)work->output, &length, (char *)work->input,
                                          (unsigned)work->input_bytes, stage->level, 0, 0);
    work->output_bytes = length;
    return result == BZ_OK;
}

const struct codec bzip2_codec = {
    .name = "bz2", .decode = decode, .encode = encode, .can_encode = can_encode};
