/* The sum and move kernels against the host's functions, on a real GPU or the double. */
#include "memory/cuda/copy_stream.h"
#include "memory/cuda/place.h"
#include "memory/cuda/scratch.h"
#include "support_gpu.h"
#include "transform/cast.h"
#include "transform/chunk/coding.h"
#include "transform/isal.h"

#include <blosc.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define ARENA_BYTES (8 * MIB)
#define HEAP_BYTES MIB
enum { MOST_ENTRIES = 2000, GUARD_BYTES = 32 };

static const duct_dtype floats[] = {DUCT_FLOAT16, DUCT_BFLOAT16, DUCT_FLOAT32, DUCT_FLOAT64};

static struct channel *channel;
static struct gpu_scratch *scratch;

/* The scratch memory before and after a run. All of it is compared, so gaps serve as guards. */
static unsigned char *before, *after;
static size_t used;
static struct gpu_sum sums[MOST_ENTRIES];
static struct gpu_chunk chunks[MOST_ENTRIES];
static struct gpu_move moves[MOST_ENTRIES];
static struct gpu_work work;

static int set_up(void **state) {
    (void)state;
    struct place place;
    assert_ok(cuda_primary_place(0, &place, &last_error));
    assert_ok(cuda_memory.open(&place, true, &channel, &last_error));
    assert_ok(gpu_scratch_create(channel, ARENA_BYTES + HEAP_BYTES, &scratch, &last_error));
    before = random_bytes(ARENA_BYTES);
    after = malloc(ARENA_BYTES);
    return !after;
}

static int tear_down(void **state) {
    (void)state;
    gpu_scratch_destroy(scratch);
    cuda_memory.close(channel);
    copy_stream_trim();
    free(before);
    free(after);
    return 0;
}

static unsigned char *on_gpu(size_t offset) {
    return gpu_scratch_data(scratch) + offset;
}

/* The offset of that many random bytes, or of a copy of `data`. */
static size_t take(size_t nbytes, size_t misalignment, const void *data) {
    size_t offset = round_up(used, 16) + GUARD_BYTES + misalignment,
           end = offset + nbytes + GUARD_BYTES;
    assert_true(end <= ARENA_BYTES);
    if (data)
        memcpy(before + offset, data, nbytes);
    memcpy(after + used, before + used, end - used);
    used = end;
    return offset;
}

static size_t any_misalignment(void) {
    return random_below(2) ? 0 : random_below(2) ? 4 * random_below(4) : random_below(16);
}

UNWATCHED static size_t first_difference(const unsigned char *found) {
    size_t offset = 0;
    while (offset < used && found[offset] == after[offset])
        offset++;
    return offset;
}

static void run_and_compare(void) {
    struct gpu_work due = work;
    size_t nbytes = used;
    due.sums = sums, due.chunks = chunks, due.moves = moves;
    due.heap = on_gpu(ARENA_BYTES), due.heap_bytes = HEAP_BYTES;
    unsigned char *found = malloc(nbytes);
    struct copy up = {.to = on_gpu(0), .from = before, .length = nbytes};
    struct copy down = {.to = found, .from = on_gpu(0), .length = nbytes};
    assert_ok(cuda_memory.copy(&channel->place, &up, &last_error));
    assert_ok(gpu_scratch_run(scratch, &due, &last_error));
    assert_ok(cuda_memory.copy(&channel->place, &down, &last_error));
    size_t offset = first_difference(found);
    work = (struct gpu_work){0};
    used = 0;
    if (offset < nbytes) {
        uint32_t index = 0;
        while (index + 1 < due.move_count && moves[index + 1].to <= on_gpu(offset))
            index++;
        fail_msg(
            "byte %td of move %u (%u elements of %u bytes, dtypes %u, %u, %u) is %02x, not %02x",
            on_gpu(offset) - moves[index].to, index, moves[index].count,
            moves[index].conversion.item_bytes, moves[index].conversion.integer_dtype,
            moves[index].conversion.float_dtype, moves[index].conversion.cast_dtype, found[offset],
            after[offset]);
    }
    free(found);
}

