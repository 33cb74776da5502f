/* Fails the Nth call of a kind, for one N after another: once alone, and once with all later calls.
 * Each run must give the right data or a clear error, and leak no descriptor. AddressSanitizer
 * looks for other leaks. */
#include "failing_calls.h"
#include "store/remote.h"
#include "support_bucket.h"
#include "support_formats.h"
#include "support_gpu.h"
#include "support_server.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum { STRIDE = 4, BUCKET_STRIDE = 128 };

static unsigned char *old_data, *new_data, *found;
static struct server *server;

struct trial {
    const struct format_sample *sample;
    char path[128];
    duct_status (*run)(const struct trial *trial, duct_engine *runner);
    void (*check)(const struct trial *trial, duct_status status);
    duct_route route;
    duct_switch io_uring;
    duct_decode_on decode_on;
    unsigned char *to; /* the source, for a save */
    unsigned stride;   /* for sweep_skip(), or 0 for STRIDE */
};

static duct_status run_on_new_engine(const struct trial *trial) {
    duct_engine_options options = small_blocks(2, 4);
    options.route = trial->route;
    options.io_uring = trial->io_uring;
    options.decode_on = trial->decode_on;
    options.gpu_scratch_bytes = 2 * MIB;
    options.log = DUCT_LOG_OFF;
    duct_engine *runner = NULL;
    duct_status status = duct_engine_create(&options, &runner, &last_error);
    if (!status)
        status = trial->run(trial, runner);
    duct_engine_trim(runner);
    duct_engine_destroy(runner);
    return status;
}

static void assert_clear(const struct trial *trial, enum call_kind kind, duct_status status) {
    char stem[16]; /* the common prefix of the shards' names */
    snprintf(stem, sizeof stem, "%.*s", (int)strcspn(trial->sample->path, "-."),
             trial->sample->path);
    bool is_clear =
        kind == ALLOCATIONS
            ? status == DUCT_ERROR_MEMORY && strstr(last_error.message, "memory")
            : status == DUCT_ERROR_IO && strstr(last_error.message, stem) &&
                  (kind == NO_CALLS || strstr(last_error.message, "Input/output error"));
    if (!is_clear || status != last_error.status)
        fail_msg("%s, call %ld: status %d: %s", trial->path, failing_calls.first_failing, status,
                 last_error.message);
}

static void sweep_calls(const struct trial *trial, enum call_kind kind) {
    size_t descriptors = count_entries("/proc/self/fd"), failures = 0;
    for (int lasts = 0; lasts < 2; lasts++)
        for (struct sweep sweep = {.nth = 1}; sweep_goes_on(&sweep);) {
            failing_calls.count = 0;
            failing_calls.first_failing = sweep.nth;
            failing_calls.last_failing = lasts ? LONG_MAX : sweep.nth;
            failing_calls.kind = kind;
            duct_status status = run_on_new_engine(trial);
            failing_calls.kind = NO_CALLS;
            sweep_note(&sweep, failing_calls.count >= sweep.nth);
            sweep_skip(&sweep, trial->stride ? trial->stride : STRIDE);
            failures += status != DUCT_OK;
            if (status)
                assert_clear(trial, kind, status);
            assert_true(!sweep.misses || !status);
            assert_int_equal(count_entries("/proc/self/fd"), descriptors);
            trial->check(trial, status);
        }
    assert_true(failures > 0);
}

static duct_status load(const struct trial *trial, duct_engine *runner) {
    duct_open_options options = {sizeof options, runner, .storage_options = "{\"retries\":0}"};
    return format_sample_load(trial->sample, trial->path, &options, trial->to, &last_error);
}

static void check_load(const struct trial *trial, duct_status status) {
    size_t nbytes = 2 * (size_t)FORMAT_SAMPLE_BYTES;
    if (trial->to != found)
        assert_ok(duct_buffer_read(buffer, 0, found, nbytes, &last_error));
    assert_true(status || format_sample_arrived(trial->sample, found, old_data));
    memset(found, 0, nbytes);
    if (trial->to != found)
        assert_ok(duct_buffer_write(buffer, 0, found, nbytes, &last_error));
}

