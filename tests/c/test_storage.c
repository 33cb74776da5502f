/* The page-cache rule, and files and kernels that misbehave. Every engine here is destroyed before
 * the next test, so that children are forked from a single thread. */
#include "store/local/page_cache.h"
#include "support.h"

#include "store/local/io.h"
#include "store/local/local.h"
#include "store/local/uring.h"
#include "store/store.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { NOBODY = 65534 };

static int set_up(void **state) {
    (void)state;
    return fixture_begin(8, 5 * MIB,
                         (duct_engine_options){sizeof(duct_engine_options), .threads = 2},
                         DUCT_MEMORY_HOST);
}

/* Loads the sample, checks it, and returns the bytes for which the report has this word. */
static uint64_t load_counting(duct_route route, duct_cache cache, const char *word) {
    duct_load_options options = {sizeof options, .route = route ? route : DUCT_ROUTE_AUTO,
                                 .cache = cache};
    memset(duct_buffer_data(buffer), 0, total);
    duct_future *future = sample_start(&model, engine, duct_buffer_data(buffer), &options);
    assert_ok(duct_future_wait(future, &last_error));
    assert_holds_sample(buffer, &model);
    uint64_t nbytes = bytes_with(future, word);
    duct_future_release(future);
    return nbytes;
}

static void auto_keeps_what_fits(void **state) {
    (void)state;
    evict("model");
    assert_true(load_counting(0, 0, "fits_in_memory") > 0);
    assert_true(cached_share("model") > KEPT_SHARE);
    assert_int_equal(load_counting(0, 0, "resident"), total);
}

static void bypass_neither_fills_nor_ignores_the_cache(void **state) {
    (void)state;
    evict("model");
    assert_int_equal(load_counting(0, DUCT_CACHE_BYPASS, "bypass_requested"), total);
    assert_true(cached_share("model") < 0.01);

    int descriptor = open("model", O_RDONLY | O_CLOEXEC);
    posix_fadvise(descriptor, 0, 0, POSIX_FADV_RANDOM);
    assert_int_equal(pread(descriptor, duct_buffer_data(buffer), 16 * MIB, 8 * MIB), 16 * MIB);
    close(descriptor);
    assert_int_equal(load_counting(0, DUCT_CACHE_BYPASS, "resident"), 16 * MIB);
    assert_true(cached_share("model") < 0.41);
}

static void become_nobody(void) {
    assert_int_equal(setresgid(NOBODY, NOBODY, NOBODY) | setresuid(NOBODY, NOBODY, NOBODY), 0);
}

static void expect_cold_as_nobody(void *context) {
    (void)context;
    become_nobody();
    /* the kernel's false answer, which the engine must detect */
    assert_true(cached_share("model") > KEPT_SHARE);
    /* the engine's own trial reads must not mislead it either */
    for (int round = 0; round < 2; round++)
        assert_true(load_counting(0, DUCT_CACHE_BYPASS, "bypass_requested") >= total * 9 / 10);
}

/* The kernel may drop a page at any time, and a trial read that hits one marks a whole range as
 * cold. */
static void expect_warm_as_nobody(void *context) {
    (void)context;
    become_nobody();
    uint64_t resident = 0;
    for (int tries = 0; resident != total && tries < 4; tries++) {
        load_counting(DUCT_ROUTE_CACHED, 0, "cached");
        resident = load_counting(0, DUCT_CACHE_BYPASS, "resident");
    }
    assert_int_equal(resident, total);
}

static void expect_refusal_as_nobody(void *context) {
    (void)context;
    become_nobody();
    duct_checkpoint *checkpoint;
    assert_failure(duct_checkpoint_open("model", NULL, &checkpoint, &last_error),
                   DUCT_ERROR_PERMISSION, "model", "Permission denied");
}

static void the_rule_holds_for_a_user_who_does_not_own_the_file(void **state) {
    (void)state;
    if (geteuid() != 0)
        skip();
    need_real_kernel(); /* the trials count context switches, to which an emulator adds */
    assert_in_child(expect_warm_as_nobody, NULL);
    evict("model");
    assert_in_child(expect_cold_as_nobody, NULL);
    assert_true(cached_share("model") < 0.11);
    chmod("model", 0600);
    assert_in_child(expect_refusal_as_nobody, NULL);
}

