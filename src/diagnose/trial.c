#include "diagnose/trial.h"

#include "base/error.h"
#include "base/system_file.h"
#include "diagnose/child.h"
#include "engine/dma_file.h"
#include "memory/cuda/place.h"
#include "store/local/io.h"
#include "store/local/local.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>

#define DEFAULT_TIMEOUT_SECONDS 30.0

/* State in the child. Nothing is freed: the child ends with _exit, and closing a broken driver
 * could hang or crash. */
struct trial {
    const struct probe_file *probe;
    duct_route route;
    int gpu;
    duct_engine_options settings;
    duct_file *file;
    struct local_file *local; /* the same file, for plain reads and for opening the driver */
    duct_buffer *buffer;
    struct verdict verdict;
};

duct_status diagnosis_open(const char *path, double timeout_seconds, struct diagnosis **result,
                           duct_error *error) {
    if (!path || !*path)
        return FAIL(error, DUCT_ERROR_ARGUMENT, "the path is empty");
    if (!(timeout_seconds >= 0))
        return FAIL(error, DUCT_ERROR_ARGUMENT, "%s: the time limit must not be negative", path);
    duct_engine_options settings = DUCT_ENGINE_OPTIONS_INIT;
    duct_status status =
        /* Checked here, so that a wrong setting is not blamed on a route. */
        duct_engine_settings(NULL, &settings, error);
    if (status)
        return status;
    struct diagnosis *diagnosis = *result = malloc(sizeof *diagnosis);
    if (!diagnosis)
        return FAIL_MEMORY(error, path);
    diagnosis->timeout_seconds = timeout_seconds > 0 ? timeout_seconds : DEFAULT_TIMEOUT_SECONDS;
    status = probe_file_open(path, &diagnosis->probe, error);
    if (!status)
        survey_take(&diagnosis->survey, diagnosis->timeout_seconds);
    return status;
}

void diagnosis_close(struct diagnosis *diagnosis) {
    if (diagnosis)
        probe_file_close(&diagnosis->probe);
    free(diagnosis);
}

static bool passes(struct trial *trial, duct_status status, const duct_error *error) {
    return !status || REFUSE(&trial->verdict.refusal, REFUSAL_IO_FAILED, "%s", error->message);
}

static bool prepare(struct trial *trial) {
    duct_memory memory = trial->gpu == TRIAL_ON_HOST ? DUCT_MEMORY_HOST : DUCT_MEMORY_CUDA;
    duct_error error;
    char link[DESCRIPTOR_LINK_BYTES];
    descriptor_link(link, trial->probe->descriptor);
    if (duct_buffer_create(memory, trial->gpu, PROBE_BYTES, &trial->buffer, &error))
        return REFUSE(&trial->verdict.refusal, REFUSAL_NO_GPU, "%s", error.message);
    if (!passes(trial, duct_engine_settings(NULL, &trial->settings, &error), &error) ||
        !passes(trial, duct_memory_register(duct_buffer_data(trial->buffer), PROBE_BYTES, &error),
                &error) ||
        !passes(trial, local_open_raw(link, trial->probe->path, O_RDONLY, &trial->local, &error),
                &error) ||
        !passes(trial,
                duct_file_open_descriptor(trial->probe->descriptor, trial->probe->path, NULL,
                                          &trial->file, &error),
                &error))
        return false;
    return trial->route == DUCT_ROUTE_CACHED || local_direct_alignment(trial->local) ||
           REFUSE(&trial->verdict.refusal, REFUSAL_NO_DIRECT_IO, NULL);
}

/* Takes a transfer's steps one by one, so that each failure gets its own reason code. */
static bool open_driver(struct trial *trial, const struct gds_driver *driver) {
    struct refusal *refusal = &trial->verdict.refusal;
    struct dma_use use = {.client = gds_client_create(&trial->settings),
                          .driver = driver,
                          .file = trial->local,
                          .is_forced = true};
    use.attachment = &use.file->attachment;
    struct gds_handle handle;
    struct place place;
    if (!use.client || cuda_primary_place(trial->gpu, &place, NULL) ||
        cuda_enter(place.context, NULL))
        return REFUSE(refusal, REFUSAL_NO_GPU, "GPU %d does not open", trial->gpu);
    if (!gds_load(driver, refusal))
        return false;
    if (driver == &cufile_driver)
        cufile_counters_enable();
    if (!dma_file_borrow(&use, &handle, refusal) ||
        !gds_ring_take(gds_client_ring(use.client), driver, &place, refusal))
        return false;
    if (driver == &cufile_driver)
        cufile_counters_start();
    trial->verdict.dma = handle.dma;
    trial->verdict.no_dma_reason = handle.no_dma_reason;
    if (!handle.no_dma_reason.code && driver->check_machine(&trial->verdict.no_dma_reason))
        driver->check_volume(&trial->probe->volume, &trial->verdict.no_dma_reason);
    return true;
}

/* Whether the buffer equals the file, read with plain reads. Leaves the file's bytes in
 * `expected`. */
static bool agree(struct trial *trial, unsigned char *expected, const char *action) {
    static unsigned char found[PROBE_BYTES];
    size_t nbytes = trial->probe->nbytes;
    duct_error error;
    return passes(trial, store_read(&trial->local->object, 0, expected, nbytes, &error), &error) &&
           passes(trial, duct_buffer_read(trial->buffer, 0, found, nbytes, &error), &error) &&
           (!memcmp(found, expected, nbytes) ||
            REFUSE(&trial->verdict.refusal, REFUSAL_WRONG_DATA, "in a %s", action));
}

