/* Who waits for the disk, so that the workers never do: io_uring, and a pool of threads. */
#pragma once

#include "base/thread_pool.h"
#include "store/uring.h"

#include <pthread.h>
#include <tensorduct.h>

struct readers {
    struct thread_pool *threads;
    unsigned thread_count, depth;
    pthread_mutex_t mutex;
    bool may_try_uring;
    struct uring *uring;
};

bool readers_init(struct readers *readers, const duct_engine_options *settings);

/* Made on first use. NULL where it is blocked or turned off. */
struct uring *readers_uring(struct readers *readers);

void readers_destroy(struct readers *readers);
