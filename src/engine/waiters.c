#include "engine/waiters.h"

#include "base/arithmetic.h"

/* They sleep nearly always, so the CPUs do not bound them. */
enum { MOST_WAITING_THREADS = 32, MOST_FETCHING_THREADS = 512 };

bool waiters_init(struct waiters *waiters, const duct_engine_options *settings) {
    *waiters = (struct waiters){
        .thread_count = (unsigned)smaller(settings->queue_depth, MOST_WAITING_THREADS),
        .depth = (unsigned)larger(settings->queue_depth, MOST_SMALL_REQUESTS),
        .most_bytes = settings->queue_depth * settings->block_bytes,
        .may_try_uring = settings->io_uring == DUCT_ON,
    };
    pthread_mutex_init(&waiters->mutex, NULL);
    waiters->threads = thread_pool_create("duct-waiter", waiters->thread_count);
    waiters->fetchers = thread_pool_create(
        "duct-fetcher", (unsigned)smaller(settings->queue_depth, MOST_FETCHING_THREADS));
    sem_init(&waiters->decoders, 0, settings->threads);
    return waiters->threads && waiters->fetchers;
}

struct uring *waiters_uring(struct waiters *waiters) {
    pthread_mutex_lock(&waiters->mutex);
    if (waiters->may_try_uring)
        waiters->uring = uring_create(waiters->depth, waiters->most_bytes);
    waiters->may_try_uring = false;
    pthread_mutex_unlock(&waiters->mutex);
    return waiters->uring;
}

void waiters_destroy(struct waiters *waiters) {
    uring_destroy(waiters->uring);
    thread_pool_destroy(waiters->threads);
    thread_pool_destroy(waiters->fetchers);
    sem_destroy(&waiters->decoders);
    pthread_mutex_destroy(&waiters->mutex);
}
