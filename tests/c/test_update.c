/* Writes to Zarr arrays: from host and GPU memory, with every encoder, and with calls that fail. */
#include "failing_calls.h"
#include "support_bucket.h"
#include "support_gpu.h"
#include "support_server.h"
#include "transform/chunk/coding.h"
#include "update/order.h"

#include <semaphore.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

enum { RANK = 3, FILL = 7, SOURCE_BYTES = 4 << 20 };

static bool is_on_gpu;
static duct_store *store;
static unsigned char *source;
static char path[64];

static duct_status open_store(duct_engine *runner, duct_store **opened) {
    duct_open_options options = {sizeof options, runner, .storage_options = NULL};
    return duct_store_open(path, DUCT_STORE_CREATE, &options, opened, &last_error);
}

static void choose_path(const char *folder) {
    static unsigned serial;
    snprintf(path, sizeof path, "%s/%u.zarr", folder, serial++);
}

static int set_up(void **state) {
    (void)state;
    engine = engine_with(small_blocks(3, 8));
    buffer = buffer_of(is_on_gpu ? DUCT_MEMORY_CUDA : DUCT_MEMORY_HOST, SOURCE_BYTES);
    source = random_bytes(SOURCE_BYTES);
    assert_ok(duct_buffer_write(buffer, 0, source, SOURCE_BYTES, &last_error));
    choose_path(".");
    assert_ok(open_store(engine, &store));
    return 0;
}

static int tear_down(void **state) {
    (void)state;
    duct_store_close(store);
    duct_engine_destroy(engine);
    duct_buffer_destroy(buffer);
    free(source);
    assert_int_equal(order_held_bytes, 0);
    return 0;
}

static void need_codecs(void) {
    const struct codec *needed[] = {&blosc_codec, &zstd_codec,  &gzip_codec,
                                    &lz4_codec,   &bzip2_codec, &lzma_codec};
    for (size_t index = 0; index < COUNT_OF(needed); index++)
        if (needed[index]->missing_package)
            skip();
}

static duct_status create(duct_store *in, const char *name, const uint64_t *shape,
                          const uint64_t *chunks, const uint64_t *shards) {
    duct_array_options options = {
        sizeof options, DUCT_INT32, RANK, shape, chunks, shards, .fill_value = &(int32_t){FILL}};
    return duct_store_create_array(in, name, &options, &last_error);
}

static duct_region region_of(const char *name, uint64_t nbytes) {
    return (duct_region){sizeof(duct_region), name, duct_buffer_data(buffer), .nbytes = nbytes};
}

/* The caller frees the result. */
static void *read_back(duct_store *from, const char *name, size_t nbytes) {
    duct_checkpoint *checkpoint = NULL;
    duct_request request = {sizeof request, name, malloc(nbytes), .nbytes = nbytes};
    assert_ok(duct_store_checkpoint(from, &checkpoint, &last_error));
    assert_ok(duct_load(checkpoint, &request, 1, NULL, &last_error));
    duct_checkpoint_close(checkpoint);
    return request.data;
}

static void assert_holds(const char *name, const void *expected, size_t nbytes) {
    void *found = read_back(store, name, nbytes);
    assert_memory_equal(found, expected, nbytes);
    free(found);
}

struct random_write {
    duct_slice slices[RANK];
    uint64_t counts[RANK];
    int64_t strides[RANK], first;
    size_t item_bytes;
};

/* The axes lie in any order, and may repeat, go backwards, or have gaps too long to be copied. */
static struct random_write draw_write(const uint64_t *shape) {
    struct random_write write = {.item_bytes = random_below(2) ? 4 : 2};
    uint64_t reach = write.item_bytes, turn = random_below(RANK);
    for (size_t place = 0; place < RANK; place++) {
        size_t axis = (RANK - place + turn) % RANK;
        duct_slice *slice = &write.slices[axis];
        *slice = (duct_slice){0, shape[axis], 1};
        if (random_below(2)) {
            slice->start = random_below(shape[axis]);
            slice->stop = slice->start + 1 + random_below(shape[axis] - slice->start);
            slice->step = random_below(2) ? 1 : 1 + random_below(12);
        }
        uint64_t gaps =
            (write.counts[axis] = divide_up(slice->stop - slice->start, slice->step)) - 1;
        uint64_t stride = (uint64_t[]){reach, reach, 2 * reach, reach + 20000, 0}[random_below(5)];
        stride = reach + gaps * stride <= SOURCE_BYTES ? stride : 0;
        reach += gaps * stride;
        write.strides[axis] = random_below(4) ? (int64_t)stride : -(int64_t)stride;
        write.first += write.strides[axis] < 0 ? (int64_t)(gaps * stride) : 0;
    }
    return write;
}

