/* Filling a table of function pointers from a library that was opened at run time. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

struct library_function {
    const char *symbol;
    size_t offset; /* of its pointer in the table */
    bool is_required;
};

/* Returns the first required symbol that is missing, or NULL. */
const char *library_bind(void *library, const struct library_function *functions, size_t count,
                         void *table);