static uint32_t add_sum(size_t offset, size_t length, enum gpu_checksum kind) {
    sums[work.sum_count++] =
        (struct gpu_sum){.data = on_gpu(offset), .length = (uint32_t)length, .kind = kind};
    return (kind == GPU_CRC32 ? crc32_of : crc32c_of)(before + offset, length);
}

static void check_sums(size_t count, size_t least, size_t most) {
    uint32_t expected[MOST_ENTRIES];
    size_t start = take(most + 16, 0, NULL);
    for (size_t index = 0; index < count; index++)
        expected[index] =
            add_sum(start + random_below(16), index ? least + random_below(most - least + 1) : most,
                    (enum gpu_checksum)random_below(2));
    run_and_compare();
    for (size_t index = 0; index < count; index++)
        assert_int_equal(sums[index].value, expected[index]);
}

static void sums_are_those_of_isal(void **state) {
    (void)state;
    need_isal();
    check_sums(600, 0, 70);
    check_sums(100, 4096 - 20, 4096 + 36);
    check_sums(20, 65536 - 20, 65536 + 36);
    check_sums(12, 0, 400000);
    check_sums(1, 0, 5 * MIB + 77);
}

static int32_t add_chunk(const unsigned char *data, size_t nbytes, struct gpu_shuffle shuffle) {
    unsigned char *stored = on_gpu(take(nbytes, any_misalignment(), data));
    chunks[work.chunk_count] = (struct gpu_chunk){
        stored, stored, (uint32_t)nbytes, (uint32_t)nbytes, GPU_RAW, shuffle, GPU_DECODED};
    return (int32_t)work.chunk_count++;
}

static struct gpu_layout dense(uint64_t count, size_t item_bytes) {
    return (struct gpu_layout){.rank = 1, .shape = {count}, .strides = {(int64_t)item_bytes}};
}

static void a_wrong_sum_refuses_its_chunk_alone(void **state) {
    (void)state;
    enum { COUNT = 300, NBYTES = 100 };
    need_isal();
    for (uint32_t index = 0; index < COUNT; index++) {
        int32_t chunk = add_chunk(NULL, NBYTES, (struct gpu_shuffle){0});
        size_t from = (size_t)(chunks[chunk].stored - on_gpu(0));
        uint32_t stated = add_sum(from, NBYTES, GPU_CRC32C) ^ (index % 3 ? 0 : 1U << index % 32);
        sums[index].chunk = index;
        sums[index].stated = on_gpu(take(sizeof stated, random_below(4), &stated));
        size_t to = take(NBYTES, 0, NULL);
        moves[work.move_count++] = (struct gpu_move){
            chunk, NBYTES, 0, on_gpu(to), dense(NBYTES, 1), dense(NBYTES, 1), {.item_bytes = 1}};
        if (index % 3)
            memcpy(after + to, before + from, NBYTES);
    }
    run_and_compare();
    for (size_t index = 0; index < COUNT; index++)
        assert_int_equal(chunks[index].verdict, index % 3 ? GPU_DECODED : GPU_REFUSED);
}

static void decode_by(const struct codec *codec, const struct gpu_conversion *conversion, void *to,
                      const void *from) {
    struct stage stage = {.scale = conversion->scale, .offset = conversion->offset};
    assert_true(number_type_of((duct_dtype)conversion->integer_dtype, &stage.stored_type));
    assert_true(number_type_of((duct_dtype)conversion->float_dtype, &stage.plain_type));
    struct decoding decoding = {
        .input = from, .output = to, .output_bytes = stage.plain_type.width};
    assert_null(codec->decode(&stage, &decoding));
}

UNWATCHED static void convert(const struct gpu_conversion *conversion, unsigned char *to,
                              const unsigned char *from) {
    unsigned char element[16];
    size_t flip = conversion->swap_bytes ? conversion->swap_bytes - 1 : 0;
    for (size_t byte = 0; byte < conversion->item_bytes; byte++)
        element[byte] = from[byte ^ flip];
    if (conversion->integer_dtype)
        decode_by(conversion->is_scaled ? &scale_offset_codec : &astype_codec, conversion, element,
                  element);
    if (conversion->mask_scale.from) {
        /* Enough copies for the host's vectorised form. */
        unsigned char copies[4 * sizeof(double)];
        size_t width = duct_dtype_size((duct_dtype)conversion->float_dtype);
        for (size_t index = 0; index < 4; index++)
            memcpy(copies + index * width, element, width);
        cast_elements((struct cast){(duct_dtype)conversion->float_dtype,
                                    (duct_dtype)conversion->cast_dtype, &conversion->mask_scale},
                      copies, copies, 4);
        memcpy(element, copies, sizeof(double));
    } else if (conversion->cast_dtype && conversion->cast_dtype != conversion->float_dtype)
        cast_elements((struct cast){(duct_dtype)conversion->float_dtype,
                                    (duct_dtype)conversion->cast_dtype, NULL},
                      element, element, 1);
    memcpy(to, element, GPU_CONVERTED_BYTES(conversion));
}

