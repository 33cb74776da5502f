/* The xz format, and the older lzma one. */
#include "base/arithmetic.h"
#include "transform/chunk/coding.h"

#include <lzma.h>
#include <string.h>

/* The strongest preset has a dictionary of 64 MiB, however small the data. */
#define DICTIONARY_BYTES (128 * MIB)

static codec_problem decode(const struct stage *stage, struct decoding *decoding) {
    (void)stage;
    lzma_stream stream = LZMA_STREAM_INIT;
    lzma_ret result =
        lzma_auto_decoder(&stream, DICTIONARY_BYTES + decoding->output_bytes, LZMA_CONCATENATED);
    stream.next_in = decoding->input;
    stream.avail_in = decoding->input_bytes;
    stream.next_out = decoding->output;
    stream.avail_out = decoding->output_bytes;
    while (result == LZMA_OK)
        result = lzma_code(&stream, LZMA_FINISH);
    decoding->output_bytes -= stream.avail_out;
    bool overflows = result == LZMA_BUF_ERROR && !stream.avail_out && stream.avail_in;
    lzma_end(&stream);
    if (result == LZMA_STREAM_END || result == LZMA_MEM_ERROR)
        return result == LZMA_MEM_ERROR ? codec_lacks_memory : NULL;
    if (result == LZMA_MEMLIMIT_ERROR)
        return "data asks for a dictionary far larger than the chunk";
    return overflows ? CODEC_TOO_LONG : CODEC_DAMAGED;
}

static bool can_encode(const struct stage *stage) {
    lzma_options_lzma options;
    return *stage->compressor && !lzma_lzma_preset(&options, (uint32_t)stage->level) &&
           lzma_check_is_supported((lzma_check)stage->variant);
}

static bool encode(const struct stage *stage, struct decoding *work) {
    lzma_options_lzma options;
    lzma_lzma_preset(&options, (uint32_t)stage->level);
    /* A dictionary beyond the data gains nothing, and the encoder takes ten times its size. */
    while (options.dict_size / 2 >= larger(work->input_bytes, LZMA_DICT_SIZE_MIN))
        options.dict_size /= 2;
    lzma_filter filters[] = {{LZMA_FILTER_LZMA2, &options}, {LZMA_VLI_UNKNOWN, NULL}};
    lzma_stream stream = LZMA_STREAM_INIT;
    lzma_ret result = strcmp(stage->compressor, "xz") == 0
                          ? lzma_stream_encoder(&stream, filters, (lzma_check)stage->variant)
                          : lzma_alone_encoder(&stream, &options);
    stream.next_in = work->input;
    stream.avail_in = work->input_bytes;
    stream.next_out = work->output;
    stream.avail_out = work->output_bytes;
    while (result == LZMA_OK)
        result = lzma_code(&stream, LZMA_FINISH);
    work->output_bytes -= stream.avail_out;
    lzma_end(&stream);
    return result == LZMA_STREAM_END;
}

const struct codec lzma_codec = {
    .name = "lzma", .decode = decode, .encode = encode, .can_encode = can_encode};
