#include "base/arithmetic.h"
#include "transform/gpu/decode_shapes.h"
#include "transform/gpu/launches.h"

/* Only the kernels learn how many streams and blocks there are, and each loops until all are done.
 * So a launch has a thread block for each `share` of bytes, but no more than can run at once. */
static uint32_t blocks_for(uint64_t nbytes, uint64_t share, uint32_t most) {
    return (uint32_t)smaller(divide_up(nbytes, share), most);
}

size_t gpu_decode_launches(const struct gpu_work *work, uint32_t processors,
                           struct gpu_launch *to) {
    uint64_t bytes_of[GPU_BLOSC + 1] = {0};
    for (const struct gpu_chunk *chunk = work->chunks; chunk < work->chunks + work->chunk_count;
         chunk++)
        bytes_of[chunk->codec] += larger(chunk->decoded_bytes, 32 * KIB);
    uint64_t zstd = bytes_of[GPU_ZSTD] + bytes_of[GPU_BLOSC];
    uint64_t lz4 = bytes_of[GPU_LZ4] + bytes_of[GPU_BLOSC];
    struct gpu_launch *next = to;
    if (zstd || lz4)
        *next++ = (struct gpu_launch){
            "list_streams", blocks_for(work->chunk_count, 1, 32 * processors), LISTING_THREADS};
    if (zstd) {
        uint32_t walkers = blocks_for(zstd, 256 * KIB, 32 * processors);
        *next++ = (struct gpu_launch){"count_blocks", walkers, LISTING_THREADS};
        *next++ = (struct gpu_launch){"list_blocks", walkers, LISTING_THREADS};
        *next++ = (struct gpu_launch){"copy_blocks", blocks_for(zstd, 32 * KIB, 4 * processors),
                                      COPYING_THREADS};
        *next++ = (struct gpu_launch){"decode_entropy",
                                      blocks_for(zstd, 16 * KIB, ENTROPY_BLOCKS * processors),
                                      ENTROPY_THREADS};
        *next++ = (struct gpu_launch){
            "execute_zstd", blocks_for(zstd, 32 * KIB, TILE_BLOCKS * processors), TILE_THREADS};
    }
    if (lz4)
        *next++ = (struct gpu_launch){
            "decode_lz4", blocks_for(lz4, 32 * KIB, TILE_BLOCKS * processors), TILE_THREADS};
    return (size_t)(next - to);
}

/* A zstd sequence takes 8 bytes of heap, and decodes to at least 3. The rest of the factor is for
 * the lists of streams and blocks. */
uint64_t gpu_heap_bound(const struct gpu_chunk *chunk) {
    if (chunk->codec == GPU_RAW)
        return 0;
    return chunk->codec == GPU_LZ4 ? 64 : round_up(3 * (uint64_t)chunk->decoded_bytes + KIB, 64);
}
