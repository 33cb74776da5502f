/* CRC-32, CRC-32C and deflate. */
#pragma once

#include <sys/uio.h>
#include <tensorduct.h>

/* Fails in a build without ISA-L, saying that `purpose` needs it. Ask before using the rest. */
duct_status isal_check(const char *purpose, duct_error *error);

uint32_t crc32_of(const void *data, size_t length);
uint32_t crc32c_of(const void *data, size_t length);
uint32_t crc32c_of_pieces(const struct iovec *pieces, size_t count);

/* Fills `data` with the next `length` stored bytes. */
typedef duct_status inflate_reader(void *context, void *data, size_t length, duct_error *error);

struct inflation {
    inflate_reader *read;
    void *context;
    uint64_t stored_bytes;
    void *data;
    uint64_t nbytes;
    bool wants_only_start;
    bool is_filled, has_ended; /* `data`; the stream, with no more to give */
};

/* A damaged stream is no failure: it leaves the last two false. Heeds thread_should_stop. */
duct_status inflate_into(struct inflation *inflation, duct_error *error);
