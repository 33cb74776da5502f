/* A write to a region of an array, as a job of the engine. */
#pragma once

#include "update/target.h"

struct write;

/* Checks the arguments, and takes the write's place among the process's changes. */
duct_status write_create(struct target *target, const duct_region *region, duct_switch encode,
                         struct write **write, duct_error *error);

/* For one that is not started. */
void write_discard(struct write *write);

struct write_start {
    duct_engine *engine;
    bool waits_for_source;       /* until all of it has been copied, or the thread should stop */
    void (*on_end)(void *owner); /* runs once, also if the write does not start */
    void *owner;
};

/* Takes the write. */
duct_status write_start(struct write *write, const struct write_start *start, duct_future **future,
                        duct_error *error);
