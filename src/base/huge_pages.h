/* Host memory in huge pages. Faults in small ones cost more than the copy that causes them, and a
 * direct read into small ones reaches the disk as a long list of fragments. */
#pragma once

#include "base/arithmetic.h"

#include <stddef.h>

/* Where pages are 4 KiB. */
#define HUGE_PAGE_BYTES (2 * MIB)

/* Aligned to a page, and in as many huge ones as fit. For `free`. NULL when out of memory. */
void *huge_pages_allocate(size_t nbytes);
