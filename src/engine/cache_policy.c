#include "engine/cache_policy.h"

#include "base/arithmetic.h"
#include "base/machine.h"

/* Enough to see past start-up, and over in a moment on a disk fast enough to matter. */
#define PACE_SAMPLE_BYTES (256 * MIB)
/* Readers that leave CPUs idle are waiting for the disk, so O_DIRECT would be no faster. Readers
 * this busy are the limit themselves. */
#define SATURATED_SHARE 0.75

static uint64_t free_memory_here(void) {
    return machine_free_memory("");
}

void cache_policy_init(struct cache_policy *policy, duct_cache cache, uint64_t stored_bytes,
                       unsigned cpus) {
    *policy = (struct cache_policy){.cache = cache,
                                    .stored_bytes = stored_bytes,
                                    .cpus = cpus,
                                    .free_memory = free_memory_here};
    pthread_mutex_init(&policy->mutex, NULL);
}

void cache_policy_destroy(struct cache_policy *policy) {
    pthread_mutex_destroy(&policy->mutex);
}

/* The whole checkpoint must fit, not just this job's part: other calls or ranks read the rest. */
static struct cache_verdict judge_automatically(struct cache_policy *policy, bool is_host,
                                                double now) {
    if (!policy->has_measured_memory) {
        policy->has_measured_memory = true;
        policy->free_bytes = policy->free_memory();
        policy->sample.start_time = now;
    }
    if (policy->stored_bytes > policy->free_bytes / (is_host ? 2 : 1))
        return (struct cache_verdict){false, REASON_TOO_LARGE};
    if (policy->too_slow)
        return (struct cache_verdict){false, REASON_CACHE_TOO_SLOW};
    return (struct cache_verdict){true, REASON_FITS_IN_MEMORY};
}

struct cache_verdict cache_policy_judge(struct cache_policy *policy, struct cache_question question,
                                        double now) {
    if (policy->cache == DUCT_CACHE_KEEP)
        return (struct cache_verdict){true, REASON_KEEP_REQUESTED};
    if (policy->cache == DUCT_CACHE_BYPASS)
        return (struct cache_verdict){false, REASON_BYPASS_REQUESTED};
    if (question.is_writable)
        return (struct cache_verdict){false, REASON_WRITABLE};
    if (question.is_scattered)
        return (struct cache_verdict){false, REASON_SCATTERED};
    if (question.is_raw)
        return (struct cache_verdict){false, REASON_RAW_FILE};
    if (question.shares_host_memory)
        return (struct cache_verdict){false, REASON_SHARED_MEMORY};
    pthread_mutex_lock(&policy->mutex);
    struct cache_verdict verdict = judge_automatically(policy, question.is_host, now);
    pthread_mutex_unlock(&policy->mutex);
    return verdict;
}

void cache_policy_observe(struct cache_policy *policy, uint64_t nbytes, double cpu_seconds,
                          double now) {
    pthread_mutex_lock(&policy->mutex);
    struct pace_sample *sample = &policy->sample;
    sample->kept_bytes += nbytes;
    sample->cpu_seconds += cpu_seconds;
    /* Each sample stands alone, or a quick start would hide a slow rest. */
    if (sample->kept_bytes >= PACE_SAMPLE_BYTES) {
        double available_seconds = (now - sample->start_time) * policy->cpus;
        policy->too_slow |= sample->cpu_seconds > SATURATED_SHARE * available_seconds;
        *sample = (struct pace_sample){.start_time = now};
    }
    pthread_mutex_unlock(&policy->mutex);
}
