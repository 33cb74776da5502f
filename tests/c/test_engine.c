/* Futures, fairness, settings and lifetimes, into host memory. */
#include "support.h"

#include <pthread.h>
#include <semaphore.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* Blocks the engine's only worker inside the first tensor's callback. */
static struct {
    sem_t reached, released;
    atomic_int calls;
} paused;

static void hold_worker(void *user, size_t index, const duct_tensor *tensor) {
    (void)user, (void)index, (void)tensor;
    if (!paused.calls++) {
        sem_post(&paused.reached);
        sem_wait(&paused.released);
    }
}

static duct_future *start_paused(void) {
    paused.calls = 0;
    sem_init(&paused.reached, 0, 0);
    sem_init(&paused.released, 0, 0);
    duct_load_options options = {sizeof options, .on_tensor = hold_worker};
    duct_future *future = sample_start(&model, engine, duct_buffer_data(buffer), &options);
    sem_wait(&paused.reached);
    return future;
}

static int set_up(void **state) {
    (void)state;
    return fixture_begin(100, 64 * KIB, small_blocks(1, 8), DUCT_MEMORY_HOST);
}

static void cancel_stops_the_load_and_the_next_works(void **state) {
    (void)state;
    duct_future *future = start_paused();
    duct_future_cancel(future);
    assert_false(duct_future_poll(future, 0.02)); /* something is still in flight */
    assert_null(duct_future_report(future));
    sem_post(&paused.released);
    assert_failure(duct_future_wait(future, &last_error), DUCT_ERROR_CANCELLED, "model",
                   "cancelled");
    uint64_t done, asked;
    duct_future_progress(future, &done, &asked);
    assert_true(done > 0 && done < total / 10 && asked == total);
    duct_future_release(future);

    future = sample_start(&model, engine, duct_buffer_data(buffer), NULL);
    assert_ok(duct_future_wait(future, &last_error));
    duct_future_cancel(future); /* too late to matter */
    assert_ok(finish(future));
    assert_holds_sample(buffer, &model);
}

static void a_released_future_goes_on(void **state) {
    (void)state;
    duct_future_release(start_paused());
    sem_post(&paused.released);
    duct_engine_trim(engine);
    assert_holds_sample(buffer, &model);
}

static void note_progress_of_large(void *user, size_t index, const duct_tensor *tensor) {
    (void)index, (void)tensor;
    *(int *)user = paused.calls;
}

static void a_small_job_does_not_wait_for_a_large_one(void **state) {
    (void)state;
    struct sample small = sample_of_bytes("small", 1, 200 * KIB);
    duct_buffer *other = buffer_of(DUCT_MEMORY_HOST, sample_bytes(&small));
    duct_engine_options settings = small_blocks(1, 8);
    settings.route = DUCT_ROUTE_CACHED; /* where a block is done in one turn */
    assert_ok(duct_engine_configure(engine, &settings, &last_error));
    int large_tensors_by_then = -1;
    duct_load_options options = {sizeof options, .on_tensor = note_progress_of_large,
                                 .user = &large_tensors_by_then};
    duct_future *large = start_paused();
    duct_future *future = sample_start(&small, engine, duct_buffer_data(other), &options);
    sem_post(&paused.released);
    assert_ok(finish(future));
    assert_ok(finish(large));
    assert_in_range(large_tensors_by_then, 3, 6); /* they took turns, a block each */
    assert_holds_sample(other, &small);
    duct_buffer_destroy(other);
    sample_free(&small);
}

