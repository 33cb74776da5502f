/* A conversion to a bucket never replaces its source. */
#pragma once

#include "save/state.h"

/* Refuses one that would. The message names no file. */
duct_status bucket_source_check(const struct save *save, const struct catalog *source,
                                duct_error *error);