static void load_without_call(void *number) {
    block_system_call(*(unsigned *)number, 0, EPERM);
    assert_int_equal(load_counting(DUCT_ROUTE_UNCACHED, 0, "threads"), total);
}

static void lose_uring_between_loads(void *number) {
    assert_int_equal(load_counting(DUCT_ROUTE_UNCACHED, 0, "io_uring"), total);
    load_without_call(number);
}

static void threads_take_over_where_io_uring_is_blocked(void **state) {
    (void)state;
    evict("model");
    assert_in_child(load_without_call, &(unsigned){SYS_io_uring_setup});
    assert_in_child(load_without_call, &(unsigned){SYS_io_uring_enter});
}

static void io_uring_is_used_until_it_is_taken_away(void **state) {
    (void)state;
    evict("model");
    struct uring *uring = uring_create(1, MIB);
    if (!uring)
        skip();
    uring_destroy(uring);
    assert_in_child(lose_uring_between_loads, &(unsigned){SYS_io_uring_enter});
}

static void load_without_direct_io(void *context) {
    (void)context;
    block_system_call(SYS_openat, O_DIRECT, EINVAL);
    duct_load_options forced = {sizeof forced, .route = DUCT_ROUTE_UNCACHED};
    assert_failure(finish(sample_start(&model, engine, duct_buffer_data(buffer), &forced)),
                   DUCT_ERROR_UNSUPPORTED, "model", "needs O_DIRECT");
    assert_true(load_counting(0, DUCT_CACHE_BYPASS, "no_direct_io") > 0);
}

static void without_direct_io_auto_falls_back_and_a_forced_route_fails(void **state) {
    (void)state;
    evict("model");
    assert_in_child(load_without_direct_io, NULL);
}

static void load_without_populate(void *context) {
    (void)context;
    block_system_call(SYS_madvise, 22, EINVAL); /* MADV_POPULATE_READ */
    assert_true(load_counting(0, DUCT_CACHE_KEEP, "threads") > 0);
    assert_true(cached_share("model") > KEPT_SHARE);
}

/* There, a page fault reads a single page, so a load would make one disk request for each page. */
static void load_on_an_older_kernel(void *context) {
    (void)context;
    setenv("TENSORDUCT_TEST_MACHINE", "linux-5.15", 1);
    struct store_object *file = NULL;
    assert_ok(store_open(NULL, "model", &file, &last_error));
    assert_false(page_cache_fill(local_file_of(file), 0, MIB));
    assert_true(load_counting(0, DUCT_CACHE_KEEP, "threads") > 0);
    assert_true(cached_share("model") > KEPT_SHARE);
}

static void cold_data_is_read_plainly_before_linux_5_18(void **state) {
    (void)state;
    evict("model");
    assert_in_child(load_on_an_older_kernel, NULL);
}

static void cold_data_is_kept_on_kernels_before_5_14(void **state) {
    (void)state;
    evict("model");
    assert_in_child(load_without_populate, NULL);
}

static void load_from_failing_disk(void *context) {
    (void)context;
    duct_checkpoint *checkpoint = open_on(engine, "model");
    duct_request *requests = sample_requests(&model, duct_buffer_data(buffer));
    block_system_call(SYS_preadv, 0, EIO);
    duct_load_options options = {sizeof options, .route = DUCT_ROUTE_CACHED};
    assert_failure(duct_load(checkpoint, requests, model.count, &options, &last_error),
                   DUCT_ERROR_IO, "model", "Input/output error");
    assert_int_equal(last_error.system_error, EIO);
    free(requests);
}

static void a_read_error_is_reported(void **state) {
    (void)state;
    assert_in_child(load_from_failing_disk, NULL);
}

/* The thread that loses the race to open a file for O_DIRECT closes its own descriptor. */
static void lose_race_on_failing_mount(void *context) {
    (void)context;
    enum { ANOTHER_THREADS = -2 }; /* not yet seen as open, and no longer replaceable */
    struct local_file *file;
    int descriptor;
    assert_int_equal(local_open_raw("model", "model", O_WRONLY, &file, &last_error), DUCT_OK);
    file->direct = ANOTHER_THREADS;
    block_system_call(SYS_close, 0, EDQUOT);
    assert_int_equal(local_borrow(file, LOCAL_DIRECT, &descriptor, &last_error), DUCT_OK);
    assert_failure(local_sync(file, &last_error), DUCT_ERROR_IO, "model", "quota");
}

