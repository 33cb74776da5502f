/* One property over every route and memory: random tensors, saved in any way, load as they were. */
#include "support_gds.h"
#include "transform/isal.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { TRIALS = 10, MOST_TENSORS = 12 };
#define SPAN (2 * MIB)

struct trial {
    duct_engine *runner;
    duct_buffer *holder;
    unsigned char *bytes; /* the source's contents at the time of the save */
    duct_source sources[MOST_TENSORS];
    uint64_t shapes[MOST_TENSORS][2];
    int64_t strides[MOST_TENSORS][2];
    char names[MOST_TENSORS][24];
    size_t count;
};

/* Dense, transposed, with gaps, backwards, or the last one again. */
static void draw_source(struct trial *trial, size_t index) {
    static const duct_dtype dtypes[] = {DUCT_UINT8, DUCT_BFLOAT16, DUCT_UINT32, DUCT_FLOAT64};
    duct_source *source = &trial->sources[index];
    uint64_t *shape = trial->shapes[index];
    int64_t *strides = trial->strides[index];
    duct_dtype dtype = dtypes[random_below(COUNT_OF(dtypes))];
    shape[0] = random_below(random_below(2) ? 4 : 200);
    shape[1] = random_below(2) ? 256 : 1 + random_below(255);
    int64_t item = (int64_t)duct_dtype_size(dtype), row = item * (int64_t)shape[1];
    const int64_t choices[][2] = {
        {row, item}, {row, item}, {item, item * (int64_t)shape[0]}, {2 * row, item}, {-row, item}};
    memcpy(strides, choices[random_below(COUNT_OF(choices))], sizeof choices[0]);
    unsigned char *first =
        (unsigned char *)duct_buffer_data(trial->holder) + SPAN / 4 + 8 * random_below(4096);
    *source = (duct_source){sizeof *source, NULL,    dtype, 2,
                            shape,          strides, first, .memory = DUCT_MEMORY_AUTO};
    if (index && !random_below(6))
        *source = source[-1];
    snprintf(trial->names[index], sizeof trial->names[index], "t\"%zu", index);
    source->name = trial->names[index];
}

static void check_tensor(const struct trial *trial, duct_checkpoint *checkpoint,
                         const duct_source *source) {
    const duct_tensor *tensor = NULL;
    assert_ok(duct_checkpoint_find(checkpoint, source->name, &tensor, &last_error));
    assert_int_equal(tensor->dtype, source->dtype);
    assert_memory_equal(tensor->shape, source->shape, 2 * sizeof(uint64_t));
    unsigned char *found = random_bytes(tensor->nbytes), *next = found;
    duct_request request = {.size = sizeof(duct_request),
                            .name = source->name,
                            .data = found,
                            .nbytes = tensor->nbytes,
                            .memory = DUCT_MEMORY_HOST};
    assert_ok(duct_load(checkpoint, &request, 1, NULL, &last_error));
    const unsigned char *first =
        trial->bytes + ((const char *)source->data - (char *)duct_buffer_data(trial->holder));
    size_t item = duct_dtype_size(source->dtype);
    for (int64_t row = 0; row < (int64_t)source->shape[0]; row++)
        for (int64_t column = 0; column < (int64_t)source->shape[1]; column++, next += item)
            if (memcmp(next, first + row * source->strides[0] + column * source->strides[1],
                       item) != 0)
                fail_msg("%s is wrong in row %ld", source->name, (long)row);
    free(found);
}

static duct_checkpoint *open_checked(const struct trial *trial, const char *path) {
    duct_checkpoint *checkpoint = open_on(trial->runner, path);
    assert_int_equal(duct_checkpoint_count(checkpoint), trial->count);
    assert_non_null(strstr(duct_checkpoint_metadata(checkpoint), "\"noted\""));
    for (size_t index = 0; index < trial->count; index++)
        check_tensor(trial, checkpoint, &trial->sources[index]);
    duct_future *future = NULL;
    assert_ok(duct_verify_async(checkpoint, NULL, &future, &last_error));
    assert_ok(finish(future));
    return checkpoint;
}

