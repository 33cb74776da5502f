/* Counting which way each byte went, and why. */
#pragma once

#include <stdatomic.h>
#include <tensorduct.h>

/* Who asks the storage. */
enum via { VIA_WORKER, VIA_THREADS, VIA_URING, VIA_GPU_RING };

enum reason {
    REASON_FORCED,
    REASON_RESIDENT,
    REASON_IN_MEMORY,
    REASON_KEEP_REQUESTED,
    REASON_FITS_IN_MEMORY,
    REASON_NO_DIRECT_IO,
    REASON_PARTIAL_PAGE,
    REASON_BYPASS_REQUESTED,
    REASON_TOO_LARGE,
    REASON_CACHE_TOO_SLOW,
    REASON_SHARED_MEMORY,
    REASON_WRITABLE,
    REASON_SCATTERED,
    REASON_RAW_FILE,
    REASON_HOST_MEMORY,
    REASON_NEEDS_GATHER,
    REASON_NEEDS_CAST,
    REASON_NEEDS_CHECKSUM,
    REASON_DECODED,
    REASON_ENCODED,
    REASON_CHUNK_CACHE,
    REASON_FILL_VALUE,
    REASON_URL,
    REASON_UPLOAD,
    REASON_APPEND_ONLY,
    REASON_TOO_SMALL_FOR_GDS,
    REASON_GDS_REFUSED,
    REASON_COUNT
};

/* Where the stages of some bytes ran, and why not on the GPU. */
enum side {
    SIDE_NONE, /* plain bytes, which have no stage */
    SIDE_GPU,
    SIDE_HOST_CHOSEN,
    SIDE_HOST_FORCED,
    SIDE_HOST_MEMORY,
    SIDE_HOST_NOT_STORED,
    /* The rest may have a cause in words. */
    SIDE_HOST_NO_KERNEL,
    SIDE_HOST_NO_ROOM,
    SIDE_HOST_UNAVAILABLE,
    SIDE_COUNT
};

struct way {
    duct_route route;
    enum reason reason;
    enum via via;
    duct_dma dma;
    enum side side; /* counted apart from the rest, so it splits no reason */
};

/* More than one job's settings allow together. */
enum { MOST_WAYS = 64 };

struct report {
    duct_report summary;
    size_t way_count;
    struct tally {
        struct way way;
        uint64_t nbytes;
    } tallies[MOST_WAYS];
    atomic_uint_fast64_t unchecked_bytes;
    /* The part of REASON_ENCODED that bypassed the page cache. That is decided for each chunk,
     * which transfers know nothing of. */
    atomic_uint_fast64_t uncached_encoded_bytes;
    atomic_bool has_refusal;
    duct_error refusal; /* the text of REASON_GDS_REFUSED */
    duct_reason reasons[MOST_WAYS];
    const duct_reason *pointers[MOST_WAYS];
    uint64_t side_bytes[SIDE_COUNT];
    struct side_cause {
        atomic_bool is_noted;
        duct_error words;
    } causes[SIDE_COUNT - SIDE_HOST_NO_KERNEL];
    duct_decoding decodings[SIDE_COUNT];
    const duct_decoding *decoding_pointers[SIDE_COUNT];
};

/* For one thread at a time. */
void report_count(struct report *report, struct way way, uint64_t nbytes);

/* Keeps the first refusal of a job, and says whether this was it. */
bool report_note_refusal(struct report *report, const duct_error *refusal);

/* Room for the cause of one of the last sides. NULL unless this is the first call for that side. */
duct_error *report_first_cause(struct report *report, enum side side);

/* Adds the counts and the texts of a closed report. */
void report_add(struct report *sum, const struct report *part);

/* Turns the tallies into the summary. */
void report_close(struct report *report, double seconds, uint64_t pinned_bytes);

/* One line of a closed report. */
void report_describe(const struct report *report, char *line, size_t capacity);