static struct trial load_of(const struct format_sample *sample, const char *folder) {
    struct trial trial = {sample, .run = load, .check = check_load, .route = DUCT_ROUTE_AUTO,
                          .to = found};
    snprintf(trial.path, sizeof trial.path, "%s/%s", folder, sample->path);
    return trial;
}

static void in_a_load(void **state) {
    (void)state;
    for (const struct format_sample *sample = format_samples; sample->path; sample++) {
        struct trial trial = load_of(sample, ".");
        for (int variant = 0; format_sample_is_possible(sample) && variant < 3; variant++) {
            trial.route = variant ? DUCT_ROUTE_UNCACHED : DUCT_ROUTE_CACHED;
            trial.io_uring = variant == 2 ? DUCT_ON : DUCT_OFF;
            sweep_calls(&trial, ALLOCATIONS);
            sweep_calls(&trial, READS);
        }
    }
}

static duct_status load_points(const struct trial *trial, duct_engine *runner) {
    duct_index_list list = {(const int64_t[]){5, -1, 2}, 3, 0, 0};
    duct_request request = {
        sizeof request,   "", trial->to, 3 * sizeof(float), .lists = &list, .list_count = 1,
        .decode = DUCT_ON};
    duct_open_options options = {sizeof options, .engine = runner};
    duct_checkpoint *checkpoint = NULL;
    duct_status status = duct_checkpoint_open(trial->path, &options, &checkpoint, &last_error);
    if (!status)
        status = duct_load(checkpoint, &request, 1, NULL, &last_error);
    duct_checkpoint_close(checkpoint);
    return status;
}

static void check_points(const struct trial *trial, duct_status status) {
    float scale = strstr(trial->path, ".zarr") ? 2 : 1;
    float expected[] = {scale * 'f', scale * 'h', scale * 'c'};
    if (!status)
        assert_buffer_holds(buffer, 0, (const unsigned char *)expected, sizeof expected);
    assert_ok(duct_buffer_write(buffer, 0, (float[3]){0}, sizeof expected, &last_error));
}

static void in_decoding_points_for_host_or_gpu(void **state) {
    (void)state;
    duct_source source = {sizeof source, "", DUCT_UINT8, 1, (uint64_t[]){8}, .data = "abcdefgh"};
    assert_ok(duct_save("points.safetensors", &source, 1, NULL, &last_error));
    mkdir("points.zarr", 0777);
    write_text(
        "points.zarr/.zarray",
        "{\"zarr_format\":2,\"shape\":[8],\"chunks\":[4],\"dtype\":\"|u1\",\"order\":\"C\"}");
    write_text("points.zarr/.zattrs", "{\"scale_factor\":2}");
    write_text("points.zarr/0", "abcd");
    write_text("points.zarr/1", "efgh");
    buffer = buffer_of(has_gpu() ? DUCT_MEMORY_CUDA : DUCT_MEMORY_HOST, 3 * sizeof(float));
    for (int is_zarr = 0; is_zarr < 2; is_zarr++) {
        struct format_sample sample = {.path = is_zarr ? "points.zarr" : "points.safetensors"};
        struct trial trial = load_of(&sample, ".");
        trial.run = load_points;
        trial.check = check_points;
        trial.to = duct_buffer_data(buffer);
        sweep_calls(&trial, ALLOCATIONS);
    }
    duct_buffer_destroy(buffer);
    buffer = NULL;
}

static void in_a_load_onto_a_gpu(void **state) {
    (void)state;
    if (!has_gpu())
        skip();
    buffer = buffer_of(DUCT_MEMORY_CUDA, 2 * (size_t)FORMAT_SAMPLE_BYTES);
    for (const struct format_sample *sample = format_samples; sample->path; sample++) {
        struct trial trial = load_of(sample, ".");
        trial.to = duct_buffer_data(buffer);
        for (trial.decode_on = DUCT_DECODE_HOST;
             format_sample_is_possible(sample) && trial.decode_on <= DUCT_DECODE_GPU;
             trial.decode_on++)
            sweep_calls(&trial, ALLOCATIONS);
    }
    assert_true(!controls || (!controls->streams && !controls->events && !controls->pinned_bytes));
    duct_buffer_destroy(buffer);
}

