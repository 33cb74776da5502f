/* A deep queue of reads on io_uring, run by one thread. */
#pragma once

#include "base/queue.h"

#include <stdint.h>

struct uring;

struct uring_read {
    struct link link;
    int descriptor;
    uint64_t offset;
    void *data;
    uint32_t length;
    /* Runs on the ring's thread with the count, which may be short, or a negated errno. */
    void (*done)(struct uring_read *read, int result);
};

/* NULL where io_uring is blocked, or liburing was not built in. */
struct uring *uring_create(unsigned depth);

void uring_submit(struct uring *uring, struct uring_read *read);

/* Every read must be done. */
void uring_destroy(struct uring *uring);
