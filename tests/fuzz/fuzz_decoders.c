/* The GPU's decoders, compiled for the host. An input is a byte that chooses the codec, the
 * alignment and the threads' order, the decoded size in three bytes, and the stored bytes. */
#include "exercise.h"

#include "base/arithmetic.h"
#include "base/bytes.h"
#include "c/support_decoders.h"
#include "doubles/host_kernels.h"

#include <string.h>

enum { HEADER_BYTES = 4, MOST_BYTES = 300 << 10 };

/* Exactly what the kernels may read. */
static unsigned char *grains_for(size_t nbytes) {
    unsigned char *data = aligned_alloc(GPU_GRAIN, round_up(nbytes, GPU_GRAIN));
    DEMAND(data);
    return memset(data, 0xa5, round_up(nbytes, GPU_GRAIN));
}

static void run_kernels(struct gpu_chunk *chunk, void *to, uint32_t seed) {
    struct gpu_move move = move_of_chunk(0, chunk->decoded_bytes, to);
    struct gpu_progress progress = {0};
    uint64_t heap_bytes = gpu_heap_bound(chunk);
    struct gpu_work work = {NULL,      chunk, &move, 0, 1, 1, &progress, grains_for(heap_bytes),
                            heap_bytes};
    struct gpu_launch launches[MOST_LAUNCHES];
    size_t count = gpu_decode_launches(&work, 1, launches);
    count += gpu_move_launches(&work, 1, launches + count);
    for (size_t index = 0; index < count; index++)
        host_launch(&launches[index], &work, seed);
    free(work.heap);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    size_t nbytes = size > HEADER_BYTES ? number_at(data + 1, 3) : 0;
    if (!nbytes || nbytes > MOST_BYTES || data[0] % 4 == GPU_RAW)
        return 0;
    size_t stored_bytes = size - HEADER_BYTES, misalignment = data[0] >> 4;
    unsigned char *stored = grains_for(misalignment + stored_bytes);
    unsigned char *found = malloc(nbytes), *expected = malloc(nbytes);
    memcpy(stored + misalignment, data + HEADER_BYTES, stored_bytes);
    struct gpu_chunk chunk = {stored + misalignment, grains_for(nbytes), (uint32_t)stored_bytes,
                              (uint32_t)nbytes, .codec = data[0] % 4};
    run_kernels(&chunk, found, data[0] >> 2);
    for (size_t index = nbytes; index % GPU_GRAIN; index++)
        DEMAND(chunk.decoded[index] == 0xa5);
    DEMAND(memcmp(chunk.stored, data + HEADER_BYTES, stored_bytes) == 0);
    if (chunk.verdict == GPU_DECODED) {
        DEMAND(host_decodes(chunk.codec, data + HEADER_BYTES, stored_bytes, expected, nbytes));
        DEMAND(memcmp(found, expected, nbytes) == 0);
    }
    free(stored);
    free(chunk.decoded);
    free(found);
    free(expected);
    return 0;
}
