/* How many threads the decoders' kernels have, which they and their launches must agree on. */
#pragma once

enum {
    LISTING_THREADS = 32, /* few, so that the threads' serial walks spread over the GPU */
    COPYING_THREADS = 512,
    ENTROPY_THREADS = 128, /* a warp for each stage of decoding sequences */
    /* 256 to 1024. A block of 1024 takes all registers, so it waits for an idle multiprocessor. */
    TILE_THREADS = 512,
    /* In one multiprocessor. */
    ENTROPY_BLOCKS = 6,
    TILE_BLOCKS = 1024 / TILE_THREADS,
};
