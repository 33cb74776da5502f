/* The life of scratch memory and of the kernels, on a real GPU or the double. */
#include "memory/cuda/copy_stream.h"
#include "memory/cuda/place.h"
#include "memory/cuda/scratch.h"
#include "support_gpu.h"

#include <pthread.h>
#include <semaphore.h>
#include <stdio.h>
#include <string.h>

#define HEAP_BYTES (4 * KIB)
#define CRC32_OF_DIGITS 0xcbf43926U
static const char digits[] = "123456789";

static struct channel *channel;

static int set_up(void **state) {
    (void)state;
    struct place place;
    assert_ok(cuda_primary_place(0, &place, &last_error));
    assert_ok(cuda_memory.open(&place, false, &channel, &last_error));
    return 0;
}

static int tear_down(void **state) {
    (void)state;
    cuda_memory.close(channel);
    copy_stream_trim();
    return controls && (controls->streams || controls->events || controls->modules ||
                        controls->reservations || controls->device_bytes || controls->pinned_bytes);
}

static void need_kernels(bool on_the_double) {
    if (!gpu_has_kernels() || (on_the_double && !controls))
        skip();
}

/* Makes scratch memory, and has a kernel sum some bytes in it. It leaves the default stream alone.
 */
static duct_status use_scratch(struct channel *through, duct_error *error) {
    struct gpu_scratch *scratch = NULL;
    duct_status status = gpu_scratch_create(through, MIB, &scratch, error);
    if (status)
        return status;
    unsigned char *heap = gpu_scratch_data(scratch);
    struct copy copy = {.to = heap + HEAP_BYTES, .from = digits, .length = strlen(digits)};
    struct gpu_sum sum = {.data = copy.to, .length = (uint32_t)copy.length, .kind = GPU_CRC32};
    struct gpu_work work = {.sums = &sum, .sum_count = 1, .heap = heap, .heap_bytes = HEAP_BYTES};
    struct fence *fence = NULL;
    status = cuda_memory.send(through, &copy, 1, false, &fence, error);
    if (!status) {
        status = cuda_memory.wait(fence, false, error);
        cuda_memory.release(fence);
    }
    if (!status)
        status = gpu_scratch_run(scratch, &work, error);
    gpu_scratch_destroy(scratch);
    assert_true((uintptr_t)heap % 256 == 0 && (status || sum.value == CRC32_OF_DIGITS));
    return status;
}

static duct_status use_scratch_at(struct place place) {
    struct channel *own = NULL;
    assert_ok(cuda_memory.open(&place, true, &own, &last_error));
    duct_status status = use_scratch(own, &last_error);
    cuda_memory.close(own);
    return status;
}

static void *use_scratch_often(void *status) {
    for (int round = 0; round < 3 && !*(duct_status *)status; round++)
        *(duct_status *)status = use_scratch(channel, NULL);
    return NULL;
}

static void threads_share_the_kernels_until_a_trim(void **state) {
    (void)state;
    need_kernels(false);
    pthread_t threads[8];
    duct_status statuses[COUNT_OF(threads)] = {0};
    long loads = controls ? controls->module_loads : 0;
    for (size_t index = 0; index < COUNT_OF(threads); index++)
        assert_int_equal(pthread_create(&threads[index], NULL, use_scratch_often, &statuses[index]),
                         0);
    for (size_t index = 0; index < COUNT_OF(threads); index++) {
        pthread_join(threads[index], NULL);
        assert_int_equal(statuses[index], DUCT_OK);
    }
    assert_true(!controls || (controls->modules == 1 && controls->module_loads == loads + 1));
    copy_stream_trim();
    assert_true(!controls || !controls->modules);
    assert_ok(use_scratch(channel, &last_error));
}

static void contexts_may_end_between_jobs(void **state) {
    (void)state;
    need_kernels(false);
    for (int round = 0; round < 2; round++) {
        cuda_context context;
        struct place place;
        assert_cuda(caller.context_create(&context, 0, 0));
        assert_ok(use_scratch_at((struct place){&cuda_memory, context, 0}));
        assert_cuda(caller.context_destroy(context));
        assert_ok(cuda_primary_place(0, &place, &last_error));
        assert_ok(use_scratch_at(place));
        assert_cuda(caller.primary_reset(0));
    }
}

