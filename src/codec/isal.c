#include "codec/isal.h"

#include "base/arithmetic.h"
#include "base/error.h"

#include <isa-l/crc.h>
#include <isa-l/igzip_lib.h>
#include <stdlib.h>

duct_status isal_check(const char *purpose, duct_error *error) {
    (void)purpose, (void)error;
    return DUCT_OK;
}

uint32_t crc32_of(const void *data, size_t length) {
    return length ? crc32_gzip_refl(0, data, length) : 0;
}

uint32_t crc32c_of(const void *data, size_t length) {
    unsigned sum = UINT32_MAX;
    for (size_t done = 0; done < length; done += GIB) /* it counts in an int */
        sum = crc32_iscsi((unsigned char *)data + done, (int)smaller(length - done, GIB), sum);
    return ~sum;
}

struct inflater {
    struct inflate_state state;
    unsigned char input[MIB];
};

duct_status inflate_all(inflate_reader *read, void *context, uint64_t stored_bytes, void *data,
                        uint64_t nbytes, bool *is_sound, duct_error *error) {
    struct inflater *inflater = calloc(1, sizeof *inflater);
    if (!inflater)
        return FAIL(error, DUCT_ERROR_MEMORY, "out of host memory");
    struct inflate_state *state = &inflater->state;
    isal_inflate_init(state);
    state->next_out = data;
    const unsigned char *end = state->next_out + nbytes;
    duct_status status = DUCT_OK;
    bool moves = true;
    while (!status && moves && state->block_state != ISAL_BLOCK_FINISH) {
        if (!state->avail_in && stored_bytes) {
            state->next_in = inflater->input;
            state->avail_in = (uint32_t)smaller(stored_bytes, sizeof inflater->input);
            stored_bytes -= state->avail_in;
            status = read(context, inflater->input, state->avail_in, error);
        }
        uint32_t input = state->avail_in;
        uint32_t room = state->avail_out =
            (uint32_t)smaller((uint64_t)(end - state->next_out), GIB);
        moves = !status && isal_inflate(state) == ISAL_DECOMP_OK &&
                (state->avail_in < input || state->avail_out < room);
    }
    *is_sound = state->block_state == ISAL_BLOCK_FINISH && state->next_out == end;
    free(inflater);
    return status;
}
