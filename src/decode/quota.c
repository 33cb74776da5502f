#include "decode/quota.h"

#include "base/arithmetic.h"
#include "base/clock.h"
#include "base/error.h"
#include "base/thread.h"

#define QUOTA_BYTES GIB
/* It polls, since a condition would not survive a fork. */
#define POLL_SECONDS 200e-6

static uint64_t taken_bytes;
static unsigned generation;

/* The threads that held shares do not survive a fork. */
static uint64_t *taken(void) {
    if (generation != process_generation())
        taken_bytes = 0;
    generation = process_generation();
    return &taken_bytes;
}

bool quota_has_room(uint64_t nbytes) {
    return !*taken() || *taken() + nbytes <= QUOTA_BYTES;
}

void quota_count(int64_t nbytes) {
    *taken() += (uint64_t)nbytes;
}

duct_status quota_take(uint64_t nbytes, duct_error *error) {
    if (!nbytes)
        return DUCT_OK;
    for (process_lock(); !quota_has_room(nbytes); process_lock()) {
        process_unlock();
        if (thread_should_stop())
            return FAIL(error, DUCT_ERROR_CANCELLED, "the read was cancelled");
        clock_sleep(POLL_SECONDS);
    }
    quota_count((int64_t)nbytes);
    process_unlock();
    return DUCT_OK;
}

void quota_give_back(uint64_t nbytes) {
    if (!nbytes)
        return;
    process_lock();
    quota_count(-(int64_t)nbytes);
    process_unlock();
}
