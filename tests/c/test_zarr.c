/* Chunked tensors into host and GPU memory, their saving, and damaged ones under the sanitizers. */
#include "support_gpu.h"

#include "doubles/cuda_controls.h"
#include "transform/chunk/coding.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

enum { DEPTH = 9, HEIGHT = 150, WIDTH = 170, COUNT = DEPTH * HEIGHT * WIDTH, FILL = -5 };
static const uint64_t shape[] = {DEPTH, HEIGHT, WIDTH};

/* Exact as a float32, and as an index. */
static float value_at(uint64_t z, uint64_t y, uint64_t x) {
    return (float)((z * HEIGHT + y) * WIDTH + x);
}

static void write_bytes(const char *path, const void *data, size_t length) {
    FILE *file = fopen(path, "wb");
    if (!file || fwrite(data, 1, length, file) != length || fclose(file))
        abort();
}

/* Version 2, uncompressed. The chunk at the origin is left out. */
UNWATCHED static void write_tiles(const char *folder, const uint64_t tile[3], char order) {
    char text[256];
    uint64_t count = tile[0] * tile[1] * tile[2];
    float *chunk = malloc(count * sizeof *chunk);
    mkdir(folder, 0777);
    for (uint64_t z = 0; z < DEPTH; z += tile[0]) {
        for (uint64_t y = 0; y < HEIGHT; y += tile[1]) {
            for (uint64_t x = z || y ? 0 : tile[2]; chunk && x < WIDTH; x += tile[2]) {
                for (uint64_t at = 0; at < count; at++) {
                    uint64_t i = at / tile[2] / tile[1], j = at / tile[2] % tile[1],
                             k = at % tile[2];
                    chunk[order == 'C' ? at : (k * tile[1] + j) * tile[0] + i] =
                        value_at(z + i, y + j, x + k);
                }
                snprintf(text, sizeof text, "%s/%lu.%lu.%lu", folder, z / tile[0], y / tile[1],
                         x / tile[2]);
                write_bytes(text, chunk, count * sizeof *chunk);
            }
        }
    }
    free(chunk);
    char path[64];
    snprintf(path, sizeof path, "%s/.zarray", folder);
    snprintf(text, sizeof text,
             "{\"zarr_format\":2,\"shape\":[%d,%d,%d],\"chunks\":[%lu,%lu,%lu],\"dtype\":\"<f4\","
             "\"order\":\"%c\",\"fill_value\":%d}",
             DEPTH, HEIGHT, WIDTH, tile[0], tile[1], tile[2], order, FILL);
    write_text(path, text);
}

struct patch {
    duct_slice slices[3];
    uint64_t lengths[3], count;
    bool is_wide; /* cast to float64 */
    duct_buffer *holder;
};

static duct_request random_patch(struct patch *patch, duct_memory memory, bool is_whole) {
    *patch = (struct patch){.count = 1, .is_wide = !random_below(3)};
    for (int axis = 0; axis < 3; axis++) {
        uint64_t start = is_whole ? 0 : random_below(shape[axis]);
        uint64_t stop = is_whole ? shape[axis] : start + 1 + random_below(shape[axis] - start);
        uint64_t step = is_whole || random_below(4) ? 1 : 1 + random_below(60);
        patch->slices[axis] = (duct_slice){start, stop, step};
        patch->count *= patch->lengths[axis] = divide_up(stop - start, step);
    }
    duct_request request = DUCT_REQUEST_INIT;
    request.name = "";
    request.nbytes = patch->count * (patch->is_wide ? sizeof(double) : sizeof(float));
    request.data = duct_buffer_data(patch->holder = buffer_of(memory, request.nbytes));
    request.slices = patch->slices;
    request.slice_count = 3;
    request.dtype = patch->is_wide ? DUCT_FLOAT64 : DUCT_AS_STORED;
    return request;
}

