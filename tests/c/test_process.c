/* Sharing a process with other threads, forks and exits, and running with few resources. */
#include "failing_calls.h"
#include "support_formats.h"

#include <linux/capability.h>
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { THREADS = 16, ROUNDS = 10 };

static unsigned char *data;

struct client {
    pthread_t thread;
    size_t number;
    unsigned char *own;
    duct_error error;
};

static bool loads_right(const struct format_sample *sample, const char *path,
                        const unsigned char *expected, duct_error *error) {
    unsigned char *found = calloc(2, FORMAT_SAMPLE_BYTES);
    bool is_right = found && !format_sample_load(sample, path, NULL, found, error) &&
                    format_sample_arrived(sample, found, expected);
    free(found);
    return is_right;
}

/* Returns its error if anything went wrong. */
static void *load_and_save(void *argument) {
    struct client *client = argument;
    for (size_t round = 0; round < ROUNDS; round++) {
        const struct format_sample *sample = &format_samples[(client->number + round) % ROUNDS];
        char path[64];
        snprintf(path, sizeof path, "%zu-%s", client->number, sample->path);
        if (format_sample_is_possible(sample) &&
            !loads_right(sample, sample->path, data, &client->error))
            return &client->error;
        if (format_sample_can_be_saved(sample) &&
            (format_sample_save(sample, path, NULL, client->own, &client->error) ||
             !loads_right(sample, path, client->own, &client->error)))
            return &client->error;
    }
    return NULL;
}

static void run_clients(void *context) {
    (void)context;
    struct client clients[THREADS];
    for (size_t number = 0; number < THREADS; number++) {
        clients[number] =
            (struct client){.number = number, .own = random_bytes(FORMAT_SAMPLE_BYTES)};
        assert_int_equal(
            pthread_create(&clients[number].thread, NULL, load_and_save, &clients[number]), 0);
    }
    duct_error *failure = NULL;
    for (struct client *client = clients; client < clients + THREADS; client++) {
        void *outcome;
        pthread_join(client->thread, &outcome);
        failure = outcome ? outcome : failure;
        free(client->own);
    }
    if (failure)
        fail_msg("wrong bytes, or: %s", failure->message);
}

static void sixteen_threads_load_and_save_at_once(void **state) {
    run_clients(state);
}

/* Root is otherwise exempt from the limit. Switching to another user could lose access to the
 * checkout. */
static void give_up_unlimited_locking(void) {
    struct __user_cap_header_struct self = {.version = _LINUX_CAPABILITY_VERSION_3};
    struct __user_cap_data_struct rights[_LINUX_CAPABILITY_U32S_3];
    assert_int_equal(syscall(SYS_capget, &self, rights), 0);
    rights[CAP_TO_INDEX(CAP_IPC_LOCK)].effective &= ~(uint32_t)CAP_TO_MASK(CAP_IPC_LOCK);
    assert_int_equal(syscall(SYS_capset, &self, rights), 0);
}

static void run_clients_with_few_resources(void *context) {
    cpu_set_t one;
    CPU_ZERO(&one);
    CPU_SET((size_t)sched_getcpu(), &one);
    assert_int_equal(sched_setaffinity(0, sizeof one, &one), 0);
    assert_int_equal(setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){0, 0}), 0);
    assert_int_equal(setrlimit(RLIMIT_NOFILE, &(struct rlimit){256, 256}), 0);
    give_up_unlimited_locking();
    assert_int_not_equal(syscall(SYS_mlock, data, 1), 0); /* sanitizers stub the function */
    assert_true(mkdir("poor", 0777) == 0 && chdir("poor") == 0);
    duct_engine_options options = {sizeof options, .cache = DUCT_CACHE_BYPASS};
    assert_ok(duct_engine_configure(NULL, &options, &last_error));
    for (const struct format_sample *sample = format_samples; sample->path; sample++)
        if (format_sample_is_possible(sample))
            sample->write(sample, data);
    run_clients(context);
}

static void one_cpu_and_no_locked_memory_will_do(void **state) {
    duct_engine_trim(NULL);
    assert_in_child(run_clients_with_few_resources, state);
}

static void exit_in_mid_load(void *context) {
    (void)context;
    duct_future_release(sample_start(&model, NULL, duct_buffer_data(buffer), NULL));
    exit(0);
}

static void a_process_may_exit_with_work_pending(void **state) {
    duct_engine_trim(NULL);
    fixture_begin(64, 256 * KIB, small_blocks(2, 8), DUCT_MEMORY_HOST);
    for (int round = 0; round < 8; round++)
        assert_in_child(exit_in_mid_load, NULL);
    fixture_end(state);
}

