#include "save/save.h"

#include "base/error.h"
#include "base/limits.h"
#include "base/settings.h"
#include "base/thread.h"
#include "decode/chunk_cache.h"
#include "decode/remainders.h"
#include "engine/engine.h"
#include "format/torch/torch.h"
#include "format/writer_list.h"
#include "save/in_place.h"
#include "save/layout.h"
#include "save/members.h"
#include "save/model_files.h"
#include "save/model_folder.h"
#include "save/node_permissions.h"
#include "save/other_weights.h"
#include "save/output.h"
#include "save/rechunk.h"
#include "save/snapshot.h"
#include "save/sources.h"

#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

static const struct save_output *output_of(const struct destination *destination) {
    if (destination->remote)
        return destination->writer->is_folder ? &bucket_folder_output : &bucket_files_output;
    return destination->writer->is_folder ? &folder_output : &files_output;
}

/* A cancel ends the waits for a server. A local step always runs to its end. */
static duct_status run_step(duct_status (*step)(struct save *save, duct_error *error),
                            struct save *save, duct_error *error) {
    thread_set_stop_flag(save->destination.remote ? &save->job->future->stopping : NULL);
    duct_status status = step(save, error);
    thread_set_stop_flag(NULL);
    if (status == DUCT_ERROR_CANCELLED)
        return FAIL(error, status, "%s: the save was cancelled", save->destination.path);
    return status;
}

static duct_status begin_output(void *context, duct_error *error) {
    struct save *save = context;
    if (save->files[0].target.object)
        return DUCT_OK;
    duct_status status = run_step(save->output->begin, save, error);
    return status ? status : run_step(rechunk_begin, save, error);
}

/* Damage to a view of part of a storage must not be written under a fresh CRC. */
static duct_status check_source_crcs(struct save *save, duct_error *error) {
    if (!save->source || save->job->settings->checksums == DUCT_OFF)
        return DUCT_OK;
    thread_set_stop_flag(&save->job->future->stopping);
    duct_status status = remainders_check_all(save->source, error);
    thread_set_stop_flag(NULL);
    return status;
}

/* A file that was written to while it was converted would give a mixture of two checkpoints. */
static duct_status check_origins(const struct save *save, duct_error *error) {
    duct_status status = DUCT_OK;
    for (size_t index = 0; !status && index < save->count; index++) {
        struct store_object *object = save->origins[index].object;
        if (object && (!index || object != save->origins[index - 1].object))
            status = store_check_unchanged(object, error);
    }
    return status;
}

static duct_status commit_output(void *context, duct_error *error) {
    struct save *save = context;
    duct_status status = check_source_crcs(save, error);
    if (!status)
        status = begin_output(save, error); /* a save of no bytes has not begun yet */
    if (!status)
        status = check_origins(save, error);
    if (!status)
        status = snapshot_check_deferred(save, error);
    if (!status)
        status = run_step(save->output->finish, save, error);
    if (!status && save->job->future->stopping)
        status =
            FAIL(error, DUCT_ERROR_CANCELLED, "%s: the save was cancelled", save->destination.path);
    if (!status && (status = other_weights_check(save, error))) /* some may have come meanwhile */
        error_prefix(error, "%s", save->destination.path);
    if (!status)
        status = model_files_add(save, error);
    if (!status)
        status = run_step(save->output->publish, save, error);
    if (status || commit_order_was_superseded(&save->order))
        return status;
    status = model_folder_check_again(&save->destination, error);
    if (!status)
        status = model_files_replace(save, error);
    if (!status)
        status = other_weights_remove(save, error);
    return status ? status : in_place_remove_zarr(save, error);
}

static void end_save(void *context) {
    struct save *save = context;
    snapshot_free_sources(save);
    for (size_t index = 0; index < save->file_count; index++)
        store_close(save->files[index].target.object);
    rechunk_free(save);
    temp_dir_close(&save->temp_dir, NULL);
    commit_order_leave(&save->order);
    slab_lease_end(&save->snapshot);
    for (size_t index = 0; index < save->count; index++)
        origin_close(&save->origins[index]);
    if (save->reserved_cache_bytes)
        chunk_cache_reserve(save->reserved_cache, -save->reserved_cache_bytes);
    if (save->release_source)
        save->release_source(save->source_owner);
    permissions_free(&save->tensor_permissions);
    permissions_free(&save->index_permissions);
    node_permissions_free(save);
    model_files_free(save);
    destination_free(&save->destination);
    zarr_tree_free(&save->tree);
    bytes_free(&save->pickle);
    arena_free(&save->arena);
    free(save->tensors);
    free(save->origins);
    free(save->files);
    free(save);
}