static duct_status save(const struct trial *trial, duct_engine *runner) {
    return format_sample_save(trial->sample, trial->path, runner, new_data, &last_error);
}

/* Puts the old checkpoint back, for the next run. */
static void check_save(const struct trial *trial, duct_status status) {
    assert_ok(format_sample_load(trial->sample, trial->path, NULL, found, &last_error));
    bool is_new = format_sample_arrived(trial->sample, found, new_data);
    assert_true(is_new || (status && format_sample_arrived(trial->sample, found, old_data)));
    if (is_new)
        trial->sample->write(trial->sample, old_data);
    duct_engine_trim(NULL);
}

static void in_a_save(void **state) {
    (void)state;
    size_t files = count_entries(".");
    for (const struct format_sample *sample = format_samples; sample->path; sample++) {
        struct trial trial = load_of(sample, ".");
        trial.run = save;
        trial.check = check_save;
        trial.io_uring = DUCT_OFF;
        for (enum call_kind kind = ALLOCATIONS;
             format_sample_can_be_saved(sample) && kind <= WRITES; kind++) {
            /* The disk is slow, and one format shows what differs on the other route. */
            trial.route =
                kind == WRITES || sample == format_samples ? DUCT_ROUTE_AUTO : DUCT_ROUTE_CACHED;
            sweep_calls(&trial, kind);
        }
    }
    assert_int_equal(count_entries("."), files);
}

/* The second source is the first, backwards. */
static duct_status take_snapshot(const struct trial *trial, duct_engine *runner) {
    (void)trial;
    const uint64_t length = FORMAT_SAMPLE_BYTES;
    const duct_source sources[] = {
        {sizeof *sources, NULL, DUCT_UINT8, 1, &length, .data = new_data},
        {sizeof *sources, NULL, DUCT_UINT8, 1, &length, &(int64_t){-1},
         .data = new_data + length - 1}};
    void *copies[2];
    duct_snapshot *snapshot = NULL;
    duct_future *future = NULL;
    duct_status status =
        duct_snapshot_async(runner, sources, 2, copies, &snapshot, &future, &last_error);
    if (!status)
        status = finish(future);
    for (size_t at = 0; !status && at < length; at++) {
        assert_int_equal(((unsigned char *)copies[0])[at], new_data[at]);
        assert_int_equal(((unsigned char *)copies[1])[length - 1 - at], new_data[at]);
    }
    duct_snapshot_release(snapshot);
    return status;
}

static void check_snapshot(const struct trial *trial, duct_status status) {
    (void)trial, (void)status;
    assert_true(!controls || !controls->pinned_bytes);
}

static void in_a_snapshot(void **state) {
    (void)state;
    if (has_gpu()) /* which starts the driver, whose descriptors stay open */
        duct_buffer_destroy(buffer_of(DUCT_MEMORY_CUDA, 1));
    struct trial trial = {format_samples, .run = take_snapshot, .check = check_snapshot};
    sweep_calls(&trial, ALLOCATIONS);
}

static void a_folder_that_cannot_be_listed_is_not_taken_for_empty(void **state) {
    (void)state;
    need_isal();
    write_text("photos.zarr/cat", "precious");
    for (struct sweep sweep = {.nth = 1}; sweep_goes_on(&sweep);) {
        failing_calls.count = 0;
        failing_calls.first_failing = failing_calls.last_failing = sweep.nth;
        failing_calls.kind = READS;
        duct_status status =
            format_sample_save(format_samples, "photos.zarr", NULL, new_data, NULL);
        failing_calls.kind = NO_CALLS;
        sweep_note(&sweep, failing_calls.count >= sweep.nth);
        assert_true(status && access("photos.zarr/cat", F_OK) == 0);
    }
    duct_engine_trim(NULL);
}

