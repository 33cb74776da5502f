/* What the GPU decoders' tests and fuzzer share. */
#pragma once

#include "transform/chunk/coding.h"
#include "transform/gpu/work.h"

/* Whether the host's codec decodes it to exactly that many bytes. */
static inline bool host_decodes(uint32_t codec, const unsigned char *stored, size_t stored_bytes,
                                void *to, size_t nbytes) {
    const struct codec *host = codec == GPU_ZSTD  ? &zstd_codec
                               : codec == GPU_LZ4 ? &lz4_codec
                                                  : &blosc_codec;
    struct decoding decoding = {stored, stored_bytes, to, nbytes};
    return !host->decode(NULL, &decoding) && decoding.output_bytes == nbytes;
}

/* Unshuffles a whole chunk. */
static inline struct gpu_move move_of_chunk(uint32_t chunk, uint32_t nbytes, void *to) {
    struct gpu_layout bytes = {.rank = 1, .shape = {nbytes}, .strides = {1}};
    return (struct gpu_move){(int32_t)chunk, nbytes, 0, to, bytes, bytes, {.item_bytes = 1}};
}
