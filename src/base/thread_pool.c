#include "base/thread_pool.h"

#include "base/thread.h"

#include <stdlib.h>

struct thread_pool {
    pthread_mutex_t mutex;
    pthread_cond_t has_work;
    struct queue waiting;
    const char *name;
    unsigned unfinished, started, most_threads;
    bool stopping;
    pthread_t threads[];
};

static void *serve(void *argument) {
    struct thread_pool *pool = argument;
    thread_mark_own();
    pthread_mutex_lock(&pool->mutex);
    while (pool->waiting.first || !pool->stopping) {
        struct link *link = queue_pop(&pool->waiting);
        if (!link) {
            pthread_cond_wait(&pool->has_work, &pool->mutex);
            continue;
        }
        pthread_mutex_unlock(&pool->mutex);
        struct pool_work *work = CONTAINER_OF(link, struct pool_work, link);
        work->run(work);
        pthread_mutex_lock(&pool->mutex);
        pool->unfinished--;
    }
    pthread_mutex_unlock(&pool->mutex);
    return NULL;
}

struct thread_pool *thread_pool_create(const char *name, unsigned most_threads) {
    struct thread_pool *pool = calloc(1, sizeof *pool + most_threads * sizeof(pthread_t));
    if (pool) {
        pthread_mutex_init(&pool->mutex, NULL);
        pthread_cond_init(&pool->has_work, NULL);
        pool->name = name;
        pool->most_threads = most_threads;
    }
    return pool;
}

void thread_pool_submit(struct thread_pool *pool, struct pool_work *work) {
    pthread_mutex_lock(&pool->mutex);
    if (pool->unfinished >= pool->started && pool->started < pool->most_threads &&
        thread_start(&pool->threads[pool->started], pool->name, serve, pool))
        pool->started++;
    bool queued = pool->started > 0;
    if (queued) {
        pool->unfinished++;
        queue_push(&pool->waiting, &work->link);
        pthread_cond_signal(&pool->has_work);
    }
    pthread_mutex_unlock(&pool->mutex);
    if (!queued)
        work->run(work);
}

void thread_pool_destroy(struct thread_pool *pool) {
    if (!pool)
        return;
    pthread_mutex_lock(&pool->mutex);
    pool->stopping = true;
    pthread_cond_broadcast(&pool->has_work);
    pthread_mutex_unlock(&pool->mutex);
    for (unsigned index = 0; index < pool->started; index++)
        pthread_join(pool->threads[index], NULL);
    pthread_cond_destroy(&pool->has_work);
    pthread_mutex_destroy(&pool->mutex);
    free(pool);
}