static duct_status check_options(const duct_save_options *options, duct_error *error) {
    const struct {
        duct_switch value;
        const char *name;
    } switches[] = {{options->atomic, "atomic"},
                    {options->durable, "durable"},
                    {options->follow_link, "follow_link"},
                    {options->replace_set, "replace_set"},
                    {options->snapshot, "snapshot"},
                    {options->compress, "compress"},
                    {options->overwrite, "overwrite"},
                    {options->copy_without_rename, "copy_without_rename"}};
    duct_status status = settings_check_route(options->route, options->cache, error);
    for (size_t index = 0; !status && index < COUNT_OF(switches); index++)
        status = settings_check_switch(switches[index].value, switches[index].name, error);
    if (!status && options->format && !writer_named(options->format))
        return FAIL(error, DUCT_ERROR_ARGUMENT,
                    "format is '%s', but must be safetensors, torch or zarr", options->format);
    return status;
}

static duct_status take_guard(struct save *save, duct_error *error) {
    const char *name = save->options.guard_name, *version = save->options.guard_version;
    if (save->output != &bucket_files_output || !version || !*name || strchr(name, '/'))
        return FAIL(error, DUCT_ERROR_ARGUMENT,
                    "a guard needs a plain name and a version, and is only for files in a bucket");
    save->guard_name = arena_copy_text(&save->arena, name, strlen(name));
    save->guard_version = arena_copy_text(&save->arena, version, strlen(version));
    return save->guard_name && save->guard_version ? DUCT_OK : fail_memory(error);
}

static duct_status take_arguments(struct save *save, size_t capacity, duct_error *error) {
    const duct_save_options *options = &save->options;
    if (capacity > LIMIT_TENSORS)
        return FAIL(error, DUCT_ERROR_LIMIT, "there are more tensors than the limit of %d",
                    LIMIT_TENSORS);
    if (options->pickle && save->destination.writer != &torch_writer)
        return FAIL(error, DUCT_ERROR_ARGUMENT, "only a torch file can hold a pickle");
    if (options->compress == DUCT_ON && !save->destination.writer->is_folder)
        return FAIL(error, DUCT_ERROR_ARGUMENT,
                    "only Zarr can be compressed; end the path in .zarr, or name a model folder");
    if ((options->chunks || options->shards || options->member_count) &&
        !save->destination.writer->is_folder)
        return FAIL(error, DUCT_ERROR_ARGUMENT,
                    "only Zarr has chunks, shards and members; end the path in .zarr");
    duct_status status =
        options->metadata ? save_set_metadata(save, options->metadata, error) : DUCT_OK;
    if (status || (status = members_take(save, error)))
        return status;
    const char *versions = options->module_versions;
    if (versions &&
        !(save->module_versions = arena_copy_text(&save->arena, versions, strlen(versions))))
        return fail_memory(error);
    if (options->guard_name && (status = take_guard(save, error)))
        return status;
    if (options->pickle)
        bytes_add(&save->pickle, options->pickle, options->pickle_bytes);
    save->tensors = calloc(capacity + 1, sizeof *save->tensors);
    save->origins = calloc(capacity + 1, sizeof *save->origins);
    if (save->pickle.has_failed || !save->tensors || !save->origins)
        return fail_memory(error);
    return DUCT_OK;
}

static duct_status start_job(struct save *save, size_t capacity, duct_error *error) {
    struct job_options options = {.kind = JOB_SAVE,
                                  .path = save->destination.path,
                                  .route = save->options.route,
                                  .cache = save->options.cache,
                                  .before = begin_output,
                                  .after = commit_output,
                                  .on_end = end_save,
                                  .context = save};
    duct_status status = take_arguments(save, capacity, error);
    if (!status)
        status = engine_start_job(save->options.engine, &options, &save->job, error);
    if (!status)
        status = batch_begin(&save->builder, save->job,
                             write_plan_base(save->plan = write_plan_create()), error);
    return status ? status : batch_add_host(&save->builder, &save->host, error);
}

