/* The stream that a job's copies take. Jobs that fill the memory of one context share one: with
 * two, the GPU serves either for as long as it has work, and the link loses up to a quarter. That
 * stream is kept between jobs, since making one takes a fifth of a small read's time. The context's
 * kernels are kept with it. */
#pragma once

#include "memory/cuda/module.h"

struct copy_stream;

/* Calls no driver. NULL if out of memory. */
struct copy_stream *copy_stream_join(void *context, bool is_shared);

/* Makes the stream if there is none, in the current context. */
cuda_result copy_stream_get(struct copy_stream *copier, cuda_stream *stream);

/* Loads the kernels if the stream has none, in the current context. They last until the leave. */
duct_status copy_stream_module(struct copy_stream *copier, const struct module **module,
                               duct_error *error);

void copy_stream_leave(struct copy_stream *copier);

/* Destroys the kept streams and kernels that no job is using. */
void copy_stream_trim(void);
