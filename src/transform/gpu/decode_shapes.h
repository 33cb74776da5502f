/* How many threads the decoders' kernels have, which they and their launches must agree on. */
#pragma once

enum {
    LISTING_THREADS = 32, /* few, so that the threads' serial walks spread over the GPU */
    COPYING_THREADS = 512,
    ENTROPY_THREADS = 128, /* a warp for each stage of decoding sequences */
    TILE_THREADS = 1024,   /* 256 or more */
};