static const char *draw_path(void) {
    return isal_check("", NULL) || random_below(2) ? "model.safetensors" : "model.pt";
}

static void save_and_convert(struct trial *trial, const struct route_case *variant) {
    duct_save_options options = DUCT_SAVE_OPTIONS_INIT;
    options.engine = trial->runner;
    options.route = variant->route;
    options.cache = variant->cache;
    options.metadata = "{\"key\": \"noted\"}";
    options.durable = random_below(8) ? DUCT_OFF : DUCT_ON;
    options.max_shard_bytes = random_below(2) * random_below(MIB / 2);
    options.budget_bytes = random_below(2) ? 0 : 1 + random_below(2) * random_below(MIB / 2);
    duct_buffer *spare =
        variant->memory == DUCT_MEMORY_CUDA ? buffer_of(variant->memory, MIB) : NULL;
    options.spare = spare ? duct_buffer_data(spare) : NULL;
    options.spare_bytes = spare ? random_below(2) * random_below(MIB / 4) : 0;
    const char *path = draw_path();
    duct_future *future = NULL;
    if (random_below(3)) {
        assert_ok(
            duct_save_async(path, trial->sources, trial->count, &options, &future, &last_error));
        assert_ok(duct_buffer_write(trial->holder, 0, trial->bytes + 1, SPAN, &last_error));
        assert_ok(duct_future_wait(future, &last_error));
        const duct_report *report = duct_future_report(future);
        if (!options.budget_bytes)
            assert_int_equal(report->snapshot_bytes, report->bytes);
        else
            assert_true(report->snapshot_bytes <= options.budget_bytes + options.spare_bytes);
        duct_future_release(future);
    } else {
        assert_ok(duct_save(path, trial->sources, trial->count, &options, &last_error));
    }
    duct_buffer_destroy(spare);
    duct_checkpoint *checkpoint = open_checked(trial, path);
    options.metadata = NULL;
    options.max_shard_bytes /= 2;
    assert_ok(duct_convert_async(checkpoint, path = draw_path(), &options, &future, &last_error));
    duct_checkpoint_close(checkpoint);
    assert_ok(finish(future));
    duct_checkpoint_close(open_checked(trial, path));
}

static void any_tensors_come_back(void **state) {
    const struct route_case *variant = *state;
    need_route(variant->memory, variant->route);
    duct_engine_options options = small_blocks(1 + (uint32_t)random_below(4), 1 + random_below(20));
    options.io_uring = variant->io_uring;
    struct trial trial = {.runner = engine_with(options),
                          .holder = buffer_of(variant->memory, SPAN)};
    for (int round = 0; round < TRIALS; round++) {
        trial.bytes = random_bytes(SPAN + 1);
        assert_ok(duct_buffer_write(trial.holder, 0, trial.bytes, SPAN, &last_error));
        trial.count = random_below(MOST_TENSORS + 1);
        for (size_t index = 0; index < trial.count; index++)
            draw_source(&trial, index);
        save_and_convert(&trial, variant);
        free(trial.bytes);
    }
    duct_buffer_destroy(trial.holder);
    duct_engine_destroy(trial.runner);
}

int main(void) {
    static const struct route_case routes[] = {
        {"default", .route = DUCT_ROUTE_DEFAULT},
        {"cached", .route = DUCT_ROUTE_CACHED},
        {"uncached by threads", .route = DUCT_ROUTE_UNCACHED, .io_uring = DUCT_OFF},
        {"cufile", .route = DUCT_ROUTE_CUFILE},
        {"fgds", .route = DUCT_ROUTE_FGDS},
    };
    return run_in_every_memory(any_tensors_come_back, routes, COUNT_OF(routes));
}
