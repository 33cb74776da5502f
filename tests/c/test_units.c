/* Decisions that depend on hardware that a test cannot create: cgroups, NUMA, fast disks. */
#include "support.h"

#include "base/error.h"
#include "base/machine.h"
#include "engine/cache_policy.h"
#include "engine/report.h"

#include <string.h>

static void cpus_follow_the_tightest_quota(void **state) {
    (void)state;
    cpu_set_t allowed;
    sched_getaffinity(0, sizeof allowed, &allowed);
    write_text("two/proc/self/cgroup", "0::/pod/container\n");
    write_text("two/sys/fs/cgroup/pod/container/cpu.max", "max 100000\n");
    assert_int_equal(machine_cpus("two"), CPU_COUNT(&allowed));
    write_text("two/sys/fs/cgroup/pod/cpu.max", "150000 100000\n");
    assert_int_equal(machine_cpus("two"), smaller(2, (uint64_t)CPU_COUNT(&allowed)));
    write_text("two/sys/fs/cgroup/pod/cpu.max", "50000 100000\n");
    assert_int_equal(machine_cpus("two"), 1);

    /* Version 1, in a container that sees its own group at the top. */
    write_text("one/proc/self/cgroup", "5:cpuset:/\n4:cpu,cpuacct:/docker/abc\n");
    write_text("one/sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n");
    write_text("one/sys/fs/cgroup/cpu/cpu.cfs_quota_us", "-1\n");
    assert_int_equal(machine_cpus("one"), CPU_COUNT(&allowed));
    write_text("one/sys/fs/cgroup/cpu/cpu.cfs_quota_us", "100000\n");
    assert_int_equal(machine_cpus("one"), 1);
}

static void free_memory_counts_the_page_cache_as_free(void **state) {
    (void)state;
    write_text("m2/proc/meminfo", "MemTotal: 9 kB\nMemAvailable:    1000 kB\n");
    write_text("m2/proc/self/cgroup", "0::/job\n");
    write_text("m2/sys/fs/cgroup/job/memory.max", "max\n");
    assert_int_equal(machine_free_memory("m2"), 1024000);
    write_text("m2/sys/fs/cgroup/job/memory.max", "5000\n");
    write_text("m2/sys/fs/cgroup/job/memory.current", "4900\n");
    write_text("m2/sys/fs/cgroup/job/memory.stat", "anon 1\ninactive_file 700\nactive_file 20\n");
    assert_int_equal(machine_free_memory("m2"), 820);

    write_text("m1/proc/self/cgroup", "4:memory:/\n");
    write_text("m1/sys/fs/cgroup/memory/memory.limit_in_bytes", "5000\n");
    write_text("m1/sys/fs/cgroup/memory/memory.usage_in_bytes", "4000\n");
    write_text("m1/sys/fs/cgroup/memory/memory.stat", "inactive_file 1\ntotal_inactive_file 300\n");
    assert_int_equal(machine_free_memory("m1"), 1300);
}

static void a_gpu_leads_to_the_cpus_of_its_node(void **state) {
    (void)state;
    write_text("numa/sys/bus/pci/devices/0000:3b:00.0/numa_node", "1\n");
    write_text("numa/sys/bus/pci/devices/0000:5c:00.0/numa_node", "-1\n");
    write_text("numa/sys/devices/system/node/node1/cpulist", "4-6,9,20-21\n");
    assert_int_equal(machine_pci_node("numa", "0000:3B:00.0"), 1);
    assert_int_equal(machine_pci_node("numa", "0000:5C:00.0"), -1);
    cpu_set_t cpus;
    assert_true(machine_node_cpus("numa", 1, &cpus));
    assert_true(CPU_COUNT(&cpus) == 6 && CPU_ISSET(6, &cpus) && CPU_ISSET(9, &cpus));
    assert_false(machine_node_cpus("numa", 2, &cpus));
}

static uint64_t ten_gigabytes(void) {
    return 10 * GIB;
}

/* The verdict after 1 GiB has been kept in a second, at this cost, on eight CPUs. */
static enum reason verdict_for(duct_cache cache, uint64_t checkpoint_bytes, bool is_host,
                               double cpu_seconds) {
    struct cache_policy policy;
    cache_policy_init(&policy, cache, checkpoint_bytes, 8);
    policy.free_memory = ten_gigabytes;
    struct cache_question question = {.is_host = is_host};
    cache_policy_judge(&policy, question, 100);
    cache_policy_observe(&policy, GIB, cpu_seconds, 101);
    struct cache_verdict verdict = cache_policy_judge(&policy, question, 101);
    assert_true(verdict.keep == (verdict.reason == REASON_FITS_IN_MEMORY ||
                                 verdict.reason == REASON_KEEP_REQUESTED));
    cache_policy_destroy(&policy);
    return verdict.reason;
}

