#include "engine/readers.h"

#include "base/arithmetic.h"

/* They sleep nearly always, so the CPUs do not bound them. */
enum { MOST_READING_THREADS = 32 };

bool readers_init(struct readers *readers, const duct_engine_options *settings) {
    *readers = (struct readers){
        .thread_count = (unsigned)smaller(settings->queue_depth, MOST_READING_THREADS),
        .depth = settings->queue_depth,
        .may_try_uring = settings->io_uring == DUCT_ON,
    };
    pthread_mutex_init(&readers->mutex, NULL);
    readers->threads = thread_pool_create("duct-reader", readers->thread_count);
    return readers->threads != NULL;
}

struct uring *readers_uring(struct readers *readers) {
    pthread_mutex_lock(&readers->mutex);
    if (readers->may_try_uring)
        readers->uring = uring_create(readers->depth);
    readers->may_try_uring = false;
    pthread_mutex_unlock(&readers->mutex);
    return readers->uring;
}

void readers_destroy(struct readers *readers) {
    uring_destroy(readers->uring);
    thread_pool_destroy(readers->threads);
    pthread_mutex_destroy(&readers->mutex);
}