UNWATCHED static void apply(const struct random_write *write, const uint64_t *shape,
                            int32_t *array) {
    const uint64_t *counts = write->counts;
    for (uint64_t number = 0; number < counts[0] * counts[1] * counts[2]; number++) {
        uint64_t place[] = {number / counts[2] / counts[1], number / counts[2] % counts[1],
                            number % counts[2]};
        uint64_t to = 0;
        int64_t from = write->first;
        for (size_t axis = 0; axis < RANK; axis++) {
            to = to * shape[axis] + write->slices[axis].start +
                 place[axis] * write->slices[axis].step;
            from += (int64_t)place[axis] * write->strides[axis];
        }
        array[to] = 0;
        memcpy(&array[to], source + from, write->item_bytes);
    }
}

static void random_writes_take_effect_in_order(void **state) {
    (void)state;
    need_codecs();
    enum { WRITES_AT_ONCE = 6 };
    const char *rounds = getenv("TENSORDUCT_TEST_ROUNDS");
    for (long round = 0; round < (runs_slowly() ? 2 : 6) * (rounds ? strtol(rounds, NULL, 10) : 1);
         round++) {
        uint64_t shape[RANK], chunks[RANK], shards[RANK], count = 1;
        for (size_t axis = 0; axis < RANK; axis++) {
            count *= shape[axis] = 1 + random_below(axis == (size_t)round % RANK ? 400 : 50);
            chunks[axis] = shape[axis] / (1 + random_below(5)) + 1;
            shards[axis] = chunks[axis] * (1 + random_below(3));
        }
        char name[24];
        snprintf(name, sizeof name, "g/%ld", round);
        assert_ok(create(store, name, shape, chunks, round % 2 ? shards : NULL));
        int32_t *expected = malloc(count * sizeof *expected);
        for (size_t index = 0; index < count; index++)
            expected[index] = FILL;
        duct_future *futures[WRITES_AT_ONCE];
        for (size_t index = 0; index < WRITES_AT_ONCE; index++) {
            struct random_write write = draw_write(shape);
            duct_region region = region_of(name, write.counts[0] * write.counts[1] *
                                                     write.counts[2] * write.item_bytes);
            region.data = (const char *)region.data + write.first;
            region.dtype = write.item_bytes == 2 ? DUCT_UINT16 : DUCT_INT32;
            region.slices = write.slices;
            region.slice_count = RANK;
            region.strides = write.strides;
            duct_write_options options = {sizeof options,
                                          .snapshot = index % 2 ? DUCT_ON : DUCT_OFF};
            assert_ok(
                duct_store_write_async(store, &region, &options, &futures[index], &last_error));
            apply(&write, shape, expected);
        }
        for (size_t index = 0; index < WRITES_AT_ONCE; index++)
            assert_ok(finish(futures[index]));
        assert_holds(name, expected, count * sizeof *expected);
        free(expected);
    }
}

#define V2(rest)                                                                                   \
    "{\"zarr_format\":2,\"shape\":[50,9],\"chunks\":[33,7],\"dtype\":\">i4\",\"fill_value\":0,"    \
    "\"order\":\"F\"," rest "}"
#define SHARD(shape, codecs)                                                                       \
    "{\"name\":\"sharding_indexed\",\"configuration\":{\"chunk_shape\":" shape                     \
    ",\"index_codecs\":[\"bytes\",\"crc32c\"],\"codecs\":[" codecs "]}}"
#define V3(codecs)                                                                                 \
    "{\"zarr_format\":3,\"node_type\":\"array\",\"shape\":[50,9],\"data_type\":\"int32\","         \
    "\"fill_value\":0,\"chunk_key_encoding\":{\"name\":\"default\"},\"chunk_grid\":{\"name\":"     \
    "\"regular\",\"configuration\":{\"chunk_shape\":[32,8]}},\"codecs\":[" codecs "]}"

