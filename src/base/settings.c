#include "base/settings.h"

#include "base/arithmetic.h"
#include "base/error.h"
#include "base/machine.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

/* Larger blocks fall out of the CPU's caches before the GPU copies them. Smaller ones would split
 * the huge pages with which a cold load fills the page cache. */
#define DEFAULT_BLOCK_BYTES (2 * MIB)
#define DEFAULT_STAGING_BYTES (256 * MIB)
/* Opening cuFile takes up to 2 s. A drive that is fast enough for DMA reads about this much in that
 * time. */
#define DEFAULT_GDS_THRESHOLD_BYTES (8 * GIB)
/* Holds four of the largest chunks found in weather archives. */
#define DEFAULT_CHUNK_CACHE_BYTES GIB
#define DEFAULT_GPU_SCRATCH_BYTES (512 * MIB)
#define DEFAULT_UPLOAD_BYTES GIB
/* A worker copies 3 to 5 GB/s, so this many fill a PCIe 5 link. */
enum { MOST_DEFAULT_THREADS = 16 };
enum { MOST_THREADS = 1024, MOST_QUEUE_DEPTH = 4096 };

/* An enum's names, in order from the value 1. */
struct choice {
    const char *setting;
    const char *names[8];
};

static const struct choice routes = {"route",
                                     {"auto", "cached", "uncached", "cufile", "fgds", "remote"}};
static const struct choice drivers = {"gds", {"auto", "cufile", "fgds", "off"}};
static const struct choice caches = {"cache", {"auto", "keep", "bypass"}};
static const struct choice sides = {"decode_on", {"auto", "host", "gpu"}};
static const struct choice rings = {"io_uring", {"off", "on"}};
static const struct choice checks = {"checksums", {"off", "on"}};
static const struct choice levels = {"log", {"off", "warning", "info"}};

static const char *choice_name(const struct choice *choice, unsigned value) {
    return value - 1 < COUNT_OF(choice->names) ? choice->names[value - 1] : NULL;
}

static duct_status choice_check(const struct choice *choice, unsigned value, duct_error *error) {
    if (value && !choice_name(choice, value))
        return FAIL(error, DUCT_ERROR_ARGUMENT, "%u is no value for %s", value, choice->setting);
    return DUCT_OK;
}

static duct_status choice_parse(const struct choice *choice, const char *text, unsigned *value,
                                duct_error *error) {
    char known[128] = "", *end = known;
    for (unsigned index = 0; choice->names[index]; index++) {
        if (text && strcasecmp(text, choice->names[index]) == 0) {
            *value = index + 1;
            return DUCT_OK;
        }
        end = stpcpy(stpcpy(end, index ? ", " : ""), choice->names[index]);
    }
    return FAIL(error, DUCT_ERROR_ARGUMENT, "%s is '%s', but must be one of %s", choice->setting,
                text ? text : "", known);
}

const char *duct_route_name(duct_route route) {
    return choice_name(&routes, route);
}

const char *duct_cache_name(duct_cache cache) {
    return choice_name(&caches, cache);
}

const char *duct_gds_name(duct_gds gds) {
    return choice_name(&drivers, gds);
}

const char *duct_dma_name(duct_dma dma) {
    static const char *const names[] = {
        [DUCT_DMA_NO] = "no", [DUCT_DMA_YES] = "yes", [DUCT_DMA_UNKNOWN] = "unknown"};
    return dma < COUNT_OF(names) ? names[dma] : NULL;
}

/* These pointer types agree because GCC and Clang make an enum without negative values unsigned. */
duct_status duct_route_parse(const char *name, duct_route *route, duct_error *error) {
    return choice_parse(&routes, name, route, error);
}

duct_status duct_cache_parse(const char *name, duct_cache *cache, duct_error *error) {
    return choice_parse(&caches, name, cache, error);
}

duct_status duct_gds_parse(const char *name, duct_gds *gds, duct_error *error) {
    return choice_parse(&drivers, name, gds, error);
}

