/* A CRC-32 that a file states for a range, and what has been read of that range so far. Whoever
 * reads stored bytes adds them, in any order and as often as it likes. They are compared each time
 * that the range is complete, also if that takes several tensors or several loads. */
#pragma once

#include <stdatomic.h>
#include <tensorduct.h>

struct store_object;

struct crc_span {
    uint64_t start, end;
};

struct crc_check {
    const char *path, *name; /* of the file and the range, for messages */
    uint64_t start, end;
    uint32_t stated;
    struct store_object *object; /* reading the range from this adds it */

    /* Zero at first. */
    uint32_t head;           /* what the bytes before `start` add */
    atomic_bool is_damaged;  /* stays set */
    atomic_bool is_compared; /* at least once */
    atomic_bool lacks_memory;
    /* Under the process lock. */
    struct crc_span *spans; /* read so far: in order, and apart */
    size_t span_count, span_capacity;
    uint32_t sum;
};

/* False in a build without ISA-L, where adding does nothing. */
bool crc_check_is_possible(void);

/* Takes the first bytes once and for all, since no load reads them. Call before any is added. */
void crc_check_set_head(struct crc_check *check, const void *bytes, size_t length);

/* The bytes must lie within the range. */
void crc_check_add(struct crc_check *check, uint64_t offset, const void *bytes, size_t length);

/* The same for bytes that were summed elsewhere. False, and nothing is added, if only some of them
 * are still needed. */
bool crc_check_add_sum(struct crc_check *check, uint64_t offset, uint32_t crc, size_t length);

/* The first stretch of `within` that the next comparison still needs. Empty if there is none. */
struct crc_span crc_check_first_gap(const struct crc_check *check, struct crc_span within);
uint64_t crc_check_missing_bytes(const struct crc_check *check);

/* Fails if the range has been found damaged, and says how to load it all the same. */
duct_status crc_check_verdict(const struct crc_check *check, duct_error *error);

void crc_check_free(struct crc_check *check);
