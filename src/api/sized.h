/* Structs that start with their own size, so that they can grow. */
#pragma once

#include <tensorduct.h>

/* Copies the caller's struct over `ours`, which holds the defaults and its own size. One from an
 * older header is shorter; one from a newer header must leave what we do not know at 0. */
duct_status sized_import(void *ours, const void *theirs, const char *type, duct_error *error);
