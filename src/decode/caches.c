#include "decode/caches.h"

#include "base/arithmetic.h"
#include "base/error.h"

#define QUOTA_BYTES GIB

static struct caches default_caches;

static void after_fork(struct monitor *monitor) {
    struct caches *caches = (struct caches *)monitor;
    caches->quota_bytes = caches->inflated_bytes = 0;
    chunk_cache_after_fork(&caches->chunks);
}

void caches_init(struct caches *caches) {
    caches->chunks.monitor = &caches->monitor;
    monitor_init(&caches->monitor, after_fork);
}

__attribute__((constructor)) static void init_default(void) {
    caches_init(&default_caches);
}

void caches_destroy(struct caches *caches) {
    monitor_destroy(&caches->monitor);
}

struct caches *caches_or_default(struct caches *caches) {
    return caches ? caches : &default_caches;
}

bool quota_has_room(uint64_t taken, uint64_t nbytes) {
    return !taken || taken + nbytes <= QUOTA_BYTES;
}

duct_status quota_take(struct caches *caches, uint64_t nbytes, duct_error *error) {
    if (!nbytes)
        return DUCT_OK;
    monitor_lock(&caches->monitor);
    while (!quota_has_room(caches->quota_bytes, nbytes) && monitor_wait(&caches->monitor))
        continue;
    bool is_taken = quota_has_room(caches->quota_bytes, nbytes);
    caches->quota_bytes += is_taken ? nbytes : 0;
    monitor_unlock(&caches->monitor);
    return is_taken ? DUCT_OK : FAIL(error, DUCT_ERROR_CANCELLED, "the read was cancelled");
}

void quota_give_back(struct caches *caches, uint64_t nbytes) {
    if (!nbytes)
        return;
    monitor_lock(&caches->monitor);
    caches->quota_bytes -= nbytes;
    monitor_wake(&caches->monitor);
    monitor_unlock(&caches->monitor);
}
