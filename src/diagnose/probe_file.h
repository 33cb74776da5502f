/* The file that the routes are tried on. */
#pragma once

#include "base/arithmetic.h"
#include "base/volume.h"
#include "diagnose/child.h"

#include <limits.h>
#include <tensorduct.h>

#define PROBE_BYTES MIB

struct probe_file {
    int descriptor;      /* -1 if there is none */
    bool is_ours;        /* and so may be written */
    size_t nbytes;       /* whole blocks, PROBE_BYTES at most */
    char path[PATH_MAX]; /* for people: the folder, if the file is ours */
    char made[PATH_MAX]; /* it keeps its name, by which cuFile opens it again */
    struct janitor janitor;
    duct_error trouble; /* why it is not ours */
    struct volume volume;
};

/* In a folder, makes one or else finds one. Fails only if `path` itself is wrong. */
duct_status probe_file_open(const char *path, struct probe_file *probe, duct_error *error);
void probe_file_close(struct probe_file *probe);

/* The bytes that a test file holds from `offset`, which like `nbytes` is a multiple of 8. No two
 * blocks are alike, and none compresses. */
void fill_with_pattern(void *data, uint64_t offset, size_t nbytes);
