#include "api/load.h"

#include "api/checkpoint.h"
#include "api/sized.h"
#include "base/error.h"
#include "base/settings.h"
#include "base/thread.h"
#include "catalog/chunk_table.h"
#include "decode/remainders.h"
#include "engine/batch_builder.h"
#include "engine/engine.h"
#include "engine/mirrors.h"
#include "format/cf_decoding.h"
#include "format/dcp/archives.h"
#include "plan/chunk_plan.h"
#include "plan/lists.h"
#include "plan/range_plan.h"

#include <stdlib.h>

/* The job's, which outlives the loader. */
struct load {
    duct_checkpoint *checkpoint;
    duct_future *future;
    duct_tensor_callback *on_tensor;
    void *user;
    struct partial_reads partial_reads;
    struct mirror *mirrors;
    struct arena arena; /* for the casts that decode */
};

enum { REMEMBERED_DECODINGS = 31 };

struct duct_loader {
    duct_checkpoint *checkpoint;
    duct_load_options options;
    struct job *job;
    size_t request_count;
    struct read_plan *plan; /* of the batch being added */
    bool plans_chunks;
    /* A batch of patches would otherwise parse the same attributes for each. */
    struct decoded {
        const struct catalog_tensor *tensor;
        duct_dtype dtype;
        struct cast cast;
    } decoded[REMEMBERED_DECODINGS];
};

static void end_load(void *context) {
    struct load *load = context;
    duct_checkpoint_close(load->checkpoint);
    partial_reads_free(&load->partial_reads);
    mirrors_free(&load->mirrors, NULL);
    arena_free(&load->arena);
    free(load);
}

static duct_status check_remainders(struct load *load, duct_error *error) {
    uint64_t unchecked_bytes = 0;
    thread_set_stop_flag(&load->future->stopping);
    duct_status status = remainders_check_cheap(&load->partial_reads, &unchecked_bytes, error);
    thread_set_stop_flag(NULL);
    load->future->report.unchecked_bytes += unchecked_bytes;
    return status;
}

static duct_status conclude(void *context, duct_error *error) {
    struct load *load = context;
    duct_status status = mirrors_upload(load->mirrors, load->future, error);
    if (status)
        return WITH_PREFIX(status, error, "%s", load->checkpoint->path);
    for (const struct mirror *each = load->mirrors; each && load->on_tensor; each = each->next)
        load->on_tensor(load->user, each->index, each->tensor);
    return load->partial_reads.count ? check_remainders(load, error) : DUCT_OK;
}

static duct_status start_job(duct_loader *loader, duct_error *error) {
    duct_checkpoint *checkpoint = loader->checkpoint;
    struct load *load = calloc(1, sizeof *load);
    if (!load)
        return fail_memory(error);
    struct job_options options = {.kind = JOB_LOAD,
                                  .path = checkpoint->path,
                                  .route = loader->options.route,
                                  .cache = loader->options.cache,
                                  .gds = loader->options.gds,
                                  .stored_bytes = checkpoint->catalog.nbytes,
                                  .is_as_opened = loader->options.as_opened == DUCT_ON,
                                  .on_end = end_load,
                                  .context = load};
    duct_status status = settings_check_route(options.route, options.cache, error);
    if (!status)
        status = settings_check_gds(options.gds, error);
    if (!status)
        status = engine_start_job(checkpoint->engine, &options, &loader->job, error);
    if (status) {
        free(load);
        return status;
    }
    checkpoint->references++;
    *load = (struct load){.checkpoint = checkpoint,
                          .future = loader->job->future,
                          .on_tensor = loader->options.on_tensor,
                          .user = loader->options.user};
    return DUCT_OK;
}

duct_status duct_loader_create(duct_checkpoint *checkpoint, const duct_load_options *options,
                               duct_loader **result, duct_error *error) {
    duct_loader *loader = malloc(sizeof *loader);
    if (!loader)
        return FAIL_MEMORY(error, checkpoint->path);
    *loader = (duct_loader){.checkpoint = checkpoint, .options = DUCT_LOAD_OPTIONS_INIT};
    duct_status status = sized_import(&loader->options, options, "duct_load_options", error);
    if (!status)
        status = start_job(loader, error);
    if (status) {
        error_prefix(error, "%s", checkpoint->path);
        free(loader);
        return status;
    }
    *result = loader;
    return DUCT_OK;
}

