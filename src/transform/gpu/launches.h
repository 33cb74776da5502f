/* Which kernels some work needs. These functions take lists that are in host memory. */
#pragma once

#include "transform/gpu/work.h"

#include <stdbool.h>
#include <stddef.h>

struct gpu_launch {
    const char *kernel;
    uint32_t blocks, threads;
};

enum { MOST_LAUNCHES = 12 };

/* Each appends its launches, and returns their number. `processors` counts the GPU's
 * multiprocessors. */
size_t gpu_sum_launches(const struct gpu_work *work, uint32_t processors, struct gpu_launch *to);
size_t gpu_decode_launches(const struct gpu_work *work, uint32_t processors, struct gpu_launch *to);
size_t gpu_move_launches(const struct gpu_work *work, uint32_t processors, struct gpu_launch *to);

/* Enough heap for whatever a usual encoder has made of the chunk. A heap is shared by its chunks,
 * and most need far less. */
uint64_t gpu_heap_bound(const struct gpu_chunk *chunk);

/* A multiple of 256. */
static inline size_t gpu_work_list_bytes(size_t sum_count, size_t chunk_count, size_t move_count) {
    size_t nbytes = sizeof(struct gpu_progress) + sum_count * sizeof(struct gpu_sum) +
                    chunk_count * sizeof(struct gpu_chunk) + move_count * sizeof(struct gpu_move);
    return (nbytes + 255) / 256 * 256;
}
