/* Checkpoints that are opened from a table of chunks. */
#include "failing_calls.h"
#include "support_gpu.h"
#include "support_server.h"
#include "transform/chunk/coding.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include <utime.h>

/* Each array has a row in each chunk. A long row can bypass the page cache. */
enum { ROWS = 12, LONG_ROW = 140000, SHORT_ROW = 2000, FILL = 7, FILES = 3 };
enum { SHUFFLED, RAW, PLAIN, ARRAYS };
enum { SKIPS_SHUFFLE = 1 << 1 };

static const char *const names[ARRAYS] = {"shuffled", "group/raw", "plain"};
static const char *const files[FILES] = {"zero", "one", "whole"};
static size_t row_bytes[ARRAYS] = {SHORT_ROW, SHORT_ROW, SHORT_ROW};
static size_t starts[ARRAYS + 1];
static unsigned char *values, *inline_data;
static duct_chunk chunks[ARRAYS][ROWS];
static size_t chunk_counts[ARRAYS];
static atomic_int listings;
static uint64_t gpu_bytes; /* that the latest load decoded there */

/* At an odd offset, unless it is to be the whole file. */
static uint64_t append(const char *path, const void *data, size_t nbytes) {
    FILE *file = fopen(path, "a");
    if (strcmp(path, "whole") != 0)
        fputs("...", file);
    uint64_t offset = (uint64_t)ftell(file);
    assert_int_equal(fwrite(data, 1, nbytes, file), nbytes);
    fclose(file);
    assert_int_equal(utime(path, &(struct utimbuf){1000, 1000}), 0);
    return offset;
}

static void store_row(size_t array, size_t row) {
    size_t nbytes = row_bytes[array];
    unsigned char *plain = values + starts[array] + row * nbytes, *stored = malloc(nbytes);
    duct_chunk chunk = {.index = row, .nbytes = nbytes, .file = row / 3 % 2};
    chunk.skipped = array == SHUFFLED && row % 5 == 1 ? SKIPS_SHUFFLE : 0;
    for (size_t at = 0; at < nbytes; at++)
        stored[array == SHUFFLED && !chunk.skipped ? at % 4 * (nbytes / 4) + at / 4 : at] =
            plain[at];
    if (row == 4) {
        for (size_t at = 0; at < nbytes; at++)
            plain[at] = at % 4 ? 0 : FILL;
    } else {
        if (row == 9) {
            chunk.file = DUCT_INLINE;
            memcpy(inline_data + (chunk.offset = 1 + array * LONG_ROW), stored, nbytes);
        } else if (row == 10 && array == SHUFFLED) {
            chunk = (duct_chunk){row, append("whole", stored, nbytes), DUCT_WHOLE_FILE, 2, 0};
        } else {
            chunk.offset = append(files[chunk.file], stored, nbytes);
        }
        chunks[array][chunk_counts[array]++] = chunk;
    }
    free(stored);
}

static int write_files(void **state) {
    (void)state;
    for (size_t array = 0; array < ARRAYS; array++)
        starts[array + 1] = starts[array] + ROWS * row_bytes[array];
    values = random_bytes(starts[ARRAYS]);
    inline_data = calloc(2, LONG_ROW);
    for (size_t array = 0; array < PLAIN; array++) {
        chunk_counts[array] = 0;
        for (size_t row = ROWS; row-- > 0;)
            store_row(array, row);
    }
    size_t nbytes = ROWS * (size_t)SHORT_ROW;
    chunks[PLAIN][0] =
        (duct_chunk){0, append("zero", values + starts[PLAIN], nbytes), nbytes, 0, 0};
    chunk_counts[PLAIN] = 1;
    listings = 0;
    return 0;
}

static int write_long_rows(void **state) {
    row_bytes[SHUFFLED] = LONG_ROW;
    return write_files(state);
}

static int remove_files(void **state) {
    (void)state;
    row_bytes[SHUFFLED] = SHORT_ROW;
    for (size_t index = 0; index < FILES; index++)
        unlink(files[index]);
    free(values);
    free(inline_data);
    return 0;
}

