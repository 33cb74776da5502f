#include "engine/report.h"

#include <stdio.h>

static const struct {
    duct_route route;
    const char *reader;
} lanes[LANE_COUNT] = {
    [LANE_CACHED_WORKER] = {DUCT_ROUTE_CACHED, "worker"},
    [LANE_CACHED_THREADS] = {DUCT_ROUTE_CACHED, "threads"},
    [LANE_UNCACHED_URING] = {DUCT_ROUTE_UNCACHED, "io_uring"},
    [LANE_UNCACHED_THREADS] = {DUCT_ROUTE_UNCACHED, "threads"},
};

static const struct {
    const char *code, *text;
} reasons[REASON_COUNT] = {
    [REASON_FORCED] = {"forced", "the route was asked for"},
    [REASON_RESIDENT] = {"resident", "already in the page cache"},
    [REASON_KEEP_REQUESTED] = {"keep_requested", "read from disk and kept, as asked"},
    [REASON_FITS_IN_MEMORY] = {"fits_in_memory", "read from disk and kept for the next load"},
    [REASON_NO_DIRECT_IO] = {"no_direct_io", "the file system cannot bypass the page cache"},
    [REASON_BYPASS_REQUESTED] = {"bypass_requested", "the page cache was bypassed, as asked"},
    [REASON_TOO_LARGE] = {"too_large", "the checkpoint does not fit in free memory"},
    [REASON_CACHE_TOO_SLOW] = {"cache_too_slow", "the page cache cannot keep up with the disk"},
    [REASON_SHARED_MEMORY] = {"shared_memory",
                              "the GPU shares host memory, which would hold the data twice"},
};

void report_close(struct report *report, double seconds, uint64_t pinned_bytes) {
    duct_report *summary = &report->summary;
    *summary = (duct_report){
        .seconds = seconds, .pinned_bytes = pinned_bytes, .reasons = report->pointers};
    for (int lane = 0; lane < LANE_COUNT; lane++) {
        for (int reason = 0; reason < REASON_COUNT; reason++) {
            uint64_t nbytes = report->tallies[lane][reason];
            if (!nbytes)
                continue;
            size_t index = summary->reason_count++;
            report->reasons[index] = (duct_reason){.route = lanes[lane].route,
                                                   .dma = DUCT_DMA_NO,
                                                   .nbytes = nbytes,
                                                   .code = reasons[reason].code,
                                                   .text = reasons[reason].text,
                                                   .reader = lanes[lane].reader};
            report->pointers[index] = &report->reasons[index];
            summary->nbytes += nbytes;
        }
    }
}

void report_describe(const struct report *report, char *line, size_t capacity) {
    const duct_report *summary = &report->summary;
    double gigabytes = (double)summary->nbytes / 1e9;
    size_t used = (size_t)snprintf(line, capacity, "%.3f GB in %.3f s (%.2f GB/s)", gigabytes,
                                   summary->seconds, gigabytes / summary->seconds);
    for (size_t index = 0; index < summary->reason_count && used < capacity; index++) {
        const duct_reason *reason = summary->reasons[index];
        used += (size_t)snprintf(line + used, capacity - used, "; %.3f GB %s (%s)",
                                 (double)reason->nbytes / 1e9, duct_route_name(reason->route),
                                 reason->code);
    }
}
