#include "transform/gpu/recipe.h"

/* The stages that are left, of which the last is undone first. */
struct stages_left {
    const struct stage *first;
    size_t count;
};

static const struct stage *take(struct stages_left *left, const struct codec *codec) {
    bool is_next = left->count && left->first[left->count - 1].codec == codec;
    return is_next && !codec->missing_package ? &left->first[--left->count] : NULL;
}

static const struct stage *take_either(struct stages_left *left, const struct codec *first,
                                       const struct codec *second) {
    const struct stage *stage = take(left, first);
    return stage ? stage : take(left, second);
}

/* Only integers that a float64 holds exactly, so that there is one rounding, as on the host. */
static bool convert_integers(const struct stage *stage, struct gpu_conversion *conversion) {
    static const duct_dtype integers[][3] = {
        [NUMBER_SIGNED] = {DUCT_INT8, DUCT_INT16, DUCT_INT32},
        [NUMBER_UNSIGNED] = {DUCT_UINT8, DUCT_UINT16, DUCT_UINT32}};
    struct number_type stored = stage->stored_type, plain = stage->plain_type;
    if (stored.kind > NUMBER_UNSIGNED || stored.width > sizeof(int32_t) ||
        plain.kind != NUMBER_FLOAT || plain.width < sizeof(float) ||
        plain.width != conversion->item_bytes)
        return false;
    *conversion = (struct gpu_conversion){
        .item_bytes = (uint32_t)stored.width,
        .integer_dtype = integers[stored.kind][stored.width / 2],
        .is_scaled = stage->codec == &scale_offset_codec,
        .scale = stage->scale,
        .offset = stage->offset,
        .float_dtype = plain.width == sizeof(float) ? DUCT_FLOAT32 : DUCT_FLOAT64};
    return true;
}

bool gpu_recipe_find(const struct coding *coding, struct gpu_recipe *recipe) {
    struct stages_left left = {coding->stages, coding->stage_count};
    *recipe = (struct gpu_recipe){.checksum = take_either(&left, &crc32c_codec, &crc32_codec),
                                  .conversion.item_bytes = (uint32_t)coding->item_bytes,
                                  .plain_item_bytes = coding->item_bytes};
    struct gpu_chunk *chunk = &recipe->chunk;
    chunk->codec = take(&left, &blosc_codec)  ? GPU_BLOSC
                   : take(&left, &zstd_codec) ? GPU_ZSTD
                   : take(&left, &lz4_codec)  ? GPU_LZ4
                                              : GPU_RAW;
    const struct stage *shuffle = chunk->codec == GPU_BLOSC ? NULL : take(&left, &shuffle_codec);
    const struct stage *swap = take(&left, &swap_codec);
    const struct stage *integers = take_either(&left, &scale_offset_codec, &astype_codec);
    if (left.count || (integers && !convert_integers(integers, &recipe->conversion)))
        return false;
    uint64_t nbytes = coding->nbytes / coding->item_bytes * recipe->conversion.item_bytes;
    chunk->decoded_bytes = (uint32_t)nbytes;
    if (shuffle)
        chunk->shuffle =
            (struct gpu_shuffle){GPU_BYTE_SHUFFLE, (uint32_t)shuffle->width, chunk->decoded_bytes};
    recipe->conversion.swap_bytes = swap ? (uint32_t)swap->width : 0;
    return nbytes < GPU_MOST_CHUNK_BYTES && (!shuffle || shuffle->width <= MOST_ELEMENT_BYTES) &&
           (!swap || recipe->conversion.item_bytes % swap->width == 0);
}

void gpu_recipe_add_chunk(const struct gpu_recipe *recipe, const unsigned char *stored,
                          size_t stored_bytes, unsigned char *decoded, struct gpu_work *work) {
    const struct stage *checksum = recipe->checksum;
    struct gpu_chunk chunk = recipe->chunk;
    chunk.stored = stored + (checksum && checksum->is_at_start ? CHECKSUM_BYTES : 0);
    chunk.stored_bytes = (uint32_t)stored_bytes - (checksum ? CHECKSUM_BYTES : 0);
    chunk.decoded = chunk.codec == GPU_RAW ? (unsigned char *)chunk.stored : decoded;
    if (checksum)
        work->sums[work->sum_count++] = (struct gpu_sum){
            .data = chunk.stored,
            .length = chunk.stored_bytes,
            .kind = checksum->codec == &crc32_codec ? GPU_CRC32 : GPU_CRC32C,
            .chunk = work->chunk_count,
            .stated = checksum->is_at_start ? stored : stored + chunk.stored_bytes};
    work->chunks[work->chunk_count++] = chunk;
}

bool gpu_layout_add_axis(struct gpu_layout *layout, uint64_t length, int64_t stride) {
    if (length == 1)
        return true;
    uint32_t axis = layout->rank - 1;
    if (layout->shape[axis] == 1 || (uint64_t)layout->strides[axis] == length * (uint64_t)stride)
        length *= layout->shape[axis];
    else if (++axis == GPU_RANK)
        return false;
    layout->shape[axis] = length;
    layout->strides[axis] = stride;
    layout->rank = axis + 1;
    return true;
}

void gpu_conversion_add_cast(struct gpu_conversion *conversion, struct cast cast) {
    if (!cast.to)
        return;
    conversion->float_dtype = cast.from;
    conversion->cast_dtype = cast.to;
    cast_find_mask_scale(cast, &conversion->mask_scale);
}

bool gpu_recipe_move(const struct gpu_recipe *recipe, const struct box *box, uint64_t from,
                     struct cast cast, struct gpu_move *move) {
    int64_t plain = (int64_t)recipe->plain_item_bytes, stored = recipe->conversion.item_bytes;
    *move = (struct gpu_move){.count = 1,
                              .from = from / (uint64_t)plain * (uint64_t)stored,
                              .from_layout = GPU_ONE_ELEMENT,
                              .to_layout = GPU_ONE_ELEMENT,
                              .conversion = recipe->conversion};
    gpu_conversion_add_cast(&move->conversion, cast);
    for (uint32_t axis = 0; axis < box->rank; axis++) {
        move->count *= (uint32_t)box->shape[axis];
        if (!gpu_layout_add_axis(&move->from_layout, box->shape[axis],
                                 box->from_strides[axis] / plain * stored) ||
            !gpu_layout_add_axis(&move->to_layout, box->shape[axis], box->to_strides[axis]))
            return false;
    }
    return true;
}
