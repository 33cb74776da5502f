/* A job's outcome. It knows nothing of the engine, so it may outlive it. */
#pragma once

#include "engine/report.h"

#include <pthread.h>

struct duct_future {
    atomic_int references;
    unsigned generation;
    atomic_bool stopping; /* cancelled or failed: start nothing more */
    /* Tasks that may touch the caller's memory. One counts itself and then looks at `stopping`. */
    atomic_uint holders;
    bool only_reads;
    atomic_bool is_imminent; /* likely to resolve so soon that the first wait should spin */
    atomic_uint_fast64_t done_bytes, total_bytes;
    struct report report;
    char *warning; /* or NULL; set before the caller has the future */

    pthread_mutex_t mutex;
    pthread_cond_t changed;
    atomic_bool resolved;
    duct_error failure; /* the first; its status is DUCT_OK until then */
    duct_future_callback *on_resolved;
    void *user;
};

/* With two references: the caller's and the job's. */
duct_future *future_create(void);

void future_fail(duct_future *future, const duct_error *failure);

/* The failure so far, or DUCT_OK. */
duct_status future_failure(duct_future *future, duct_error *error);

/* Whether it was made before a fork, and so has no threads to resolve it. */
bool future_is_orphaned(const duct_future *future);

void future_resolve(duct_future *future);
