/* The stream that a job's copies take. Jobs that fill the memory of one context share one: with
 * two, the GPU serves either for as long as it has work, and the link loses up to a quarter. */
#pragma once

#include "memory/cuda_driver.h"

struct cuda_lane;

/* Calls no driver. NULL if out of memory. */
struct cuda_lane *cuda_lane_join(void *context, bool is_shared);

/* The first call makes it, in the current context. */
cuda_result cuda_lane_stream(struct cuda_lane *lane, cuda_stream *stream);

/* The last to leave destroys the stream, so that none outlives its context. */
void cuda_lane_leave(struct cuda_lane *lane);
