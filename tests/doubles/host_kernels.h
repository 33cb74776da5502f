/* The kernels' source, compiled for the host. */
#pragma once

#include "transform/gpu/launches.h"

/* Runs a kernel on work that is all in host memory. `seed` chooses the order of its blocks and of
 * their threads. Aborts if there is no such kernel, or a GPU would refuse the launch. */
void host_launch(const struct gpu_launch *launch, const struct gpu_work *work, uint32_t seed);
