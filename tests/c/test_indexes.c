/* Lists of indices, reversed axes and decoding, from each kind of storage into each kind of memory.
 */
#include "support_gpu.h"

#include "memory/cuda/scratch.h"
#include "transform/chunk/coding.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

/* A row is long enough to go straight to a GPU, and all is too long for one part of a raw chunk. */
enum { RANK = 3, DEPTH = 5, HEIGHT = 26, WIDTH = 4200, COUNT = DEPTH * HEIGHT * WIDTH };
enum { MOST_POINTS = 9, GAP = 0x5a };
static const uint64_t shape[] = {DEPTH, HEIGHT, WIDTH};
static float values[COUNT];

static void save(const char *path, duct_switch compress) {
    duct_source source = {sizeof source, "", DUCT_FLOAT32, RANK, shape, .data = values};
    duct_save_options options = DUCT_SAVE_OPTIONS_INIT;
    options.durable = DUCT_OFF;
    options.compress = compress;
    assert_ok(duct_save(path, &source, 1, &options, &last_error));
}

static bool can_compress(void) {
    return !codec_check_presence(&crc32c_codec, NULL) &&
           !codec_check_presence(&blosc_codec, NULL) && !codec_check_presence(&zstd_codec, NULL);
}

static int set_up(void **state) {
    int failure = enter_scratch(state);
    for (size_t at = 0; at < COUNT; at++)
        values[at] = (float)at;
    save("plain.safetensors", DUCT_OFF);
    if (can_compress())
        save("packed.zarr", DUCT_ON);
    mkdir("raw", 0777);
    write_text("raw/.zarray", "{\"zarr_format\":2,\"shape\":[5,26,4200],\"chunks\":[5,26,4200],"
                              "\"dtype\":\"<f4\",\"order\":\"C\",\"fill_value\":0}");
    write_text("raw/.zattrs", "{\"scale_factor\":0.5,\"add_offset\":3,\"missing_value\":[4250]}");
    FILE *file = fopen("raw/0.0.0", "wb");
    return failure || !file || fwrite(values, sizeof values, 1, file) != 1 || fclose(file);
}

struct trial {
    duct_request request;
    duct_slice slices[RANK];
    duct_index_list lists[RANK];
    int64_t indices[RANK][MOST_POINTS], strides[RANK];
    uint64_t lengths[RANK];
    int leaders[RANK];   /* -1 for a slice */
    size_t first, reach; /* in bytes */
};

static void draw_list(struct trial *trial, uint32_t axis) {
    duct_index_list *list = &trial->lists[trial->request.list_count++];
    bool joins = list > trial->lists && random_below(2), is_run = !random_below(4);
    *list = (duct_index_list){trial->indices[axis],
                              joins ? trial->lists->count : 1 + random_below(MOST_POINTS), axis,
                              joins ? trial->lists->group : axis};
    for (size_t point = 0; point < list->count; point++)
        trial->indices[axis][point] =
            is_run ? (int64_t)(2 * point % shape[axis])
                   : (int64_t)random_below(2 * shape[axis]) - (int64_t)shape[axis];
    trial->leaders[axis] = (int)list->group;
    trial->lengths[axis] = joins ? 1 : list->count;
}

/* The axes are in any order and direction, and now and then have gaps between them. */
static void draw_destination(struct trial *trial, size_t item_bytes) {
    size_t turn = random_below(4) ? 0 : random_below(RANK);
    trial->reach = trial->request.nbytes = item_bytes;
    for (size_t step = RANK; step-- > 0;) {
        /* A long last axis stays last, or a GPU would get a copy for each element. */
        size_t axis = trial->lengths[2] > MOST_POINTS && step == 2 ? 2
                      : trial->lengths[2] > MOST_POINTS            ? (step + turn) % 2
                                                                   : (step + turn) % RANK;
        size_t stride = trial->reach + (step < 2 && !random_below(8) ? item_bytes : 0);
        bool is_reversed = !random_below(3);
        trial->strides[axis] = is_reversed ? -(int64_t)stride : (int64_t)stride;
        trial->first += is_reversed ? (trial->lengths[axis] - 1) * stride : 0;
        trial->reach = trial->lengths[axis] * stride;
        trial->request.nbytes *= trial->lengths[axis];
    }
}