static duct_status add_array(duct_table *table, size_t array) {
    char text[512];
    snprintf(
        text, sizeof text,
        "{\"zarr_format\":3,\"node_type\":\"array\",\"shape\":[%d,%zu],\"data_type\":\"uint32\","
        "\"chunk_grid\":{\"name\":\"regular\",\"configuration\":{\"chunk_shape\":[%d,%zu]}},"
        "\"chunk_key_encoding\":\"default\",\"fill_value\":%d,\"codecs\":[\"bytes\"%s]}",
        ROWS, row_bytes[array] / 4, array == PLAIN ? ROWS : 1, row_bytes[array] / 4, FILL,
        array == SHUFFLED ? ",\"numcodecs.shuffle\"" : "");
    duct_table_node node = {sizeof node, names[array], text, .attribute_types = "{\"a\":\"int8\"}"};
    return duct_table_add_node(table, &node, &last_error);
}

static bool list_chunks(void *user, duct_table *table, size_t node, duct_error *error) {
    (void)user;
    listings++;
    return !duct_table_set_chunks(table, node, chunks[node], chunk_counts[node], inline_data,
                                  2 * (size_t)LONG_ROW, error);
}

static duct_status open_table(const char *path, duct_engine *runner, duct_checkpoint **checkpoint) {
    duct_table *table = NULL;
    duct_open_options options = {sizeof options, .engine = runner};
    duct_table_node omitted = {sizeof omitted, "text", .problem = "its elements are strings"};
    duct_status status = duct_table_create(path, &options, &table, &last_error);
    if (!status)
        status = duct_table_add_files(table, files + 1, FILES - 1, NULL, &last_error);
    for (size_t array = 0; !status && array < ARRAYS; array++)
        status = add_array(table, array);
    if (!status)
        status = duct_table_add_node(table, &omitted, &last_error);
    if (!status)
        status = duct_table_set_chunks(table, PLAIN, chunks[PLAIN], 1, NULL, 0, &last_error);
    if (!status)
        status =
            duct_checkpoint_open_table(table, NULL, list_chunks, NULL, checkpoint, &last_error);
    duct_table_close(table);
    return status;
}

static duct_status load(duct_checkpoint *checkpoint, size_t first, size_t end, duct_buffer *to) {
    duct_request requests[ARRAYS];
    for (size_t array = first; array < end; array++)
        requests[array] = (duct_request){sizeof *requests, .name = names[array],
                                         .data = (char *)duct_buffer_data(to) + starts[array],
                                         .nbytes = starts[array + 1] - starts[array]};
    duct_future *future = NULL;
    duct_status status =
        duct_load_async(checkpoint, requests + first, end - first, NULL, &future, &last_error);
    if (status)
        return status;
    status = duct_future_wait(future, &last_error);
    const duct_report *report = duct_future_report(future);
    gpu_bytes = 0;
    for (size_t index = 0; !status && index < report->decoding_count; index++)
        if (strcmp(report->decodings[index]->side, "gpu") == 0)
            gpu_bytes += report->decodings[index]->bytes;
    duct_future_release(future);
    return status;
}

static void assert_loads(const char *path, duct_engine_options options, duct_memory memory) {
    duct_engine *runner = engine_with(options);
    duct_buffer *to = buffer_of(memory, starts[ARRAYS]);
    unsigned char *zeros = calloc(1, starts[ARRAYS]);
    assert_ok(duct_buffer_write(to, 0, zeros, starts[ARRAYS], &last_error));
    free(zeros);
    duct_checkpoint *checkpoint = NULL;
    assert_ok(open_table(path, runner, &checkpoint));
    assert_ok(load(checkpoint, 0, ARRAYS, to));
    assert_buffer_holds(to, 0, values, starts[ARRAYS]);
    assert_true(options.decode_on != DUCT_DECODE_GPU || !HAS_KERNELS ||
                gpu_bytes > starts[RAW] / 2);
    for (size_t round = 0; round < 8; round++) { /* through the chunk cache */
        size_t array = random_below(ARRAYS), row = random_below(ROWS), start = random_below(400);
        duct_slice slices[] = {{row, row + 1, 1}, {start, start + 100, 1}};
        duct_request request = {sizeof request, .name = names[array], .data = duct_buffer_data(to),
                                .nbytes = 400,  .slices = slices,     .slice_count = 2};
        assert_ok(duct_load(checkpoint, &request, 1, NULL, &last_error));
        assert_buffer_holds(to, 0, values + starts[array] + row * row_bytes[array] + 4 * start,
                            400);
    }
    duct_future *future = NULL;
    assert_ok(duct_verify_async(checkpoint, NULL, &future, &last_error));
    assert_ok(finish(future));
    assert_ok(duct_checkpoint_check_in_place(checkpoint, &last_error));
    duct_checkpoint_close(checkpoint);
    duct_buffer_destroy(to);
    duct_engine_destroy(runner);
}

