/* Stands between the library and the calls that it makes, through the linker's --wrap. What other
 * libraries do within one call is out of its reach. */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>

enum call_kind { NO_CALLS, ALLOCATIONS, READS, WRITES };

extern struct failing_calls {
    _Atomic enum call_kind kind; /* those that are counted */
    atomic_long count, first_failing, last_failing;
    /* While this is set, a read of more than a header waits. */
    atomic_bool stalls_reads;
    atomic_int stalled;
} failing_calls;