static void every_encoder_takes_bytes_that_do_not_shrink(void **state) {
    (void)state;
    need_codecs();
    static const char *const documents[] = {
        V2("\"filters\":[{\"id\":\"delta\",\"dtype\":\">i4\"}],\"compressor\":{\"id\":\"lzma\"}"),
        V2("\"filters\":[{\"id\":\"shuffle\",\"elementsize\":5}],\"compressor\":{\"id\":\"bz2\"}"),
        V2("\"filters\":[{\"id\":\"crc32\"},{\"id\":\"lz4\"}],\"compressor\":{\"id\":\"zlib\"}"),
        V2("\"filters\":[{\"id\":\"fletcher32\"}],\"compressor\":{\"id\":\"blosc\"}"),
        V2("\"filters\":[{\"id\":\"fixedscaleoffset\",\"scale\":2,\"offset\":1,\"dtype\":\">i4\","
           "\"astype\":\"<i8\"}],\"compressor\":{\"id\":\"gzip\",\"level\":9}"),
        V3(SHARD("[16,4]", SHARD("[2,4]", "\"bytes\",\"zstd\""))),
        V3(SHARD("[16,4]", "\"bytes\"") ",\"crc32c\""),
        V3("{\"name\":\"numcodecs.delta\"},{\"name\":\"transpose\",\"configuration\":{\"order\":[1,"
           "0]}},\"bytes\""),
    };
    enum { ROW_BYTES = 9 * 4, NBYTES = 50 * ROW_BYTES };
    for (size_t index = 0; index < COUNT_OF(documents); index++) {
        char file[96];
        duct_store_close(store);
        choose_path(".");
        assert_int_equal(mkdir(path, S_IRWXU), 0);
        snprintf(file, sizeof file, "%s/%s", path,
                 strstr(documents[index], "node_type") ? "zarr.json" : ".zarray");
        write_text(file, documents[index]);
        assert_ok(open_store(engine, &store));
        duct_region region = region_of("", NBYTES);
        assert_ok(duct_store_write(store, &region, NULL, &last_error));
        assert_ok(duct_store_resize(store, "", (uint64_t[]){21, 9}, 2, &last_error));
        assert_ok(duct_store_resize(store, "", (uint64_t[]){50, 9}, 2, &last_error));
        unsigned char expected[NBYTES] = {0};
        memcpy(expected, source, 21 * (size_t)ROW_BYTES);
        assert_holds("", expected, NBYTES);
    }
}

static void values_are_encoded_by_the_attributes(void **state) {
    (void)state;
    duct_array_options array = {sizeof array,
                                DUCT_INT16,
                                1,
                                (uint64_t[]){4},
                                .attributes = "{\"scale_factor\":0.5,\"_FillValue\":-1}",
                                .compress = DUCT_OFF};
    assert_ok(duct_store_create_array(store, "a", &array, &last_error));
    assert_ok(duct_store_set_attributes(store, "a", "{\"add_offset\":10}", NULL, 0, &last_error));
    const float given[] = {10.25F, 10.75F, __builtin_nanf(""), -6};
    assert_ok(duct_buffer_write(buffer, 0, given, sizeof given, &last_error));
    duct_region region = region_of("a", sizeof given);
    region.dtype = DUCT_FLOAT32;
    assert_failure(duct_store_write(store, &region, NULL, &last_error), DUCT_ERROR_ARGUMENT, "/a",
                   "it is packed");
    duct_write_options options = {sizeof options, .encode = DUCT_ON};
    assert_ok(duct_store_write(store, &region, &options, &last_error));
    assert_holds("a", (int16_t[]){0, 2, -1, -32}, 4 * sizeof(int16_t));
    region.nbytes--;
    assert_failure(duct_store_write(store, &region, &options, &last_error), DUCT_ERROR_ARGUMENT,
                   "/a", "has 4 elements");
}

static const uint64_t field[] = {8, 256, 256}, field_chunks[] = {4, 64, 64};
#define FIELD_BYTES (2 * MIB)

