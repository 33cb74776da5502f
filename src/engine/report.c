#include "engine/report.h"

#include "base/arithmetic.h"

#include <stdio.h>
#include <stdlib.h>

static const char *const via_names[] = {[VIA_WORKER] = "worker",
                                        [VIA_THREADS] = "threads",
                                        [VIA_URING] = "io_uring",
                                        [VIA_GPU_RING] = "gpu_ring"};

static const struct {
    const char *code, *text;
} reasons[REASON_COUNT] = {
    [REASON_FORCED] = {"forced", "the route was asked for"},
    [REASON_RESIDENT] = {"resident", "already in the page cache"},
    [REASON_IN_MEMORY] = {"in_memory", "the file system lives in memory"},
    [REASON_KEEP_REQUESTED] = {"keep_requested", "kept in the page cache, as asked"},
    [REASON_FITS_IN_MEMORY] = {"fits_in_memory", "read from disk and kept for the next load"},
    [REASON_NO_DIRECT_IO] = {"no_direct_io", "the file system cannot bypass the page cache"},
    [REASON_PARTIAL_PAGE] = {"partial_page", "only the page cache can write part of a page"},
    [REASON_BYPASS_REQUESTED] = {"bypass_requested", "the page cache was bypassed, as asked"},
    [REASON_TOO_LARGE] = {"too_large", "the data does not fit in free memory"},
    [REASON_CACHE_TOO_SLOW] = {"cache_too_slow", "the page cache cannot keep up with the disk"},
    [REASON_SHARED_MEMORY] = {"shared_memory",
                              "the GPU shares host memory, which would hold the data twice"},
    [REASON_WRITABLE] = {"writable", "a file open for writing stays out of the page cache"},
    [REASON_SCATTERED] = {"scattered", "small scattered reads need a deep queue, not the cache"},
    [REASON_RAW_FILE] = {"raw_file", "a raw file is kept in the page cache only on request"},
    [REASON_HOST_MEMORY] = {"host_memory", "GPUDirect Storage serves GPU memory only"},
    [REASON_NEEDS_GATHER] = {"needs_gather",
                             "the GPU did not gather these strided rows, so they pass the host"},
    [REASON_NEEDS_CAST] = {"needs_cast",
                           "the GPU did not do the cast, so the data passes the host"},
    [REASON_NEEDS_CHECKSUM] = {"needs_checksum",
                               "the GPU did not compute the checksum, so the data passes the host"},
    [REASON_DECODED] = {"decoded", "not stored as plain values, or stored in small chunks"},
    [REASON_ENCODED] = {"encoded", "cut into chunks on the host"},
    [REASON_CHUNK_CACHE] = {"chunk_cache", "decoded earlier, and still in the chunk cache"},
    [REASON_FILL_VALUE] = {"fill_value", "chunks that are not stored, wholly or in part"},
    [REASON_URL] = {"url", "fetched by parallel range requests"},
    [REASON_UPLOAD] = {"upload", "sent to a bucket in parallel parts"},
    [REASON_APPEND_ONLY] = {"append_only", "the file system only appends, so parts go in order"},
    [REASON_TOO_SMALL_FOR_GDS] = {"too_small_for_gds",
                                  "too little work to repay opening GPUDirect Storage"},
    [REASON_GDS_REFUSED] = {"gds_refused", NULL},
};

static const struct {
    const char *code, *text;
} sides[SIDE_COUNT] = {
    [SIDE_GPU] = {"kernels", "by its kernels"},
    [SIDE_HOST_CHOSEN] = {"chosen", "the GPU was expected to gain nothing, or was busy"},
    [SIDE_HOST_FORCED] = {"forced", "the host was asked for"},
    [SIDE_HOST_MEMORY] = {"host_memory", "the tensors are in host memory"},
    [SIDE_HOST_NOT_STORED] = {"not_stored", "read together with a chunk that is not stored"},
    [SIDE_HOST_NO_KERNEL] = {"no_kernel", "no kernel takes this codec, layout or chunk"},
    [SIDE_HOST_NO_ROOM] = {"no_room",
                           "too little GPU memory is free, or allowed by gpu_scratch_bytes"},
    [SIDE_HOST_UNAVAILABLE] = {"unavailable", "the kernels cannot run"},
};

static uint64_t rank_of(const struct way *way) {
    return way->route << 24 | way->reason << 16 | way->via << 8 | way->dma;
}

static void count_way(struct report *report, struct way way, uint64_t nbytes) {
    size_t index = 0;
    while (index < smaller(report->way_count, MOST_WAYS - 1) &&
           rank_of(&report->tallies[index].way) != rank_of(&way))
        index++;
    if (index == report->way_count)
        report->tallies[report->way_count++] = (struct tally){way, 0};
    report->tallies[index].nbytes += nbytes;
}

void report_count(struct report *report, struct way way, uint64_t nbytes) {
    count_way(report, way, nbytes);
    report->side_bytes[way.side] += nbytes;
}

bool report_note_refusal(struct report *report, const duct_error *refusal) {
    bool is_first = !atomic_exchange(&report->has_refusal, true);
    if (is_first)
        report->refusal = *refusal;
    return is_first;
}

