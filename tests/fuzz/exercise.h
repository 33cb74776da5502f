/* What the fuzzers share: a folder to write inputs into, and what must hold for any input. */
#pragma once

#include <stdio.h>
#include <stdlib.h>
#include <tensorduct.h>

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

#define DEMAND(condition)                                                                          \
    ((condition)                                                                                   \
         ? (void)0                                                                                 \
         : (fprintf(stderr, "%s:%d: not true: %s\n", __FILE__, __LINE__, #condition), abort()))

/* Of a file in the folder. It lasts until the next call. */
const char *input_path(const char *name);

/* Makes the folders on its way. A name that cannot be a file's there is passed over. */
void write_input(const char *name, const void *data, size_t length);

/* Opens it, reads what is small enough in two ways, and empties the folder. */
void exercise(const char *name);

/* The reading alone. */
void exercise_checkpoint(duct_checkpoint *checkpoint);

/* It is one line, which cannot drive a terminal. */
void demand_printable(const duct_error *error);