UNWATCHED static void assert_patch(const struct patch *patch, const uint64_t missing[3]) {
    static double wide[COUNT];
    static float narrow[COUNT];
    for (uint64_t at = 0; at < patch->count; at++) {
        uint64_t place[3], rest = at;
        for (int axis = 3; axis-- > 0; rest /= patch->lengths[axis])
            place[axis] =
                patch->slices[axis].start + rest % patch->lengths[axis] * patch->slices[axis].step;
        bool is_missing = place[0] < missing[0] && place[1] < missing[1] && place[2] < missing[2];
        wide[at] = narrow[at] = is_missing ? (float)FILL : value_at(place[0], place[1], place[2]);
    }
    assert_buffer_holds(patch->holder, 0, patch->is_wide ? (void *)wide : (void *)narrow,
                        patch->count * (patch->is_wide ? sizeof *wide : sizeof *narrow));
}

static void count_arrival(void *count, size_t index, const duct_tensor *tensor) {
    (void)index, (void)tensor;
    ++*(_Atomic int *)count;
}

/* Two jobs at once, through a cache that holds only a few chunks. */
static void assert_patches(const char *path, duct_memory memory, const uint64_t missing[3]) {
    enum { PATCHES = 6 };
    duct_checkpoint *checkpoint = open_on(engine, path);
    for (int round = 0; round < 3; round++) {
        struct patch patches[PATCHES];
        duct_request requests[PATCHES];
        _Atomic int arrivals = 0;
        duct_load_options options = {sizeof options, .on_tensor = count_arrival, .user = &arrivals};
        for (int index = 0; index < PATCHES; index++)
            requests[index] = random_patch(&patches[index], memory, !round && !index);
        duct_future *first = NULL;
        assert_ok(duct_load_async(checkpoint, requests, 1, &options, &first, &last_error));
        assert_ok(duct_load(checkpoint, requests + 1, PATCHES - 1, &options, &last_error));
        assert_ok(finish(first));
        assert_int_equal(arrivals, PATCHES);
        for (int index = 0; index < PATCHES; index++) {
            assert_patch(&patches[index], missing);
            duct_buffer_destroy(patches[index].holder);
        }
    }
    duct_checkpoint_close(checkpoint);
}

static duct_memory start(void **state) {
    duct_memory memory = *(duct_memory *)*state;
    if (memory == DUCT_MEMORY_CUDA && !has_gpu())
        skip();
    duct_engine_options options = small_blocks(3, 8);
    options.chunk_cache_bytes = 900 * KIB;
    duct_engine_destroy(engine);
    engine = engine_with(options);
    return memory;
}

static void tiles_of_any_shape_arrive(void **state) {
    static const uint64_t tiles[][3] = {{4, 40, 33}, {5, 140, 171}, {1, 150, 170}, {9, 1, 100}};
    duct_memory memory = start(state);
    for (size_t index = 0; index < 2 * COUNT_OF(tiles); index++) {
        char folder[] = {'t', (char)('0' + index), '\0'};
        write_tiles(folder, tiles[index / 2], index % 2 ? 'F' : 'C');
        assert_patches(folder, memory, tiles[index / 2]);
    }
}

static void save_values(const char *path, duct_memory memory, duct_save_options options) {
    static float values[COUNT];
    if (codec_check_presence(&crc32c_codec, NULL) || codec_check_presence(&blosc_codec, NULL) ||
        codec_check_presence(&zstd_codec, NULL))
        skip();
    for (size_t at = 0; at < COUNT; at++)
        values[at] = (float)at;
    duct_buffer *holder = buffer_of(memory, sizeof values);
    assert_ok(duct_buffer_write(holder, 0, values, sizeof values, &last_error));
    duct_source source = {
        sizeof source, "", DUCT_FLOAT32, 3, shape, .data = duct_buffer_data(holder)};
    duct_future *future = NULL;
    options.engine = engine;
    options.durable = DUCT_OFF;
    assert_ok(duct_save_async(path, &source, 1, &options, &future, &last_error));
    assert_ok(finish(future));
    duct_buffer_destroy(holder);
}