UNWATCHED static int64_t offset_of(const struct gpu_layout *layout, uint64_t element) {
    int64_t offset = 0;
    element += layout->start;
    for (size_t axis = layout->rank; axis--; element /= layout->shape[axis])
        offset += (int64_t)(element % layout->shape[axis]) * layout->strides[axis];
    return offset;
}

/* Where a layout's bytes lie around its element 0. */
struct extent {
    size_t before, nbytes;
};

static struct extent extent_of(const struct gpu_layout *layout, size_t item_bytes) {
    struct extent extent = {0, item_bytes};
    for (size_t axis = 0; axis < layout->rank; axis++) {
        size_t span = (layout->shape[axis] - 1) * (size_t)llabs(layout->strides[axis]);
        extent.before += layout->strides[axis] < 0 ? span : 0;
        extent.nbytes += span;
    }
    return extent;
}

/* Gives the move a destination, and expects there what it makes of the elements around `plain`. */
static void add_move(struct gpu_move move, const unsigned char *plain) {
    struct extent extent = extent_of(&move.to_layout, GPU_CONVERTED_BYTES(&move.conversion));
    size_t to = take(extent.nbytes, any_misalignment(), NULL) + extent.before;
    move.to = on_gpu(to);
    for (size_t index = 0; index < move.count; index++)
        convert(&move.conversion, after + to + offset_of(&move.to_layout, index),
                plain + offset_of(&move.from_layout, index));
    moves[work.move_count++] = move;
}

static void add_dense_move(struct gpu_conversion conversion, const void *data, uint32_t count,
                           size_t misalignment) {
    size_t from = take((size_t)count * conversion.item_bytes, misalignment, data);
    add_move((struct gpu_move){GPU_NO_CHUNK, count, (uintptr_t)on_gpu(from), NULL,
                               dense(count, conversion.item_bytes),
                               dense(count, GPU_CONVERTED_BYTES(&conversion)), conversion},
             before + from);
}

/* Every 16-bit value, or one with each sign and exponent that is often a tie, or next to one. */
static uint64_t telling_float(duct_dtype dtype, uint32_t index) {
    if (duct_dtype_size(dtype) == 2)
        return index;
    unsigned fraction_bits = dtype == DUCT_FLOAT32 ? 23 : 52;
    uint64_t top = dtype == DUCT_FLOAT32 || index % 4 == 0
                       ? index / 4
                       : 1023 - 160 + index / 4 % 300 + 2048 * random_below(2);
    uint64_t unit = (uint64_t)1 << random_below(fraction_bits + 1);
    uint64_t fraction =
        random_below((uint64_t)1 << fraction_bits) / unit * unit + random_below(3) - 1;
    return top << fraction_bits | (fraction & (((uint64_t)1 << fraction_bits) - 1));
}

static void casts_give_the_hosts_bits(void **state) {
    (void)state;
    enum { COUNT = 65536 };
    static unsigned char data[COUNT * sizeof(double)];
    for (const duct_dtype *from = floats; from < floats + COUNT_OF(floats); from++) {
        size_t width = duct_dtype_size(*from);
        for (uint32_t index = 0; index < COUNT; index++)
            memcpy(data + index * width, &(uint64_t){telling_float(*from, index)}, width);
        for (const duct_dtype *to = floats; to < floats + COUNT_OF(floats); to++) {
            struct gpu_conversion cast = {
                .item_bytes = (uint32_t)width, .float_dtype = *from, .cast_dtype = *to};
            add_dense_move(cast, data, COUNT, 0);
            add_dense_move(cast, data, COUNT, 1 + random_below(15));
        }
        run_and_compare();
    }
}

