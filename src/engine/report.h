/* Counting which way each byte went, and why. */
#pragma once

#include <stdatomic.h>
#include <tensorduct.h>

/* A route, and who does its reading. */
enum lane {
    LANE_CACHED_WORKER,
    LANE_CACHED_THREADS,
    LANE_UNCACHED_URING,
    LANE_UNCACHED_THREADS,
    LANE_COUNT
};

enum reason {
    REASON_FORCED,
    REASON_RESIDENT,
    REASON_KEEP_REQUESTED,
    REASON_FITS_IN_MEMORY,
    REASON_NO_DIRECT_IO,
    REASON_BYPASS_REQUESTED,
    REASON_TOO_LARGE,
    REASON_CACHE_TOO_SLOW,
    REASON_SHARED_MEMORY,
    REASON_COUNT
};

enum { MOST_REASONS = (unsigned)LANE_COUNT * (unsigned)REASON_COUNT };

struct report {
    duct_report summary;
    atomic_uint_fast64_t tallies[LANE_COUNT][REASON_COUNT];
    duct_reason reasons[MOST_REASONS];
    const duct_reason *pointers[MOST_REASONS];
};

/* Turns the tallies into the summary. */
void report_close(struct report *report, double seconds, uint64_t pinned_bytes);

/* One line of a closed report. */
void report_describe(const struct report *report, char *line, size_t capacity);
