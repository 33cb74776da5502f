/* Files on a mounted file system, read through the page cache or past it. */
#pragma once

#include "store/store.h"

#include <stdatomic.h>
#include <time.h>

extern const struct store local_store;

struct local_file {
    struct store_object object;
    /* -1 in a file opened beyond the descriptor budget, which is opened anew for each read. */
    int buffered;
    atomic_int direct;           /* likewise, and -1 until first needed */
    atomic_int direct_alignment; /* 0: not tried yet; -1: no O_DIRECT */
    char *absolute_path;
    dev_t device;
    ino_t inode;
    struct timespec modified;
    bool lives_in_memory; /* tmpfs or ramfs */
    void *view;           /* the whole file, or NULL; only the kernel ever touches it */
    bool mincore_is_truthful;
    atomic_bool view_is_advised;
};

static inline struct local_file *local_file_of(struct store_object *object) {
    return (struct local_file *)object;
}

enum local_access { LOCAL_BUFFERED, LOCAL_DIRECT };

duct_status local_borrow(struct local_file *file, enum local_access access, int *descriptor,
                         duct_error *error);
void local_give_back(struct local_file *file, int descriptor);

/* What O_DIRECT asks of offsets, lengths and addresses; 0 if the file system refuses it. */
size_t local_direct_alignment(struct local_file *file);

/* Reads an aligned range with O_DIRECT. The file may end after its first `needed` bytes. */
duct_status local_read_direct(struct local_file *file, uint64_t offset, void *data, size_t length,
                              size_t needed, duct_error *error);