static struct gpu_conversion any_integer_conversion(void) {
    static const double scales[] = {1, 10, 0.1, -3e-7, 1e-320, 1e300, 3e42};
    duct_dtype dtype = (duct_dtype)(DUCT_UINT8 + random_below(8));
    return (struct gpu_conversion){.item_bytes = (uint32_t)duct_dtype_size(dtype),
                                   .integer_dtype = dtype,
                                   .is_scaled = (uint32_t)random_below(2),
                                   .scale = scales[random_below(COUNT_OF(scales))],
                                   .offset = random_below(2) ? 273.15 : 0,
                                   .float_dtype = floats[2 + random_below(2)],
                                   .cast_dtype = random_below(2) ? 0 : floats[random_below(4)]};
}

static void integers_become_the_hosts_floats(void **state) {
    (void)state;
    static uint16_t all[65536];
    for (size_t index = 0; index < COUNT_OF(all); index++)
        all[index] = (uint16_t)index;
    for (uint32_t is_scaled = 0; is_scaled < 2; is_scaled++)
        add_dense_move(
            (struct gpu_conversion){.item_bytes = 2,
                                    .integer_dtype = is_scaled ? DUCT_UINT16 : DUCT_INT16,
                                    .is_scaled = is_scaled,
                                    .scale = 0.013,
                                    .offset = 250.7,
                                    .float_dtype = DUCT_FLOAT32},
            all, COUNT_OF(all), 0);
    /* The last would round to even by way of float64. */
    const int64_t edges[] = {0,
                             -1,
                             255,
                             -128,
                             65535,
                             7,
                             -32768,
                             200,
                             INT64_MIN,
                             INT64_MAX,
                             (1LL << 60) + (1LL << 36) + 1};
    for (size_t round = 0; round < 300; round++) {
        struct gpu_conversion conversion = any_integer_conversion();
        add_dense_move(conversion, edges, sizeof edges / conversion.item_bytes, any_misalignment());
        add_dense_move(conversion, NULL, 50, any_misalignment());
    }
#ifdef __x86_64__
    const double oddities[][2] = {{0, 1}, {INFINITY, -INFINITY}, {NAN, 1}, {2, -NAN}};
    for (size_t index = 0; index < COUNT_OF(oddities); index++)
        add_dense_move((struct gpu_conversion){.item_bytes = 8,
                                               .integer_dtype = DUCT_INT64,
                                               .is_scaled = true,
                                               .scale = oddities[index][0],
                                               .offset = oddities[index][1],
                                               .float_dtype = DUCT_FLOAT64},
                       edges, COUNT_OF(edges), 0);
#endif
    run_and_compare();
}

static struct gpu_conversion any_masked_conversion(void) {
    static const double scales[] = {1, 0, 0.1, -3e-7, 1e-320, 1e300, 3e42};
    static const duct_dtype precisions[] = {DUCT_FLOAT16, DUCT_FLOAT32, DUCT_FLOAT64};
    duct_dtype from = (duct_dtype)(DUCT_UINT8 + random_below(DUCT_FLOAT64 - DUCT_UINT8 + 1));
    return (struct gpu_conversion){
        .item_bytes = (uint32_t)duct_dtype_size(from),
        .float_dtype = from,
        .cast_dtype = floats[random_below(4)],
        .mask_scale = {.from = from,
                       .precision = precisions[random_below(3)],
                       .mask_count = (uint32_t)random_below(MASK_SCALE_VALUES + 1),
                       .scale = scales[random_below(COUNT_OF(scales))],
                       .offset = random_below(2) ? 273.15 : -0.0,
                       .masks = {-1, 0, 255, -128, 65535, INFINITY, -32768, 200}}};
}

static void masks_and_scales_give_the_hosts_bits(void **state) {
    (void)state;
    const uint64_t edges[] = {0,
                              UINT64_MAX,
                              0x80008000ff7f00c8,
                              0x7f800000ff800001,
                              0x7c00fc017f80ff81,
                              0x7ff0000000000000,
                              0xfff0000000000001,
                              0x1000001000000001};
    for (size_t round = 0; round < 400; round++) {
        struct gpu_conversion conversion = any_masked_conversion();
        add_dense_move(conversion, edges, sizeof edges / conversion.item_bytes, any_misalignment());
        add_dense_move(conversion, NULL, 50, any_misalignment());
    }
    run_and_compare();
}

