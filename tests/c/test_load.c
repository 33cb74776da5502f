/* One property over every route and memory: random slices of random files, at any alignment, arrive
 * as a plain loop computes them, and nothing beside them is touched. */
#include "support_gds.h"

#include <stdlib.h>
#include <string.h>

enum { FILES = 12, MOST_TENSORS = 40, REQUESTS = 60 };

struct trial {
    struct sample_tensor tensors[MOST_TENSORS];
    struct sample sample;
    duct_request requests[REQUESTS];
    duct_slice slices[REQUESTS][3];
    size_t sources[REQUESTS], places[REQUESTS], span;
    unsigned char *expected;
    duct_buffer *buffer;
    atomic_int announced[REQUESTS], announced_early;
};

static struct sample_tensor random_tensor(void) {
    static const uint64_t limits[][3] = {{3, 4, 5}, {8, 30, 200}, {2, 4, 40000}, {90, 90, 4}};
    const uint64_t *limit = limits[random_below(COUNT_OF(limits))];
    if (!random_below(8)) /* whole blocks, which O_DIRECT can read in place */
        return (struct sample_tensor){1, {1, 1 + random_below(3), 64 * KIB}};
    return (struct sample_tensor){
        (size_t)1 << random_below(4),
        {random_below(limit[0]) + 1, random_below(limit[1]), random_below(limit[2]) + 1}};
}

static duct_slice random_slice(uint64_t extent) {
    uint64_t start = random_below(extent / 2 + 1);
    if (!random_below(3))
        return (duct_slice){0, extent, 1};
    uint64_t step = random_below(2) ? 1 : random_below(8) ? 1 + random_below(4) : UINT64_MAX;
    return (duct_slice){start, extent - random_below(extent - start + 1), step};
}

UNWATCHED static bool selects(duct_slice slice, uint64_t index) {
    return index >= slice.start && index < slice.stop && (index - slice.start) % slice.step == 0;
}

/* Returns the bytes selected, and writes them to `out`. */
UNWATCHED static size_t reference(const struct trial *trial, size_t request, unsigned char *out) {
    const struct sample_tensor *tensor = &trial->tensors[trial->sources[request]];
    const unsigned char *item = trial->sample.data + trial->sample.offsets[trial->sources[request]];
    const duct_slice *slices = trial->slices[request];
    size_t nbytes = 0;
    for (uint64_t i = 0; i < tensor->shape[0]; i++)
        for (uint64_t j = 0; j < tensor->shape[1]; j++)
            for (uint64_t k = 0; k < tensor->shape[2]; k++, item += tensor->item_bytes)
                if (selects(slices[0], i) && selects(slices[1], j) && selects(slices[2], k))
                    for (size_t byte = 0; byte < tensor->item_bytes; byte++)
                        out[nbytes++] = item[byte];
    return nbytes;
}

static void draw_request(struct trial *trial, size_t index) {
    size_t source = trial->sources[index] = random_below(trial->sample.count);
    size_t slice_count = random_below(2) ? 0 : random_below(4);
    for (size_t axis = 0; axis < 3; axis++) {
        uint64_t extent = trial->tensors[source].shape[axis];
        trial->slices[index][axis] =
            axis < slice_count ? random_slice(extent) : (duct_slice){0, extent, 1};
    }
    trial->span = random_below(2) ? round_up(trial->span, 4096) : trial->span + random_below(3);
    trial->places[index] = trial->span;
    trial->requests[index] = (duct_request){
        .size = sizeof(duct_request),
        .name = trial->sample.names[source],
        .nbytes = reference(trial, index, trial->expected + trial->span),
        .slices = trial->slices[index],
        .slice_count = slice_count,
    };
    trial->span += trial->requests[index].nbytes;
}

static void check_on_arrival(void *user, size_t index, const duct_tensor *tensor) {
    struct trial *trial = user;
    size_t nbytes = trial->requests[index].nbytes, place = trial->places[index];
    unsigned char *found = malloc(nbytes + 1);
    if (!found || duct_buffer_read(trial->buffer, place, found, nbytes, NULL) ||
        memcmp(found, trial->expected + place, nbytes) != 0 ||
        strcmp(tensor->name, trial->requests[index].name) != 0)
        trial->announced_early++;
    trial->announced[index]++;
    free(found);
}

