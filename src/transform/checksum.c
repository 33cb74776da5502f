/* A CRC is linear: the whole is the sum of each part's CRC times x to the bits after that part.
 * Polynomials are reflected, so the top bit is the constant term. ISA-L has no call for this. */
#include "transform/checksum.h"

#define CRC32_POLYNOMIAL 0xedb88320U
#define X_TO_THE_EIGHTH 0x00800000U

static uint32_t times(uint32_t left, uint32_t right) {
    uint32_t product = 0;
    for (; left; left <<= 1) {
        product ^= left >> 31 ? right : 0;
        right = right >> 1 ^ (right & 1 ? CRC32_POLYNOMIAL : 0);
    }
    return product;
}

uint32_t checksum_term(uint32_t part_crc, uint64_t bytes_after) {
    uint32_t term = part_crc;
    for (uint32_t power = X_TO_THE_EIGHTH; bytes_after; bytes_after >>= 1) {
        if (bytes_after & 1)
            term = times(power, term);
        power = times(power, power);
    }
    return term;
}

void checksum_add(struct checksum *checksum, uint32_t part_crc, uint64_t bytes_after) {
    atomic_fetch_xor(&checksum->value, checksum_term(part_crc, bytes_after));
}
