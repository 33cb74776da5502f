#include "engine/window.h"

#include "base/arithmetic.h"

#include <sys/resource.h>

/* A running transfer holds two. ZeRO has up to five queues, which then take a third of the limit.
 */
enum { DESCRIPTORS_PER_PLACE = 32, NARROWEST_WINDOW = 2 };

void window_init(struct window *window) {
    struct rlimit limit = {0};
    getrlimit(RLIMIT_NOFILE, &limit);
    size_t width = smaller(limit.rlim_cur / DESCRIPTORS_PER_PLACE, WIDEST_WINDOW);
    *window = (struct window){.mutex = PTHREAD_MUTEX_INITIALIZER,
                              .changed = PTHREAD_COND_INITIALIZER,
                              .width = larger(width, NARROWEST_WINDOW)};
}

static bool overlap(uint64_t first, uint64_t first_bytes, uint64_t second, uint64_t second_bytes) {
    return first < second ? second - first < first_bytes : first - second < second_bytes;
}

static bool must_follow(const struct footprint *later, const struct footprint *earlier) {
    if (!(later->is_write && earlier->is_write) &&
        overlap(later->address, later->nbytes, earlier->address, earlier->nbytes))
        return true;
    if (later->device != earlier->device || later->inode != earlier->inode)
        return false;
    if (later->needs_growth && earlier->is_write)
        return true;
    return (later->is_write || earlier->is_write) &&
           overlap(later->offset, later->nbytes, earlier->offset, earlier->nbytes);
}

static bool admits(const struct window *window, const struct footprint *footprint) {
    for (size_t index = 0; index < window->count; index++)
        if (must_follow(footprint, window->running[index]))
            return false;
    return window->count < window->width;
}

void window_enter(struct window *window, const struct footprint *footprint) {
    pthread_mutex_lock(&window->mutex);
    while (!admits(window, footprint))
        pthread_cond_wait(&window->changed, &window->mutex);
    window->running[window->count++] = footprint;
    pthread_mutex_unlock(&window->mutex);
}

void window_leave(struct window *window, const struct footprint *footprint) {
    pthread_mutex_lock(&window->mutex);
    for (size_t index = 0; index < window->count; index++)
        if (window->running[index] == footprint)
            window->running[index] = window->running[--window->count];
    pthread_cond_broadcast(&window->changed);
    pthread_mutex_unlock(&window->mutex);
}

void window_destroy(struct window *window) {
    pthread_mutex_lock(&window->mutex);
    while (window->count)
        pthread_cond_wait(&window->changed, &window->mutex);
    pthread_mutex_unlock(&window->mutex);
    pthread_cond_destroy(&window->changed);
    pthread_mutex_destroy(&window->mutex);
}
