/* The output of a save that is one object in a bucket, or a set of shards. Shards go up under names
 * that no other save has. The single object or the index then commits the save, on condition that
 * the versions that were there at its start still are. */
#include "base/error.h"
#include "base/retry.h"
#include "base/thread.h"
#include "save/bucket_old.h"
#include "save/framed_stream.h"
#include "save/output.h"
#include "save/set_index.h"
#include "save/uploads.h"

#include <sys/random.h>

static duct_status begin_file(struct save *save, size_t index, duct_error *error) {
    const struct destination *destination = &save->destination;
    struct save_file *file = &save->files[index];
    char *path = store_path_inside(destination->folder,
                                   save->is_set ? set_shard_name(save, save->edition, index).text
                                                : destination->name);
    struct bucket_upload_options options = {.most_bytes = file->nbytes,
                                            .commit = save->is_set ? NULL : &save->commit};
    struct part_sink *sink = NULL;
    duct_status status = path ? uploads_begin_object(save, path, options, &sink, error)
                              : FAIL_MEMORY(error, destination->path);
    free(path);
    return status ? status : framed_stream_begin(save, file, sink, save->is_set, error);
}

static duct_status choose_edition(struct save *save, duct_error *error) {
    uint64_t number;
    if (RETRY(getrandom(&number, sizeof number, 0)) != sizeof number)
        return fail_errno(error, errno, save->destination.path, "cannot get random numbers");
    save->edition = FIRST_RANDOM_EDITION + (unsigned)(number % (UINT32_MAX - FIRST_RANDOM_EDITION));
    return DUCT_OK;
}

static duct_status begin(struct save *save, duct_error *error) {
    struct bucket_old old;
    duct_status status = bucket_old_examine(save, false, &old, error);
    for (size_t index = 0; index < old.count; index++)
        save->old_versions[index] = old.entries[index].version;
    bucket_old_free(&old);
    if (status || (save->is_set && (status = choose_edition(save, error))))
        return status;
    uploads_start(save);
    for (size_t index = 0; !status && index < save->file_count; index++)
        status = begin_file(save, index, error);
    return status;
}

static bool list_shards(const struct save *save, struct store_listing *shards) {
    bool has_memory = true;
    for (size_t index = 0; has_memory && save->is_set && index < save->file_count; index++)
        has_memory = store_listing_add(shards, set_shard_name(save, save->edition, index).text);
    store_listing_sort(shards);
    return has_memory;
}

/* This also serves where a server ignores conditions. What an earlier save of this process has
 * committed meanwhile is ours to replace. */
static duct_status check_unchanged(const struct save *save, const struct bucket_old *old,
                                   duct_error *error) {
    const char *path = save->destination.path;
    for (size_t index = 0; !commit_order_was_preceded(&save->order) && index < old->count; index++)
        if (!bucket_versions_agree(&save->old_versions[index], &old->entries[index].version))
            return FAIL_REPLACED(error, "%s: another writer has changed it meanwhile", path);
    struct store_listing shards = {0};
    bool has_memory = list_shards(save, &shards);
    size_t missing = old->has_objects ? shards.count : 0;
    for (size_t index = 0; missing && index < old->objects.count; index++)
        missing -= store_listing_has(&shards, old->objects.entries[index].name);
    store_listing_free(&shards);
    if (!has_memory)
        return FAIL_MEMORY(error, path);
    return missing ? FAIL_REPLACED(error, "%s: some of its new shards have been removed", path)
                   : DUCT_OK;
}

/* Comes after the old versions are noted, so whoever changes the guard later and then saves here
 * makes the commit's condition fail. */
static duct_status check_guard(const struct save *save, duct_error *error) {
    char *path = store_path_inside(save->destination.folder, save->guard_name);
    struct bucket_version now = {0}, expected = bucket_version_from(save->guard_version);
    duct_status status = path ? buckets.stat(save->destination.remote, path, &now, error)
                              : FAIL_MEMORY(error, save->destination.path);
    if (!status && !now.state)
        status = FAIL(error, DUCT_ERROR_PERMISSION, "%s: the server refuses to show it", path);
    if (!status && !bucket_versions_agree(&now, &expected))
        status = FAIL_REPLACED(error, "%s: another writer has changed it meanwhile", path);
    free(path);
    return status;
}

static duct_status commit_entry(struct save *save, const struct bucket_old_entry *entry,
                                duct_error *error) {
    save->commit.condition = entry->version;
    if (!save->is_set)
        return part_stream_finish(save->files->stream, error);
    struct bytes text = {0};
    set_print_index(save, save->edition, &text);
    duct_status status =
        buckets.put(save->destination.remote, entry->path, &text, &save->commit, error);
    bytes_free(&text);
    return status;
}

static duct_status publish(struct save *save, duct_error *error) {
    if (!commit_order_acquire(&save->order))
        return DUCT_OK;
    struct bucket_old old;
    duct_status status = bucket_old_examine(save, true, &old, error);
    if (!status)
        status = check_unchanged(save, &old, error);
    if (!status && save->guard_name)
        status = check_guard(save, error);
    if (!status)
        status = commit_entry(save, &old.entries[old.own], error);
    save->has_committed = !status;
    thread_set_stop_flag(NULL);
    if (!status)
        status = bucket_old_remove(save, &old, error);
    if (!status)
        bucket_old_clear_leftovers(save, &old);
    else if (save->has_committed && error->system_error != ESTALE)
        bucket_old_explain(save, &old, error);
    commit_order_release(&save->order, save->has_committed);
    bucket_old_free(&old);
    return status;
}

/* An index whose request has had no answer may yet appear, and then needs its shards. */
static void clean_up(struct save *save) {
    struct store_listing shards = {0};
    if (!save->has_committed && !save->commit.is_in_doubt && list_shards(save, &shards))
        uploads_remove_all(save, save->destination.folder, &shards, NULL);
    store_listing_free(&shards);
}

const struct save_output bucket_files_output = {
    .begin = begin, .finish = uploads_finish_files, .publish = publish, .clean_up = clean_up};