static duct_future *start_stalled(duct_checkpoint *checkpoint, void *to, uint64_t nbytes) {
    duct_request request = {sizeof request, duct_checkpoint_tensor(checkpoint, 0)->name, to,
                            .nbytes = nbytes};
    duct_future *future = NULL;
    failing_calls.stalls_reads = true;
    assert_ok(duct_load_async(checkpoint, &request, 1, NULL, &future, &last_error));
    while (!failing_calls.stalled)
        usleep(1000);
    return future;
}

static void begin_with_threads(duct_route route) {
    duct_engine_options options = small_blocks(2, 8);
    options.route = route;
    options.io_uring = DUCT_OFF;
    engine = engine_with(options);
}

static void abandoning_does_not_wait_for_a_read_into_our_own_memory(void **state) {
    (void)state;
    begin_with_threads(DUCT_ROUTE_UNCACHED);
    for (const struct format_sample *sample = format_samples; sample->path; sample++) {
        if (!format_sample_can_be_saved(sample))
            continue;
        duct_checkpoint *checkpoint = open_on(engine, sample->path);
        unsigned char *to = calloc(1, FORMAT_SAMPLE_BYTES + 1);
        duct_future *future = start_stalled(checkpoint, to + 1, FORMAT_SAMPLE_BYTES);
        duct_future_abandon(future);
        memset(to, 7, FORMAT_SAMPLE_BYTES + 1);
        assert_false(duct_future_poll(future, 0));
        failing_calls.stalls_reads = false;
        assert_failure(finish(future), DUCT_ERROR_CANCELLED, sample->path, "cancelled");
        assert_true(*to == 7 && memcmp(to, to + 1, FORMAT_SAMPLE_BYTES) == 0);
        duct_checkpoint_close(checkpoint);
        free(to);
    }
    duct_engine_destroy(engine);
}

static void *end_stall_soon(void *argument) {
    usleep(100000);
    failing_calls.stalls_reads = false;
    return argument;
}

static void abandoning_waits_for_a_read_into_the_callers_memory(void **state) {
    (void)state;
    begin_with_threads(DUCT_ROUTE_CACHED);
    duct_checkpoint *checkpoint = open_on(engine, format_samples->path);
    unsigned char *to = calloc(1, FORMAT_SAMPLE_BYTES);
    duct_future *future = start_stalled(checkpoint, to, FORMAT_SAMPLE_BYTES);
    pthread_t helper;
    assert_int_equal(pthread_create(&helper, NULL, end_stall_soon, NULL), 0);
    duct_future_abandon(future);
    assert_int_equal(failing_calls.stalled, 0);
    free(to);
    pthread_join(helper, NULL);
    finish(future);
    duct_checkpoint_close(checkpoint);
    duct_engine_destroy(engine);
}

static void write_after_losing_the_right(void *context) {
    (void)context;
    assert_true(mkdir("mine", 0777) == 0 && chmod("mine", 0777) == 0);
    assert_true(geteuid() || setuid(65534) == 0);
    umask(0222);
    duct_file *file = NULL;
    assert_ok(duct_file_open("mine/file", DUCT_FILE_READ | DUCT_FILE_WRITE | DUCT_FILE_CREATE, NULL,
                             &file, &last_error));
    unsigned char *bytes = random_bytes(2 * MIB);
    duct_transfer_options options = {sizeof options, DUCT_ROUTE_AUTO, .cache = DUCT_CACHE_BYPASS};
    duct_range range = {sizeof range, 0, bytes, .nbytes = MIB};
    assert_ok(duct_file_write(file, &range, 1, &options, &last_error));
    evict("mine/file");
    range.data = bytes + MIB;
    assert_ok(duct_file_read(file, &range, 1, &options, NULL, &last_error));
    assert_memory_equal(bytes, bytes + MIB, MIB);
}

static void an_open_file_stays_writable_whatever_its_mode(void **state) {
    duct_engine_trim(NULL);
    assert_in_child(write_after_losing_the_right, state);
}

static int write_samples(void **state) {
    if (enter_scratch(state))
        return 1;
    data = random_bytes(FORMAT_SAMPLE_BYTES);
    for (const struct format_sample *sample = format_samples; sample->path; sample++)
        if (format_sample_is_possible(sample))
            sample->write(sample, data);
    return 0;
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(sixteen_threads_load_and_save_at_once),
        cmocka_unit_test(one_cpu_and_no_locked_memory_will_do),
        cmocka_unit_test(a_process_may_exit_with_work_pending),
        cmocka_unit_test(abandoning_does_not_wait_for_a_read_into_our_own_memory),
        cmocka_unit_test(abandoning_waits_for_a_read_into_the_callers_memory),
        cmocka_unit_test(an_open_file_stays_writable_whatever_its_mode),
    };
    return cmocka_run_group_tests(tests, write_samples, leave_scratch);
}
