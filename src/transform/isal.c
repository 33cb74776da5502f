#include "transform/isal.h"

#include "base/arithmetic.h"
#include "base/error.h"
#include "base/thread.h"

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

uint32_t crc32c_of_pieces(const struct iovec *pieces, size_t count) {
    unsigned sum = UINT32_MAX;
    for (const struct iovec *piece = pieces; piece < pieces + count; piece++)
        for (size_t done = 0; done < piece->iov_len; done += GIB) /* it counts in an int */
            sum = crc32_iscsi((unsigned char *)piece->iov_base + done,
                              (int)smaller(piece->iov_len - done, GIB), sum);
    return ~sum;
}

uint32_t crc32c_of(const void *data, size_t length) {
    return crc32c_of_pieces(&(struct iovec){(void *)data, length}, 1);
}

struct inflater {
    struct inflate_state state;
    unsigned char input[];
};

/* So much is inflated between two looks at whether to stop. */
#define INFLATE_STEP_BYTES (4 * MIB)

duct_status inflate_into(struct inflation *inflation, duct_error *error) {
    uint64_t left = inflation->stored_bytes;
    size_t input_bytes = smaller(inflation->nbytes + KIB, MIB);
    struct inflater *inflater = malloc(sizeof *inflater + input_bytes);
    if (!inflater)
        return fail_memory(error);
    struct inflate_state *state = &inflater->state;
    isal_inflate_init(state);
    state->next_out = inflation->data;
    const unsigned char *end = state->next_out + inflation->nbytes;
    duct_status status = DUCT_OK;
    bool moves = true;
    while (!status && moves && state->block_state != ISAL_BLOCK_FINISH) {
        if (thread_should_stop()) {
            status = FAIL(error, DUCT_ERROR_CANCELLED, "the read was cancelled");
        } else if (!state->avail_in && left) {
            state->next_in = inflater->input;
            state->avail_in = (uint32_t)smaller(left, input_bytes);
            left -= state->avail_in;
            status = inflation->read(inflation->context, inflater->input, state->avail_in, error);
        }
        uint32_t input = state->avail_in;
        uint32_t room = state->avail_out =
            (uint32_t)smaller((uint64_t)(end - state->next_out), INFLATE_STEP_BYTES);
        moves = !status && isal_inflate(state) == ISAL_DECOMP_OK &&
                (state->avail_in < input || state->avail_out < room) &&
                !(inflation->wants_only_start && state->next_out == end);
    }
    inflation->is_filled = state->next_out == end;
    inflation->has_ended = state->block_state == ISAL_BLOCK_FINISH;
    free(inflater);
    return status;
}