static void new_blocks_start_between_those_back_from_the_disk(void **state) {
    (void)state;
    struct sample small = sample_of_bytes("small", 1, KIB);
    duct_buffer *other = buffer_of(DUCT_MEMORY_HOST, sample_bytes(&small));
    int cold_tensors_by_then = -1;
    duct_load_options options = {sizeof options, DUCT_ROUTE_CACHED,
                                 .on_tensor = note_progress_of_large,
                                 .user = &cold_tensors_by_then};
    evict("model");
    duct_future *cold = start_paused();
    duct_future *future = sample_start(&small, engine, duct_buffer_data(other), &options);
    assert_false(duct_future_poll(future, 0.1)); /* meanwhile the disk returns the other blocks */
    sem_post(&paused.released);
    assert_ok(finish(future));
    assert_ok(finish(cold));
    assert_in_range(cold_tensors_by_then, 1,
                    8); /* two turns for each job, of two tensors a block */
    duct_buffer_destroy(other);
    sample_free(&small);
}

static void a_wrong_request_writes_nothing(void **state) {
    (void)state;
    duct_checkpoint *checkpoint = open_on(engine, "model");
    duct_request *requests = sample_requests(&model, duct_buffer_data(buffer));
    duct_request *last = &requests[model.count - 1], good = *last;
    const struct {
        duct_request request;
        duct_status status;
        const char *cause;
    } cases[] = {
        {{good.size, "t99", good.data, .nbytes = 5},
         DUCT_ERROR_ARGUMENT,
         "tensor 't99': it needs 65536 bytes, but the destination has 5"},
        {{good.size, "t99", good.data, .nbytes = 65537}, DUCT_ERROR_ARGUMENT, "has 65537"},
        {{good.size, "absent", good.data, .nbytes = 5}, DUCT_ERROR_NO_TENSOR, "no tensor 'absent'"},
        {{good.size, "t99", NULL, .nbytes = 65536}, DUCT_ERROR_ARGUMENT, "destination is NULL"},
        {{good.size, "t99", good.data, 65536, .slices = &(duct_slice){0, 2, 1}, .slice_count = 1},
         DUCT_ERROR_ARGUMENT,
         "0:2:1 does not fit axis 0"},
        {{good.size, "t99", good.data, 65536, .slices = &(duct_slice){0, 1, 0}, .slice_count = 1},
         DUCT_ERROR_ARGUMENT,
         "0:1:0 does not fit"},
        {{good.size, "t99", good.data, 65536, .slice_count = 4}, DUCT_ERROR_ARGUMENT, "4 slices"},
        {{good.size, "t99", good.data, 65536, .memory = DUCT_MEMORY_CUDA},
         DUCT_ERROR_DEVICE,
         "CUDA"},
    };
    for (size_t index = 0; index < COUNT_OF(cases); index++) {
        *last = cases[index].request;
        assert_failure(duct_load(checkpoint, requests, model.count, NULL, &last_error),
                       cases[index].status, "model", cases[index].cause);
    }
    static const char zeros[64 * KIB];
    assert_memory_equal(duct_buffer_data(buffer), zeros, sizeof zeros);
    *last = good;
    assert_ok(duct_load(checkpoint, requests, model.count, NULL, NULL));
    assert_holds_sample(buffer, &model);
    free(requests);
    duct_checkpoint_close(checkpoint);
}

static void structs_of_other_header_versions_work(void **state) {
    (void)state;
    duct_checkpoint *checkpoint = open_on(engine, "model");
    struct {
        duct_request request;
        uint64_t future_field;
    } newer[2] = {0};
    duct_request *requests = sample_requests(&model, duct_buffer_data(buffer));
    for (size_t index = 0; index < 2; index++) {
        newer[index].request = requests[index];
        newer[index].request.size = sizeof *newer;
    }
    duct_load_options older = {offsetof(duct_load_options, on_tensor), .on_tensor = hold_worker};
    assert_ok(duct_load(checkpoint, &newer->request, 2, &older, &last_error));
    assert_memory_equal(duct_buffer_data(buffer), model.data, 128 * KIB);
    newer[1].future_field = 1;
    assert_failure(duct_load(checkpoint, &newer->request, 2, NULL, &last_error),
                   DUCT_ERROR_ARGUMENT, "duct_request", "unknown to tensorduct");
    assert_failure(duct_load(checkpoint, requests, 1, &(duct_load_options){0}, &last_error),
                   DUCT_ERROR_ARGUMENT, "duct_load_options", "_INIT");
    free(requests);
    duct_checkpoint_close(checkpoint);
}