duct_error *report_first_cause(struct report *report, enum side side) {
    struct side_cause *cause = &report->causes[side - SIDE_HOST_NO_KERNEL];
    return cause->is_noted || atomic_exchange(&cause->is_noted, true) ? NULL : &cause->words;
}

static const duct_error *cause_of(const struct report *report, enum side side) {
    return side >= SIDE_HOST_NO_KERNEL && report->causes[side - SIDE_HOST_NO_KERNEL].is_noted
               ? &report->causes[side - SIDE_HOST_NO_KERNEL].words
               : NULL;
}

void report_add(struct report *sum, const struct report *part) {
    for (size_t index = 0; index < part->way_count; index++)
        count_way(sum, part->tallies[index].way, part->tallies[index].nbytes);
    for (enum side side = 0; side < SIDE_COUNT; side++)
        sum->side_bytes[side] += part->side_bytes[side];
    if (part->has_refusal)
        report_note_refusal(sum, &part->refusal);
    for (enum side side = 0; side < SIDE_COUNT; side++) {
        duct_error *room = cause_of(part, side) ? report_first_cause(sum, side) : NULL;
        if (room)
            *room = *cause_of(part, side);
    }
    sum->unchecked_bytes += part->summary.unchecked_bytes;
}

static void list_decodings(struct report *report) {
    size_t count = 0;
    for (enum side side = SIDE_GPU; side < SIDE_COUNT; side++) {
        if (!report->side_bytes[side])
            continue;
        const duct_error *cause = cause_of(report, side);
        report->decodings[count] =
            (duct_decoding){.side = side == SIDE_GPU ? "gpu" : "host",
                            .bytes = report->side_bytes[side],
                            .code = sides[side].code,
                            .text = cause ? cause->message : sides[side].text};
        report->decoding_pointers[count] = &report->decodings[count];
        count++;
    }
    report->summary.decoding_count = count;
    report->summary.decodings = report->decoding_pointers;
}

static void reroute_encoded(struct report *report) {
    uint64_t nbytes = atomic_exchange(&report->uncached_encoded_bytes, 0);
    for (size_t index = 0; nbytes && index < report->way_count; index++) {
        struct tally *tally = &report->tallies[index];
        if (tally->way.reason != REASON_ENCODED)
            continue;
        struct way uncached = tally->way;
        uncached.route = DUCT_ROUTE_UNCACHED;
        if (nbytes < tally->nbytes) {
            tally->nbytes -= nbytes;
            count_way(report, uncached, nbytes);
        } else {
            tally->way = uncached;
        }
        return;
    }
}

static int compare_tallies(const void *left, const void *right) {
    return compare_numbers(rank_of(&((const struct tally *)left)->way),
                           rank_of(&((const struct tally *)right)->way));
}

void report_close(struct report *report, double seconds, uint64_t pinned_bytes) {
    reroute_encoded(report);
    report->summary = (duct_report){.seconds = seconds,
                                    .pinned_bytes = pinned_bytes,
                                    .reason_count = report->way_count,
                                    .reasons = report->pointers,
                                    .snapshot_bytes = report->summary.snapshot_bytes,
                                    .deferred_bytes = report->summary.deferred_bytes,
                                    .deferred_direct_bytes = report->summary.deferred_direct_bytes,
                                    .unchecked_bytes = report->unchecked_bytes};
    qsort(report->tallies, report->way_count, sizeof *report->tallies, compare_tallies);
    for (size_t index = 0; index < report->way_count; index++) {
        struct way way = report->tallies[index].way;
        const char *text = reasons[way.reason].text;
        report->reasons[index] = (duct_reason){.route = way.route,
                                               .dma = way.dma,
                                               .bytes = report->tallies[index].nbytes,
                                               .code = reasons[way.reason].code,
                                               .text = text ? text : report->refusal.message,
                                               .via = via_names[way.via]};
        report->pointers[index] = &report->reasons[index];
        report->summary.bytes += report->tallies[index].nbytes;
    }
    list_decodings(report);
}

void report_describe(const struct report *report, char *line, size_t capacity) {
    const duct_report *summary = &report->summary;
    double gigabytes = (double)summary->bytes / 1e9;
    size_t used = (size_t)snprintf(line, capacity, "%.3f GB in %.3f s (%.2f GB/s)", gigabytes,
                                   summary->seconds, gigabytes / summary->seconds);
    for (size_t index = 0; index < summary->reason_count && used < capacity; index++) {
        const duct_reason *reason = summary->reasons[index];
        used += (size_t)snprintf(line + used, capacity - used, "; %.3f GB %s (%s)",
                                 (double)reason->bytes / 1e9, duct_route_name(reason->route),
                                 reason->code);
    }
    for (size_t index = 0; index < summary->decoding_count && used < capacity; index++) {
        const duct_decoding *decoding = summary->decodings[index];
        used += (size_t)snprintf(line + used, capacity - used, "; %.3f GB decoded on %s (%s)",
                                 (double)decoding->bytes / 1e9, decoding->side, decoding->code);
    }
    if (summary->unchecked_bytes && used < capacity)
        snprintf(line + used, capacity - used, "; %.3f GB unchecked",
                 (double)summary->unchecked_bytes / 1e9);
}