static void sweep_requests(const struct trial *trial) {
    size_t failures = 0;
    for (enum server_fault fault = 0; fault < SERVER_FAULTS; fault++)
        for (struct sweep sweep = {.nth = 1}; sweep_goes_on(&sweep);) {
            server->fault = fault;
            server->failing_request = server->requests + sweep.nth;
            duct_status status = run_on_new_engine(trial);
            sweep_note(&sweep, server->requests >= server->failing_request);
            server->failing_request = 0;
            failures += status != DUCT_OK;
            if (status)
                assert_clear(trial, NO_CALLS, status);
            assert_true(!sweep.misses || !status);
            trial->check(trial, status);
        }
    assert_true(failures > 0);
}

static void need_urls(void) {
    struct remote *remote = NULL;
    const char *url = server->url;
    if (remote_create(&url, 1, &(duct_open_options)DUCT_OPEN_OPTIONS_INIT, &remote, NULL))
        skip();
    remote_destroy(remote);
}

static void in_a_remote_read(void **state) {
    (void)state;
    need_urls();
    for (const struct format_sample *sample = format_samples; sample->path; sample++) {
        struct trial trial = load_of(sample, server->url);
        if (!format_sample_is_possible(sample))
            continue;
        sweep_requests(&trial);
        sweep_calls(&trial, ALLOCATIONS);
    }
}

/* A failure may leave objects behind, so each run starts from the same ones. */
static void check_upload(const struct trial *trial, duct_status status) {
    duct_status loaded = format_sample_load(trial->sample, trial->path, NULL, found, NULL);
    bool is_new = !loaded && format_sample_arrived(trial->sample, found, new_data);
    bool is_zarr = strstr(trial->path, ".zarr");
    assert_true(is_new || status);
    assert_true(is_new ||
                (is_zarr ? loaded != DUCT_OK
                         : !loaded && format_sample_arrived(trial->sample, found, old_data)));
    empty_bucket();
    if (!is_zarr)
        assert_ok(format_sample_save(trial->sample, trial->path, NULL, old_data, &last_error));
    duct_engine_trim(NULL);
}

enum { PART_ROWS = 10 };

/* The first tensor is lent from a snapshot, and the second is copied. */
static duct_status save_in_parts(const struct trial *trial, duct_engine *runner) {
    const uint64_t shape[] = {PART_ROWS, 256 * KIB};
    const duct_source sources[] = {{sizeof *sources, "a", DUCT_UINT8, 2, shape, .data = trial->to},
                                   {sizeof *sources, "b", DUCT_INT8, 2, shape, .data = trial->to}};
    duct_save_options options = {sizeof options, runner, .budget_bytes = 2 * MIB};
    duct_future *future = NULL;
    duct_status status = duct_save_async(trial->path, sources, 2, &options, &future, &last_error);
    return status ? status : finish(future);
}

static void check_parts(const struct trial *trial, duct_status status) {
    duct_checkpoint *checkpoint = NULL;
    duct_status opened = duct_checkpoint_open(trial->path, NULL, &checkpoint, NULL);
    assert_true(!opened || (status && opened == DUCT_ERROR_NO_FILE));
    duct_future *future = NULL;
    if (!opened) {
        assert_ok(duct_verify_async(checkpoint, NULL, &future, &last_error));
        assert_ok(finish(future));
    }
    duct_checkpoint_close(checkpoint);
    empty_bucket();
    duct_engine_trim(NULL);
}

static void count_object(void *count, const char *name, const char *upload, double age_seconds) {
    (void)age_seconds;
    *(int *)count += !upload && strcmp(name, "copy") == 0 ? 1 : 100;
}

