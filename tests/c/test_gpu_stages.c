/* Loads whose stages run on the GPU: jobs at once, budgets, stream order, and what may fail. */
#include "support_gpu.h"

#include <semaphore.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { TENSORS = 12, TENSOR_BYTES = 60000, JOBS = 4 };
#define SCRATCH_BYTES (4 * MIB)

static duct_checkpoint *packed;

static void configure(duct_decode_on decode_on) {
    duct_engine_options options = small_blocks(3, 4);
    options.route = DUCT_ROUTE_CACHED; /* DMA would add its bounce buffers to the GPU memory */
    options.decode_on = decode_on;
    options.gpu_scratch_bytes = SCRATCH_BYTES;
    options.log = DUCT_LOG_OFF;
    assert_ok(duct_engine_configure(engine, &options, &last_error));
}

/* The sample's data, made compressible, as a Zarr folder. */
static int set_up(void **state) {
    (void)state;
    fixture_begin(TENSORS, TENSOR_BYTES, small_blocks(3, 4), DUCT_MEMORY_CUDA);
    duct_source sources[TENSORS];
    const uint64_t length = TENSOR_BYTES / 2;
    for (size_t at = 1; at < total; at += 2)
        model.data[at] &= 7;
    for (size_t index = 0; index < TENSORS; index++)
        sources[index] = (duct_source){sizeof *sources, model.names[index],
                                       DUCT_UINT16,     1,
                                       &length,         .data = model.data + model.offsets[index]};
    duct_save_options options = DUCT_SAVE_OPTIONS_INIT;
    options.durable = DUCT_OFF;
    options.compress = DUCT_ON;
    options.overwrite = DUCT_ON;
    assert_ok(duct_save("packed.zarr", sources, TENSORS, &options, &last_error));
    duct_engine_trim(NULL);
    configure(DUCT_DECODE_GPU);
    packed = open_on(engine, "packed.zarr");
    return 0;
}

static int tear_down(void **state) {
    duct_checkpoint_close(packed);
    return fixture_end(state);
}

static duct_status start(const duct_buffer *to, void *stream, duct_future **future) {
    duct_request *requests = sample_requests(&model, duct_buffer_data(to));
    for (size_t index = 0; index < TENSORS; index++)
        requests[index].stream = stream;
    duct_status status = duct_load_async(packed, requests, TENSORS, NULL, future, &last_error);
    free(requests);
    return status;
}

static uint64_t bytes_decoded(const duct_future *future, const char *code) {
    const duct_report *report = duct_future_report(future);
    for (size_t index = 0; index < report->decoding_count; index++)
        if (!strcmp(report->decodings[index]->code, code))
            return report->decodings[index]->bytes;
    return 0;
}

static void clear(duct_buffer *holder) {
    unsigned char *zeros = calloc(total, 1);
    assert_ok(duct_buffer_write(holder, 0, zeros, total, &last_error));
    free(zeros);
}

static void assert_loads(const char *code) {
    duct_future *future;
    clear(buffer);
    assert_ok(start(buffer, NULL, &future));
    assert_ok(duct_future_wait(future, &last_error));
    assert_int_equal(bytes_decoded(future, code), total);
    duct_future_release(future);
    assert_holds_sample(buffer, &model);
    assert_true(!controls || !controls->reservations);
}

static void jobs_share_one_budget_and_give_it_back(void **state) {
    (void)state;
    duct_buffer *holders[JOBS];
    duct_future *futures[JOBS];
    for (size_t job = 0; job < JOBS; job++)
        holders[job] = buffer_of(DUCT_MEMORY_CUDA, total);
    long before = controls ? controls->device_bytes : 0, most = before;
    for (size_t job = 0; job < JOBS; job++)
        assert_ok(start(holders[job], NULL, &futures[job]));
    for (size_t job = 0; job < JOBS; job++)
        while (!duct_future_poll(futures[job], 1e-4))
            most = controls && controls->device_bytes > most ? controls->device_bytes : most;
    assert_in_range(most - before, 0, SCRATCH_BYTES);
    assert_true(!controls || controls->device_bytes == before);
    for (size_t job = 0; job < JOBS; job++) {
        assert_int_equal(bytes_decoded(futures[job], "kernels"), total);
        assert_ok(finish(futures[job]));
        assert_holds_sample(holders[job], &model);
        duct_buffer_destroy(holders[job]);
    }
}

