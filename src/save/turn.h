/* Saves to one path in one process may overlap. An earlier one must never replace a later one. */
#pragma once

#include "save/destination.h"

struct turn {
    struct turn *earlier;
    const struct destination *destination; /* NULL until it has joined */
    unsigned generation;
    bool is_committing, is_overtaken;
};

/* In the order of the calls that start the saves. */
void turn_join(struct turn *turn, const struct destination *destination);

/* Waits while another commits to the path. False if a later one has. */
bool turn_begin_commit(struct turn *turn);
void turn_end_commit(struct turn *turn, bool has_committed);

void turn_leave(struct turn *turn);
