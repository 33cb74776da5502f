/* Who waits for disks and servers, so that the workers do not: io_uring, and pools of threads. */
#pragma once

#include "base/thread_pool.h"
#include "store/local/uring.h"
#include "store/part_stream.h"

#include <pthread.h>
#include <semaphore.h>
#include <stdatomic.h>
#include <tensorduct.h>

/* Small requests may be this many, whatever the queue's depth in blocks. */
enum { MOST_SMALL_REQUESTS = 1024 };

struct io_queues {
    struct thread_pool *disk_threads, *network_threads;
    struct upload_queue uploads; /* with threads of its own, so that no load waits behind parts */
    /* Bound the chunks that are being fetched or wait to be decoded, since each has a buffer. */
    sem_t local_fetches, remote_fetches;
    atomic_uint helping_tasks;               /* that workers decode while the GPU is busy */
    atomic_uint_fast64_t missed_nanoseconds; /* that the GPU would have saved, had it been asked */
    unsigned thread_count, depth;
    pthread_mutex_t mutex;
    uint64_t most_bytes;
    bool may_try_uring;
    struct uring *uring;
};

bool io_queues_init(struct io_queues *io, const duct_engine_options *settings);

/* Made on first use. NULL where it is blocked or turned off. */
struct uring *io_queues_uring(struct io_queues *io);

void io_queues_destroy(struct io_queues *io);
