/* The codecs that ISA-L provides. */
#include "base/arithmetic.h"
#include "transform/chunk/checked.h"
#include "transform/isal.h"

#include <isa-l/igzip_lib.h>
#include <stdlib.h>

/* A gzip file may be several members, one after the other. */
static codec_problem inflate_members(struct inflate_state *state, struct decoding *decoding,
                                     uint32_t wrapper) {
    unsigned char *next_in = (unsigned char *)decoding->input, *next_out = decoding->output;
    const unsigned char *input_end = next_in + decoding->input_bytes;
    do {
        isal_inflate_init(state);
        state->crc_flag = wrapper;
        state->next_in = next_in;
        state->avail_in = (uint32_t)(input_end - next_in);
        state->next_out = next_out;
        state->avail_out = (uint32_t)(decoding->output + decoding->output_bytes - next_out);
        if (isal_inflate(state) != ISAL_DECOMP_OK)
            return CODEC_DAMAGED;
        if (state->block_state != ISAL_BLOCK_FINISH)
            return state->avail_out || !state->avail_in ? CODEC_DAMAGED : CODEC_TOO_LONG;
        next_in = state->next_in;
        next_out = state->next_out;
    } while (wrapper == ISAL_GZIP && next_in < input_end && *next_in);
    decoding->output_bytes = (size_t)(next_out - decoding->output);
    return NULL;
}

static codec_problem inflate(const struct stage *stage, struct decoding *decoding) {
    struct inflate_state *state = malloc(sizeof *state);
    codec_problem problem =
        state
            ? inflate_members(state, decoding, stage->codec == &gzip_codec ? ISAL_GZIP : ISAL_ZLIB)
            : codec_lacks_memory;
    free(state);
    return problem;
}

static uint32_t adler32_of(const void *data, size_t length) {
    return isal_adler32(1, data, length);
}

/* ISA-L has four levels, over which zlib's ten are spread. Its default is -1. */
static bool deflate(const struct stage *stage, struct decoding *work) {
    static const uint32_t level_bytes[] = {ISAL_DEF_LVL0_DEFAULT, ISAL_DEF_LVL1_DEFAULT,
                                           ISAL_DEF_LVL2_DEFAULT, ISAL_DEF_LVL3_DEFAULT};
    uint32_t level = stage->level < 0 || stage->level > 5 ? 3
                     : stage->level > 1                   ? 2
                                                          : (uint32_t)stage->level;
    struct pooled_buffer memory = {0};
    size_t state_bytes = round_up(sizeof(struct isal_zstream), 64);
    if (!buffer_pool_take(&memory, state_bytes + level_bytes[level]))
        return false;
    struct isal_zstream *stream = (void *)memory.data;
    isal_deflate_stateless_init(stream);
    stream->level = level;
    stream->level_buf = memory.data + state_bytes;
    stream->level_buf_size = level_bytes[level];
    stream->gzip_flag = stage->codec == &gzip_codec ? IGZIP_GZIP : IGZIP_ZLIB;
    stream->end_of_stream = 1;
    stream->next_in = (unsigned char *)work->input;
    stream->avail_in = (uint32_t)work->input_bytes;
    stream->next_out = work->output;
    stream->avail_out = (uint32_t)work->output_bytes;
    bool is_done = isal_deflate_stateless(stream) == COMP_OK;
    work->output_bytes -= stream->avail_out;
    buffer_pool_return(&memory);
    return is_done;
}

static checksum_function *sum_of(const struct stage *stage) {
    return stage->codec == &crc32c_codec  ? crc32c_of
           : stage->codec == &crc32_codec ? crc32_of
                                          : adler32_of;
}

static codec_problem check(const struct stage *stage, struct decoding *decoding) {
    return checked_strip(stage, decoding, sum_of(stage));
}

static bool add_sum(const struct stage *stage, struct decoding *work) {
    return checked_add_sum(stage, work, sum_of(stage));
}

const struct codec gzip_codec = {.name = "gzip", .decode = inflate, .encode = deflate};
const struct codec zlib_codec = {.name = "zlib", .decode = inflate, .encode = deflate};
const struct codec adler32_codec = {
    .name = "adler32", .decode = check, .encode = add_sum, .only_checks = true};
const struct codec crc32_codec = {
    .name = "crc32", .decode = check, .encode = add_sum, .only_checks = true};
const struct codec crc32c_codec = {
    .name = "crc32c", .decode = check, .encode = add_sum, .only_checks = true};