static duct_future *start_in_batches(struct trial *trial, duct_checkpoint *checkpoint,
                                     const struct way *way) {
    duct_load_options options = {sizeof options, way->route, way->cache, check_on_arrival, trial};
    duct_loader *loader = NULL;
    assert_ok(duct_loader_create(checkpoint, &options, &loader, &last_error));
    for (size_t first = 0, count; first < REQUESTS; first += count) {
        count = random_below(REQUESTS - first + 1);
        assert_ok(duct_loader_add(loader, trial->requests + first, count, &last_error));
    }
    return duct_loader_finish(loader);
}

static void check_outcome(struct trial *trial, duct_future *future, const struct way *way) {
    assert_ok(duct_future_wait(future, &last_error));
    uint64_t asked = 0, done, all;
    for (size_t index = 0; index < REQUESTS; index++) {
        assert_int_equal(trial->announced[index], 1);
        asked += trial->requests[index].nbytes;
    }
    assert_int_equal(trial->announced_early, 0);
    duct_future_progress(future, &done, &all);
    assert_true(done == asked && all == asked);
    assert_int_equal(duct_future_report(future)->nbytes, asked);
    if (way->via)
        assert_int_equal(bytes_with(future, way->via), asked);
    assert_buffer_holds(trial->buffer, 0, trial->expected, trial->span + 64);
}

static void run_trial(const struct way *way, duct_engine *runner) {
    static struct trial trial;
    memset(&trial, 0, sizeof trial);
    size_t count = 1 + random_below(MOST_TENSORS);
    for (size_t index = 0; index < count; index++)
        trial.tensors[index] = random_tensor();
    trial.sample =
        sample_write("random", trial.tensors, count, random_below(3) ? random_below(4096) : 0);
    trial.expected = calloc(REQUESTS, 2 * MIB);
    for (size_t index = 0; index < REQUESTS; index++)
        draw_request(&trial, index);
    trial.buffer = buffer_of(way->memory, trial.span + 64);
    for (size_t index = 0; index < REQUESTS; index++)
        trial.requests[index].data = (char *)duct_buffer_data(trial.buffer) + trial.places[index];

    if (way->cold)
        evict(trial.sample.path);
    duct_checkpoint *checkpoint = open_on(runner, trial.sample.path);
    duct_future *future = start_in_batches(&trial, checkpoint, way);
    duct_checkpoint_close(checkpoint);
    check_outcome(&trial, future, way);
    duct_future_release(future);
    duct_buffer_destroy(trial.buffer);
    free(trial.expected);
    sample_free(&trial.sample);
}

static void any_slice_arrives(void **state) {
    const struct way *way = *state;
    need_way(way->memory, way->cold ? DUCT_ROUTE_UNCACHED : way->route);
    for (int file = 0; file < FILES; file++) {
        duct_engine_options options =
            small_blocks(1 + (uint32_t)random_below(5), 1 + random_below(40));
        if (file % 4 == 3)
            options.block_bytes = options.staging_bytes = 0;
        options.io_uring = way->io_uring;
        duct_engine *runner = engine_with(options);
        run_trial(way, runner);
        duct_engine_destroy(runner);
    }
}

int main(void) {
    static const struct way routes[] = {
        {"warm", "worker", .route = DUCT_ROUTE_AUTO},
        {"cold and kept", .cache = DUCT_CACHE_KEEP, .cold = true},
        {"cold and bypassed", .cache = DUCT_CACHE_BYPASS, .cold = true},
        {"uncached", .route = DUCT_ROUTE_UNCACHED},
        {"uncached by threads", "threads", DUCT_ROUTE_UNCACHED, .io_uring = DUCT_OFF},
        {"cufile", .route = DUCT_ROUTE_CUFILE},
        {"fgds", .route = DUCT_ROUTE_FGDS},
    };
    return run_in_every_memory(any_slice_arrives, routes, COUNT_OF(routes));
}
