/* Saves and conversions with chunks of the caller's choice, from host and GPU memory. */
#include "failing_calls.h"
#include "save/tile_shapes.h"
#include "support_gpu.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { RANK = 3, FILL = 7 };
static const char *const dimensions[] = {"t", "y", "x"};
static const float fill = FILL;

struct field {
    uint64_t shape[RANK], chunk[RANK], shard[RANK], count;
    float *values;
};

static void draw_grid(const uint64_t *shape, uint64_t *chunk, uint64_t *shard) {
    for (int axis = 0; axis < RANK; axis++) {
        uint64_t lengths[] = {1, shape[axis], 1 + random_below(shape[axis] + 2)};
        chunk[axis] = lengths[random_below(3)];
        shard[axis] = chunk[axis] * (1 + random_below(4));
    }
}

/* Often only its end has other values than the fill value. */
static struct field draw_field(void) {
    struct field field = {
        .shape = {1 + random_below(12), 1 + random_below(9), 1 + random_below(7)}};
    field.count = shape_elements(RANK, field.shape);
    field.values = (float *)random_bytes(field.count * sizeof(float));
    uint64_t first = random_below(2) ? 0 : field.count - random_below(field.count / 4 + 1);
    for (uint64_t index = 0; index < field.count; index++)
        field.values[index] = index < first ? fill : (float)(index + 100);
    draw_grid(field.shape, field.chunk, field.shard);
    return field;
}

static duct_save_options quick_options(void) {
    duct_save_options options = DUCT_SAVE_OPTIONS_INIT;
    options.engine = engine;
    options.durable = DUCT_OFF;
    options.overwrite = DUCT_ON;
    return options;
}

static duct_source source_of(const struct field *field) {
    return (duct_source){.size = sizeof(duct_source),
                         .name = "g/a",
                         .dtype = DUCT_FLOAT32,
                         .rank = RANK,
                         .shape = field->shape,
                         .data = field->values,
                         .dimension_names = dimensions,
                         .attributes = "{\"units\":\"K\"}",
                         .fill_value = &fill,
                         .chunk_shape = field->chunk};
}

static void assert_stored(const char *path, const struct field *field, const uint64_t *chunk) {
    duct_checkpoint *checkpoint = open_on(engine, path);
    const duct_tensor *tensor = duct_checkpoint_tensor(checkpoint, 0);
    assert_memory_equal(tensor->chunk_shape, chunk, RANK * sizeof *chunk);
    assert_string_equal(tensor->dimension_names[2], "x");
    assert_string_equal(tensor->attributes, "{\"units\":\"K\"}");
    duct_request request = {.size = sizeof request,
                            .name = "g/a",
                            .dtype = DUCT_FLOAT32,
                            .nbytes = field->count * sizeof(float),
                            .memory = DUCT_MEMORY_HOST};
    request.data = random_bytes(request.nbytes);
    assert_ok(duct_load(checkpoint, &request, 1, NULL, &last_error));
    assert_memory_equal(request.data, field->values, request.nbytes);
    free(request.data);
    duct_checkpoint_close(checkpoint);
}

static duct_status convert(duct_checkpoint *checkpoint, const duct_save_options *options) {
    duct_future *future;
    duct_status status = duct_convert_async(checkpoint, "new.zarr", options, &future, &last_error);
    return status ? status : finish(future);
}

static void any_grid_is_saved_and_converted(void **state) {
    need_isal();
    duct_memory memory = *(duct_memory *)*state;
    if (memory == DUCT_MEMORY_CUDA && !has_gpu())
        skip();
    for (int round = 0; round < (runs_slowly() ? 8 : 20); round++) {
        struct field field = draw_field();
        duct_buffer *holder = buffer_of(memory, field.count * sizeof(float));
        assert_ok(
            duct_buffer_write(holder, 0, field.values, field.count * sizeof(float), &last_error));
        duct_source source = source_of(&field);
        source.data = duct_buffer_data(holder);
        source.shard_shape = random_below(2) ? field.shard : NULL;
        duct_save_options options = quick_options();
        options.snapshot = random_below(2) ? DUCT_ON : DUCT_OFF;
        options.budget_bytes = random_below(2);
        duct_future *future;
        assert_ok(duct_save_async("old.zarr", &source, 1, &options, &future, &last_error));
        if (options.snapshot == DUCT_ON)
            assert_ok(duct_buffer_write(holder, 0, &(float){-1}, sizeof(float), &last_error));
        assert_ok(finish(future));
        assert_stored("old.zarr", &field, field.chunk);

        uint64_t chunk[RANK], shard[RANK];
        char chunks[80], shards[80];
        draw_grid(field.shape, chunk, shard);
        snprintf(chunks, sizeof chunks, "x=%lu,t=%lu,y=%lu", chunk[2], chunk[0], chunk[1]);
        snprintf(shards, sizeof shards, "%lu,%lu,%lu", shard[0], shard[1], shard[2]);
        options.chunks = chunks;
        options.shards = random_below(3) ? shards : "none";
        options.budget_bytes = 1 + random_below(4000);
        options.dtype = random_below(2) ? DUCT_FLOAT64 : DUCT_AS_STORED;
        duct_checkpoint *old = open_on(engine, "old.zarr");
        assert_ok(convert(old, &options));
        assert_stored("new.zarr", &field, chunk);
        duct_checkpoint_close(old);
        duct_buffer_destroy(holder);
        free(field.values);
    }
}