static void a_gpu_source_crosses_in_large_copies_after_its_stream(void **state) {
    (void)state;
    need_codecs();
    if (!is_on_gpu)
        skip();
    assert_ok(create(store, "a", field, field_chunks, NULL));
    enter_primary(0);
    cuda_stream stream;
    sem_t go;
    sem_init(&go, 0, 0);
    assert_cuda(cuda.stream_create(&stream, CUDA_STREAM_NON_BLOCKING));
    assert_cuda(caller.launch_host(stream, wait_for_post, &go));
    assert_cuda(caller.fill_async((uintptr_t)duct_buffer_data(buffer), 9, FIELD_BYTES, stream));
    long copies = controls ? controls->copies : 0,
         pageable = controls ? controls->pageable_copies : 0;
    duct_region region = region_of("a", FIELD_BYTES);
    duct_write_options options = {sizeof options, .snapshot = DUCT_OFF};
    duct_future *first, *cancelled;
    region.stream = stream;
    assert_ok(duct_store_write_async(store, &region, &options, &first, &last_error));
    /* This one need not wait for the stream, but for the first. */
    region = (duct_region){sizeof region, "a", source, FIELD_BYTES, .memory = DUCT_MEMORY_HOST};
    assert_ok(duct_store_write_async(store, &region, NULL, &cancelled, &last_error));
    assert_false(duct_future_poll(cancelled, 0.02));
    duct_future_cancel(cancelled);
    assert_int_equal(finish(cancelled), DUCT_ERROR_CANCELLED);
    sem_post(&go);
    assert_ok(finish(first));
    assert_true(!controls || controls->copies - copies <= (long)(FIELD_BYTES / (128 * KIB)));
    assert_true(!controls || controls->pageable_copies == pageable);
    assert_holds("a", memset(source, 9, FIELD_BYTES), FIELD_BYTES);
    assert_cuda(cuda.stream_destroy(stream));
    assert_cuda(cuda.context_pop(&(cuda_context){0}));
}

static void any_driver_call_may_fail(void **state) {
    (void)state;
    need_codecs();
    if (!controls)
        skip();
    assert_ok(create(store, "a", (uint64_t[]){2, 256, 256}, field, NULL));
    size_t failures = 0;
    for (struct sweep sweep = {.nth = 1}; sweep_goes_on(&sweep);) {
        duct_region region = region_of("a", FIELD_BYTES / 4);
        region.data = (const char *)region.data + 4 * sweep.nth;
        const unsigned char *expected = source + 4 * sweep.nth;
        duct_future *future;
        controls->calls = 0;
        controls->failing_call = sweep.nth;
        duct_status status = duct_store_write_async(store, &region, NULL, &future, &last_error);
        status = status ? status : finish(future);
        controls->failing_call = 0;
        sweep_note(&sweep, controls->calls >= sweep.nth);
        failures += status != DUCT_OK;
        if (!status)
            assert_holds("a", expected, region.nbytes);
    }
    assert_true(failures > 0);
}

static const uint64_t small[] = {2, 3, 6};
enum { SMALL_ELEMENTS = 2 * 3 * 6 };

/* An array whose fill value is not its _FillValue is replaced, grown, and removed. */
static duct_status grow_and_remove(duct_store *changed) {
    duct_array_options array = {sizeof array,
                                DUCT_INT16,
                                1,
                                (uint64_t[]){1},
                                (uint64_t[]){2},
                                (uint64_t[]){4},
                                .attributes = "{\"_FillValue\":-1}",
                                .compress = DUCT_OFF,
                                .overwrite = 1};
    duct_status status = duct_store_create_array(changed, "b", &array, &last_error);
    if (status ||
        (status = duct_store_replace_key(changed, "b", "c.0", NULL, 0, "bad", 3, &last_error)) ||
        (status = duct_store_create_array(changed, "b", &array, &last_error)) ||
        (status = duct_store_resize(changed, "b", (uint64_t[]){3}, 1, &last_error)))
        return status;
    return duct_store_remove_array(changed, "b", &last_error);
}