static void scratch_does_not_wait_for_other_streams(void **state) {
    (void)state;
    need_kernels(false);
    sem_t go;
    sem_init(&go, 0, 0);
    assert_ok(use_scratch(channel, &last_error)); /* loading the kernels may wait */
    enter_primary(0);
    assert_cuda(caller.launch_host(NULL, wait_for_post, &go));
    assert_ok(use_scratch(channel, &last_error));
    sem_post(&go);
    assert_cuda(cuda.stream_synchronize(NULL));
    cuda_leave();
}

static void memory_is_given_back(void **state) {
    (void)state;
    need_kernels(false);
    size_t nbytes = controls ? 8 * MIB : 512 * MIB, at_first = 0, meanwhile = 0, at_last = 0;
    struct gpu_scratch *scratch = NULL;
    assert_ok(use_scratch(channel, &last_error));
    assert_ok(gpu_free_bytes(channel, &at_first, &last_error));
    assert_ok(gpu_scratch_create(channel, nbytes, &scratch, &last_error));
    assert_ok(gpu_free_bytes(channel, &meanwhile, &last_error));
    gpu_scratch_destroy(scratch);
    assert_ok(gpu_free_bytes(channel, &at_last, &last_error));
    assert_true(meanwhile + nbytes / 2 < at_first && at_last + nbytes / 16 > at_first);
}

static void assert_refused(duct_status expected, const char *cause) {
    assert_int_equal(use_scratch(channel, &last_error), expected);
    assert_non_null(strstr(last_error.message, cause));
}

static void what_is_lacking_is_named(void **state) {
    (void)state;
    if (!gpu_has_kernels()) {
        assert_refused(DUCT_ERROR_UNSUPPORTED, "install clang");
        return;
    }
    need_kernels(true);
    controls->capability = 70;
    assert_refused(DUCT_ERROR_UNSUPPORTED, "capability 7.0, and the kernels need 7.5");
    controls->capability = 75;
    controls->refuse_mapping = true;
    assert_refused(DUCT_ERROR_UNSUPPORTED, "no virtual memory management");
    controls->refuse_mapping = false;
    controls->refuse_ptx = true;
    assert_refused(DUCT_ERROR_UNSUPPORTED, "cannot compile");
    controls->refuse_ptx = false;
    controls->device_limit = 1000;
    assert_refused(DUCT_ERROR_MEMORY, "2097152 bytes of scratch memory on GPU 0");
    controls->device_limit = 0;
    struct cuda_driver whole = cuda;
    cuda.map = NULL;
    assert_refused(DUCT_ERROR_UNSUPPORTED, "lacks cuMemMap");
    cuda = whole;
    assert_ok(use_scratch(channel, &last_error));
    controls->capability = 0;
}

static void any_driver_call_may_fail(void **state) {
    (void)state;
    need_kernels(true);
    for (struct sweep sweep = {.nth = 1}; sweep_goes_on(&sweep);) {
        controls->failing_call = controls->calls + sweep.nth;
        duct_status status = use_scratch(channel, &last_error);
        bool was_reached = controls->calls >= controls->failing_call;
        controls->failing_call = 0;
        assert_true(!status || (was_reached && status == DUCT_ERROR_DEVICE));
        copy_stream_trim();
        assert_false(controls->reservations || controls->device_bytes || controls->modules);
        sweep_note(&sweep, was_reached);
    }
}

int main(void) {
    if (!has_gpu()) {
        puts("skipped: there is no GPU");
        return 77;
    }
#define TEST(name) cmocka_unit_test_setup_teardown(name, set_up, tear_down)
    const struct CMUnitTest tests[] = {
        TEST(threads_share_the_kernels_until_a_trim),
        TEST(contexts_may_end_between_jobs),
        TEST(scratch_does_not_wait_for_other_streams),
        TEST(memory_is_given_back),
        TEST(what_is_lacking_is_named),
        TEST(any_driver_call_may_fail),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