static duct_status note_partial_read(const struct job *job, const struct catalog_tensor *tensor,
                                     uint64_t nbytes, duct_error *error) {
    struct load *load = job->options.context;
    return job->settings->checksums == DUCT_OFF ||
                   partial_reads_add(&load->partial_reads, tensor, nbytes)
               ? DUCT_OK
               : fail_memory(error);
}

/* Such as dates, or values narrower than a byte. */
static bool is_disguised(const struct catalog_tensor *tensor) {
    const duct_tensor *info = &tensor->info;
    return tensor->is_disguised ||
           (info->rank && info->rank == info->stored_rank &&
            info->shape[info->rank - 1] != info->stored_shape[info->rank - 1]);
}

static duct_status find_cast(duct_loader *loader, const struct catalog_tensor *tensor,
                             const duct_request *request, struct cast *cast, duct_error *error) {
    bool decodes = request->decode == DUCT_ON;
    duct_dtype to = decodes && !request->dtype ? DUCT_FLOAT32 : request->dtype;
    if (to && to != tensor->info.dtype && is_disguised(tensor))
        return FAIL(error, DUCT_ERROR_ARGUMENT, "cannot cast %s, which is only delivered as %s",
                    tensor->info.stored_dtype, duct_dtype_name(tensor->info.dtype));
    if (!decodes)
        return cast_make(tensor->info.dtype, to, cast, error);
    struct load *load = loader->job->options.context;
    struct decoded *known =
        &loader->decoded[(uintptr_t)tensor / sizeof *tensor % REMEMBERED_DECODINGS];
    if (known->tensor != tensor || known->dtype != to) {
        duct_status status = cf_decoding_cast(tensor, to, &load->arena, cast, error);
        if (status)
            return status;
        *known = (struct decoded){tensor, to, *cast};
    }
    *cast = known->cast;
    return DUCT_OK;
}

/* Redirects the request, with its index and channel, if its lists are too thin for a GPU. */
static duct_status mirror_if_thin(duct_loader *loader, struct batch_builder *builder,
                                  const struct catalog_tensor *tensor, duct_request *request,
                                  struct cast cast, size_t *index, struct channel **channel,
                                  duct_error *error) {
    struct load *load = loader->job->options.context;
    struct listed_request listed;
    duct_status status = lists_check(tensor, request, cast, &loader->plan->arena, &listed, error);
    if (status || !lists_are_thin(tensor, &listed))
        return status;
    struct arrangement destination = {cast.to ? cast.to : tensor->info.dtype, 0, tensor->info.rank,
                                      listed.shape, listed.strides};
    struct mirror *mirror = mirror_add(&load->mirrors, &destination, request);
    if (!mirror)
        return fail_memory(error);
    mirror->channel = *channel;
    mirror->tensor = &tensor->info;
    mirror->index = *index;
    *index = UNANNOUNCED;
    return batch_add_host(builder, channel, error);
}

static duct_status add_request(duct_loader *loader, struct batch_builder *builder,
                               const void *theirs, size_t index, duct_error *error) {
    duct_request request = DUCT_REQUEST_INIT;
    const duct_tensor *tensor = NULL;
    duct_status status = sized_import(&request, theirs, "duct_request", error);
    if (!status)
        status = duct_checkpoint_find(loader->checkpoint, request.name, &tensor, error);
    if (status)
        return status;
    const struct catalog_tensor *stored = (const struct catalog_tensor *)tensor;
    if (stored->as_range)
        stored = stored->as_range;
    if (loader->plans_chunks != (stored->grid != NULL))
        return DUCT_OK;
    struct channel *channel = NULL;
    status = stored->grid ? chunk_table_fill(stored->grid->table, error) : DUCT_OK;
    if (!status && request.nbytes)
        status = batch_add_memory(builder, request.data, request.memory, request.stream, &channel,
                                  error);
    uint64_t planned = loader->plan->base.nbytes;
    struct cast cast;
    if (!status)
        status = find_cast(loader, (const struct catalog_tensor *)tensor, &request, &cast, error);
    if (!status && request.list_count && channel && !channel->place.memory->is_addressable)
        status = mirror_if_thin(loader, builder, stored, &request, cast, &index, &channel, error);
    if (!status)
        status = loader->plan->add(loader->plan, stored, &request, cast, index, channel, error);
    if (!status && stored->check)
        status = note_partial_read(loader->job, stored, loader->plan->base.nbytes - planned, error);
    return WITH_PREFIX(status, error, "%s: tensor '%s'", tensor->file, tensor->name);
}