static bool comes_from_chunk_cache(duct_checkpoint *checkpoint) {
    float value = 0;
    duct_slice slices[] = {{8, 9, 1}, {7, 8, 1}, {6, 7, 1}};
    duct_request request = {sizeof request,  "", &value, sizeof value, .slices = slices,
                            .slice_count = 3};
    duct_future *future = NULL;
    assert_ok(duct_load_async(checkpoint, &request, 1, NULL, &future, &last_error));
    assert_ok(duct_future_wait(future, &last_error));
    assert_true(value == value_at(8, 7, 6));
    bool is_cached = strcmp(duct_future_report(future)->reasons[0]->code, "chunk_cache") == 0;
    duct_future_release(future);
    return is_cached;
}

static void each_engine_has_its_own_chunk_cache(void **state) {
    duct_engine *engines[2];
    duct_checkpoint *checkpoints[2];
    if (codec_check_presence(&crc32c_codec, NULL) || codec_check_presence(&blosc_codec, NULL) ||
        codec_check_presence(&zstd_codec, NULL))
        skip();
    save_values("own.zarr", start(state),
                (duct_save_options){sizeof(duct_save_options), .compress = DUCT_ON});
    for (size_t index = 0; index < 2; index++) {
        engines[index] = engine_with(small_blocks(2, 8));
        duct_open_options options = {sizeof options, .engine = engines[index]};
        assert_ok(duct_checkpoint_open("own.zarr", &options, &checkpoints[index], &last_error));
        assert_false(comes_from_chunk_cache(checkpoints[index]));
    }
    duct_engine_trim(engines[0]);
    assert_false(comes_from_chunk_cache(checkpoints[0]));
    assert_true(comes_from_chunk_cache(checkpoints[1]));
    for (size_t index = 0; index < 2; index++) {
        duct_engine_destroy(engines[index]);
        assert_false(comes_from_chunk_cache(checkpoints[index]));
        duct_checkpoint_close(checkpoints[index]);
    }
}

static void saves_and_conversions_come_back(void **state) {
    duct_memory memory = start(state);
    for (int round = 0; round < 4; round++) {
        duct_save_options options = DUCT_SAVE_OPTIONS_INIT;
        options.compress = round % 2 ? DUCT_ON : DUCT_OFF;
        options.max_shard_bytes = round / 2 ? 70 * KIB : 0;
        options.budget_bytes = 300 * KIB;
        save_values("a.zarr", memory, options);
        assert_patches("a.zarr", memory, (uint64_t[3]){0});
        duct_checkpoint *checkpoint = open_on(engine, "a.zarr");
        duct_future *future = NULL;
        assert_ok(duct_convert_async(checkpoint, "a.safetensors", NULL, &future, &last_error));
        assert_ok(finish(future));
        duct_checkpoint_close(checkpoint);
        assert_patches("a.safetensors", DUCT_MEMORY_HOST, (uint64_t[3]){0});
    }
}

static void any_driver_call_may_fail(void **state) {
    static const uint64_t tile[] = {5, 140, 171};
    duct_memory memory = start(state);
    if (!controls)
        skip();
    write_tiles("failing", tile, 'C');
    duct_checkpoint *checkpoint = open_on(engine, "failing");
    struct patch patch;
    duct_request request = random_patch(&patch, memory, true);
    bool has_failed = false;
    /* Not cuFile, whose own calls of the driver would be made to fail. */
    const duct_load_options options = {sizeof options, .route = DUCT_ROUTE_UNCACHED};
    for (struct sweep sweep = {.nth = 1}; sweep_goes_on(&sweep);) {
        controls->failing_call = controls->calls + sweep.nth;
        duct_status status = duct_load(checkpoint, &request, 1, &options, &last_error);
        sweep_note(&sweep, controls->calls >= controls->failing_call);
        controls->failing_call = 0;
        has_failed |= status != DUCT_OK;
        if (status)
            assert_failure(status, DUCT_ERROR_DEVICE, "failing", "CUDA error 999");
        else
            assert_patch(&patch, tile);
    }
    assert_true(has_failed);
    duct_buffer_destroy(patch.holder);
    duct_checkpoint_close(checkpoint);
}

