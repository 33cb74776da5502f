/* Saves to one path in one process may overlap. An earlier one must never replace a later one. */
#pragma once

#include "save/destination.h"

/* A save's entry in the process's list of running saves. */
struct commit_order {
    struct commit_order *earlier;
    const struct destination *destination; /* NULL until it has joined */
    unsigned generation;
    bool is_committing, is_superseded, is_preceded;
};

/* Call in the order of the calls that start the saves. */
void commit_order_join(struct commit_order *order, const struct destination *destination);

/* Waits while another save commits to the same path. False if a later save has committed. */
bool commit_order_acquire(struct commit_order *order);
void commit_order_release(struct commit_order *order, bool has_committed);

bool commit_order_was_superseded(const struct commit_order *order);

/* Whether an earlier save has committed since this one joined. */
bool commit_order_was_preceded(const struct commit_order *order);

/* Whether another save to the same path is running. */
bool commit_order_has_company(const struct commit_order *order);

void commit_order_leave(struct commit_order *order);