duct_status settings_check_route(duct_route route, duct_cache cache, duct_error *error) {
    duct_status status = choice_check(&routes, route, error);
    return status ? status : choice_check(&caches, cache, error);
}

duct_status settings_check_gds(duct_gds gds, duct_error *error) {
    return choice_check(&drivers, gds, error);
}

const char *from_environment(const char *variable) {
    const char *text = getenv(variable);
    return text && *text ? text : NULL;
}

static duct_status resolve_choice(const struct choice *choice, const char *variable,
                                  unsigned fallback, unsigned *value, duct_error *error) {
    if (*value)
        return choice_check(choice, *value, error);
    const char *text = from_environment(variable);
    *value = fallback;
    bool is_switch = choice == &rings || choice == &checks;
    if (is_switch && text && (!strcmp(text, "0") || !strcmp(text, "1")))
        text = *text == '1' ? "on" : "off";
    duct_status status = text ? choice_parse(choice, text, value, error) : DUCT_OK;
    return WITH_PREFIX(status, error, "%s", variable);
}

struct amount {
    const char *setting, *variable;
    uint64_t fallback, least, most;
};

static duct_status resolve_amount(struct amount amount, uint64_t *value, duct_error *error) {
    const char *text = *value ? NULL : from_environment(amount.variable);
    if (text && duct_size_parse(text, value, NULL))
        return FAIL(error, DUCT_ERROR_ARGUMENT, "%s is '%s', but must be a number such as 8 or 4M",
                    amount.variable, text);
    if (!text && !*value)
        *value = amount.fallback;
    if (*value < amount.least || *value > amount.most)
        return FAIL(error, DUCT_ERROR_ARGUMENT,
                    "%s is %" PRIu64 ", but must be from %" PRIu64 " to %" PRIu64,
                    text ? amount.variable : amount.setting, *value, amount.least, amount.most);
    return DUCT_OK;
}

static duct_status resolve_count(struct amount amount, uint32_t *count, duct_error *error) {
    uint64_t value = *count;
    duct_status status = resolve_amount(amount, &value, error);
    *count = (uint32_t)value;
    return status;
}

static duct_status resolve_memory(duct_engine_options *settings, duct_error *error) {
    struct amount staging = {"staging_bytes", "TENSORDUCT_STAGING_BYTES", DEFAULT_STAGING_BYTES,
                             LEAST_BLOCK_BYTES, 64 * GIB};
    struct amount chunks = {"chunk_cache_bytes", "TENSORDUCT_CHUNK_CACHE_BYTES",
                            DEFAULT_CHUNK_CACHE_BYTES, 1, INT64_MAX};
    struct amount uploads = {"upload_bytes", "TENSORDUCT_UPLOAD_BYTES", DEFAULT_UPLOAD_BYTES, MIB,
                             INT64_MAX};
    duct_status status = resolve_amount(staging, &settings->staging_bytes, error);
    if (!status)
        status = resolve_amount(uploads, &settings->upload_bytes, error);
    if (!status)
        status = resolve_amount(chunks, &settings->chunk_cache_bytes, error);
    if (status)
        return status;
    struct amount block = {"block_bytes", "TENSORDUCT_BLOCK_BYTES", DEFAULT_BLOCK_BYTES,
                           LEAST_BLOCK_BYTES, smaller(GIB, settings->staging_bytes)};
    while (block.fallback > block.most)
        block.fallback /= 2;
    status = resolve_amount(block, &settings->block_bytes, error);
    if (!status && (settings->block_bytes & (settings->block_bytes - 1)))
        return FAIL(error, DUCT_ERROR_ARGUMENT,
                    "block_bytes is %" PRIu64 ", but must be a power of two",
                    settings->block_bytes);
    return status;
}