static struct gpu_conversion any_conversion(void) {
    struct gpu_conversion conversion = {.item_bytes = 1U << random_below(5)};
    duct_dtype from = floats[random_below(4)];
    if (!random_below(8))
        conversion = random_below(2) ? any_integer_conversion() : any_masked_conversion();
    else if (!random_below(3))
        conversion = (struct gpu_conversion){.item_bytes = (uint32_t)duct_dtype_size(from),
                                             .float_dtype = from,
                                             .cast_dtype = floats[random_below(4)]};
    if (!random_below(4))
        conversion.swap_bytes = conversion.item_bytes >> random_below(2);
    return conversion;
}

/* With gaps, and axes that are reversed or change places. Only a source may repeat elements. */
static struct gpu_layout any_layout(uint64_t count, size_t item_bytes, bool is_source) {
    struct gpu_layout layout = {.rank = 1 + (uint32_t)random_below(random_below(2) ? 2 : GPU_RANK),
                                .start = random_below(2) * random_below(40)};
    uint64_t left = layout.start + larger(count, 1);
    for (size_t axis = layout.rank; axis--; left = divide_up(left, layout.shape[axis]))
        layout.shape[axis] =
            axis ? 1 + random_below(smaller(left, axis + 1 == layout.rank ? 70 : 4)) : left;
    size_t stride = item_bytes, turn = random_below(4) ? 0 : random_below(layout.rank);
    for (size_t step = layout.rank; step--;) {
        size_t axis = (step + turn) % layout.rank;
        stride += random_below(4) ? 0 : random_below(2) ? item_bytes : random_below(5);
        layout.strides[axis] = random_below(8)                ? (int64_t)stride
                               : is_source && random_below(2) ? 0
                                                              : -(int64_t)stride;
        stride *= layout.shape[axis];
    }
    return layout;
}

/* What c-blosc makes of these bytes, as the uncompressed blocks of a frame. The caller frees it. */
static unsigned char *unshuffled(const unsigned char *data, uint32_t nbytes,
                                 struct gpu_shuffle shuffle) {
    enum { NOT_SPLIT = 0x10 };
    static const unsigned char flags[] = {0, BLOSC_DOSHUFFLE, BLOSC_DOBITSHUFFLE};
    size_t blocks = divide_up(nbytes, shuffle.block_bytes);
    uint32_t header[] = {0, nbytes, shuffle.block_bytes, (uint32_t)(16 + 8 * blocks + nbytes)};
    memcpy(header,
           (unsigned char[]){2, 1, NOT_SPLIT | flags[shuffle.kind], (unsigned char)shuffle.width},
           4);
    unsigned char *frame = malloc(header[3]), *plain = malloc(nbytes);
    memcpy(frame, header, sizeof header);
    uint32_t position = (uint32_t)(sizeof header + 4 * blocks);
    for (size_t block = 0; block < blocks; block++) {
        uint32_t length =
            (uint32_t)smaller(shuffle.block_bytes, nbytes - block * shuffle.block_bytes);
        memcpy(frame + sizeof header + 4 * block, &position, 4);
        memcpy(frame + position, &length, 4);
        memcpy(frame + position + 4, data + block * shuffle.block_bytes, length);
        position += 4 + length;
    }
    assert_int_equal(blosc_decompress_ctx(frame, plain, nbytes, 1), nbytes);
    free(frame);
    return plain;
}

static void add_chunk_move(struct gpu_move move, uint32_t nbytes, struct gpu_shuffle shuffle) {
    move.chunk = add_chunk(NULL, nbytes, shuffle);
    unsigned char *plain =
        unshuffled(before + (chunks[move.chunk].stored - on_gpu(0)), nbytes, shuffle);
    add_move(move, plain + move.from);
    free(plain);
}