static void cold_data_is_kept_if_it_fits_and_the_disk_is_the_limit(void **state) {
    (void)state;
    assert_int_equal(verdict_for(DUCT_CACHE_AUTO, 8 * GIB, false, 1), REASON_FITS_IN_MEMORY);
    assert_int_equal(verdict_for(DUCT_CACHE_AUTO, 11 * GIB, false, 1), REASON_TOO_LARGE);
    assert_int_equal(verdict_for(DUCT_CACHE_AUTO, 8 * GIB, true, 1), REASON_TOO_LARGE);
    assert_int_equal(verdict_for(DUCT_CACHE_AUTO, 8 * GIB, false, 7), REASON_CACHE_TOO_SLOW);
    assert_int_equal(verdict_for(DUCT_CACHE_KEEP, 11 * GIB, false, 7), REASON_KEEP_REQUESTED);
    assert_int_equal(verdict_for(DUCT_CACHE_BYPASS, GIB, false, 1), REASON_BYPASS_REQUESTED);
}

static void a_quick_start_does_not_hide_a_slow_cache(void **state) {
    (void)state;
    struct cache_policy policy;
    cache_policy_init(&policy, DUCT_CACHE_AUTO, 8 * GIB, 2);
    policy.free_memory = ten_gigabytes;
    struct cache_question question = {0};
    cache_policy_judge(&policy, question, 0);
    cache_policy_observe(&policy, 4 * GIB, 1, 10);
    cache_policy_observe(&policy, 128 * MIB, 1.9, 11);
    assert_true(cache_policy_judge(&policy, question, 11).keep); /* too little data to decide */
    cache_policy_observe(&policy, 128 * MIB, 1.9, 12);
    assert_int_equal(cache_policy_judge(&policy, question, 12).reason, REASON_CACHE_TOO_SLOW);
    cache_policy_observe(&policy, GIB, 0, 20); /* what was still in flight changes nothing */
    assert_int_equal(cache_policy_judge(&policy, question, 20).reason, REASON_CACHE_TOO_SLOW);
    cache_policy_destroy(&policy);
}

static void messages_are_safe_to_print_and_keep_both_ends(void **state) {
    (void)state;
    duct_error error;
    error_set(&error, DUCT_ERROR_IO, 0, "a\033[2J\n\xc2\x9b\xc3\xa9");
    assert_string_equal(error.message, "a\\x1b[2J\\x0a\\xc2\\x9b\xc3\xa9");
    error_set(&error, DUCT_ERROR_IO, 0, "\x9b\xe9 \xe2\x82\xac\x82\xe2\x82");
    assert_string_equal(error.message, "\\x9b\\xe9 \xe2\x82\xac\\x82\\xe2\\x82");
    static char name[5000];
    for (size_t length = 200; length < sizeof name; length++) {
        memset(name, length % 2 ? '\n' : 'x', length);
        error_set(&error, DUCT_ERROR_IO, 0, "file %s: the cause", name);
        error_prefix(&error, "index");
        size_t used = strnlen(error.message, sizeof error.message);
        assert_true(used < sizeof error.message && !strncmp(error.message, "index: file ", 12));
        assert_string_equal(error.message + used - 11, ": the cause");
    }
}

static void sides_are_counted_without_splitting_a_reason(void **state) {
    (void)state;
    static struct report part, sum;
    struct way way = {.route = DUCT_ROUTE_CACHED, .reason = REASON_RESIDENT};
    report_count(&part, way, 1000000);
    way.side = SIDE_HOST_UNAVAILABLE;
    report_count(&part, way, 2000000);
    way.side = SIDE_GPU;
    report_count(&part, way, 4000000);
    *report_first_cause(&part, SIDE_HOST_UNAVAILABLE) = (duct_error){.message = "too old"};
    assert_null(report_first_cause(&part, SIDE_HOST_UNAVAILABLE));
    report_close(&part, 1, 0);
    report_add(&sum, &part);
    report_add(&sum, &part);
    report_close(&sum, 1, 0);
    char line[256];
    report_describe(&sum, line, sizeof line);
    assert_string_equal(line, "0.014 GB in 1.000 s (0.01 GB/s); 0.014 GB cached (resident); "
                              "0.008 GB decoded on gpu (kernels); "
                              "0.004 GB decoded on host (unavailable)");
    assert_string_equal(sum.summary.decodings[1]->text, "too old");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(cpus_follow_the_tightest_quota),
        cmocka_unit_test(free_memory_counts_the_page_cache_as_free),
        cmocka_unit_test(a_gpu_leads_to_the_cpus_of_its_node),
        cmocka_unit_test(cold_data_is_kept_if_it_fits_and_the_disk_is_the_limit),
        cmocka_unit_test(a_quick_start_does_not_hide_a_slow_cache),
        cmocka_unit_test(sides_are_counted_without_splitting_a_reason),
        cmocka_unit_test(messages_are_safe_to_print_and_keep_both_ends),
    };
    return cmocka_run_group_tests(tests, enter_scratch, leave_scratch);
}