static void every_route_gives_the_values(void **state) {
    (void)state;
    duct_engine_options options = small_blocks(3, 4);
    for (options.route = DUCT_ROUTE_AUTO; options.route <= DUCT_ROUTE_UNCACHED; options.route++)
        for (options.io_uring = DUCT_OFF; options.io_uring <= DUCT_ON; options.io_uring++)
            assert_loads("zero", options, DUCT_MEMORY_HOST);
    options.route = DUCT_ROUTE_UNCACHED;
    options.io_uring = DUCT_ON;
    options.decode_on = DUCT_DECODE_GPU;
    if (has_gpu())
        assert_loads("zero", options, DUCT_MEMORY_CUDA);
}

static void both_sides_decode_for_a_gpu(void **state) {
    (void)state;
    if (!has_gpu())
        skip();
    duct_engine_options options = small_blocks(3, 4);
    options.log = DUCT_LOG_OFF;
    const char *needed = getenv("TENSORDUCT_TEST_NEED_ROUTES");
    duct_route last = !needed                  ? DUCT_ROUTE_UNCACHED
                      : strstr(needed, "fgds") ? DUCT_ROUTE_FGDS
                                               : DUCT_ROUTE_CUFILE;
    for (options.route = DUCT_ROUTE_AUTO; options.route <= last; options.route++)
        for (options.decode_on = DUCT_DECODE_HOST; options.decode_on <= DUCT_DECODE_GPU;
             options.decode_on++) {
            evict("one");
            assert_loads("zero", options, DUCT_MEMORY_CUDA);
        }
}

static void a_server_gives_the_values_and_no_local_file(void **state) {
    struct server *server = *state;
    char url[64];
    snprintf(url, sizeof url, "%s/zero", server->url);
    duct_table *table = NULL;
    if (duct_table_create(url, NULL, &table, &last_error) == DUCT_ERROR_UNSUPPORTED)
        skip(); /* a build without libcurl */
    char *local = realpath("one", NULL);
    assert_failure(duct_table_add_files(table, (const char *[]){local}, 1, NULL, &last_error),
                   DUCT_ERROR_PERMISSION, url, "only URLs");
    duct_table_close(table);
    free(local);
    assert_loads(url, small_blocks(3, 4), DUCT_MEMORY_HOST);
    if (has_gpu()) {
        duct_engine_options options = small_blocks(3, 4);
        options.decode_on = DUCT_DECODE_GPU;
        assert_loads(url, options, DUCT_MEMORY_CUDA);
    }
}

static void chunks_are_listed_once_and_only_when_needed(void **state) {
    (void)state;
    duct_checkpoint *checkpoint = NULL;
    duct_buffer *to = buffer_of(DUCT_MEMORY_HOST, starts[ARRAYS]);
    assert_ok(open_table("zero", NULL, &checkpoint));
    assert_string_equal(duct_checkpoint_format(checkpoint), "table");
    assert_string_equal(duct_checkpoint_node(checkpoint, 0)->problem, "its elements are strings");
    const duct_tensor *plain = duct_checkpoint_tensor(checkpoint, PLAIN);
    assert_true(plain->is_plain && plain->offset == chunks[PLAIN]->offset);
    assert_string_equal(plain->attribute_types, "{\"a\":\"int8\"}");
    for (int round = 0; round < 2; round++)
        assert_ok(load(checkpoint, RAW, ARRAYS, to));
    assert_int_equal(listings, 1);
    chunks[SHUFFLED]->index = ROWS;
    assert_failure(load(checkpoint, 0, ARRAYS, to), DUCT_ERROR_FORMAT, "zero", "only 12 chunks");
    duct_checkpoint_close(checkpoint);
    duct_buffer_destroy(to);
}