static void *load_repeatedly(void *checkpoint) {
    unsigned char *data = malloc(total);
    duct_request *requests = sample_requests(&model, data);
    bool right = data;
    for (int round = 0; right && round < 6; round++) {
        memset(data, 0, total);
        right = !duct_load(checkpoint, requests, model.count, NULL, NULL) &&
                !memcmp(data, model.data, total);
        if (round == 3)
            duct_engine_trim(NULL);
    }
    free(requests);
    free(data);
    return right ? checkpoint : NULL;
}

static void threads_share_a_checkpoint_while_others_trim(void **state) {
    (void)state;
    duct_checkpoint *checkpoint = open_on(NULL, "model");
    pthread_t threads[8];
    for (size_t index = 0; index < COUNT_OF(threads); index++)
        pthread_create(&threads[index], NULL, load_repeatedly, checkpoint);
    for (size_t index = 0; index < COUNT_OF(threads); index++) {
        void *outcome;
        pthread_join(threads[index], &outcome);
        assert_non_null(outcome);
    }
    duct_checkpoint_close(checkpoint);
}

static void trimming_gives_back_threads_and_descriptors(void **state) {
    (void)state;
    assert_ok(finish(sample_start(&model, engine, duct_buffer_data(buffer), NULL)));
    size_t threads = count_entries("/proc/self/task");
    duct_engine_trim(engine);
    for (int tries = 0; tries < 1000 && count_entries("/proc/self/task") >= threads; tries++)
        usleep(1000); /* a joined thread leaves /proc a moment later */
    assert_true(count_entries("/proc/self/task") < threads);

    evict("model");
    size_t descriptors = count_entries("/proc/self/fd");
    duct_load_options options = {sizeof options, .route = DUCT_ROUTE_UNCACHED};
    assert_ok(finish(sample_start(&model, engine, duct_buffer_data(buffer), &options)));
    duct_engine_trim(engine);
    assert_int_equal(count_entries("/proc/self/fd"), descriptors);
}

static void a_checkpoint_outlives_its_engine(void **state) {
    (void)state;
    duct_checkpoint *checkpoint = open_on(engine, "model");
    duct_engine_destroy(engine);
    engine = NULL;
    assert_non_null(load_repeatedly(checkpoint));
    duct_checkpoint_close(checkpoint);
}

static void load_in_child(void *parents_future) {
    assert_failure(finish(parents_future), DUCT_ERROR_CANCELLED, "", "parent process");
    assert_ok(finish(sample_start(&model, engine, duct_buffer_data(buffer), NULL)));
    assert_holds_sample(buffer, &model);
}

static void a_child_forked_during_a_load_can_load(void **state) {
    (void)state;
    need_threads_after_fork();
    need_real_kernel();
    duct_future *future = start_paused();
    assert_in_child(load_in_child, future);
    sem_post(&paused.released);
    assert_ok(finish(future));
    assert_holds_sample(buffer, &model);
}

static void keep_line(void *user, duct_log_level level, const char *message) {
    *(char **)user = level == DUCT_LOG_INFO ? strdup(message) : NULL;
}

static void a_load_logs_one_line(void **state) {
    (void)state;
    char *line = NULL;
    duct_engine_options options = {sizeof options, .route = DUCT_ROUTE_AUTO, .log = DUCT_LOG_INFO,
                                   .on_log = keep_line, .user = &line};
    assert_ok(duct_engine_configure(engine, &options, &last_error));
    assert_ok(finish(sample_start(&model, engine, duct_buffer_data(buffer), NULL)));
    assert_true(line && strstr(line, "loaded model: 0.007 GB in ") &&
                strstr(line, "cached (resident)"));
    free(line);
}

