#include "base/spare.h"

#include "base/arithmetic.h"
#include "base/huge_pages.h"
#include "base/thread.h"

#include <stdlib.h>
#include <string.h>

#define IDLE_BYTES (256 * MIB)
enum { MOST_IDLE = 128 };

/* Under the process lock. The last was used last, and is the likeliest to be in a CPU's cache. */
static struct spare idle[MOST_IDLE];
static size_t idle_count, idle_bytes;

static struct spare remove_idle(size_t index) {
    struct spare found = idle[index];
    memmove(&idle[index], &idle[index + 1], (--idle_count - index) * sizeof *idle);
    idle_bytes -= found.capacity;
    return found;
}

static struct spare take_idle(size_t nbytes) {
    struct spare found = {0};
    process_lock();
    for (size_t index = idle_count; !found.data && index-- > 0;)
        if (idle[index].capacity >= nbytes && idle[index].capacity <= nbytes + nbytes / 2)
            found = remove_idle(index);
    process_unlock();
    return found;
}

static struct spare allocate(size_t nbytes) {
    unsigned char *data = huge_pages_allocate(nbytes);
    return (struct spare){data, data ? nbytes : 0};
}

bool spare_take(struct spare *spare, size_t nbytes) {
    if (spare->data && spare->capacity >= nbytes)
        return true;
    spare_give_back(spare);
    if (nbytes < SPARE_ALIGNED_BYTES) {
        *spare = (struct spare){malloc(nbytes + 1), nbytes};
        return spare->data != NULL;
    }
    /* Compressed chunks differ a little in size, and should fit each other's blocks. */
    nbytes =
        round_up(nbytes, nbytes < HUGE_PAGE_BYTES / 2 ? SPARE_ALIGNED_BYTES : HUGE_PAGE_BYTES / 8);
    *spare = take_idle(nbytes);
    if (!spare->data)
        *spare = allocate(nbytes);
    return spare->data != NULL;
}

/* Gives a block to be freed, or NULL once there is room and `spare` has been listed. */
static void *list_or_evict(const struct spare *spare) {
    void *evicted = NULL;
    process_lock();
    if (idle_count == MOST_IDLE || idle_bytes + spare->capacity > IDLE_BYTES) {
        evicted = remove_idle(0).data;
    } else {
        idle[idle_count++] = *spare;
        idle_bytes += spare->capacity;
    }
    process_unlock();
    return evicted;
}

void spare_give_back(struct spare *spare) {
    if (!spare->data || spare->capacity < SPARE_ALIGNED_BYTES || spare->capacity > IDLE_BYTES)
        free(spare->data);
    else
        for (void *evicted; (evicted = list_or_evict(spare));)
            free(evicted);
    *spare = (struct spare){0};
}

void spare_trim(void) {
    for (bool is_left = true; is_left;) {
        process_lock();
        void *data = idle_count ? remove_idle(idle_count - 1).data : NULL;
        process_unlock();
        is_left = data != NULL;
        free(data);
    }
}
