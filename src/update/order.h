/* The order of a process's changes to arrays, whichever handle and engine they come through. A
 * change may replace files once every earlier one that touches any of them has ended. */
#pragma once

#include "base/limits.h"

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <tensorduct.h>

/* A change's place in that order. The owner fills in the first fields. */
struct turn {
    enum turn_kind { TURN_WRITE, TURN_ATTRIBUTES, TURN_RESIZE } kind;
    uint64_t location; /* of the array */
    uint32_t rank;
    uint64_t first[LIMIT_RANK], last[LIMIT_RANK]; /* of a write: its files, on each axis */

    atomic_uint earlier;   /* changes that it has to wait for */
    atomic_bool is_senior; /* among the process's oldest, which never wait for others' memory */
    struct turn *next;
};

/* A write first waits for any resize of its array, and other changes then wait until their turn has
 * come. Fails only if the thread should stop, and has not entered then. Messages name no file. */
duct_status turn_enter(struct turn *turn, duct_error *error);
void turn_leave(struct turn *turn);

/* The bytes that the process's writes hold. */
extern atomic_uint_fast64_t order_held_bytes;
