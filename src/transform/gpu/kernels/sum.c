/* A CRC is linear: it is the sum of each word times x to the bits from its start to the range's
 * end. Polynomials are reflected, so the top bit is the constant term.
 *
 * A range is cut into rows, which end at its last multiple of 16 bytes. A thread sums the same four
 * words of every row by Horner's rule, and the block then joins those columns. */
#include "transform/gpu/kernels/quads.h"
#include "transform/gpu/slices.h"
#include "transform/gpu/work.h"

#define CRC32_POLYNOMIAL 0xedb88320U
#define CRC32C_POLYNOMIAL 0x82f63b78U
#define X_TO_THE_EIGHTH 0x00800000U

enum { CRC_WORD_POWER = 2, CRC_ROW_POWER = 12, CRC_COLUMNS = SLICE_THREADS * QUAD_WORDS };

struct crc_block {
    uint32_t powers[32]; /* x to the bits in 1 << n bytes */
    /* Each value of a word's nth four bits, a row later. Tables of 16 have no bank conflicts. */
    uint32_t row_later[8][16];
    uint32_t columns[CRC_COLUMNS];
};

DEVICE uint32_t crc_times_x(uint32_t value, uint32_t polynomial) {
    return value >> 1 ^ (value & 1 ? polynomial : 0);
}

DEVICE uint32_t crc_times(uint32_t left, uint32_t right, uint32_t polynomial) {
    uint32_t product = 0;
    for (; left; left <<= 1) {
        product ^= left >> 31 ? right : 0;
        right = crc_times_x(right, polynomial);
    }
    return product;
}

/* What `value` becomes when that many zeros follow. */
DEVICE uint32_t crc_skip(const struct crc_block *block, uint32_t value, uint32_t nbytes,
                         uint32_t polynomial) {
    for (uint32_t bit = 0; nbytes; bit++, nbytes >>= 1)
        if (nbytes & 1)
            value = crc_times(value, block->powers[bit], polynomial);
    return value;
}

DEVICE uint32_t crc_add_bytes(uint32_t value, uint64_t address, uint32_t nbytes,
                              uint32_t polynomial) {
    ROLLED
    for (uint32_t bit = 0; bit < 8 * nbytes; bit++)
        value =
            crc_times_x(value ^ (bit % 8 ? 0 : AT_ADDRESS(uint8_t, address + bit / 8)), polynomial);
    return value;
}

DEVICE quad crc_add_row(const struct crc_block *block, quad sums, quad row) {
    UNROLLED
    for (uint32_t word = 0; word < QUAD_WORDS; word++) {
        UNROLLED
        for (uint32_t part = 0; part < 8; part++)
            row[word] ^= block->row_later[part][sums[word] >> 4 * part & 15];
    }
    return row;
}

/* The first row may start before `body`, and has zeros there. */
DEVICE quad crc_sum_column(const struct crc_block *block, uint64_t body, int64_t offset,
                           uint32_t rows) {
    quad sums = {0}, next = {0};
    if (offset >= 0)
        next = AT_ADDRESS(quad, body + (uint64_t)offset);
    ROLLED
    for (uint32_t row = 1; row <= rows; row++) {
        quad current = next;
        offset += ROW_BYTES;
        if (row < rows)
            next = AT_ADDRESS(quad, body + (uint64_t)offset);
        sums = crc_add_row(block, sums, current);
    }
    return sums;
}

/* NOLINTBEGIN(clang-analyzer-core.*): the analyser does not know that every thread runs */
DEVICE void crc_make_tables(struct crc_block *block, uint32_t length, uint32_t polynomial) {
    EACH_THREAD(thread) {
        uint32_t power = X_TO_THE_EIGHTH, left = thread ? 0 : length | ROW_BYTES;
        for (uint32_t bit = 0; left; bit++, left >>= 1) {
            block->powers[bit] = power;
            power = crc_times(power, power, polynomial);
        }
    }
    BARRIER();
    EACH_THREAD(thread) {
        if (thread < 8 * 16)
            block->row_later[thread / 16][thread % 16] =
                crc_times(thread % 16 << thread / 16 * 4, block->powers[CRC_ROW_POWER], polynomial);
    }
    BARRIER();
}

