#include "transform/gpu/kernels/copying.h"
#include "transform/gpu/kernels/decoding.h"

KERNEL(COPYING_THREADS) copy_blocks(struct gpu_work work) {
    uint32_t count = *counter_of(&work, LISTED_BLOCKS);
    for (uint32_t index = BLOCK_INDEX; index < count; index += BLOCK_COUNT) {
        const struct coded_block *block = listed_blocks(&work) + index;
        uint32_t kind = block->literals_kind, length = block->literal_count;
        if (kind != RAW_LITERALS && kind != RLE_LITERALS)
            continue;
        const unsigned char *from = block->stored + block->literals_at;
        EACH_THREAD(thread) {
            if (kind == RAW_LITERALS)
                copy_together(block->literals, from, length, thread, COPYING_THREADS);
            else
                fill_together(block->literals, *from, length, thread, COPYING_THREADS);
        }
    }
}