static void new_elements_are_missing_until_the_array_is_removed(void **state) {
    (void)state;
    duct_array_options array = {
        sizeof array,        DUCT_INT16,         2,
        (uint64_t[]){1, 1},  (uint64_t[]){2, 2}, .attributes = "{\"_FillValue\":-1}",
        .compress = DUCT_OFF};
    assert_ok(duct_store_create_array(store, "a", &array, &last_error));
    assert_ok(duct_store_resize(store, "a", (uint64_t[]){3, 2}, 2, &last_error));
    assert_holds("a", (int16_t[]){0, -1, -1, -1, -1, -1}, 6 * sizeof(int16_t));
    assert_failure(duct_store_replace_key(store, "a", "c.0.0", "old", 3, "new", 3, &last_error),
                   DUCT_ERROR_IO, "/a", "another writer");
    assert_ok(duct_store_remove_array(store, "a", &last_error));
    assert_failure(duct_store_remove_array(store, "a", &last_error), DUCT_ERROR_NO_TENSOR, "/a",
                   "no such array");
}

static duct_status change_in_every_way(duct_store *changed) {
    duct_region whole = region_of("g/a", SMALL_ELEMENTS * sizeof(int32_t)), part = whole;
    part.nbytes /= 4;
    part.dtype = DUCT_UINT16;
    part.slices = &(duct_slice){1, 2, 1};
    part.slice_count = 1;
    duct_future *future = NULL;
    duct_status status =
        create(changed, "g/a", small, (uint64_t[]){2, 2, 2}, (uint64_t[]){2, 4, 4});
    if (status || (status = duct_store_write(changed, &whole, NULL, &last_error)) ||
        (status = duct_store_write_async(changed, &part, NULL, &future, &last_error)) ||
        (status = finish(future)) || (status = grow_and_remove(changed)) ||
        (status = duct_store_set_attributes(changed, "g/a", "{\"x\":1}", NULL, 0, &last_error)))
        return status;
    return duct_store_resize(changed, "g/a", (uint64_t[]){2, 3, 3}, RANK, &last_error);
}

static void assert_changed(duct_store *changed) {
    int32_t *found = read_back(changed, "g/a", SMALL_ELEMENTS / 2 * sizeof *found);
    for (size_t index = 0; index < SMALL_ELEMENTS / 2; index++) {
        size_t place = index % 9 / 3 * 6 + index % 3, width = index < 9 ? 4 : 2;
        int32_t expected = 0;
        memcpy(&expected, source + place * width, width);
        assert_int_equal(found[index], expected);
    }
    free(found);
}

static void sweep_changes(const char *folder, enum call_kind kind, unsigned stride) {
    size_t failures = 0, descriptors = count_entries("/proc/self/fd");
    for (struct sweep sweep = {.nth = 1}; sweep_goes_on(&sweep);) {
        duct_store *changed = NULL;
        choose_path(folder);
        failing_calls.count = 0;
        failing_calls.first_failing = failing_calls.last_failing = sweep.nth;
        failing_calls.kind = kind;
        duct_status status = open_store(engine, &changed);
        status = status ? status : change_in_every_way(changed);
        failing_calls.kind = NO_CALLS;
        if (status && (status != (kind == ALLOCATIONS ? DUCT_ERROR_MEMORY : DUCT_ERROR_IO) ||
                       status != last_error.status))
            fail_msg("call %ld: status %d: %s", sweep.nth, status, last_error.message);
        if (!status)
            assert_changed(changed);
        failures += status != DUCT_OK;
        duct_store_close(changed);
        sweep_note(&sweep, failing_calls.count >= sweep.nth);
        sweep_skip(&sweep, stride);
    }
    duct_engine_trim(engine);
    duct_engine_trim(NULL);
    assert_true(failures > 0);
    assert_true(count_entries("/proc/self/fd") <= descriptors);
}

static void any_call_may_fail(void **state) {
    (void)state;
    need_codecs();
    sweep_changes(".", ALLOCATIONS, 16);
    sweep_changes(".", READS, 8);
    sweep_changes(".", WRITES, 4);
}

static void any_allocation_may_fail_in_a_bucket(void **state) {
    (void)state;
    need_codecs();
    need_real_kernel();
    struct server *server = server_start();
    duct_bucket *bucket = NULL;
    empty_bucket();
    use_bucket(server->url);
    bool has_urls = !duct_bucket_open("s3://bucket/", NULL, &bucket, NULL);
    duct_bucket_close(bucket);
    if (has_urls)
        sweep_changes("s3://bucket", ALLOCATIONS, 600);
    use_bucket(NULL);
    server_stop(server);
    if (!has_urls)
        skip();
}