/* Writes an object, moves it, and reads past its end. */
static duct_status use_objects(const struct trial *trial, duct_engine *runner) {
    (void)runner;
    duct_bucket *bucket = NULL;
    char version[DUCT_BUCKET_VERSION_BYTES], text[8] = "";
    const char *name = "first";
    uint64_t size = 0;
    int count = 0;
    duct_status status = duct_bucket_open(trial->path, NULL, &bucket, &last_error);
    if (!status && !(status = duct_bucket_version(bucket, name, version, &last_error)) &&
        !(status = duct_bucket_write(bucket, name, "whole", 5, version, &last_error)) &&
        !(status = duct_bucket_copy(bucket, name, "in/copy", &last_error)) &&
        !(status = duct_bucket_remove(bucket, &name, NULL, 1, &last_error)) &&
        !(status = duct_bucket_list(bucket, "in/", false, count_object, &count, &last_error)) &&
        !(status = duct_bucket_read(bucket, "in/copy", 1, text, sizeof text, &size, &last_error))) {
        assert_string_equal(text, "hole");
        assert_true(size == 5 && count == 1 && count_entries("bucket") == 3); /* with . and .. */
    }
    duct_bucket_close(bucket);
    return status;
}

static void forget_objects(const struct trial *trial, duct_status status) {
    (void)trial, (void)status;
    empty_bucket();
    duct_engine_trim(NULL);
}

static void in_a_save_to_a_bucket(void **state) {
    (void)state;
    need_isal();
    need_urls();
    use_bucket(server->url);
    setenv("TENSORDUCT_UPLOAD_BYTES", "1M", 1);
    struct trial trial = {format_samples,
                          "s3://bucket/parts.pt",
                          save_in_parts,
                          check_parts,
                          .to = random_bytes(256 * KIB * PART_ROWS),
                          .stride = BUCKET_STRIDE};
    sweep_calls(&trial, ALLOCATIONS);
    free(trial.to);
    trial = (struct trial){format_samples, "s3://bucket/run", .run = use_objects,
                           .check = forget_objects};
    sweep_calls(&trial, ALLOCATIONS);
    for (const struct format_sample *sample = format_samples; sample->path; sample++) {
        if (!format_sample_can_be_saved(sample) || !sample->max_shard_bytes)
            continue;
        trial = load_of(sample, "s3://bucket");
        trial.run = save;
        trial.check = check_upload;
        trial.stride = BUCKET_STRIDE;
        if (!strstr(trial.path, ".zarr"))
            assert_ok(format_sample_save(sample, trial.path, NULL, old_data, &last_error));
        duct_engine_trim(NULL);
        sweep_calls(&trial, ALLOCATIONS);
    }
    use_bucket(NULL);
    unsetenv("TENSORDUCT_UPLOAD_BYTES");
}

static int write_samples(void **state) {
    if (enter_scratch(state))
        return 1;
    server = server_start();
    old_data = random_bytes(FORMAT_SAMPLE_BYTES);
    new_data = random_bytes(FORMAT_SAMPLE_BYTES);
    found = random_bytes(2 * (size_t)FORMAT_SAMPLE_BYTES);
    for (const struct format_sample *sample = format_samples; sample->path; sample++)
        if (format_sample_is_possible(sample))
            sample->write(sample, old_data);
    duct_engine_trim(NULL);
    return 0;
}

static int remove_samples(void **state) {
    server_stop(server);
    free(old_data), free(new_data), free(found);
    return leave_scratch(state);
}

/* An argument is a pattern for the tests to run. */
int main(int count, char **arguments) {
    cmocka_set_test_filter(count > 1 ? arguments[1] : NULL);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(in_a_load),
        cmocka_unit_test(in_a_save),
        cmocka_unit_test(a_folder_that_cannot_be_listed_is_not_taken_for_empty),
        cmocka_unit_test(in_a_remote_read),
        cmocka_unit_test(in_a_save_to_a_bucket),
        cmocka_unit_test(in_a_load_onto_a_gpu),
        cmocka_unit_test(in_decoding_points_for_host_or_gpu),
        cmocka_unit_test(in_a_snapshot),
    };
    return cmocka_run_group_tests(tests, write_samples, remove_samples);
}