static void kernels_follow_the_work_on_the_stream_and_wait_for_no_other(void **state) {
    (void)state;
    enter_primary(0);
    assert_loads("kernels"); /* since loading them may wait for the device */
    duct_buffer *late = buffer_of(DUCT_MEMORY_CUDA, total);
    cuda_address address = (uintptr_t)duct_buffer_data(late);
    cuda_stream stream;
    sem_t go;
    sem_init(&go, 0, 0);
    assert_cuda(cuda.stream_create(&stream, CUDA_STREAM_NON_BLOCKING));
    assert_cuda(caller.fill_async(address, 0, total, stream));
    assert_cuda(caller.launch_host(stream, wait_for_post, &go));
    assert_cuda(caller.fill_async(address, 0xee, total, stream));
    duct_future *held, *free_to_run;
    assert_ok(start(late, stream, &held));
    assert_ok(start(buffer, NULL, &free_to_run));
    assert_ok(finish(free_to_run));
    assert_false(duct_future_poll(held, 0));
    sem_post(&go);
    assert_ok(finish(held));
    assert_holds_sample(late, &model);
    assert_cuda(cuda.stream_destroy(stream));
    duct_buffer_destroy(late);
}

static void an_abandoned_load_writes_nothing_more(void **state) {
    (void)state;
    unsigned char *zeros = calloc(total, 1);
    for (unsigned round = 0; round < 20; round++) {
        duct_future *future;
        assert_ok(start(buffer, NULL, &future));
        usleep((useconds_t)random_below(500U << round % 6));
        duct_future_abandon(future);
        clear(buffer);
        duct_status status = finish(future);
        assert_true(status == DUCT_OK || status == DUCT_ERROR_CANCELLED);
        assert_buffer_holds(buffer, 0, zeros, total);
    }
    free(zeros);
    assert_loads("kernels");
}

static void the_host_does_what_the_gpu_cannot(void **state) {
    (void)state;
    if (!controls)
        skip();
    controls->device_limit = controls->device_bytes + 1000;
    assert_loads("no_room");
    controls->device_limit = controls->device_bytes + (long)SCRATCH_BYTES / 2;
    assert_loads("kernels");
    controls->device_limit = 0;
    controls->capability = 70;
    assert_loads("unavailable");
    controls->capability = 0;
    configure(DUCT_DECODE_HOST);
    assert_loads("forced");
}

static void any_driver_call_may_fail(void **state) {
    (void)state;
    if (!controls)
        skip();
    size_t failures = 0;
    for (struct sweep sweep = {.nth = 1}; sweep_goes_on(&sweep);) {
        clear(buffer);
        long failing = controls->failing_call = controls->calls + sweep.nth;
        duct_future *future;
        duct_status status = start(buffer, NULL, &future);
        status = status ? status : finish(future);
        controls->failing_call = 0;
        sweep_note(&sweep, controls->calls >= failing);
        sweep_skip(&sweep, 8);
        failures += status != DUCT_OK;
        if (status)
            assert_non_null(strstr(last_error.message, "packed.zarr"));
        else
            assert_holds_sample(buffer, &model);
        duct_engine_trim(engine);
        assert_int_equal(controls->reservations + controls->modules + controls->events, 0);
    }
    assert_true(failures > 0);
}

int main(void) {
    if (!has_gpu()) {
        puts("skipped: there is no GPU");
        return 77;
    }
#define TEST(name) cmocka_unit_test_setup_teardown(name, set_up, tear_down)
    const struct CMUnitTest tests[] = {
        TEST(jobs_share_one_budget_and_give_it_back),
        TEST(kernels_follow_the_work_on_the_stream_and_wait_for_no_other),
        TEST(an_abandoned_load_writes_nothing_more),
        TEST(the_host_does_what_the_gpu_cannot),
        TEST(any_driver_call_may_fail),
    };
    return cmocka_run_group_tests(tests, enter_scratch, leave_scratch);
}