static void a_shrink_in_a_bucket_leaves_blanks(void **state) {
    (void)state;
    need_codecs();
    need_real_kernel();
    struct server *server = server_start();
    duct_bucket *bucket = NULL;
    empty_bucket();
    use_bucket(server->url);
    bool has_urls = !duct_bucket_open("s3://bucket/", NULL, &bucket, NULL);
    duct_bucket_close(bucket);
    for (int is_sharded = 0; has_urls && is_sharded < 2; is_sharded++) {
        const uint64_t cell[] = {1, 3, 6};
        int32_t expected[SMALL_ELEMENTS];
        duct_region whole = region_of("a", sizeof expected);
        duct_store_close(store);
        choose_path("s3://bucket");
        assert_ok(open_store(engine, &store));
        assert_ok(create(store, "a", small, (uint64_t[]){1, 3, is_sharded ? 3 : 6},
                         is_sharded ? cell : NULL));
        assert_ok(duct_store_write(store, &whole, NULL, &last_error));
        assert_ok(duct_store_resize(store, "a", cell, RANK, &last_error));
        duct_store_close(store);
        assert_ok(open_store(engine, &store));
        assert_ok(duct_store_resize(store, "a", small, RANK, &last_error));
        for (size_t index = 0; index < SMALL_ELEMENTS; index++)
            expected[index] = FILL;
        memcpy(expected, source, sizeof expected / 2);
        assert_holds("a", expected, sizeof expected);
    }
    use_bucket(NULL);
    server_stop(server);
    if (!has_urls)
        skip();
}

static void opening_mends_consolidated_metadata(void **state) {
    (void)state;
    need_codecs();
    char file[96], text[4096];
    snprintf(file, sizeof file, "%s/zarr.json", path);
    assert_ok(create(store, "lost", small, NULL, NULL));
    for (struct sweep sweep = {.nth = 1}; sweep_goes_on(&sweep);) {
        write_text(file, "{\"zarr_format\":3,\"node_type\":\"group\",\"consolidated_metadata\":{"
                         "\"kind\":\"inline\",\"must_understand\":false,\"metadata\":{}}}");
        duct_store *again = NULL;
        failing_calls.count = 0;
        failing_calls.first_failing = failing_calls.last_failing = sweep.nth;
        failing_calls.kind = ALLOCATIONS;
        duct_status status = open_store(engine, &again);
        failing_calls.kind = NO_CALLS;
        sweep_note(&sweep, failing_calls.count >= sweep.nth);
        duct_store_close(again);
        FILE *root = fopen(file, "r");
        assert_non_null(root);
        text[fread(text, 1, sizeof text - 1, root)] = '\0';
        fclose(root);
        if (status ? status != DUCT_ERROR_MEMORY : !strstr(text, "\"lost\""))
            fail_msg("allocation %ld: status %d: %s", sweep.nth, status, last_error.message);
    }
}

/* An argument is a pattern for the tests to run. */
int main(int count, char **arguments) {
    cmocka_set_test_filter(count > 1 ? arguments[1] : NULL);
    is_on_gpu = has_gpu();
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup_teardown(random_writes_take_effect_in_order, set_up, tear_down),
        cmocka_unit_test_setup_teardown(every_encoder_takes_bytes_that_do_not_shrink, set_up,
                                        tear_down),
        cmocka_unit_test_setup_teardown(values_are_encoded_by_the_attributes, set_up, tear_down),
        cmocka_unit_test_setup_teardown(a_gpu_source_crosses_in_large_copies_after_its_stream,
                                        set_up, tear_down),
        cmocka_unit_test_setup_teardown(new_elements_are_missing_until_the_array_is_removed, set_up,
                                        tear_down),
        cmocka_unit_test_setup_teardown(any_driver_call_may_fail, set_up, tear_down),
        cmocka_unit_test_setup_teardown(any_call_may_fail, set_up, tear_down),
        cmocka_unit_test_setup_teardown(any_allocation_may_fail_in_a_bucket, set_up, tear_down),
        cmocka_unit_test_setup_teardown(a_shrink_in_a_bucket_leaves_blanks, set_up, tear_down),
        cmocka_unit_test_setup_teardown(opening_mends_consolidated_metadata, set_up, tear_down),
    };
    return cmocka_run_group_tests(tests, enter_scratch, leave_scratch);
}