/* Counts, along each axis, the source chunks that each tile touches. */
static double reads_of_each_chunk(const struct tile_problem *problem,
                                  const struct tile_shapes *shapes) {
    double reads = 1;
    for (int axis = 0; axis < RANK; axis++) {
        struct tiling line = {1, problem->shape + axis, shapes->group + axis, shapes->tile + axis};
        struct region whole = {.shape = {problem->shape[axis]}}, piece;
        uint64_t source = problem->source_chunk[axis], count = 0;
        tiling_first_piece(&line, &whole, &piece);
        do
            count += divide_up(*piece.start + *piece.shape, source) - *piece.start / source;
        while (tiling_next_piece(&line, &whole, &piece));
        reads *= (double)count / (double)divide_up(*whole.shape, source);
    }
    return reads;
}

static uint64_t elements_within(const uint64_t *shape, const uint64_t *tile) {
    return smaller(shape[0], tile[0]) * smaller(shape[1], tile[1]) * smaller(shape[2], tile[2]);
}

static void tiles_bound_the_memory_and_the_reads(void **state) {
    (void)state;
    int single_passes = 0;
    for (int round = 0; round < 2000; round++) {
        uint64_t shape[] = {1 + random_below(3000), 1 + random_below(700), 1 + random_below(700)};
        uint64_t source[RANK], chunk[RANK], shard[RANK], tile[RANK], group[RANK], source_tile[RANK];
        draw_grid(shape, source, shard);
        draw_grid(shape, chunk, shard);
        struct tile_problem problem = {RANK, shape, source, chunk, shard, 1 << 22, 1 << 16, false};
        struct tile_shapes shapes = {tile, group, source_tile};
        bool is_one_pass = tile_shapes_choose(&problem, &shapes);
        uint64_t most = larger(problem.most_elements, larger(elements_within(shape, source),
                                                             elements_within(shape, chunk)));
        single_passes += is_one_pass;
        assert_true(elements_within(shape, tile) <= most);
        assert_true(is_one_pass ? reads_of_each_chunk(&problem, &shapes) <= 2
                                : elements_within(shape, source_tile) <= most);
        for (int axis = 0; axis < RANK; axis++)
            assert_false(tile[axis] % chunk[axis] || group[axis] % shard[axis] ||
                         (!is_one_pass && source_tile[axis] % source[axis]));
    }
    assert_in_range(single_passes, 500, 1800);
}

#define MEMBER(key, text) {key, text, sizeof(text) - 1}
static const duct_member members[] = {
    MEMBER("g/zarr.json", "{\"zarr_format\":3,\"node_type\":\"group\",\"attributes\":{\"a\":1}}"),
    MEMBER("names/zarr.json",
           "{\"zarr_format\":3,\"node_type\":\"array\",\"shape\":[1],\"data_type\":\"string\","
           "\"chunk_grid\":{\"name\":\"regular\",\"configuration\":{\"chunk_shape\":[1]}},"
           "\"chunk_key_encoding\":{\"name\":\"default\",\"configuration\":{\"separator\":\".\"}},"
           "\"fill_value\":\"\",\"codecs\":[{\"name\":\"vlen-utf8\"}]}"),
    MEMBER("names/c.0", "\1\0\0\0\1\0\0\0a"),
    MEMBER("../c.0", ""),
};

