#include "gds/cufile_counters.h"

#include "gds/cufile_library.h"

#include <string.h>

enum { PER_GPU_LEVEL = 3, ROOM_FOR_LATER_VERSIONS = 65536 };

void cufile_counters_enable(void) {
    if (cufile.set_stats_level)
        cufile.set_stats_level(PER_GPU_LEVEL);
}

void cufile_counters_start(void) {
    if (cufile.start_stats)
        cufile.start_stats();
}

/* A later version may have moved the counters again, so they are believed only if they add up. */
bool cufile_counters_read(struct cufile_counts *counts) {
    _Alignas(uint64_t) unsigned char statistics[ROOM_FOR_LATER_VERSIONS] = {0};
    *counts = (struct cufile_counts){0};
    if (!cufile.stats || cufile.stats(statistics).code)
        return false;
    const unsigned char *at = statistics + (cufile_version() < 1190 ? CUFILE_GPU_COUNT_OFFSET_1_15
                                                                    : CUFILE_GPU_COUNT_OFFSET_1_19);
    uint32_t gpu_count;
    memcpy(&gpu_count, at, sizeof gpu_count);
    uint64_t total = 0;
    for (size_t index = 0; gpu_count <= CUFILE_COUNTED_GPUS && index < gpu_count; index++) {
        struct cufile_gpu_counters gpu;
        memcpy(&gpu, at + sizeof(uint64_t) + index * sizeof gpu, sizeof gpu);
        counts->nvfs += gpu.nvfs_reads + gpu.nvfs_writes;
        counts->p2p += gpu.p2p_reads + gpu.p2p_writes;
        counts->posix += gpu.posix_reads + gpu.posix_writes;
        total += gpu.reads + gpu.writes;
    }
    return total && total == counts->nvfs + counts->p2p + counts->posix;
}
