#include "engine/io_queues.h"

#include "base/arithmetic.h"

/* They sleep nearly always, so the CPUs do not bound them. */
enum { MOST_WAITING_THREADS = 32, MOST_FETCHING_THREADS = 512 };
/* A CPU encrypts about as much as this many connections to a cloud carry. More only contend. */
enum { SENDERS_PER_WORKER = 8 };

bool io_queues_init(struct io_queues *io, const duct_engine_options *settings) {
    *io = (struct io_queues){
        .thread_count = (unsigned)smaller(settings->queue_depth, MOST_WAITING_THREADS),
        .depth = (unsigned)larger(settings->queue_depth, MOST_SMALL_REQUESTS),
        .most_bytes = settings->queue_depth * settings->block_bytes,
        .may_try_uring = settings->io_uring == DUCT_ON,
    };
    pthread_mutex_init(&io->mutex, NULL);
    io->disk_threads = thread_pool_create("duct-waiter", io->thread_count);
    unsigned network_count = (unsigned)smaller(settings->queue_depth, MOST_FETCHING_THREADS);
    io->network_threads = thread_pool_create("duct-fetcher", network_count);
    io->uploads.threads = thread_pool_create(
        "duct-sender",
        (unsigned)smaller(network_count, (size_t)SENDERS_PER_WORKER * settings->threads));
    io->uploads.most_bytes = settings->upload_bytes;
    sem_init(&io->local_fetches, 0, io->thread_count);
    sem_init(&io->remote_fetches, 0, network_count);
    return io->disk_threads && io->network_threads && io->uploads.threads;
}

struct uring *io_queues_uring(struct io_queues *io) {
    pthread_mutex_lock(&io->mutex);
    if (io->may_try_uring)
        io->uring = uring_create(io->depth, io->most_bytes);
    io->may_try_uring = false;
    pthread_mutex_unlock(&io->mutex);
    return io->uring;
}

void io_queues_destroy(struct io_queues *io) {
    uring_destroy(io->uring);
    thread_pool_destroy(io->disk_threads);
    thread_pool_destroy(io->network_threads);
    thread_pool_destroy(io->uploads.threads);
    sem_destroy(&io->local_fetches);
    sem_destroy(&io->remote_fetches);
    pthread_mutex_destroy(&io->mutex);
}
