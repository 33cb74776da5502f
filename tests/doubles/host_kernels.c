#include "host_kernels.h"

#include "transform/gpu/kernels/threads.h"

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

_Thread_local struct host_block host_block;

void host_launch(const struct gpu_launch *launch, const struct gpu_work *work, uint32_t seed) {
    void *address = dlsym(RTLD_DEFAULT, launch->kernel);
    uint32_t blocks = launch->blocks, threads = launch->threads;
    if (!address || !blocks || blocks > INT32_MAX || !threads || threads > 1024 ||
        (threads & (threads - 1))) {
        fprintf(stderr, "cannot launch %s on %u blocks of %u\n", launch->kernel, blocks, threads);
        abort();
    }
    void (*kernel)(struct gpu_work);
    memcpy(&kernel, &address, sizeof kernel);
    uint32_t noise = (uint32_t)(seed * UINT64_C(0x9e3779b97f4a7c15) >> 32);
    for (uint32_t turn = 0; turn < blocks; turn++) {
        uint32_t index = (noise % blocks + turn) % blocks;
        host_block = (struct host_block){.index = seed % 2 ? blocks - 1 - index : index,
                                         .count = blocks,
                                         .threads = threads,
                                         .order = (noise >> 16) % threads};
        kernel(*work);
    }
}