/* Fills the buffer with the inverted bytes, so that a transfer that does nothing cannot pass. */
static bool fill_inverted(struct trial *trial, unsigned char *bytes) {
    duct_error error;
    for (size_t index = 0; index < trial->probe->nbytes; index++)
        bytes[index] = (unsigned char)~bytes[index];
    return passes(trial, duct_buffer_write(trial->buffer, 0, bytes, trial->probe->nbytes, &error),
                  &error);
}

static bool transfer(struct trial *trial) {
    static unsigned char bytes[PROBE_BYTES];
    duct_range range = {sizeof range, .data = duct_buffer_data(trial->buffer),
                        .nbytes = trial->probe->nbytes};
    duct_transfer_options options = {sizeof options, .route = trial->route};
    duct_error error;
    if (!passes(trial, store_read(&trial->local->object, 0, bytes, range.nbytes, &error), &error) ||
        !fill_inverted(trial, bytes) ||
        !passes(trial, duct_file_read(trial->file, &range, 1, &options, NULL, &error), &error) ||
        !agree(trial, bytes, "read"))
        return false;
    return !trial->probe->is_ours ||
           (fill_inverted(trial, bytes) &&
            passes(trial, duct_file_write(trial->file, &range, 1, &options, &error), &error) &&
            agree(trial, bytes, "write"));
}

static void count_dma(struct verdict *verdict) {
    verdict->has_counts = cufile_counters_read(&verdict->counts);
    if (verdict->has_counts)
        verdict->dma = verdict->counts.posix ? DUCT_DMA_NO : DUCT_DMA_YES;
    if (verdict->dma == DUCT_DMA_NO)
        refusal_set(&verdict->refusal, REFUSAL_COMPATIBILITY_MODE,
                    verdict->no_dma_reason.code ? "%s" : NULL, verdict->no_dma_reason.text);
}

static void run_in_child(void *state) {
    struct trial *trial = state;
    const struct gds_driver *driver = gds_driver_of(trial->route);
    trial->verdict.is_available =
        prepare(trial) && (!driver || open_driver(trial, driver)) && transfer(trial);
    if (!trial->verdict.is_available)
        trial->verdict.dma = DUCT_DMA_NO;
    else if (driver == &cufile_driver)
        count_dma(&trial->verdict);
}

static bool is_worth_trying(const struct diagnosis *diagnosis, duct_route route, int gpu,
                            struct refusal *refusal) {
    const struct gds_driver *driver = gds_driver_of(route);
    if (driver)
        *refusal = gpu == TRIAL_ON_HOST ? diagnosis->survey.cuda.absence
                                        : survey_library(&diagnosis->survey, driver)->absence;
    if (driver && gpu == TRIAL_ON_HOST && !refusal->code)
        refusal_set(refusal, REFUSAL_NO_GPU, "host memory was asked for");
    if (!refusal->code && diagnosis->probe.descriptor < 0)
        refusal_set(refusal, REFUSAL_NO_PROBE_FILE, "%s", diagnosis->probe.creation_error.message);
    return !refusal->code;
}

void trial_run(const struct diagnosis *diagnosis, duct_route route, int gpu,
               struct verdict *verdict) {
    struct trial trial = {&diagnosis->probe, route, gpu, .settings = DUCT_ENGINE_OPTIONS_INIT};
    if (is_worth_trying(diagnosis, route, gpu, &trial.verdict.refusal))
        child_run(run_in_child, &trial, sizeof trial, diagnosis->timeout_seconds,
                  &trial.verdict.refusal);
    *verdict = trial.verdict;
}

static const char *words_for_success(duct_route route, const struct verdict *verdict) {
    if (route == DUCT_ROUTE_CACHED)
        return "works, through the page cache";
    if (route == DUCT_ROUTE_UNCACHED)
        return "works, with O_DIRECT";
    if (verdict->dma != DUCT_DMA_YES)
        return route == DUCT_ROUTE_CUFILE
                   ? "works, but this libcufile has no counters that show whether it is DMA"
                   : "works, but this volume is not known to do DMA";
    if (!verdict->has_counts)
        return "works, and has no path but DMA";
    return verdict->counts.p2p ? "cuFile counted DMA by P2PDMA" : "cuFile counted DMA by nvidia-fs";
}

json_object *verdict_put(json_object *routes, duct_route route, const struct verdict *verdict) {
    json_object *entry = put_object(routes, duct_route_name(route));
    put_flag(entry, "available", verdict->is_available);
    put_text(entry, "dma", duct_dma_name(verdict->dma));
    put_text(entry, "code", refusal_code_name(verdict->refusal.code));
    put_text(entry, "reason",
             verdict->refusal.code ? verdict->refusal.text : words_for_success(route, verdict));
    if (route == DUCT_ROUTE_CUFILE && !verdict->has_counts)
        put_text(entry, "requests", NULL);
    json_object *requests = verdict->has_counts ? put_object(entry, "requests") : NULL;
    put_count(requests, "nvfs", verdict->counts.nvfs);
    put_count(requests, "p2p", verdict->counts.p2p);
    put_count(requests, "posix", verdict->counts.posix);
    return entry;
}
