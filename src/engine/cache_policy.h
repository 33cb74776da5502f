/* One job's answer to: should data that is not in the page cache be kept there? */
#pragma once

#include "engine/report.h"

#include <pthread.h>

struct pace_sample {
    uint64_t kept_bytes;
    double start_time, cpu_seconds;
};

struct cache_policy {
    duct_cache cache;
    uint64_t stored_bytes;
    unsigned cpus;
    uint64_t (*free_memory)(void);

    pthread_mutex_t mutex;
    bool has_measured_memory, too_slow;
    uint64_t free_bytes;
    struct pace_sample sample;
};

struct cache_verdict {
    bool keep;
    enum reason reason;
};

struct cache_question {
    bool is_host, shares_host_memory;
    bool is_raw, is_writable, is_scattered; /* the file, and the job's ranges in it */
};

void cache_policy_init(struct cache_policy *policy, duct_cache cache, uint64_t stored_bytes,
                       unsigned cpus);
void cache_policy_destroy(struct cache_policy *policy);

struct cache_verdict cache_policy_judge(struct cache_policy *policy, struct cache_question question,
                                        double now);

/* Tells the policy what keeping a cold range has cost. */
void cache_policy_observe(struct cache_policy *policy, uint64_t nbytes, double cpu_seconds,
                          double now);
