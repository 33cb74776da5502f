/* Literals and sequences are independent, so they share a launch. Sequences take longer, and start
 * first. */
#include "transform/gpu/kernels/literals.h"
#include "transform/gpu/kernels/sequences.h"

/* At 37 KiB or less, six thread blocks fit into one multiprocessor of an H100. */
struct entropy_memory {
    union {
        struct literals_memory literals;
        struct sequences_memory sequences;
    };
    uint32_t job;
};

KERNEL(ENTROPY_THREADS, ENTROPY_BLOCKS) decode_entropy(struct gpu_work work) {
    SHARED struct entropy_memory memory;
    uint32_t count = *counter_of(&work, LISTED_BLOCKS);
    uint32_t sequence_jobs =
        *counter_of(&work, HAS_SEQUENCES) * ((count + SEQUENCE_BLOCKS - 1) / SEQUENCE_BLOCKS);
    uint32_t jobs = sequence_jobs + *counter_of(&work, HAS_HUFFMAN) *
                                        ((count + LITERAL_BLOCKS - 1) / LITERAL_BLOCKS);
    if (BLOCK_INDEX >= jobs)
        return;
    struct coded_block *blocks = listed_blocks(&work);
    for (;;) {
        EACH_THREAD(thread) {
            if (!thread)
                memory.job = atomic_add(counter_of(&work, NEXT_ENTROPY_JOB), 1);
        }
        BARRIER();
        uint32_t job = memory.job;
        if (job >= jobs)
            return;
        /* Warps of the same number share a scheduler, so the busiest one is drawn by lot. */
        uint32_t first_warp = job * 0x9e3779b9u >> 30;
        if (job < sequence_jobs) {
            uint32_t first = job * SEQUENCE_BLOCKS;
            decode_sequences(&work, blocks + first, lesser_of(count - first, SEQUENCE_BLOCKS),
                             first_warp, &memory.sequences);
        } else {
            uint32_t first = (job - sequence_jobs) * LITERAL_BLOCKS;
            decode_literals(&work, blocks + first, lesser_of(count - first, LITERAL_BLOCKS),
                            first_warp, &memory.literals);
        }
        BARRIER();
    }
}