static void add_any_move(void) {
    struct gpu_move move = {.chunk = GPU_NO_CHUNK,
                            .count = (uint32_t)random_below(random_below(20) ? 300 : 6000),
                            .conversion = any_conversion()};
    uint32_t item_bytes = move.conversion.item_bytes;
    move.from_layout = any_layout(move.count, item_bytes, true);
    move.to_layout = any_layout(move.count, GPU_CONVERTED_BYTES(&move.conversion), false);
    struct extent extent = extent_of(&move.from_layout, item_bytes);
    if (!random_below(3)) {
        size_t from = take(extent.nbytes, any_misalignment(), NULL) + extent.before;
        move.from = (uintptr_t)on_gpu(from);
        add_move(move, before + from);
        return;
    }
    size_t skipped = any_misalignment();
    uint32_t nbytes = (uint32_t)(skipped + extent.nbytes + any_misalignment());
    uint32_t width =
        random_below(3) ? item_bytes : 1 + (uint32_t)random_below(random_below(8) ? 17 : 255);
    uint64_t block_bytes =
        random_below(4) ? (1 + random_below(20)) * 8 * width + random_below(2) * random_below(width)
                        : 1 + random_below(nbytes);
    move.from = skipped + extent.before;
    add_chunk_move(move, nbytes,
                   (struct gpu_shuffle){(uint32_t)random_below(3), width,
                                        (uint32_t)smaller(block_bytes, nbytes)});
}

static void any_layouts_and_shuffles_are_moved(void **state) {
    (void)state;
    for (int round = runs_slowly() ? 4 : 30; round--;) {
        for (uint64_t count = 1 + random_below(200); count-- && used < ARENA_BYTES / 2;)
            add_any_move();
        run_and_compare();
    }
}

static void whole_chunks_are_unshuffled_into_rows(void **state) {
    (void)state;
    enum { ROWS = 101, ROW = 360, PITCH = 400, BLOCK_BYTES = 16384 };
    for (uint32_t width = 1; width <= 16; width *= 2)
        for (uint32_t kind = GPU_UNSHUFFLED; kind <= GPU_BIT_SHUFFLE; kind++) {
            struct gpu_move move = {.count = ROWS * ROW,
                                    .from_layout = dense((uint64_t)ROWS * ROW, width),
                                    .to_layout = {.rank = 2,
                                                  .shape = {ROWS, ROW},
                                                  .strides = {(int64_t)PITCH * width, width}},
                                    .conversion.item_bytes = width};
            add_chunk_move(move, ROWS * ROW * width,
                           (struct gpu_shuffle){kind, width, BLOCK_BYTES});
            run_and_compare();
        }
}

/* Element 0 is then nowhere near any memory. */
static void a_move_may_start_beyond_32_bits(void **state) {
    (void)state;
    enum { COUNT = 1000, ROW = 100 };
    struct gpu_layout far = {.rank = 2,
                             .start = (1ULL << 36) + 5,
                             .shape = {1ULL << 40, ROW},
                             .strides = {4LL * ROW, 4}};
    size_t from = take(4UL * COUNT, 0, NULL), to = take(4UL * COUNT, 0, NULL);
    moves[work.move_count++] =
        (struct gpu_move){GPU_NO_CHUNK,
                          COUNT,
                          (uintptr_t)on_gpu(from) - 4 * far.start,
                          (unsigned char *)((uintptr_t)on_gpu(to) - 4 * far.start),
                          far,
                          far,
                          {.item_bytes = 4}};
    memcpy(after + to, before + from, 4UL * COUNT);
    run_and_compare();
}

int main(void) {
    if (!has_gpu()) {
        puts("skipped: there is no GPU");
        return 77;
    }
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(sums_are_those_of_isal),
        cmocka_unit_test(a_wrong_sum_refuses_its_chunk_alone),
        cmocka_unit_test(casts_give_the_hosts_bits),
        cmocka_unit_test(integers_become_the_hosts_floats),
        cmocka_unit_test(masks_and_scales_give_the_hosts_bits),
        cmocka_unit_test(any_layouts_and_shuffles_are_moved),
        cmocka_unit_test(whole_chunks_are_unshuffled_into_rows),
        cmocka_unit_test(a_move_may_start_beyond_32_bits),
    };
    return cmocka_run_group_tests(tests, set_up, tear_down);
}
