/* Stands in for uring.c in a build without liburing, where threads do the reading. */
#include "store/uring.h"

#include <errno.h>

struct uring *uring_create(unsigned depth) {
    (void)depth;
    return NULL;
}

void uring_submit(struct uring *uring, struct uring_read *read) {
    (void)uring;
    read->done(read, -ENOSYS);
}

void uring_destroy(struct uring *uring) {
    (void)uring;
}