static duct_status resolve_parallelism(duct_engine_options *settings, duct_error *error) {
    struct amount ranks = {"local_ranks", "TENSORDUCT_LOCAL_RANKS", 1, 1, MOST_THREADS};
    duct_status status = resolve_count(ranks, &settings->local_ranks, error);
    if (status)
        return status;
    uint64_t cpus = larger(machine_cpus("") / settings->local_ranks, 1);
    struct amount threads = {"threads", "TENSORDUCT_THREADS", smaller(cpus, MOST_DEFAULT_THREADS),
                             1, MOST_THREADS};
    /* Half of the staging blocks wait for the disk, while the rest serve the GPU and other
     * loads. */
    uint64_t half = larger(1, settings->staging_bytes / settings->block_bytes / 2);
    struct amount depth = {"queue_depth", "TENSORDUCT_QUEUE_DEPTH", smaller(half, MOST_QUEUE_DEPTH),
                           1, MOST_QUEUE_DEPTH};
    status = resolve_count(threads, &settings->threads, error);
    return status ? status : resolve_count(depth, &settings->queue_depth, error);
}

static duct_status resolve_gds(duct_engine_options *settings, duct_error *error) {
    struct amount threshold = {"gds_threshold_bytes", "TENSORDUCT_GDS_THRESHOLD_BYTES",
                               DEFAULT_GDS_THRESHOLD_BYTES, 1, INT64_MAX};
    duct_status status =
        resolve_choice(&drivers, "TENSORDUCT_GDS", DUCT_GDS_AUTO, &settings->gds, error);
    return status ? status : resolve_amount(threshold, &settings->gds_threshold_bytes, error);
}

static duct_status resolve_decoding(duct_engine_options *settings, duct_error *error) {
    struct amount scratch = {"gpu_scratch_bytes", "TENSORDUCT_GPU_SCRATCH_BYTES",
                             DEFAULT_GPU_SCRATCH_BYTES, 2 * MIB, INT64_MAX};
    duct_status status = resolve_choice(&sides, "TENSORDUCT_DECODE_ON", DUCT_DECODE_AUTO,
                                        &settings->decode_on, error);
    return status ? status : resolve_amount(scratch, &settings->gpu_scratch_bytes, error);
}

duct_status settings_resolve(duct_engine_options *settings, duct_error *error) {
    duct_status status = resolve_memory(settings, error);
    if (!status)
        status = resolve_parallelism(settings, error);
    if (!status)
        status =
            resolve_choice(&routes, "TENSORDUCT_ROUTE", DUCT_ROUTE_AUTO, &settings->route, error);
    if (!status)
        status =
            resolve_choice(&caches, "TENSORDUCT_CACHE", DUCT_CACHE_AUTO, &settings->cache, error);
    if (!status)
        status = resolve_choice(&rings, "TENSORDUCT_IO_URING", DUCT_ON, &settings->io_uring, error);
    if (!status)
        status =
            resolve_choice(&checks, "TENSORDUCT_CHECKSUMS", DUCT_ON, &settings->checksums, error);
    if (!status)
        status = resolve_choice(&levels, "TENSORDUCT_LOG", DUCT_LOG_OFF, &settings->log, error);
    if (!status)
        status = resolve_decoding(settings, error);
    return status ? status : resolve_gds(settings, error);
}

void settings_log(const duct_engine_options *settings, duct_log_level level, const char *format,
                  ...) {
    if (level > settings->log)
        return;
    char text[2048];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    duct_error line; /* used because it escapes control codes */
    error_set(&line, DUCT_OK, 0, "%s", text);
    if (settings->on_log)
        settings->on_log(settings->user, level, line.message);
    else
        fprintf(stderr, "tensorduct: %s\n", line.message);
}

duct_status settings_check_switch(duct_switch value, const char *name, duct_error *error) {
    return value <= DUCT_ON
               ? DUCT_OK
               : FAIL(error, DUCT_ERROR_ARGUMENT, "%u is no value for %s", value, name);
}
