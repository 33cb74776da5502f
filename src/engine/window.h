/* The transfers of a queue that are running: a bounded number, none in another's way. */
#pragma once

#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

enum { WIDEST_WINDOW = 64 };

/* What a transfer touches. Host and GPU addresses lie in one space. */
struct footprint {
    bool is_write; /* of the file; otherwise it is the memory that changes */
    dev_t device;
    ino_t inode;
    uint64_t offset, nbytes;
    uintptr_t address;
    bool needs_growth; /* a read past the file's end, which an earlier write may yet move */
};

struct window {
    pthread_mutex_t mutex;
    pthread_cond_t changed;
    size_t width, count;
    const struct footprint *running[WIDEST_WINDOW];
};

void window_init(struct window *window);

/* Waits until there is room, and nothing that runs is in the way. For one thread at a time. */
void window_enter(struct window *window, const struct footprint *footprint);

void window_leave(struct window *window, const struct footprint *footprint);

/* Waits until all have left. */
void window_destroy(struct window *window);
