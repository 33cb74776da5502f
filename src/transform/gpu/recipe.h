/* Turning a chunk's stages, and the places of its elements, into work for the kernels. */
#pragma once

#include "transform/box.h"
#include "transform/cast.h"
#include "transform/chunk/coding.h"
#include "transform/gpu/work.h"

/* The kernels undo these stages, each optional, in this order: a CRC, a compressor, a shuffle, a
 * byte swap, and the storing of floats as integers. */
struct gpu_recipe {
    const struct stage *checksum; /* or NULL */
    struct gpu_chunk chunk;       /* without its addresses and stored length */
    struct gpu_conversion conversion;
    size_t plain_item_bytes;
};

/* False if a stage has no kernel. */
bool gpu_recipe_find(const struct coding *coding, struct gpu_recipe *recipe);

/* Appends a chunk, and its sum if it has one. The length must leave a byte beside the checksum. */
void gpu_recipe_add_chunk(const struct gpu_recipe *recipe, const unsigned char *stored,
                          size_t stored_bytes, unsigned char *decoded, struct gpu_work *work);

void gpu_conversion_add_cast(struct gpu_conversion *conversion, struct cast cast);

/* Describes the move of a box that starts at byte `from` of the plain chunk, but for its `chunk`
 * and `to`. False if it has too many axes. */
bool gpu_recipe_move(const struct gpu_recipe *recipe, const struct box *box, uint64_t from,
                     struct cast cast, struct gpu_move *move);

/* A layout of one element, to add axes to. */
#define GPU_ONE_ELEMENT ((struct gpu_layout){.rank = 1, .shape = {1}})

/* Adds the next faster axis, joined to the one before if it can be. False if there is no room. */
bool gpu_layout_add_axis(struct gpu_layout *layout, uint64_t length, int64_t stride);