static void draw(struct trial *trial) {
    *trial = (struct trial){.request = {sizeof trial->request, "", .slices = trial->slices,
                                        .slice_count = RANK, .strides = trial->strides,
                                        .lists = trial->lists}};
    for (uint32_t axis = 0; axis < RANK; axis++) {
        uint64_t start = random_below(smaller(shape[axis], 50)), step = random_below(4) ? 1 : 3;
        trial->slices[axis] = (duct_slice){start, shape[axis], step};
        trial->lengths[axis] = divide_up(shape[axis] - start, step);
        trial->leaders[axis] = -1;
        if (random_below(5) < 2)
            draw_list(trial, axis);
    }
    trial->request.dtype = random_below(3) ? DUCT_FLOAT32 : DUCT_FLOAT64;
    trial->request.decode = random_below(2) ? DUCT_ON : DUCT_OFF;
    draw_destination(trial, duct_dtype_size(trial->request.dtype));
}

UNWATCHED static void expect(const struct trial *trial, bool is_packed, unsigned char *expected) {
    size_t item_bytes = duct_dtype_size(trial->request.dtype);
    for (uint64_t at = 0; at < trial->request.nbytes / item_bytes; at++) {
        uint64_t places[RANK], rest = at, element = 0;
        int64_t offset = (int64_t)trial->first;
        for (int axis = RANK; axis-- > 0; rest /= trial->lengths[axis])
            offset += (int64_t)(places[axis] = rest % trial->lengths[axis]) * trial->strides[axis];
        for (int axis = 0; axis < RANK; axis++) {
            int leader = trial->leaders[axis];
            duct_slice slice = trial->slices[axis];
            element = element * shape[axis] +
                      (leader < 0 ? slice.start + places[axis] * slice.step
                                  : ((uint64_t)trial->indices[axis][places[leader]] + shape[axis]) %
                                        shape[axis]);
        }
        float value = values[element];
        if (is_packed && trial->request.decode == DUCT_ON)
            value = value == 0 || value == 4250 ? NAN : value / 2 + 3;
        double wide = value;
        memcpy(expected + offset, item_bytes == sizeof wide ? (void *)&wide : &value, item_bytes);
    }
}

static void count_arrival(void *count, size_t index, const duct_tensor *tensor) {
    (void)tensor;
    *(_Atomic size_t *)count += index + 1;
}

/* Two requests, so that they share chunks. */
static void assert_trials(duct_checkpoint *checkpoint, duct_memory memory) {
    struct trial trials[2];
    duct_request requests[2];
    draw(&trials[0]);
    draw(&trials[1]);
    size_t nbytes = trials[0].reach + trials[1].reach;
    unsigned char *expected = memset(malloc(nbytes), GAP, nbytes);
    duct_buffer *holder = buffer_of(memory, nbytes);
    assert_ok(duct_buffer_write(holder, 0, expected, nbytes, &last_error));
    for (size_t index = 0; index < 2; index++) {
        size_t start = index * trials[0].reach;
        requests[index] = trials[index].request;
        requests[index].data = (char *)duct_buffer_data(holder) + start + trials[index].first;
        expect(&trials[index], !strcmp(duct_checkpoint_path(checkpoint), "raw"), expected + start);
    }
    _Atomic size_t arrivals = 0;
    duct_load_options options = {sizeof options, .on_tensor = count_arrival, .user = &arrivals};
    assert_ok(duct_load(checkpoint, requests, 2, &options, &last_error));
    assert_int_equal(arrivals, 1 + 2);
    assert_buffer_holds(holder, 0, expected, nbytes);
    duct_buffer_destroy(holder);
    free(expected);
}

static const char *const paths[] = {"plain.safetensors", "raw", "packed.zarr"};

static void any_selection_arrives(void **state) {
    duct_engine_options options = small_blocks(3, 8);
    options.decode_on = *(duct_decode_on *)*state;
    options.log = DUCT_LOG_OFF;
    options.chunk_cache_bytes = 1;
    if (options.decode_on && !has_gpu())
        skip();
    duct_engine *runner = engine_with(options);
    for (size_t index = 0; index < COUNT_OF(paths) - !can_compress(); index++) {
        duct_checkpoint *checkpoint = open_on(runner, paths[index]);
        for (int round = 0; round < (runs_slowly() ? 2 : 6); round++)
            assert_trials(checkpoint, options.decode_on ? DUCT_MEMORY_CUDA : DUCT_MEMORY_HOST);
        duct_checkpoint_close(checkpoint);
    }
    duct_engine_destroy(runner);
}

