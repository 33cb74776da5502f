/* The compression of the arrays that we create: a frame of c-blosc 1, with its byte shuffle and
 * zstd. We build the frame ourselves, so that a GPU finds many small pieces of work in it. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

/* A plane holds the same byte of each element of a blosc block. Higher levels gain next to
 * nothing. */
enum { PACKING_LEVEL = 1, PACKING_PLANE_BYTES = 128 << 10 };

/* The room that packing_compress needs. The frame itself is at most 16 bytes longer than the data.
 */
size_t packing_room(size_t nbytes);

/* `nbytes` is a multiple of `item_bytes`, and not 0. Returns the bytes used, or 0 for want of
 * memory. Check zstd_codec's presence first. */
size_t packing_compress(void *to, const void *from, size_t nbytes, size_t item_bytes);

/* Decodes a frame of that kind faster than c-blosc, which makes a new zstd context for each plane.
 * The header must have been checked against both buffers. False for any other frame, damaged ones
 * included, and `to` then holds anything. */
bool packing_try_decompress(void *to, const void *frame);

/* Copies every `width`th byte, `count` times. */
void packing_take_plane(unsigned char *to, const unsigned char *from, size_t count, size_t width);

enum zstd_style {
    ZSTD_WITH_MATCHES,
    ZSTD_LITERALS_ONLY, /* in small blocks, each of which can be decoded apart from the others */
};

/* Room for any frame of that many bytes. */
static inline size_t zstd_room(size_t nbytes) {
    return nbytes + nbytes / 128 + 512;
}

/* Writes one zstd frame into zstd_room(nbytes). Returns its length, or 0 for want of memory. */
size_t zstd_compress(void *to, const void *from, size_t nbytes, enum zstd_style style);