/* Folds the first half onto the second, until the last column holds them all. */
DEVICE void crc_join_columns(struct crc_block *block, uint32_t polynomial) {
    ROLLED
    for (uint32_t power = CRC_ROW_POWER; power-- > CRC_WORD_POWER;) {
        uint32_t half = 1U << (power - CRC_WORD_POWER);
        EACH_THREAD(thread) {
            ROLLED
            for (uint32_t column = CRC_COLUMNS - half + thread; column < CRC_COLUMNS;
                 column += SLICE_THREADS)
                block->columns[column] ^=
                    crc_times(block->columns[column - half], block->powers[power], polynomial);
        }
        BARRIER();
    }
}

KERNEL(SLICE_THREADS) sum_ranges(struct gpu_work work) {
    SHARED struct crc_block block;
    struct gpu_sum *sum = &work.sums[BLOCK_INDEX % work.sum_count];
    uint64_t data = (uintptr_t)sum->data;
    uint32_t length = sum->length, head = (uint32_t)-data % QUAD_BYTES;
    head = head < length ? head : length;
    uint32_t tail = (length - head) % QUAD_BYTES, body = length - head - tail;
    uint32_t polynomial = sum->kind == GPU_CRC32C ? CRC32C_POLYNOMIAL : CRC32_POLYNOMIAL;

    /* Slices are counted from the end. */
    uint32_t all_rows = body / ROW_BYTES + (body % ROW_BYTES != 0);
    uint32_t slice = BLOCK_INDEX / work.sum_count, slices = BLOCK_COUNT / work.sum_count;
    uint32_t rows = (all_rows + slices - 1) / slices;
    rows = rows > LEAST_SUM_ROWS ? rows : (uint32_t)LEAST_SUM_ROWS;
    uint32_t rows_after = slice * rows;
    if (slice && rows_after >= all_rows)
        return;
    rows = rows < all_rows - rows_after ? rows : all_rows - rows_after;
    int64_t start = body - (int64_t)(rows_after + rows) * ROW_BYTES;

    crc_make_tables(&block, length, polynomial);
    EACH_THREAD(thread) {
        quad sums = {0};
        if (rows)
            sums = crc_sum_column(&block, data + head, start + (int64_t)thread * QUAD_BYTES, rows);
        UNROLLED
        for (uint32_t word = 0; word < QUAD_WORDS; word++)
            block.columns[thread * QUAD_WORDS + word] = sums[word];
    }
    BARRIER();
    crc_join_columns(&block, polynomial);
    EACH_THREAD(thread) {
        if (thread == 0)
            atomic_xor(&sum->value, crc_skip(&block, block.columns[CRC_COLUMNS - 1],
                                             4 + rows_after * ROW_BYTES + tail, polynomial));
        /* The two ends, and the inversions that a CRC starts and ends with. */
        if (thread == SLICE_THREADS - 1 && !slice) {
            uint32_t value =
                crc_skip(&block, crc_add_bytes(~0U, data, head, polynomial), body, polynomial);
            atomic_xor(&sum->value, ~crc_add_bytes(value, data + head + body, tail, polynomial));
        }
    }
}
/* NOLINTEND(clang-analyzer-core.*) */

KERNEL(SLICE_THREADS) compare_sums(struct gpu_work work) {
    EACH_THREAD(thread) {
        uint32_t index = BLOCK_INDEX * SLICE_THREADS + thread, stated = 0;
        if (index >= work.sum_count || !work.sums[index].stated)
            continue;
        const struct gpu_sum *sum = &work.sums[index];
        for (uint32_t byte = 0; byte < 4; byte++)
            stated |= (uint32_t)sum->stated[byte] << 8 * byte;
        if (stated != sum->value)
            atomic_max(&work.chunks[sum->chunk].verdict, GPU_REFUSED);
    }
}
