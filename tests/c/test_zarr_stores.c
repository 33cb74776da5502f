/* Finding a Zarr store's members: in a zip archive, on a server that lists nothing, and beside
 * damaged ones. */
#include "failing_calls.h"
#include "support_formats.h"
#include "support_server.h"

#include "base/bytes.h"
#include "store/remote.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#define ARRAY "{\"zarr_format\":2,\"shape\":[2],\"chunks\":[2],\"dtype\":\"|u1\",\"order\":\"C\"}"
#define IMAGE "{\"multiscales\":[{\"datasets\":[{\"path\":\"s/0\"},{\"path\":\"lost\"}]}]}"

static struct server *server;

static void write_inside(const char *path, const char *text) {
    for (const char *slash = path; (slash = strchr(slash + 1, '/'));) {
        char folder[PATH_MAX];
        snprintf(folder, sizeof folder, "%.*s", (int)(slash - path), path);
        mkdir(folder, 0777);
    }
    write_text(path, text);
}

/* Fails each allocation in turn. What opens has these tensors, and so many damaged nodes. */
static void assert_members(const char *path, const char *const *names, size_t damaged) {
    for (struct sweep sweep = {.nth = 1}; sweep_goes_on(&sweep);) {
        duct_checkpoint *checkpoint = NULL;
        failing_calls.count = 0;
        failing_calls.first_failing = failing_calls.last_failing = sweep.nth;
        failing_calls.kind = ALLOCATIONS;
        duct_status status = duct_checkpoint_open(path, NULL, &checkpoint, &last_error);
        failing_calls.kind = NO_CALLS;
        sweep_note(&sweep, failing_calls.count >= sweep.nth);
        if (status && (status != DUCT_ERROR_MEMORY || sweep.misses))
            fail_msg("allocation %ld: %s", sweep.nth, last_error.message);
        if (status)
            continue;
        size_t count = 0, found = 0;
        const duct_tensor *tensor;
        for (; names[count]; count++)
            assert_ok(duct_checkpoint_find(checkpoint, names[count], &tensor, &last_error));
        assert_int_equal(duct_checkpoint_count(checkpoint), count);
        const duct_node *node;
        for (size_t index = 0; (node = duct_checkpoint_node(checkpoint, index)); index++)
            found += node->is_damaged;
        assert_int_equal(found, damaged);
        assert_int_equal(duct_checkpoint_check_complete(checkpoint, NULL),
                         damaged ? DUCT_ERROR_FORMAT : DUCT_OK);
        duct_checkpoint_close(checkpoint);
    }
}

static const char *url_of(const char *path) {
    static char url[128];
    struct remote *remote = NULL;
    snprintf(url, sizeof url, "%s/%s", server->url, path);
    if (remote_create(&(const char *){url}, 1, &(duct_open_options){0}, &remote, NULL))
        skip();
    remote_destroy(remote);
    return url;
}

static void a_damaged_array_is_listed(void **state) {
    (void)state;
    write_inside("mixed/.zgroup", "{}");
    write_inside("mixed/bad/.zarray", "{\"shape\":");
    write_inside("mixed/good/.zarray", ARRAY);
    write_inside("mixed/good/0", "xy");
    assert_members("mixed", (const char *[]){"good", NULL}, 1);

    duct_checkpoint *checkpoint = open_on(NULL, "mixed");
    const duct_document *last = duct_checkpoint_document(checkpoint, 2);
    assert_string_equal(last->key, "good/.zarray");
    assert_string_equal(last->text, ARRAY);
    assert_null(duct_checkpoint_document(checkpoint, 3));
    char text[4] = "";
    uint64_t size;
    assert_ok(duct_checkpoint_read_key(checkpoint, "good/0", 1, text, 3, &size, &last_error));
    assert_true(size == 2 && !strcmp(text, "y"));
    assert_int_equal(duct_checkpoint_read_key(checkpoint, "good/1", 0, text, 3, &size, NULL),
                     DUCT_ERROR_NO_FILE);
    assert_int_equal(
        duct_checkpoint_read_key(checkpoint, "../mixed/good/0", 0, text, 3, &size, NULL),
        DUCT_ERROR_ARGUMENT);
    duct_checkpoint_close(checkpoint);
}

static void a_subgroup_takes_its_members_from_above(void **state) {
    (void)state;
    write_inside("whole.zarr/a/b/.zgroup", "{}");
    write_inside("whole.zarr/.zmetadata",
                 "{\"metadata\":{\"a/b/.zgroup\":{},\"a/b/x/.zarray\":" ARRAY
                 ",\"a/bb/y/.zarray\":" ARRAY ",\"a/b/bad/.zarray\":{}}}");
    assert_members(url_of("whole.zarr/a/b/"), (const char *[]){"x", NULL}, 1);
}

static void ome_attributes_name_the_members(void **state) {
    (void)state;
    write_inside("ome.zarr/.zgroup", "{}");
    write_inside("ome.zarr/.zattrs", "{\"bioformats2raw.layout\":3}");
    write_inside("ome.zarr/0/.zgroup", "{}");
    write_inside("ome.zarr/1/.zgroup", "{}");
    write_inside("ome.zarr/1/.zattrs", IMAGE);
    write_inside("ome.zarr/1/s/0/.zarray", ARRAY);
    assert_members(url_of("ome.zarr/"), (const char *[]){"1/s/0", NULL}, 1);
}

/* The changes fall on the headers and the directory, and now and then on the data. */
static void a_mutated_archive_gives_its_values_or_an_error(void **state) {
    (void)state;
    const struct format_sample *sample = format_samples;
    while (strcmp(sample->path, "zarr.zip") != 0)
        sample++;
    if (!format_sample_is_possible(sample))
        skip();
    unsigned char *data = random_bytes(FORMAT_SAMPLE_BYTES),
                  *found = random_bytes(2 * (size_t)FORMAT_SAMPLE_BYTES);
    sample->write(sample, data);
    FILE *file = fopen(sample->path, "r+b");
    assert_true(file && !fseek(file, 0, SEEK_END));
    long size = ftell(file), refused = 0;
    for (int round = 0; round < 300; round++) {
        long at = (long)random_below(round % 8 ? 700 : (uint64_t)size);
        at = round % 2 ? at : size - 1 - at;
        int byte = fseek(file, at, SEEK_SET) ? EOF : fgetc(file);
        assert_true(!fseek(file, at, SEEK_SET) && fputc(byte ^ 1 << random_below(8), file) != EOF &&
                    !fflush(file));
        memset(found, 0, 2 * (size_t)FORMAT_SAMPLE_BYTES);
        duct_status status = format_sample_load(sample, sample->path, NULL, found, &last_error);
        if (!status && !format_sample_arrived(sample, found, data))
            fail_msg("a change at byte %ld of %ld goes unnoticed", at, size);
        refused += status != DUCT_OK;
        assert_true(!fseek(file, at, SEEK_SET) && fputc(byte, file) != EOF && !fflush(file));
    }
    assert_in_range(refused, 100, 290);
    fclose(file), free(data), free(found);
}

static int begin(void **state) {
    if (enter_scratch(state))
        return 1;
    server = server_start();
    return 0;
}

static int end(void **state) {
    server_stop(server);
    duct_engine_trim(NULL);
    return leave_scratch(state);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_damaged_array_is_listed),
        cmocka_unit_test(a_subgroup_takes_its_members_from_above),
        cmocka_unit_test(ome_attributes_name_the_members),
        cmocka_unit_test(a_mutated_archive_gives_its_values_or_an_error),
    };
    return cmocka_run_group_tests(tests, begin, end);
}
