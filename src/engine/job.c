#include "engine/job.h"

#include "base/arithmetic.h"
#include "base/array.h"
#include "base/clock.h"
#include "base/error.h"
#include "base/settings.h"
#include "base/thread.h"
#include "store/local/file.h"
#include "store/store.h"

static const struct {
    const char *noun, *past;
} words[] = {[JOB_LOAD] = {"load", "loaded"},      [JOB_READ] = {"read", "read"},
             [JOB_VERIFY] = {"check", "verified"}, [JOB_WRITE] = {"write", "wrote"},
             [JOB_SAVE] = {"save", "saved"},       [JOB_SNAPSHOT] = {"snapshot", NULL}};

struct job *job_create(const struct job_options *options, const duct_engine_options *settings,
                       unsigned cpus) {
    struct job *job = calloc(1, sizeof *job);
    if (!job || !(job->future = future_create())) {
        free(job);
        return NULL;
    }
    job->options = *options;
    if (!options->route)
        job->options.route = settings->route;
    if (!options->cache)
        job->options.cache = settings->cache;
    if (!options->gds)
        job->options.gds = settings->gds;
    job->future->only_reads = !job_is_write(job);
    job->settings = settings;
    job->numa_node = -1;
    job->start_time = clock_now();
    cache_policy_init(&job->policy, job->options.cache, options->stored_bytes, cpus);
    brief_mutex_init(&job->stretch_mutex);
    brief_mutex_init(&job->watches.mutex);
    return job;
}

duct_status job_channel(struct job *job, const struct place *place, struct channel **channel,
                        duct_error *error) {
    for (size_t index = 0; index < job->channel_count; index++) {
        *channel = job->channels[index];
        if ((*channel)->place.memory == place->memory &&
            (*channel)->place.context == place->context)
            return DUCT_OK;
    }
    if (!array_reserve(&job->channels, &job->channel_capacity, job->channel_count + 1,
                       sizeof(struct channel *)))
        return fail_memory(error);
    duct_status status = place->memory->open(place, !job_is_write(job), channel, error);
    if (status)
        return status;
    job->channels[job->channel_count++] = *channel;
    job->has_gpu |= !place->memory->is_addressable;
    if (job->numa_node < 0)
        job->numa_node = (*channel)->numa_node;
    return DUCT_OK;
}

void job_warn_of_pinning(struct job *job, const duct_error *error) {
    if (!atomic_exchange(&job->has_warned, true))
        settings_log(job->settings, DUCT_LOG_WARNING, "%s: %s; copies will be slower",
                     job->options.path, error->message);
}

void job_note_object(struct job *job, struct store_object *object) {
    if (!object || !object->reader ||
        (job->object_count && job->objects[job->object_count - 1] == object))
        return;
    if (array_reserve(&job->objects, &job->object_capacity, job->object_count + 1,
                      sizeof(struct store_object *))) {
        job->objects[job->object_count++] = object;
        return;
    }
    duct_error error;
    error_set(&error, DUCT_ERROR_MEMORY, 0, "%s: out of host memory", object->path);
    future_fail(job->future, &error);
}

/* A file rewritten in place reads without an error, as a mixture of two checkpoints. */
static duct_status check_outcome(const struct job *job, duct_error *error) {
    if (job->future->done_bytes < job->future->total_bytes || job->options.after)
        return FAIL(error, DUCT_ERROR_CANCELLED, "%s: the %s was cancelled", job->options.path,
                    words[job->options.kind].noun);
    duct_status status = DUCT_OK;
    for (size_t index = 0; !status && index < job->object_count; index++)
        status = store_check_unchanged(job->objects[index], error);
    return status;
}

static void log_outcome(const struct job *job) {
    if (job->settings->log < DUCT_LOG_INFO || !words[job->options.kind].past)
        return;
    duct_error error;
    char line[512];
    report_describe(&job->future->report, line, sizeof line);
    if (future_failure(job->future, &error))
        settings_log(job->settings, DUCT_LOG_INFO, "%s failed: %s", words[job->options.kind].noun,
                     error.message);
    else
        settings_log(job->settings, DUCT_LOG_INFO, "%s %s: %s", words[job->options.kind].past,
                     job->options.path, line);
}

static void destroy_batches(struct queue *batches) {
    for (struct link *link; (link = queue_pop(batches));)
        batch_destroy(CONTAINER_OF(link, struct batch, link));
}

void job_finish(struct job *job, uint64_t pinned_bytes) {
    duct_future *future = job->future;
    duct_error error;
    if (check_outcome(job, &error))
        future_fail(future, &error);
    report_close(&future->report, clock_now() - job->start_time, pinned_bytes);
    log_outcome(job);

    destroy_batches(&job->waiting);
    destroy_batches(&job->started);
    for (size_t index = 0; index < job->channel_count; index++)
        job->channels[index]->place.memory->close(job->channels[index]);
    if (job->options.on_end)
        job->options.on_end(job->options.context);
    struct local_attachment *chunk_dma = job->chunk_dma;
    if (chunk_dma)
        chunk_dma->release(chunk_dma);
    cache_policy_destroy(&job->policy);
    pthread_mutex_destroy(&job->stretch_mutex);
    free(job->channels);
    free(job->objects);
    watch_list_free(&job->watches);
    free(job);

    future_resolve(future);
    duct_future_release(future);
}

duct_status batch_wait_for(struct batch *batch, struct channel *channel, void *stream,
                           duct_error *error) {
    for (size_t index = 0; index < batch->gate_count; index++)
        if (batch->gates[index].channel == channel && batch->gates[index].stream == stream)
            return DUCT_OK;
    struct gate gate = {channel, stream, NULL};
    if (!array_reserve(&batch->gates, &batch->gate_capacity, batch->gate_count + 1, sizeof gate))
        return fail_memory(error);
    duct_status status = channel->place.memory->mark(channel, stream, &gate.fence, error);
    if (!status)
        batch->gates[batch->gate_count++] = gate;
    return status;
}

duct_status batch_wait_like(struct batch *batch, const struct batch *other, duct_error *error) {
    duct_status status = DUCT_OK;
    for (size_t index = 0; !status && index < other->gate_count; index++)
        status =
            batch_wait_for(batch, other->gates[index].channel, other->gates[index].stream, error);
    return status;
}

static void open_gate(struct gate *gate) {
    if (gate->fence)
        gate->channel->place.memory->release(gate->fence);
    gate->fence = NULL;
}

bool batch_is_open(const struct batch *batch) {
    for (size_t index = 0; index < batch->gate_count; index++)
        if (batch->gates[index].fence)
            return false;
    return true;
}

duct_status batch_poll(struct batch *batch, bool *is_open, duct_error *error) {
    duct_status status = DUCT_OK;
    for (size_t index = 0; !status && index < batch->gate_count; index++) {
        struct gate *gate = &batch->gates[index];
        bool passed = false;
        if (gate->fence)
            status = gate->channel->place.memory->poll(gate->fence, &passed, error);
        if (passed)
            open_gate(gate);
    }
    *is_open = batch_is_open(batch);
    return status;
}

void batch_destroy(struct batch *batch) {
    if (!batch)
        return;
    for (size_t index = 0; index < batch->gate_count; index++)
        open_gate(&batch->gates[index]);
    if (batch->plan)
        batch->plan->destroy(batch->plan);
    free(batch->gates);
    free(batch);
}