static void a_file_that_changes_fails_the_read(void **state) {
    (void)state;
    duct_checkpoint *checkpoint = NULL;
    duct_buffer *to = buffer_of(DUCT_MEMORY_HOST, starts[ARRAYS]);
    assert_ok(open_table("zero", NULL, &checkpoint));
    append("one", "", 0);
    assert_failure(load(checkpoint, RAW, PLAIN, to), DUCT_ERROR_IO, "one", "changed");
    assert_int_equal(last_error.system_error, ESTALE);
    assert_ok(load(checkpoint, PLAIN, ARRAYS, to));
    assert_int_equal(rename("one", "zero"), 0);
    assert_failure(load(checkpoint, PLAIN, ARRAYS, to), DUCT_ERROR_IO, "zero", "replaced");
    assert_int_equal(duct_checkpoint_check_in_place(checkpoint, NULL), DUCT_ERROR_IO);
    duct_checkpoint_close(checkpoint);
    duct_buffer_destroy(to);
}

static void a_conversion_gives_the_values_and_spares_the_files(void **state) {
    (void)state;
    duct_table *table = NULL;
    duct_checkpoint *checkpoint = NULL;
    assert_ok(duct_table_create("zero", NULL, &table, &last_error));
    assert_ok(duct_table_add_files(table, files + 1, FILES - 1, NULL, &last_error));
    for (size_t array = 0; array < ARRAYS; array++)
        assert_ok(add_array(table, array));
    assert_ok(duct_checkpoint_open_table(table, NULL, list_chunks, NULL, &checkpoint, &last_error));
    duct_table_close(table);
    duct_save_options options = {sizeof options, .durable = DUCT_OFF, .format = "safetensors"};
    duct_future *future = NULL;
    assert_failure(duct_convert_async(checkpoint, "one", &options, &future, &last_error),
                   DUCT_ERROR_ARGUMENT, "one", "its source is read from");
    options.format = NULL;
    assert_ok(duct_convert_async(checkpoint, "out.zarr", &options, &future, &last_error));
    assert_ok(finish(future));
    duct_checkpoint_close(checkpoint);
    duct_buffer *to = buffer_of(DUCT_MEMORY_HOST, starts[ARRAYS]);
    assert_ok(load(checkpoint = open_on(NULL, "out.zarr"), 0, ARRAYS, to));
    assert_buffer_holds(to, 0, values, starts[ARRAYS]);
    duct_checkpoint_close(checkpoint);
    duct_buffer_destroy(to);
}

static void a_wrong_chunk_is_named(void **state) {
    (void)state;
    static const struct {
        duct_chunk chunk;
        const char *cause;
    } cases[] = {
        {{1, 0, SHORT_ROW, 0, 0}, "twice"},
        {{0, 0, SHORT_ROW, 1, 0}, "no file 1"},
        {{0, 0, 0, 0, 0}, "cannot be 0 bytes"},
        {{0, INT64_MAX, SHORT_ROW, 0, 0}, "cannot be"},
        {{0, 1, DUCT_WHOLE_FILE, 0, 0}, "cannot be"},
        {{0, 1, SHORT_ROW, DUCT_INLINE, 0}, "cannot be"},
        {{0, 0, SHORT_ROW, 0, 2}, "lacks"},
        {{0, 0, SHORT_ROW, 0, 1}, "into bytes"},
        {{0, 0, SHORT_ROW - 1, 0, 0}, "1999 bytes"},
        {{0, 0, DUCT_WHOLE_FILE, 0, 0}, "must have 2000"},
        {{0, GIB, SHORT_ROW, 0, 0}, "truncated"},
    };
    duct_buffer *to = buffer_of(DUCT_MEMORY_HOST, starts[ARRAYS]);
    for (size_t index = 0; index < COUNT_OF(cases); index++) {
        duct_table *table = NULL;
        duct_checkpoint *checkpoint = NULL;
        assert_ok(duct_table_create("zero", NULL, &table, &last_error));
        assert_ok(add_array(table, RAW));
        duct_chunk both[] = {cases[index].chunk, {1, 0, SHORT_ROW, 0, 0}};
        duct_status status =
            duct_table_set_chunks(table, 0, both, 2, values, SHORT_ROW, &last_error);
        assert_ok(duct_checkpoint_open_table(table, NULL, NULL, NULL, &checkpoint, &last_error));
        assert_failure(status ? status : load(checkpoint, RAW, PLAIN, to), DUCT_ERROR_FORMAT,
                       "zero", cases[index].cause);
        if (status)
            assert_failure(load(checkpoint, RAW, PLAIN, to), DUCT_ERROR_ARGUMENT, "zero", "listed");
        assert_failure(add_array(table, PLAIN), DUCT_ERROR_ARGUMENT, "zero", "has been opened");
        duct_checkpoint_close(checkpoint);
        duct_table_close(table);
    }
    duct_buffer_destroy(to);
}