static void settings_come_from_options_then_the_environment(void **state) {
    (void)state;
    setenv("TENSORDUCT_THREADS", "7", 1);
    setenv("TENSORDUCT_STAGING_BYTES", "1MiB", 1);
    setenv("TENSORDUCT_CACHE", "Bypass", 1);
    setenv("TENSORDUCT_IO_URING", "0", 1);
    duct_engine_options options = {sizeof options, .threads = 3}, found = DUCT_ENGINE_OPTIONS_INIT;
    assert_ok(duct_engine_configure(engine, &options, &last_error));
    assert_ok(duct_engine_settings(engine, &found, &last_error));
    assert_true(found.threads == 3 && found.staging_bytes == MIB && found.block_bytes == MIB);
    assert_true(found.cache == DUCT_CACHE_BYPASS && found.io_uring == DUCT_OFF);

    static const char *const wrong[][3] = {
        {"TENSORDUCT_THREADS", "many", "must be a number"},
        {"TENSORDUCT_THREADS", "0", "from 1 to 1024"},
        {"TENSORDUCT_THREADS", "-1", "must be a number"},
        {"TENSORDUCT_STAGING_BYTES", "99999999999G", "must be a number"},
        {"TENSORDUCT_CACHE", "sometimes", "one of auto, keep, bypass"},
        {"TENSORDUCT_DECODE_ON", "cpu", "one of auto, host, gpu"},
        {"TENSORDUCT_GPU_SCRATCH_BYTES", "2047K", "from 2097152"},
        {"TENSORDUCT_IO_URING", "2", "one of off, on"},
    };
    for (size_t index = 0; index < COUNT_OF(wrong); index++) {
        setenv(wrong[index][0], wrong[index][1], 1);
        assert_failure(duct_engine_configure(engine, NULL, &last_error), DUCT_ERROR_ARGUMENT,
                       wrong[index][0], wrong[index][2]);
        unsetenv(wrong[index][0]);
    }
    options.block_bytes = 200000;
    assert_failure(duct_engine_configure(engine, &options, &last_error), DUCT_ERROR_ARGUMENT,
                   "block_bytes", "power of two");
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, set_up, fixture_end)

static void a_wrong_cast_or_stride_is_refused(void **state) {
    (void)state;
    duct_checkpoint *checkpoint = open_on(engine, "model");
    duct_request *requests = sample_requests(&model, duct_buffer_data(buffer));
    const struct {
        duct_dtype dtype;
        int64_t stride;
        const char *cause;
    } wrongs[] = {
        {DUCT_INT16, 1, "cannot cast uint8 to int16"},
        {(duct_dtype)99, 1, "99 is no dtype"},
        {DUCT_UINT8, 0, "elements share memory"},
        {DUCT_AS_STORED, INT64_MIN, "strides overflow"},
    };
    for (size_t index = 0; index < COUNT_OF(wrongs); index++) {
        requests[1].dtype = wrongs[index].dtype;
        requests[1].strides = (int64_t[]){0, 0, wrongs[index].stride};
        assert_failure(duct_load(checkpoint, requests, 2, NULL, &last_error), DUCT_ERROR_ARGUMENT,
                       "model: tensor 't1'", wrongs[index].cause);
    }
    free(requests);
    duct_checkpoint_close(checkpoint);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(cancel_stops_the_load_and_the_next_works),
        TEST(a_released_future_goes_on),
        TEST(a_small_job_does_not_wait_for_a_large_one),
        TEST(new_blocks_start_between_those_back_from_the_disk),
        TEST(a_wrong_request_writes_nothing),
        TEST(a_wrong_cast_or_stride_is_refused),
        TEST(structs_of_other_header_versions_work),
        TEST(threads_share_a_checkpoint_while_others_trim),
        TEST(trimming_gives_back_threads_and_descriptors),
        TEST(a_checkpoint_outlives_its_engine),
        TEST(a_child_forked_during_a_load_can_load),
        TEST(a_load_logs_one_line),
        TEST(settings_come_from_options_then_the_environment),
    };
    return cmocka_run_group_tests(tests, enter_scratch, leave_scratch);
}
