/* How sums and moves are spread over a launch. Each has the same number of blocks, its slices, and
 * block `n` works on entry `n % count` of the list. Slices that a small one does not need end at
 * once. */
#pragma once

enum {
    SLICE_THREADS = 256,
    ROW_BYTES = SLICE_THREADS * 16, /* what a block reads at a time */
    LEAST_SUM_ROWS = 16,            /* in a slice, which must be worth its tables */
};