static void hdf5s_lz4_stays_within_bounds(void **state) {
    (void)state;
    if (!hdf5_lz4_codec.decode)
        skip();
    /* Six bytes in blocks of four: one of literals, and one that is not compressed. */
    static const char frame[] = "\0\0\0\0\0\0\0\6\0\0\0\4"
                                "\0\0\0\5\100abcd"
                                "\0\0\0\2ef";
    size_t refused = 0;
    for (int round = 0; round < 2000; round++) {
        size_t length = sizeof frame - 1 - (round % 2 ? random_below(sizeof frame - 1) : 0);
        unsigned char *input = memcpy(malloc(length), frame, length), *output = malloc(6);
        if (round)
            input[random_below(length)] = (unsigned char)random_below(round % 3 ? 8 : 256);
        struct decoding decoding = {input, length, output, 6};
        refused += hdf5_lz4_codec.decode(NULL, &decoding) != NULL;
        assert_true(round || (!refused && memcmp(output, "abcdef", 6) == 0));
        free(input);
        free(output);
    }
    assert_in_range(refused, 1000, 1900);
}

static void any_allocation_or_read_may_fail(void **state) {
    (void)state;
    size_t descriptors = count_entries("/proc/self/fd"), failures = 0;
    duct_buffer *to = buffer_of(DUCT_MEMORY_HOST, starts[ARRAYS]);
    duct_engine_options options = small_blocks(2, 4);
    options.route = DUCT_ROUTE_CACHED;
    duct_engine *runner = engine_with(options);
    for (enum call_kind kind = ALLOCATIONS; kind <= READS; kind++)
        for (struct sweep sweep = {.nth = 1}; sweep_goes_on(&sweep);) {
            duct_checkpoint *checkpoint = NULL;
            memset(duct_buffer_data(to), 0, starts[ARRAYS]);
            failing_calls.count = 0;
            failing_calls.first_failing = failing_calls.last_failing = sweep.nth;
            failing_calls.kind = kind;
            duct_status status = open_table("zero", runner, &checkpoint);
            status = status ? status : load(checkpoint, 0, ARRAYS, to);
            failing_calls.kind = NO_CALLS;
            sweep_note(&sweep, failing_calls.count >= sweep.nth);
            if (status && status != (kind == READS ? DUCT_ERROR_IO : DUCT_ERROR_MEMORY))
                fail_msg("call %ld: %s", sweep.nth, last_error.message);
            if (!status)
                assert_buffer_holds(to, 0, values, starts[ARRAYS]);
            failures += status != DUCT_OK;
            duct_checkpoint_close(checkpoint);
        }
    duct_engine_destroy(runner);
    assert_int_equal(count_entries("/proc/self/fd"), descriptors);
    assert_true(failures > 20);
    duct_buffer_destroy(to);
}

static int begin(void **state) {
    int failed = enter_scratch(state);
    *state = server_start();
    return failed;
}

static int end(void **state) {
    duct_engine_trim(NULL);
    server_stop(*state);
    return leave_scratch(state);
}

#define WITH_FILES(test) cmocka_unit_test_setup_teardown(test, write_files, remove_files)

int main(void) {
    const struct CMUnitTest tests[] = {
        WITH_FILES(any_allocation_or_read_may_fail),
        cmocka_unit_test_setup_teardown(every_route_gives_the_values, write_long_rows,
                                        remove_files),
        WITH_FILES(both_sides_decode_for_a_gpu),
        WITH_FILES(a_server_gives_the_values_and_no_local_file),
        WITH_FILES(chunks_are_listed_once_and_only_when_needed),
        WITH_FILES(a_file_that_changes_fails_the_read),
        WITH_FILES(a_conversion_gives_the_values_and_spares_the_files),
        WITH_FILES(a_wrong_chunk_is_named),
        cmocka_unit_test(hdf5s_lz4_stays_within_bounds),
    };
    return cmocka_run_group_tests(tests, begin, end);
}
