#include "transform/chunk/checked.h"

#include "base/arithmetic.h"
#include "base/bytes.h"

#include <string.h>

codec_problem checked_strip(const struct stage *stage, struct decoding *decoding,
                            checksum_function *sum) {
    if (decoding->input_bytes < CHECKSUM_BYTES)
        return "checksum is missing";
    size_t length = decoding->output_bytes = decoding->input_bytes - CHECKSUM_BYTES;
    const unsigned char *data = decoding->input + (stage->is_at_start ? CHECKSUM_BYTES : 0);
    uint64_t stated =
        number_at(stage->is_at_start ? decoding->input : data + length, CHECKSUM_BYTES);
    decoding->output = (unsigned char *)data;
    return sum(data, length) == stated ? NULL : "checksum does not match";
}

bool checked_add_sum(const struct stage *stage, struct decoding *work, checksum_function *sum) {
    uint32_t found = sum(work->input, work->input_bytes);
    if (work->output != work->input)
        memcpy(work->output + (stage->is_at_start ? CHECKSUM_BYTES : 0), work->input,
               work->input_bytes);
    memcpy(work->output + (stage->is_at_start ? 0 : work->input_bytes), &found, CHECKSUM_BYTES);
    work->output_bytes = work->input_bytes + CHECKSUM_BYTES;
    return true;
}

/* In one's complement, as HDF5 has it: only a sum of zeros is 0. */
static uint64_t fold(uint64_t sum) {
    return sum ? (sum - 1) % UINT16_MAX + 1 : 0;
}

/* Each lane sums its own words, so that the compiler can use vectors. A block's sums fit 32 bits.
 */
enum { LANES = 8, ROWS = 256, BLOCK_BYTES = 2 * LANES * ROWS };

static void add_block(const unsigned char *bytes, uint64_t *low, uint64_t *high) {
    uint32_t sums[LANES] = {0}, totals[LANES] = {0};
    for (size_t row = 0; row < ROWS; row++, bytes += sizeof(uint16_t) * LANES) {
        uint16_t words[LANES];
        memcpy(words, bytes, sizeof words);
        for (size_t lane = 0; lane < LANES; lane++)
            totals[lane] += sums[lane] += (uint16_t)(words[lane] << 8 | words[lane] >> 8);
    }
    *high += *low * LANES * ROWS;
    for (uint64_t lane = 0; lane < LANES; lane++) {
        *high += (uint64_t)totals[lane] * LANES - lane * sums[lane];
        *low += sums[lane];
    }
}

/* Over big-endian words. An odd last byte is a word's high half. */
static uint32_t fletcher32_of(const void *data, size_t length) {
    const unsigned char *bytes = data;
    uint64_t low = 0, high = 0;
    size_t at = 0;
    for (; length - at >= BLOCK_BYTES; at += BLOCK_BYTES, low = fold(low), high = fold(high))
        add_block(bytes + at, &low, &high);
    for (; at < length; at += 2) {
        low += (uint64_t)bytes[at] << 8 | (at + 1 < length ? bytes[at + 1] : 0);
        high += low;
    }
    return (uint32_t)(fold(high) << 16 | fold(low));
}

static codec_problem check_fletcher32(const struct stage *stage, struct decoding *decoding) {
    return checked_strip(stage, decoding, fletcher32_of);
}

static bool add_fletcher32(const struct stage *stage, struct decoding *work) {
    return checked_add_sum(stage, work, fletcher32_of);
}

const struct codec fletcher32_codec = {.name = "fletcher32",
                                       .decode = check_fletcher32,
                                       .encode = add_fletcher32,
                                       .only_checks = true};
