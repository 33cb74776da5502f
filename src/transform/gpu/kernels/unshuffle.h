/* Reads bytes as c-blosc would give them after undoing its shuffle.
 *
 * A shuffled block holds one plane for each byte of its items, and then any bytes left over. A bit
 * shuffle cuts each plane into eight rows, one for each bit. It leaves a block alone unless the
 * items come in eights. */
#pragma once

#include "transform/gpu/kernels/quads.h"
#include "transform/gpu/work.h"

/* Without a shuffle, `address` may be 0 and offsets be addresses. */
struct shuffled_bytes {
    uint64_t address;
    uint32_t nbytes;
    struct gpu_shuffle shuffle;
};

struct shuffled_block {
    uint64_t address;
    uint32_t within, items; /* the offset in the block; how many items were shuffled */
};

DEVICE struct shuffled_block shuffled_block_at(const struct shuffled_bytes *source,
                                               uint32_t offset) {
    uint32_t most = source->shuffle.block_bytes, within = offset % most;
    uint32_t start = offset - within, left = source->nbytes - start;
    uint32_t items = (left < most ? left : most) / source->shuffle.width;
    struct shuffled_block block = {source->address + start, within,
                                   source->shuffle.kind == GPU_BIT_SHUFFLE && items % 8 ? 0
                                                                                        : items};
    return block;
}

/* Swaps the bits under `mask` with those `distance` above them. */
DEVICE uint64_t exchange_bits(uint64_t bits, uint64_t mask, uint32_t distance) {
    uint64_t differences = (bits ^ bits >> distance) & mask;
    return bits ^ differences ^ differences << distance;
}

/* Eight bytes of a plane, from one byte of each of its rows. */
DEVICE uint64_t unshuffle_bits(uint64_t address, uint32_t row_bytes) {
    uint32_t halves[2] = {0, 0};
    UNROLLED
    for (uint32_t row = 0; row < 8; row++)
        halves[row / 4] |= (uint32_t)AT_ADDRESS(uint8_t, address + (uint64_t)row * row_bytes)
                           << row % 4 * 8;
    uint64_t bits = exchange_bits(halves[0] | (uint64_t)halves[1] << 32, 0x00aa00aa00aa00aa, 7);
    return exchange_bits(exchange_bits(bits, 0x0000cccc0000cccc, 14), 0xf0f0f0f0, 28);
}

DEVICE uint8_t unshuffle_byte(const struct shuffled_bytes *source, uint64_t offset) {
    if (source->shuffle.kind == GPU_UNSHUFFLED)
        return AT_ADDRESS(uint8_t, source->address + offset);
    struct shuffled_block block = shuffled_block_at(source, (uint32_t)offset);
    uint32_t item = block.within / source->shuffle.width;
    uint64_t plane = block.address + (uint64_t)(block.within % source->shuffle.width) * block.items;
    if (item >= block.items)
        return AT_ADDRESS(uint8_t, source->address + offset);
    if (source->shuffle.kind == GPU_BYTE_SHUFFLE)
        return AT_ADDRESS(uint8_t, plane + item);
    return (uint8_t)(unshuffle_bits(plane + item / 8, block.items / 8) >> item % 8 * 8);
}

/* The next two give `16 >> power` bytes from each of `1 << power` planes, plane after plane. */

DEVICE quad load_byte_planes(uint64_t address, uint32_t plane_bytes, uint32_t power) {
    quad bytes = {0};
    uint32_t shift = 4 - power, mask = (1U << shift) - 1;
#define PLANE_ADDRESS(byte) (address + (((byte) >> shift) * plane_bytes + ((byte) & mask)))
    if (power <= 2 && (address | plane_bytes) % 4 == 0) {
        UNROLLED
        for (uint32_t word = 0; word < QUAD_WORDS; word++)
            bytes[word] = AT_ADDRESS(uint32_t, PLANE_ADDRESS(4 * word));
        return bytes;
    }
    UNROLLED
    for (uint32_t byte = 0; byte < QUAD_BYTES; byte++)
        bytes[byte / 4] |= (uint32_t)AT_ADDRESS(uint8_t, PLANE_ADDRESS(byte)) << byte % 4 * 8;
    return bytes;
}

/* `item` is a multiple of that number of bytes. */
DEVICE quad load_bit_planes(struct shuffled_block block, uint32_t item, uint32_t power) {
    uint32_t planes = power ? 1U << (power - 1) : 1, bits = 64 / planes; /* for each half */
    uint32_t to_second_half = power ? planes * block.items : 1, skipped = item % 8 * 8;
    uint64_t low = 0, high = 0, mask = UINT64_MAX >> (64 - bits);
    uint64_t address = block.address + item / 8;
    ROLLED
    for (uint32_t filled = 0; filled < 64; filled += bits, address += block.items) {
        low |= (unshuffle_bits(address, block.items / 8) >> skipped & mask) << filled;
        high |= (unshuffle_bits(address + to_second_half, block.items / 8) >> skipped & mask)
                << filled;
    }
    return quad_of(low, high);
}

/* Takes bytes from the two halves in turn. */
DEVICE quad interleave_halves(quad bytes) {
    quad mixed = {0};
    UNROLLED
    for (uint32_t word = 0; word < QUAD_WORDS; word++) {
        uint32_t low = bytes[word / 2] >> word % 2 * 16,
                 high = bytes[2 + word / 2] >> word % 2 * 16;
        mixed[word] =
            (low & 0xff) | (high & 0xff) << 8 | (low & 0xff00) << 8 | (high & 0xff00) << 16;
    }
    return mixed;
}

/* False if the bytes must be read one by one. */
DEVICE bool unshuffle_quad(const struct shuffled_bytes *source, uint64_t offset, quad *bytes) {
    uint32_t kind = source->shuffle.kind, width = source->shuffle.width, power = 0;
    uint64_t address = source->address + offset;
    struct shuffled_block block = {0, 0, 0};
    if (kind == GPU_UNSHUFFLED && address % QUAD_BYTES == 0) {
        *bytes = AT_ADDRESS(quad, address);
        return true;
    }
    if (kind != GPU_UNSHUFFLED) {
        block = shuffled_block_at(source, (uint32_t)offset);
        uint32_t step = kind == GPU_BIT_SHUFFLE ? (uint32_t)QUAD_BYTES : width;
        if (width > QUAD_BYTES || width & (width - 1) || block.within & (step - 1) ||
            block.within + QUAD_BYTES > block.items * width)
            return false;
        power = (uint32_t)__builtin_ctz(width);
        address = block.address + (block.within >> power);
    }
    *bytes = kind == GPU_BIT_SHUFFLE ? load_bit_planes(block, block.within >> power, power)
                                     : load_byte_planes(address, block.items, power);
    ROLLED
    for (; power; power--)
        *bytes = interleave_halves(*bytes);
    return true;
}
