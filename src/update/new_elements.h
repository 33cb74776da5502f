/* Marking the elements that a resize adds as missing, where the fill value would read as data. */
#pragma once

#include "update/target.h"

/* Called before the array gets `shape`, so that nobody sees them unmarked, or has written there. */
duct_status new_elements_mark(const struct target *target, const uint64_t *shape,
                              duct_error *error);
