#include "transform/crc_check.h"

#include "base/arithmetic.h"
#include "base/array.h"
#include "base/error.h"
#include "base/monitor.h"
#include "transform/checksum.h"
#include "transform/isal.h"

#include <string.h>

bool crc_check_is_possible(void) {
    return isal_check("checking CRCs", NULL) == DUCT_OK;
}

void crc_check_set_head(struct crc_check *check, const void *bytes, size_t length) {
    check->start += length;
    if (crc_check_is_possible())
        check->head = checksum_term(crc32_of(bytes, length), check->end - check->start);
}

static void compare(struct crc_check *check, uint32_t sum) {
    if ((check->head ^ sum) != check->stated)
        check->is_damaged = true;
    check->is_compared = true;
}

/* The index of the first span that ends after `offset`. */
static size_t span_after(const struct crc_check *check, uint64_t offset) {
    size_t low = 0;
    for (size_t high = check->span_count; low < high;) {
        size_t middle = low + (high - low) / 2;
        if (check->spans[middle].end > offset)
            high = middle;
        else
            low = middle + 1;
    }
    return low;
}

/* The first stretch of `within` that has not been added. It is empty if there is none. */
static struct crc_span first_gap(const struct crc_check *check, struct crc_span within) {
    size_t next = span_after(check, within.start);
    if (next < check->span_count && check->spans[next].start <= within.start)
        within.start = smaller(check->spans[next++].end, within.end);
    if (next < check->span_count)
        within.end = smaller(within.end, check->spans[next].start);
    return within;
}

static void fill_gap(struct crc_check *check, struct crc_span gap, uint32_t term) {
    if (!array_reserve(&check->spans, &check->span_capacity, check->span_count + 1, sizeof gap)) {
        check->lacks_memory = true;
        return;
    }
    struct crc_span *spans = check->spans;
    size_t first = span_after(check, gap.start), stop = first;
    if (first && spans[first - 1].end == gap.start)
        gap.start = spans[--first].start;
    if (stop < check->span_count && spans[stop].start == gap.end)
        gap.end = spans[stop++].end;
    memmove(spans + first + 1, spans + stop, (check->span_count - stop) * sizeof gap);
    spans[first] = gap;
    check->span_count = check->span_count + 1 - (stop - first);
    check->sum ^= term;
    if (gap.start == check->start && gap.end == check->end) {
        compare(check, check->sum);
        check->span_count = check->sum = 0;
    }
}

/* A gap counts as read only once its CRC is in the sum. So whoever has added every byte finds the
 * verdict ready, even if other threads have added some of the same. */
static void add_part(struct crc_check *check, struct crc_span part, const unsigned char *bytes) {
    struct crc_span left = part;
    process_lock();
    for (struct crc_span gap = first_gap(check, left); gap.start < gap.end;
         gap = first_gap(check, left)) {
        process_unlock();
        uint32_t term = checksum_term(
            crc32_of(bytes + (gap.start - part.start), gap.end - gap.start), check->end - gap.end);
        process_lock();
        struct crc_span still = first_gap(check, gap);
        if (still.start == gap.start && still.end == gap.end) {
            fill_gap(check, gap, term);
            left.start = gap.end;
        }
    }
    process_unlock();
}

void crc_check_add(struct crc_check *check, uint64_t offset, const void *bytes, size_t length) {
    if (!crc_check_is_possible())
        return;
    if (length == check->end - check->start)
        compare(check, crc32_of(bytes, length));
    else
        add_part(check, (struct crc_span){offset, offset + length}, bytes);
}

bool crc_check_add_sum(struct crc_check *check, uint64_t offset, uint32_t crc, size_t length) {
    if (length == check->end - check->start) {
        compare(check, crc);
        return true;
    }
    uint32_t term = checksum_term(crc, check->end - offset - length);
    process_lock();
    struct crc_span gap = first_gap(check, (struct crc_span){offset, offset + length});
    if (gap.end - gap.start == length)
        fill_gap(check, gap, term);
    process_unlock();
    return gap.end - gap.start == length || gap.start == gap.end;
}

struct crc_span crc_check_first_gap(const struct crc_check *check, struct crc_span within) {
    process_lock();
    struct crc_span gap = first_gap(check, within);
    process_unlock();
    return gap;
}

uint64_t crc_check_missing_bytes(const struct crc_check *check) {
    uint64_t nbytes = check->end - check->start;
    process_lock();
    for (size_t index = 0; index < check->span_count; index++)
        nbytes -= check->spans[index].end - check->spans[index].start;
    process_unlock();
    return nbytes;
}

duct_status crc_check_verdict(const struct crc_check *check, duct_error *error) {
    if (check->is_damaged)
        return FAIL(error, DUCT_ERROR_FORMAT,
                    "%s: '%s' is damaged: its CRC-32 does not match. If the file was updated in "
                    "place, turn the setting `checksums` off (TENSORDUCT_CHECKSUMS=off)",
                    check->path, check->name);
    return check->lacks_memory ? FAIL_MEMORY(error, check->path) : DUCT_OK;
}

void crc_check_free(struct crc_check *check) {
    if (check)
        free(check->spans);
}
