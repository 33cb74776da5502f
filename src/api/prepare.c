/* Getting ready for the first snapshot, while the program runs. */
#include "base/error.h"
#include "base/huge_pages.h"
#include "engine/batch_builder.h"
#include "engine/engine.h"
#include "engine/scheduler.h"
#include "memory/cuda/scratch.h"
#include "memory/locate.h"

#include <stdlib.h>

#define NAME "preparing for snapshots"

struct preparation {
    struct job *job;
    struct channel *channel;
    uint64_t nbytes, slab_bytes;
};

/* One slab at a time, since pinning holds a lock of the driver that the program's launches need. */
static duct_status prepare(void *context, duct_error *error) {
    const struct preparation *preparation = context;
    struct job *job = preparation->job;
    struct gpu_scratch *scratch = NULL;
    if (job->settings->decode_on != DUCT_DECODE_HOST &&
        !gpu_scratch_create(preparation->channel, GPU_SCRATCH_GRAIN, &scratch, error))
        gpu_scratch_destroy(scratch);
    error->status = DUCT_OK;
    while (!job->future->stopping &&
           slab_pool_stock(job->snapshots, preparation->nbytes, preparation->slab_bytes,
                           preparation->channel, error))
        continue;
    if (error->status)
        job_warn_of_pinning(job, error);
    return DUCT_OK;
}

duct_status duct_snapshot_prepare_async(duct_engine *engine, int gpu, uint64_t nbytes,
                                        uint64_t largest_bytes, duct_future **future,
                                        duct_error *error) {
    if (largest_bytes > nbytes || nbytes > INT64_MAX)
        return FAIL(error, DUCT_ERROR_ARGUMENT, NAME ": the sizes do not fit each other");
    struct preparation *preparation = malloc(sizeof *preparation);
    if (!preparation)
        return FAIL_MEMORY(error, NAME);
    *preparation = (struct preparation){
        .nbytes = nbytes,
        .slab_bytes = larger(round_up(largest_bytes, HUGE_PAGE_BYTES), SLAB_BYTES)};
    struct job_options options = {.kind = JOB_SNAPSHOT,
                                  .path = NAME,
                                  .after = prepare,
                                  .on_end = free,
                                  .context = preparation};
    struct job *job = NULL;
    struct place place;
    duct_error failure;
    if (memory_place_for(DUCT_MEMORY_CUDA, gpu, &place, &failure) ||
        engine_start_job(engine, &options, &job, &failure) ||
        job_channel(job, &place, &preparation->channel, &failure)) {
        error_prefix(&failure, NAME);
        if (job)
            abandon_job(job, &failure);
        else
            free(preparation);
        return fail_with(error, &failure);
    }
    preparation->job = job;
    *future = job->future;
    scheduler_close_job(job);
    return DUCT_OK;
}
