/* Saves that copy some sources after the call: the file holds the values at the call, or is not
 * replaced. */
#include "store/bucket.h"
#include "support_bucket.h"
#include "support_gpu.h"
#include "support_server.h"

#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>

enum { SOURCES = 3 };
static const uint64_t length = MIB + 6;
static struct server *server;
static const char *paths[] = {"saved/a.safetensors", "saved/a.pt", "saved/a.zarr"};

/* The last source is not deferred. */
static duct_source sources[SOURCES];
static duct_save_options options;
static duct_future *copied;
static unsigned char *other;

static void fill(const unsigned char *bytes) {
    assert_ok(duct_buffer_write(buffer, 0, bytes, total, &last_error));
}

static int set_up(void **state) {
    (void)state;
    fixture_begin(SOURCES, length, small_blocks(2, 8), DUCT_MEMORY_CUDA);
    for (size_t index = 0; index < SOURCES; index++)
        sources[index] = (duct_source){sizeof *sources,
                                       model.names[index],
                                       DUCT_UINT8,
                                       1,
                                       &length,
                                       .data = (char *)duct_buffer_data(buffer) + index * length,
                                       .defer = index + 1 < SOURCES ? DUCT_ON : DUCT_OFF,
                                       .label = index == 1 ? "second moment" : NULL};
    options = (duct_save_options)DUCT_SAVE_OPTIONS_INIT;
    options.engine = engine;
    options.durable = DUCT_OFF;
    options.copied = &copied;
    mkdir("saved", 0777);
    other = random_bytes(total);
    fill(model.data);
    return 0;
}

static int tear_down(void **state) {
    free(other);
    return fixture_end(state);
}

static void assert_saved(const char *path, const unsigned char *expected) {
    duct_checkpoint *checkpoint = open_on(engine, path);
    unsigned char *found = malloc(total);
    duct_request *requests = sample_requests(&model, found);
    assert_ok(duct_load(checkpoint, requests, SOURCES, NULL, &last_error));
    assert_memory_equal(found, expected, total);
    free(requests), free(found);
    duct_checkpoint_close(checkpoint);
}

static duct_future *start(const char *path) {
    duct_future *future;
    assert_ok(duct_save_async(path, sources, SOURCES, &options, &future, &last_error));
    return future;
}

static void change(size_t index) {
    assert_ok(duct_buffer_write(buffer, index * length + length / 2, other, 8, &last_error));
}

static void the_sources_may_change_once_they_are_copied(void **state) {
    (void)state;
    const uint64_t budgets[] = {0, 2 * length, length, length / 2, 1};
    for (size_t turn = 0; turn < COUNT_OF(budgets) * COUNT_OF(paths); turn++) {
        const char *path = paths[turn % COUNT_OF(paths)];
        uint64_t budget = options.budget_bytes = budgets[turn / COUNT_OF(paths)];
        fill(model.data);
        duct_future *future = start(path);
        assert_true(!controls || !controls->reservations); /* the scratch memory is gone */
        change(SOURCES - 1);
        assert_ok(finish(copied));
        fill(other);
        assert_ok(duct_future_wait(future, &last_error));
        const duct_report *report = duct_future_report(future);
        assert_int_equal(report->deferred_bytes, 2 * length);
        assert_int_equal(report->deferred_direct_bytes,
                         budget ? smaller(total - budget, 2 * length) : 0);
        duct_future_release(future);
        assert_saved(path, model.data);
    }
}

static void an_early_change_replaces_nothing(void **state) {
    (void)state;
    if (!controls)
        skip();
    for (size_t turn = 0; turn < 2 * COUNT_OF(paths); turn++) {
        const char *path = paths[turn / 2];
        options.budget_bytes = turn % 2 * length;
        fill(other);
        assert_ok(duct_save(path, sources, SOURCES, &options, &last_error));
        fill(model.data);
        controls->hold_copies_to_host = true;
        duct_future *future = start(path);
        assert_false(duct_future_poll(copied, 0));
        change(1);
        controls->hold_copies_to_host = false;
        assert_ok(finish(copied));
        fill(model.data); /* too late */
        assert_failure(finish(future), DUCT_ERROR_CHANGED, path, "tensor 'second moment' changed");
        assert_saved(path, other);
    }
}

static void a_freed_source_is_named(void **state) {
    (void)state;
    if (!controls)
        skip();
    duct_buffer *doomed = buffer_of(DUCT_MEMORY_CUDA, length);
    sources[1].data = duct_buffer_data(doomed);
    controls->hold_copies_to_host = true;
    duct_future *future = start(paths[0]);
    duct_buffer_destroy(doomed);
    controls->hold_copies_to_host = false;
    assert_ok(finish(copied));
    assert_failure(finish(future), DUCT_ERROR_CHANGED, paths[0], "'second moment' was freed");
}

static void assert_copied_at_once(void) {
    fill(model.data);
    duct_future *future = start(paths[1]);
    assert_null(copied);
    fill(other);
    assert_ok(finish(future));
    assert_saved(paths[1], model.data);
}

