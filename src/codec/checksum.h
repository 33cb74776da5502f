/* The CRC-32 of a range whose parts come in any order, on any thread. A zeroed one is empty. */
#pragma once

#include <stdatomic.h>
#include <stddef.h>
#include <stdint.h>

struct checksum {
    atomic_uint_least32_t value; /* right once each byte has been added, once */
};

void checksum_add(struct checksum *checksum, const void *part, size_t length, uint64_t bytes_after);
