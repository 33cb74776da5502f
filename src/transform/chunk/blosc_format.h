/* From c-blosc's description of its chunk format. */
#pragma once

enum {
    HEADER_BYTES = 16,
    FORMAT_VERSION = 2,
    ZSTD_FORMAT_VERSION = 1,
    FLAG_BYTE_SHUFFLE = 0x01,
    FLAG_COPIED = 0x02,
    FLAG_UNSPLIT = 0x10,
    FLAG_ZSTD = 4 << 5,
    LEAST_SPLIT_ITEMS = 128,
};