static duct_status open_shards(const duct_loader *loader, duct_error *error) {
    const struct read_plan *plan = loader->plan;
    duct_status status = dcp_open_archives(plan->shard_reads, plan->shard_read_count, error);
    for (size_t index = 0; !status && index < plan->shard_read_count; index++) {
        struct shard_read read = plan->shard_reads[index];
        const struct shard_contents *contents = read.shard->contents;
        if (loader->job->settings->checksums != DUCT_OFF)
            status = catalog_check_crcs(&contents->catalog, error);
        if (!status)
            status = note_partial_read(loader->job, contents->tensor, read.nbytes, error);
    }
    return status;
}

static duct_status fill_batch(duct_loader *loader, struct batch_builder *builder,
                              const duct_request *requests, size_t count, duct_error *error) {
    loader->plan = loader->plans_chunks ? chunk_plan_create(count) : range_plan_create(count);
    if (!loader->plan)
        return FAIL_MEMORY(error, loader->checkpoint->path);
    loader->plan->on_tensor = loader->options.on_tensor;
    loader->plan->user = loader->options.user;
    duct_status status = batch_begin(builder, loader->job, (struct plan *)loader->plan, error);
    if (status)
        error_prefix(error, "%s", loader->checkpoint->path);
    /* The caller's header, not ours, decides how far apart the requests lie. */
    for (size_t index = 0; !status && index < count; index++)
        status = add_request(loader, builder, (const char *)requests + index * requests->size,
                             loader->request_count + index, error);
    return status ? status : open_shards(loader, error);
}

/* A table may have both plain ranges and chunks, and each kind gets a batch. Returns how many. */
static size_t fill_batches(duct_loader *loader, struct batch_builder builders[2],
                           const duct_request *requests, size_t count, duct_status *status,
                           duct_error *error) {
    const struct catalog *catalog = &loader->checkpoint->catalog;
    size_t filled = 0;
    for (; !*status && filled < (catalog->table ? 2 : 1); filled++) {
        loader->plans_chunks = catalog->folder && !filled;
        *status = fill_batch(loader, &builders[filled], requests, count, error);
    }
    return filled;
}

duct_status duct_loader_add(duct_loader *loader, const duct_request *requests, size_t count,
                            duct_error *error) {
    if (count && !requests)
        return FAIL(error, DUCT_ERROR_ARGUMENT, "%s: the requests are NULL",
                    loader->checkpoint->path);
    struct batch_builder builders[2] = {0};
    duct_status status = future_failure(loader->job->future, error);
    if (status)
        return status;
    struct load *load = loader->job->options.context;
    const struct mirror *earlier = load->mirrors;
    size_t filled = fill_batches(loader, builders, requests, count, &status, error);
    if (status)
        mirrors_free(&load->mirrors, earlier);
    loader->request_count += status ? 0 : count;
    for (struct batch_builder *builder = builders; builder < builders + filled; builder++) {
        struct read_plan *plan = status ? NULL : (struct read_plan *)builder->batch->plan;
        if (plan)
            plan->seal(plan);
        batch_submit(builder, status);
    }
    return status;
}

duct_future *duct_loader_finish(duct_loader *loader) {
    duct_future *future = loader->job->future;
    if (!future_is_orphaned(future)) {
        const struct load *load = loader->job->options.context;
        if (load->partial_reads.count || load->mirrors)
            loader->job->options.after = conclude;
        scheduler_close_job(loader->job);
    }
    free(loader);
    return future;
}

duct_status load_async(duct_checkpoint *checkpoint, const duct_request *requests, size_t count,
                       const duct_load_options *options, bool is_read_once, duct_future **result,
                       duct_error *error) {
    duct_loader *loader;
    duct_status status = duct_loader_create(checkpoint, options, &loader, error);
    if (status)
        return status;
    loader->job->options.is_read_once = is_read_once;
    duct_error failure;
    status = duct_loader_add(loader, requests, count, &failure);
    if (!status) {
        *result = duct_loader_finish(loader);
        return DUCT_OK;
    }
    abandon_job(loader->job, &failure);
    free(loader);
    return fail_with(error, &failure);
}

duct_status duct_load_async(duct_checkpoint *checkpoint, const duct_request *requests, size_t count,
                            const duct_load_options *options, duct_future **future,
                            duct_error *error) {
    return load_async(checkpoint, requests, count, options, false, future, error);
}

duct_status duct_load(duct_checkpoint *checkpoint, const duct_request *requests, size_t count,
                      const duct_load_options *options, duct_error *error) {
    duct_future *future = NULL;
    duct_status status = duct_load_async(checkpoint, requests, count, options, &future, error);
    return await_and_release(status, future, error);
}