static void wrong_descriptions_are_refused(void **state) {
    (void)state;
    struct field field = draw_field();
    duct_source source = source_of(&field);
    duct_save_options options = quick_options();
    assert_failure(duct_save("a.pt", &source, 1, &options, &last_error), DUCT_ERROR_UNSUPPORTED,
                   "a.pt", "cannot hold its dimension names");
    const struct {
        size_t first, count;
        const char *cause;
    } wrong[] = {{2, 1, "no chunk of an array"}, {0, 4, "rename it"}};
    for (size_t index = 0; index < COUNT_OF(wrong); index++) {
        options.members = members + wrong[index].first;
        options.member_count = wrong[index].count;
        assert_failure(duct_save("a.zarr", &source, 1, &options, &last_error), DUCT_ERROR_ARGUMENT,
                       "a.zarr", wrong[index].cause);
    }
    source.attributes = "[1]";
    assert_failure(duct_save("a.zarr", &source, 1, NULL, &last_error), DUCT_ERROR_ARGUMENT,
                   "a.zarr", "its attributes");
    field.chunk[1] = 0;
    assert_failure(duct_save("a.zarr", &source, 1, NULL, &last_error), DUCT_ERROR_ARGUMENT,
                   "a.zarr", "positive lengths");
    free(field.values);
}

/* A snapshot is staged, and its sparse maps then go to time series in two passes. */
static duct_status save_and_convert(const struct field *field) {
    duct_source source = source_of(field);
    duct_save_options options = quick_options();
    options.members = members;
    options.member_count = 3;
    duct_future *future;
    duct_checkpoint *old = NULL;
    duct_open_options opening = {.size = sizeof opening, .engine = engine};
    duct_status status = duct_save_async("old.zarr", &source, 1, &options, &future, &last_error);
    if (status || (status = finish(future)) ||
        (status = duct_checkpoint_open("old.zarr", &opening, &old, &last_error)))
        return status;
    options.members = &(duct_member)MEMBER(
        "g/a/zarr.json", "{\"node_type\":\"array\",\"dimension_names\":[null,\"lat\",\"x\"],"
                         "\"chunk_grid\":{\"configuration\":{\"chunk_shape\":[4,2,2]}},"
                         "\"attributes\":{\"units\":\"K\"}}");
    options.member_count = 1;
    options.chunks = "-1,1,2";
    options.shards = "lat=2";
    options.budget_bytes = 400;
    status = convert(old, &options);
    duct_checkpoint_close(old);
    return status;
}

/* An engine opens its ring at the first read that needs one. */
static size_t count_idle_descriptors(void) {
    duct_engine_trim(engine);
    duct_engine_trim(NULL);
    return count_entries("/proc/self/fd");
}

static void any_allocation_may_fail(void **state) {
    (void)state;
    need_isal();
    float values[12 * 2 * 4];
    struct field field = {{12, 2, 4}, {1, 2, 2}, {0}, COUNT_OF(values), values};
    for (size_t index = 0; index < field.count; index++)
        values[index] = index < 80 ? fill : (float)index;
    assert_ok(save_and_convert(&field));
    size_t descriptors = count_idle_descriptors(), failures = 0;
    for (struct sweep sweep = {.nth = 1}; sweep_goes_on(&sweep);) {
        failing_calls.count = 0;
        failing_calls.first_failing = failing_calls.last_failing = sweep.nth;
        failing_calls.kind = ALLOCATIONS;
        duct_status status = save_and_convert(&field);
        failing_calls.kind = NO_CALLS;
        sweep_note(&sweep, failing_calls.count >= sweep.nth);
        sweep_skip(&sweep, 8);
        failures += status != DUCT_OK;
        if (status && status != DUCT_ERROR_MEMORY)
            fail_msg("call %ld: %s", sweep.nth, last_error.message);
        assert_stored("new.zarr", &field, (const uint64_t[]){12, 1, 2});
    }
    assert_int_equal(count_idle_descriptors(), descriptors);
    assert_true(failures > 10);
}

static int begin(void **state) {
    engine = engine_with(small_blocks(2, 4));
    return enter_scratch(state);
}

static int end(void **state) {
    duct_engine_destroy(engine);
    duct_engine_trim(NULL);
    return leave_scratch(state);
}

int main(void) {
    duct_memory host = DUCT_MEMORY_HOST, gpu = DUCT_MEMORY_CUDA;
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(any_allocation_may_fail),
        cmocka_unit_test_prestate(any_grid_is_saved_and_converted, &host),
        cmocka_unit_test_prestate(any_grid_is_saved_and_converted, &gpu),
        cmocka_unit_test(tiles_bound_the_memory_and_the_reads),
        cmocka_unit_test(wrong_descriptions_are_refused),
    };
    return cmocka_run_group_tests(tests, begin, end);
}