static void a_range_of_integers_is_cast_on_the_gpu(void **state) {
    (void)state;
    enum { LENGTH = 200001 };
    if (!has_gpu() || !gpu_has_kernels())
        skip();
    struct sample sample =
        sample_write("integers", &(struct sample_tensor){2, {1, 1, LENGTH}, "I16"}, 1, 9);
    static float expected[LENGTH];
    for (size_t at = 0; at < LENGTH; at++)
        expected[LENGTH - 1 - at] = ((const int16_t *)sample.data)[at];
    duct_engine_options options = small_blocks(3, 8);
    options.decode_on = DUCT_DECODE_GPU;
    duct_engine *runner = engine_with(options);
    duct_checkpoint *checkpoint = open_on(runner, "integers");
    duct_buffer *holder = buffer_of(DUCT_MEMORY_CUDA, sizeof expected);
    duct_request request = {sizeof request,
                            "t0",
                            (float *)duct_buffer_data(holder) + LENGTH - 1,
                            sizeof expected,
                            .strides = (int64_t[]){0, 0, -4},
                            .decode = DUCT_ON};
    duct_future *future = NULL;
    assert_ok(duct_load_async(checkpoint, &request, 1, NULL, &future, &last_error));
    assert_ok(duct_future_wait(future, &last_error));
    assert_int_equal(duct_future_report(future)->decoding_count, 1);
    assert_string_equal(duct_future_report(future)->decodings[0]->side, "gpu");
    assert_buffer_holds(holder, 0, (const unsigned char *)expected, sizeof expected);
    duct_future_release(future);
    duct_buffer_destroy(holder);
    duct_checkpoint_close(checkpoint);
    duct_engine_destroy(runner);
    sample_free(&sample);
}

static void wrong_lists_are_refused(void **state) {
    (void)state;
    static const int64_t indices[] = {0, -HEIGHT - 1};
    static const struct {
        duct_index_list lists[2];
        uint64_t count;
        const char *cause;
    } cases[] = {
        {{{indices, 2, 0, 0}, {indices, 1, 1, 1}}, 2 * (uint64_t)WIDTH, "index -27 is out of"},
        {{{indices, 2, 1, 0}, {indices, 2, 2, 0}}, 2 * (uint64_t)DEPTH, "for axis 1, of length 26"},
        {{{indices, 1, 0, 0}, {indices, 2, 1, 0}}, WIDTH, "not as long as its group's first"},
        {{{indices, 1, 1, 0}, {indices, 1, 1, 1}}, WIDTH, "must ascend"},
        {{{indices, 1, 1, 0}, {indices, 1, 3, 1}}, WIDTH, "be among its 3"},
        {{{indices, 1, 0, 0}, {indices, 1, 1, 1}}, 1, "it needs 16800 bytes"},
        {{{indices, 1ULL << 40, 0, 0}, {indices, 1ULL << 40, 1, 1}}, 1, "over 2^63 bytes"},
    };
    static float to[2 * WIDTH];
    for (size_t at = 0; at < 2 * COUNT_OF(cases); at++) {
        duct_checkpoint *checkpoint = open_on(NULL, paths[at % 2]);
        duct_request request = {
            sizeof request, "", to, cases[at / 2].count * sizeof *to, .lists = cases[at / 2].lists,
            .list_count = 2};
        assert_failure(duct_load(checkpoint, &request, 1, NULL, &last_error), DUCT_ERROR_ARGUMENT,
                       paths[at % 2], cases[at / 2].cause);
        duct_checkpoint_close(checkpoint);
    }
}

static int end(void **state) {
    duct_engine_trim(NULL);
    return leave_scratch(state);
}

int main(void) {
    duct_decode_on no_gpu = DUCT_DECODE_DEFAULT, host = DUCT_DECODE_HOST, gpu = DUCT_DECODE_GPU;
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_prestate(any_selection_arrives, &no_gpu),
        cmocka_unit_test_prestate(any_selection_arrives, &host),
        cmocka_unit_test_prestate(any_selection_arrives, &gpu),
        cmocka_unit_test(a_range_of_integers_is_cast_on_the_gpu),
        cmocka_unit_test(wrong_lists_are_refused),
    };
    return cmocka_run_group_tests(tests, set_up, end);
}