static bool verifies(const char *path) {
    duct_checkpoint *checkpoint = NULL;
    duct_future *future = NULL;
    duct_status status = duct_checkpoint_open(path, NULL, &checkpoint, &last_error);
    if (!status && duct_checkpoint_count(checkpoint) &&
        duct_checkpoint_tensor(checkpoint, 0)->nbytes < MIB &&
        !(status = duct_verify_async(checkpoint, NULL, &future, &last_error)))
        status = finish(future);
    duct_checkpoint_close(checkpoint);
    assert_true(!status || strstr(last_error.message, path));
    return !status;
}

/* There is no checksum, so that many mutations get as far as decoding. */
static void mutated_metadata_and_shards_do_no_harm(void **state) {
    (void)state;
    static const char document[] =
        "{\"zarr_format\":3,\"node_type\":\"array\",\"data_type\":\"int16\",\"shape\":[3,2],"
        "\"chunk_grid\":{\"name\":\"regular\",\"configuration\":{\"chunk_shape\":[2,2]}},"
        "\"chunk_key_encoding\":{\"name\":\"v2\"},\"fill_value\":1,\"dimension_names\":[\"a\",null]"
        ","
        "\"codecs\":[{\"name\":\"transpose\",\"configuration\":{\"order\":[1,0]}},{\"name\":"
        "\"sharding_indexed\",\"configuration\":{\"chunk_shape\":[2,1],\"index_codecs\":[\"bytes\"]"
        ","
        "\"codecs\":[{\"name\":\"delta\",\"configuration\":{\"dtype\":\"<i2\",\"astype\":\">i1\"}},"
        "{\"name\":\"transpose\",\"configuration\":{\"order\":[1,0]}},\"bytes\",{\"name\":"
        "\"shuffle\","
        "\"configuration\":{\"elementsize\":2}}]}}],\"attributes\":{\"tensorduct\":{\"name\":\"b\"}"
        "}}";
    static const uint64_t shard[] = {0x04030201, 0, 2, 2, 2};
    mkdir("mutated", 0777);
    int refused = 0;
    for (int round = 0; round < 1500; round++) {
        char text[sizeof document];
        unsigned char stored[sizeof shard];
        memcpy(text, document, sizeof text);
        memcpy(stored, shard, sizeof stored);
        for (int count = 0; round && count < 40; count++) {
            char *letter = &text[random_below(sizeof text - 1)];
            if (*letter >= '0' && *letter <= '9' ? !random_below(3) : !count && round % 3 == 0)
                *letter = "0112489-n[{\""[random_below(round % 3 ? 7 : 12)];
        }
        if (round % 2)
            stored[random_below(sizeof stored)] =
                (unsigned char)random_below(round % 4 == 1 ? 9 : 256);
        write_text("mutated/zarr.json", text);
        write_bytes("mutated/0.0", stored, sizeof stored);
        bool is_valid = verifies("mutated");
        assert_true(is_valid || round);
        refused += !is_valid;
    }
    assert_in_range(refused, 500, 1400);
}

static int end(void **state) {
    duct_engine_destroy(engine);
    duct_engine_trim(NULL);
    return leave_scratch(state);
}

int main(void) {
    duct_memory host = DUCT_MEMORY_HOST, gpu = DUCT_MEMORY_CUDA;
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_prestate(tiles_of_any_shape_arrive, &host),
        cmocka_unit_test_prestate(tiles_of_any_shape_arrive, &gpu),
        cmocka_unit_test_prestate(saves_and_conversions_come_back, &host),
        cmocka_unit_test_prestate(saves_and_conversions_come_back, &gpu),
        cmocka_unit_test_prestate(each_engine_has_its_own_chunk_cache, &host),
        cmocka_unit_test_prestate(any_driver_call_may_fail, &gpu),
        cmocka_unit_test(mutated_metadata_and_shards_do_no_harm),
    };
    return cmocka_run_group_tests(tests, enter_scratch, end);
}