static void a_lost_write_is_reported_by_whichever_close_hears_of_it(void **state) {
    (void)state;
    assert_in_child(lose_race_on_failing_mount, NULL);
}

static duct_status load_after(void (*change)(void), duct_route route) {
    duct_checkpoint *checkpoint = open_on(engine, "model");
    duct_request *requests = sample_requests(&model, duct_buffer_data(buffer));
    duct_load_options options = {sizeof options, .route = route};
    duct_loader *loader = NULL;
    assert_ok(duct_loader_create(checkpoint, &options, &loader, &last_error));
    assert_ok(duct_loader_add(loader, requests, 1, &last_error));
    change();
    duct_loader_add(loader, requests + 1, model.count - 1, NULL);
    free(requests);
    duct_checkpoint_close(checkpoint);
    return finish(duct_loader_finish(loader));
}

static void shrink(void) {
    assert_int_equal(truncate("model", 17 * MIB + 123), 0);
}

static void a_file_that_shrinks_during_the_load_is_an_error(void **state) {
    evict("model");
    for (duct_route route = DUCT_ROUTE_AUTO; route <= DUCT_ROUTE_UNCACHED; route++) {
        assert_failure(load_after(shrink, route), DUCT_ERROR_IO, "model", "shrank from");
        fixture_end(state);
        set_up(state);
    }
    assert_int_equal(load_counting(0, 0, "resident"), total);
}

static void overwrite(void) {
    int descriptor = open("model", O_WRONLY | O_CLOEXEC);
    assert_int_equal(pwrite(descriptor, "new", 3, 30 * MIB), 3);
    close(descriptor);
}

static void a_file_overwritten_in_place_is_an_error(void **state) {
    (void)state;
    /* Makes the file old, because a write in the same clock tick as the last one cannot be
     * detected. */
    assert_int_equal(utimensat(AT_FDCWD, "model", (struct timespec[]){{1, 0}, {1, 0}}, 0), 0);
    assert_failure(load_after(overwrite, 0), DUCT_ERROR_IO, "model", "written to");
}

static void replace(void) {
    write_text("newer", "another checkpoint");
    assert_int_equal(rename("newer", "model"), 0);
}

static void a_file_replaced_by_rename_still_gives_the_old_data(void **state) {
    (void)state;
    evict("model");
    assert_ok(load_after(replace, DUCT_ROUTE_UNCACHED));
    assert_holds_sample(buffer, &model);
}

static void load_with_few_descriptors(void *context) {
    (void)context;
    assert_int_equal(setrlimit(RLIMIT_NOFILE, &(struct rlimit){64, 64}), 0);
    for (int index = 0; index < 200; index++)
        open_on(engine, "model");
    assert_int_equal(load_counting(DUCT_ROUTE_UNCACHED, 0, "forced"), total);
    assert_int_equal(load_counting(DUCT_ROUTE_CACHED, 0, "forced"), total);
    assert_failure(load_after(replace, 0), DUCT_ERROR_IO, "model", "replaced");
}

static void more_files_than_descriptors_can_be_open(void **state) {
    (void)state;
    evict("model");
    assert_in_child(load_with_few_descriptors, NULL);
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, set_up, fixture_end)

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(auto_keeps_what_fits),
        TEST(bypass_neither_fills_nor_ignores_the_cache),
        TEST(the_rule_holds_for_a_user_who_does_not_own_the_file),
        TEST(threads_take_over_where_io_uring_is_blocked),
        TEST(io_uring_is_used_until_it_is_taken_away),
        TEST(without_direct_io_auto_falls_back_and_a_forced_route_fails),
        TEST(cold_data_is_kept_on_kernels_before_5_14),
        TEST(cold_data_is_read_plainly_before_linux_5_18),
        TEST(a_read_error_is_reported),
        TEST(a_lost_write_is_reported_by_whichever_close_hears_of_it),
        TEST(a_file_that_shrinks_during_the_load_is_an_error),
        TEST(a_file_overwritten_in_place_is_an_error),
        TEST(a_file_replaced_by_rename_still_gives_the_old_data),
        TEST(more_files_than_descriptors_can_be_open),
    };
    return cmocka_run_group_tests(tests, enter_scratch, leave_scratch);
}
