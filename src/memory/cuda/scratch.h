/* GPU memory for the stages, with a stream of its own to run the kernels on. */
#pragma once

#include "memory/memory.h"
#include "transform/gpu/launches.h"

struct gpu_scratch;

/* Its size is rounded up to this, the GPU's page. */
enum { GPU_SCRATCH_GRAIN = 2 << 20 };

/* Fails with DUCT_ERROR_UNSUPPORTED if the build lacks the kernels, or the GPU or its driver cannot
 * run them, and with DUCT_ERROR_MEMORY if there is no room. The first call for a context loads the
 * kernels, which may wait for other streams. Otherwise neither creating nor destroying does. The
 * memory starts at a multiple of 256 bytes, and any stream may use it at once. It may outlive the
 * channel, but not the context. */
duct_status gpu_scratch_create(struct channel *channel, size_t nbytes, struct gpu_scratch **scratch,
                               duct_error *error);
void gpu_scratch_destroy(struct gpu_scratch *scratch);

unsigned char *gpu_scratch_data(const struct gpu_scratch *scratch);

/* Runs the kernels, and sleeps until they end. Here the lists and `progress` are in host memory,
 * and get the results. Their copies take the first gpu_work_list_bytes() of the heap. */
duct_status gpu_scratch_run(struct gpu_scratch *scratch, const struct gpu_work *work,
                            duct_error *error);

/* How much memory the channel's GPU has free. */
duct_status gpu_free_bytes(struct channel *channel, size_t *nbytes, duct_error *error);

/* Whether this build has the kernels. */
bool gpu_has_kernels(void);