static void what_cannot_be_deferred_is_copied_at_once(void **state) {
    (void)state;
    options.atomic = DUCT_OFF;
    assert_copied_at_once();
    options.atomic = DUCT_ON;
    duct_engine_options settings = small_blocks(2, 8);
    settings.decode_on = DUCT_DECODE_HOST;
    assert_ok(duct_engine_configure(engine, &settings, &last_error));
    assert_copied_at_once();
    options.budget_bytes = length;
    assert_copied_at_once();
}

static void a_cancelled_save_frees_its_sources(void **state) {
    (void)state;
    for (unsigned turn = 0; turn < 10; turn++) {
        options.budget_bytes = turn % 2 * length;
        duct_future *future = start(paths[0]);
        duct_future_cancel(future);
        assert_ok(finish(copied));
        duct_status status = finish(future);
        assert_true(status == DUCT_OK || status == DUCT_ERROR_CANCELLED);
    }
}

static void a_snapshot_alone_is_checked_too(void **state) {
    (void)state;
    for (int changes = 0; changes <= !!controls; changes++) {
        void *copies[SOURCES];
        duct_snapshot *snapshot;
        duct_future *future;
        fill(model.data);
        if (changes)
            controls->hold_copies_to_host = true;
        assert_ok(
            duct_snapshot_async(engine, sources, SOURCES, copies, &snapshot, &future, &last_error));
        change(SOURCES - 1);
        if (changes) {
            change(0);
            controls->hold_copies_to_host = false;
        }
        assert_ok(finish(future));
        duct_status status = duct_snapshot_check(snapshot, &last_error);
        assert_int_equal(status, changes ? DUCT_ERROR_CHANGED : DUCT_OK);
        for (size_t index = (size_t)changes; index < SOURCES; index++)
            assert_memory_equal(copies[index], model.data + index * length, length);
        duct_snapshot_release(snapshot);
    }
}

static void a_prepared_save_pins_and_loads_nothing(void **state) {
    (void)state;
    if (!controls)
        skip();
    for (int turn = 0; turn < 2; turn++) {
        duct_future *future;
        assert_ok(duct_snapshot_prepare_async(engine, 0, total, 0, &future, &last_error));
        assert_ok(finish(future));
        assert_in_range(controls->pinned_bytes, total, 33 * MIB);
    }
    long pinned = controls->pinned_bytes, loads = controls->module_loads;
    duct_future *future = start(paths[1]);
    assert_ok(finish(copied));
    assert_ok(finish(future));
    assert_int_equal(controls->pinned_bytes, pinned);
    assert_int_equal(controls->module_loads, loads);
}

static void any_driver_call_may_fail(void **state) {
    (void)state;
    if (!controls)
        skip();
    assert_ok(duct_save(paths[0], sources, SOURCES, &options, &last_error));
    size_t failures = 0;
    for (struct sweep sweep = {.nth = 1}; sweep_goes_on(&sweep);) {
        options.budget_bytes = (uint64_t)sweep.nth % 2 * 2 * length;
        long failing = controls->failing_call = controls->calls + sweep.nth;
        duct_future *future;
        duct_status status =
            duct_save_async(paths[0], sources, SOURCES, &options, &future, &last_error);
        if (!status && copied)
            assert_ok(finish(copied));
        status = status ? status : finish(future);
        controls->failing_call = 0;
        sweep_note(&sweep, controls->calls >= failing);
        sweep_skip(&sweep, 4);
        failures += status != DUCT_OK;
        assert_int_not_equal(status, DUCT_ERROR_CHANGED);
        assert_saved(paths[0], model.data);
    }
    assert_true(failures > 0);
}

/* There, one plan writes the sources and the snapshot. */
static int enter_bucket(void **state) {
    int result = enter_scratch(state);
    server = server_start();
    use_bucket(server->url);
    paths[0] = "s3://bucket/a.safetensors";
    paths[1] = "s3://bucket/a.pt";
    paths[2] = "s3://bucket/set.pt.index.json";
    return result;
}

static int leave_bucket(void **state) {
    server_stop(server);
    return leave_scratch(state);
}

int main(void) {
    if (!has_gpu()) {
        puts("skipped: there is no GPU");
        return 77;
    }
#define TEST(name) cmocka_unit_test_setup_teardown(name, set_up, tear_down)
    const struct CMUnitTest tests[] = {
        TEST(the_sources_may_change_once_they_are_copied),
        TEST(an_early_change_replaces_nothing),
        TEST(a_freed_source_is_named),
        TEST(what_cannot_be_deferred_is_copied_at_once),
        TEST(a_cancelled_save_frees_its_sources),
        TEST(a_snapshot_alone_is_checked_too),
        TEST(a_prepared_save_pins_and_loads_nothing),
        TEST(any_driver_call_may_fail),
    };
    const struct CMUnitTest in_a_bucket[] = {
        TEST(the_sources_may_change_once_they_are_copied),
        TEST(an_early_change_replaces_nothing),
        TEST(a_freed_source_is_named),
        TEST(what_cannot_be_deferred_is_copied_at_once),
        TEST(a_cancelled_save_frees_its_sources),
        TEST(any_driver_call_may_fail),
    };
    int failures = cmocka_run_group_tests(tests, enter_scratch, leave_scratch);
    return failures || !buckets.put
               ? failures
               : cmocka_run_group_tests(in_a_bucket, enter_bucket, leave_bucket);
}
