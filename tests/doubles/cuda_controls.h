/* How a test steers and inspects the CUDA double, which exports one as `cuda_double_controls`. */
#pragma once

#include <stdatomic.h>

struct cuda_double_controls {
    atomic_long calls;        /* that could have been made to fail */
    atomic_long failing_call; /* the value of `calls` that fails, or 0 */
    atomic_bool refuse_pinning, refuse_batches, refuse_rdma, integrated;
    atomic_bool refuse_ptx, refuse_mapping;
    atomic_bool hold_copies_to_host; /* cuMemcpyDtoHAsync waits, as a busy link would make it */
    atomic_int capability;           /* as 75 for 7.5, or 0 for 9.0 */
    atomic_long device_limit;        /* on `device_bytes`, or 0. The rest is free */
    atomic_long streams, events, modules, reservations, pinned_bytes, device_bytes; /* alive now */
    atomic_long copies, batches, pageable_copies, module_loads, launches;           /* so far */
};
