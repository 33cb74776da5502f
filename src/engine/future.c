#include "engine/future.h"

#include "base/clock.h"
#include "base/error.h"
#include "base/monitor.h"
#include "base/thread.h"

#include <math.h>
#include <stdlib.h>

#define ABANDON_POLL_SECONDS 0.02

duct_future *future_create(void) {
    duct_future *future = calloc(1, sizeof *future);
    if (future) {
        future->references = 2;
        future->generation = process_generation();
        pthread_mutex_init(&future->mutex, NULL);
        clock_condition_init(&future->changed);
    }
    return future;
}

void future_fail(duct_future *future, const duct_error *failure) {
    pthread_mutex_lock(&future->mutex);
    if (!future->failure.status)
        future->failure = *failure;
    future->stopping = true;
    pthread_mutex_unlock(&future->mutex);
}

bool future_is_orphaned(const duct_future *future) {
    return future->generation != process_generation() && !future->resolved;
}

duct_status future_failure(duct_future *future, duct_error *error) {
    if (future_is_orphaned(future))
        return FAIL(error, DUCT_ERROR_CANCELLED, "the transfer belongs to the parent process");
    bool settled = future->resolved; /* then no lock is needed, which a fork may have left held */
    if (!settled)
        pthread_mutex_lock(&future->mutex);
    duct_status status = future->failure.status;
    if (status && error)
        *error = future->failure;
    if (!settled)
        pthread_mutex_unlock(&future->mutex);
    return status;
}

void future_resolve(duct_future *future) {
    pthread_mutex_lock(&future->mutex);
    future->resolved = true;
    duct_future_callback *on_resolved = future->on_resolved;
    pthread_cond_broadcast(&future->changed);
    pthread_mutex_unlock(&future->mutex);
    if (on_resolved)
        on_resolved(future->user, future);
}

duct_status duct_future_notify(duct_future *future, duct_future_callback *on_resolved, void *user,
                               duct_error *error) {
    bool is_ours = future->generation == process_generation(); /* else its lock may be held */
    if (is_ours)
        pthread_mutex_lock(&future->mutex);
    bool is_taken = on_resolved && !future->on_resolved, is_over = future->resolved || !is_ours;
    if (is_taken) {
        future->on_resolved = on_resolved;
        future->user = user;
    }
    if (is_ours)
        pthread_mutex_unlock(&future->mutex);
    if (!is_taken)
        return FAIL(error, DUCT_ERROR_ARGUMENT, "a future takes exactly one callback");
    if (is_over)
        on_resolved(user, future);
    return DUCT_OK;
}

bool duct_future_poll(duct_future *future, double seconds) {
    if (future->resolved || future_is_orphaned(future))
        return true;
    if (!(seconds > 0))
        return false;
    double now = clock_now(), deadline = now + seconds;
    if (atomic_exchange(&future->is_imminent, false))
        while (!future->resolved && thread_spin(fmin(deadline, now + SPIN_SECONDS)))
            continue;
    pthread_mutex_lock(&future->mutex);
    while (!future->resolved && clock_wait_until(&future->changed, &future->mutex, deadline))
        continue;
    pthread_mutex_unlock(&future->mutex);
    return future->resolved;
}

duct_status duct_future_wait(duct_future *future, duct_error *error) {
    while (!duct_future_poll(future, INFINITY))
        continue;
    return future_failure(future, error);
}

/* No wake-up is needed: a job with work left is visited at least every millisecond or block. */
void duct_future_cancel(duct_future *future) {
    if (future)
        future->stopping = true;
}

void duct_future_abandon(duct_future *future) {
    duct_future_cancel(future);
    /* Nearly always it has resolved by the first look. */
    while (future && !duct_future_poll(future, ABANDON_POLL_SECONDS) &&
           (!future->only_reads || future->holders))
        continue;
}

void duct_future_progress(const duct_future *future, uint64_t *done, uint64_t *total) {
    if (done)
        *done = future->done_bytes;
    if (total)
        *total = future->total_bytes;
}

const duct_report *duct_future_report(const duct_future *future) {
    return future->resolved || future_is_orphaned(future) ? &future->report.summary : NULL;
}

const char *duct_future_warning(const duct_future *future) {
    return future->warning;
}

void duct_future_release(duct_future *future) {
    if (!future || --future->references)
        return;
    if (future->generation == process_generation()) { /* else it may count the parent's waiters */
        pthread_cond_destroy(&future->changed);
        pthread_mutex_destroy(&future->mutex);
    }
    free(future->warning);
    free(future);
}
