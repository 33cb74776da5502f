/* The CRC-32 of a range whose parts come in any order, on any thread. A zeroed one is empty. */
#pragma once

#include <stdatomic.h>
#include <stddef.h>
#include <stdint.h>

struct checksum {
    atomic_uint_least32_t value; /* right once each byte has been added, once */
};

/* What a part adds to the CRC of the whole, by exclusive or. */
uint32_t checksum_term(uint32_t part_crc, uint64_t bytes_after);

void checksum_add(struct checksum *checksum, uint32_t part_crc, uint64_t bytes_after);