/* Frees the save, at once or through its job. */
static duct_status abandon(struct save *save, const duct_error *failure) {
    rechunk_abandon(save);
    if (save->job)
        abandon_job(save->job, failure);
    else
        end_save(save);
    return failure->status;
}

/* Without a URL's secrets. */
static duct_status fail_at(const char *path, duct_error *error) {
    char *shown = store_path_to_show(path);
    error_prefix(error, "%s", shown ? shown : "the path");
    free(shown);
    return error->status;
}

/* A model folder in a bucket is listed on the caller's thread. */
static duct_status name_destination(struct save *save, const struct catalog *source,
                                    duct_error *error) {
    atomic_bool is_interrupted = false;
    if (save->destination.remote)
        thread_set_stop_callback(&is_interrupted, save->options.should_stop, save->options.user);
    duct_status status = model_folder_name(&save->destination, source, error);
    if (save->destination.remote)
        thread_set_stop_flag(NULL);
    return status;
}

/* Two saves of one store in a bucket would write the same objects. */
static duct_status join_order(struct save *save, duct_error *error) {
    commit_order_join(&save->order, &save->destination);
    return save->output == &bucket_folder_output && commit_order_has_company(&save->order)
               ? FAIL(error, DUCT_ERROR_ARGUMENT,
                      "another save of this process is still writing there; wait for it first")
               : DUCT_OK;
}

duct_status save_begin(const char *path, const duct_save_options *options,
                       const struct writer *writer, const struct catalog *source, size_t capacity,
                       struct save **result, duct_error *error) {
    if (check_options(options, error))
        return fail_at(path, error);
    struct save *save = malloc(sizeof *save);
    if (!save) {
        fail_memory(error);
        return fail_at(path, error);
    }
    *save = (struct save){
        .options = *options,
        .feeders = 1,
        .has_unique_names = writer != &torch_parts_writer,
        .temp_dir = {.folder = -1, .descriptor = -1, .is_durable = options->durable != DUCT_OFF}};
    if (!writer && options->format)
        writer = writer_named(options->format);
    if (destination_find(path, options, writer, &save->destination, error) ||
        (source && source->model_folder &&
         destination_check_for_model(&save->destination, options, error)) ||
        (save->destination.makes_folder && name_destination(save, source, error)))
        return abandon(save, error);
    save->temp_dir.name = save->destination.path;
    save->temp_dir.folder_path = save->destination.folder;
    save->output = output_of(&save->destination);
    if (join_order(save, error) || start_job(save, capacity, error)) {
        fail_at(path, error);
        batch_destroy(save->builder.batch);
        return abandon(save, error);
    }
    *result = save;
    return DUCT_OK;
}

static duct_status plan_in_place(struct save *save, duct_error *error) {
    duct_status status = DUCT_OK;
    for (const struct save_file *file = save->files; file < save->files + save->file_count;
         file++) {
        for (size_t index = 0; !status && index < file->outgoing.count; index++) {
            struct write_item item = save_item(save, file, index);
            item.is_stable = true;
            status = write_plan_add(save->plan, &item, error);
        }
    }
    return status ? status : write_plan_seal(save->plan, error);
}

duct_status save_submit(struct save *save, duct_status status, duct_error *failure,
                        duct_future **future) {
    /* Before the call returns, since it decides what the paths of later calls mean. The job syncs
     * it, or reports why it cannot be made. */
    save->has_made_folder = !status && save->destination.makes_folder &&
                            !save->destination.remote && mkdir(save->destination.folder, 0777) == 0;
    bool takes_snapshot = !status && save->options.snapshot != DUCT_OFF;
    if (!takes_snapshot) {
        status = status ? status : plan_in_place(save, failure);
        batch_submit(&save->builder, status);
    }
    if (status)
        error_prefix(failure, "%s", save->destination.path);
    duct_future *copied = NULL;
    if (status || (takes_snapshot && snapshot_and_start(save, &copied, failure)))
        return abandon(save, failure);
    /* A job that has failed may still be reading the sources. */
    bool must_wait = takes_snapshot && save->job->future->stopping;
    *future = save->job->future;
    if (save->options.copied)
        *save->options.copied = copied;
    snapshot_stop_feeding(save);
    if (must_wait)
        duct_future_wait(*future, NULL);
    return DUCT_OK;
}
