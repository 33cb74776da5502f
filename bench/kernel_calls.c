/* Lets cases/decoders.py run the decoders' kernels on chunks that are already in GPU memory. Each
 * function returns NULL, or what went wrong. A process has one batch, which it never frees. */
#include "memory/cuda/scratch.h"
#include "memory/locate.h"

#include <stdlib.h>
#include <string.h>

static struct gpu_scratch *scratch;
static struct gpu_work work;
static duct_error error;

/* The lists are in host memory. Each chunk decodes to `decoded_bytes`, one after another. */
const char *prepare_batch(const char *codec, uint32_t count, const unsigned char *const *stored,
                          const uint64_t *stored_bytes, unsigned char *decoded,
                          uint32_t decoded_bytes) {
    work = (struct gpu_work){.chunks = calloc(count, sizeof *work.chunks),
                             .chunk_count = count,
                             .heap_bytes = gpu_work_list_bytes(0, count, 0)};
    if (!work.chunks)
        return "out of host memory";
    for (size_t index = 0; index < count; index++) {
        struct gpu_chunk *chunk = &work.chunks[index];
        chunk->stored = stored[index];
        chunk->decoded = decoded + index * decoded_bytes;
        chunk->stored_bytes = (uint32_t)stored_bytes[index];
        chunk->decoded_bytes = decoded_bytes;
        chunk->codec = strcmp(codec, "lz4") == 0 ? GPU_LZ4 : GPU_ZSTD;
        work.heap_bytes += gpu_heap_bound(chunk);
    }
    struct location location;
    struct channel *channel = NULL;
    if (memory_locate(DUCT_MEMORY_CUDA, decoded, NULL, &location, &error) ||
        location.place.memory->open(&location.place, true, &channel, &error) ||
        gpu_scratch_create(channel, work.heap_bytes, &scratch, &error))
        return error.message;
    work.heap = gpu_scratch_data(scratch);
    return NULL;
}

/* Returns once the kernels have ended. */
const char *decode_batch(void) {
    if (gpu_scratch_run(scratch, &work, &error))
        return error.message;
    for (size_t index = 0; index < work.chunk_count; index++)
        if (work.chunks[index].verdict != GPU_DECODED)
            return work.chunks[index].verdict == GPU_NO_ROOM ? "the heap is too small"
                                                             : "the kernels refused a chunk";
    return NULL;
}
