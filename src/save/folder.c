/* A save of a Zarr folder: it is built in the temporary directory, and exchanged whole for the old
 * one. */
#include "base/error.h"
#include "base/thread.h"
#include "format/shard_name.h"
#include "save/chunk_sink.h"
#include "save/commit.h"
#include "save/folder_merge.h"
#include "save/in_place.h"
#include "save/members.h"
#include "save/node_permissions.h"
#include "save/old_folder.h"
#include "save/output.h"
#include "save/parent_groups.h"
#include "save/uploads.h"
#include "save/zarr_documents.h"
#include "save/zarr_source.h"
#include "store/local/append.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#define TRIAL_FOLDER "trial"
/* Each sync waits for the disk, and those that wait together share one commit of its journal. */
enum { SYNCING_THREADS = 16 };

static duct_status fail_exchange(const struct save *save, int number, duct_error *error) {
    if (number != EINVAL && number != ENOSYS && number != EOPNOTSUPP)
        return commit_fail_move(save, number, error);
    return FAIL(error, DUCT_ERROR_UNSUPPORTED,
                "%s: this file system cannot exchange two folders in one step; save under a new "
                "name, or turn `atomic` off to remove the old one first",
                save->destination.path);
}

/* Now, and not after the whole has been written. */
static duct_status try_exchange(const struct save *save, duct_error *error) {
    int temp_dir = save->temp_dir.descriptor;
    return mkdirat(temp_dir, TRIAL_FOLDER, 0777) == 0 &&
                   renameat2(temp_dir, TRIAL_FOLDER, temp_dir, TEMP_DIR_ENTRY, RENAME_EXCHANGE) == 0
               ? DUCT_OK
               : fail_exchange(save, errno, error);
}

/* If the member is left half removed, the groups above it go on without consolidated metadata. */
static duct_status remove_old(struct save *save, duct_error *error) {
    if (!commit_order_acquire(&save->order))
        return DUCT_OK;
    struct parent_groups groups;
    duct_status status = parent_groups_begin(save, true, &groups, error);
    enum member_outcome outcome = status ? MEMBER_UNCHANGED : MEMBER_REMOVED;
    if (!status)
        status = old_folder_clear(save, true, error);
    duct_status ended = parent_groups_end(save, &groups, outcome, status ? NULL : error);
    commit_order_release(&save->order, false);
    return status ? status : ended;
}

static duct_status make_node_folder(const struct save *save, size_t node, duct_error *error) {
    char *name = store_path_inside(TEMP_DIR_ENTRY, zarr_tree_path(&save->tree, node));
    int number = !name ? ENOMEM : mkdirat(save->temp_dir.descriptor, name, 0777) != 0 ? errno : 0;
    free(name);
    if (!number)
        return DUCT_OK;
    duct_status status =
        fail_errno(error, number, zarr_tree_path(&save->tree, node), "cannot make its folder");
    error_prefix(error, "%s", save->destination.path);
    return status;
}

/* Another save may be exchanging the folder, and removing the old one, during the look at it. */
static duct_status examine_old(const struct save *save, bool keeps_files, enum old_folder *old,
                               duct_error *error) {
    enum { MOST_TRIES = 10 };
    duct_status status = DUCT_ERROR_NO_FILE;
    for (int tries = 0; status == DUCT_ERROR_NO_FILE && tries < MOST_TRIES; tries++)
        status = old_folder_examine(save, keeps_files, old, error);
    return status;
}

static duct_status begin_shard(struct save *save, const char *name, uint64_t most_bytes,
                               struct store_object **object, duct_error *error) {
    (void)most_bytes;
    struct file_path path = file_path(TEMP_DIR_ENTRY, name);
    if (!save->uploads.queue)
        return temp_dir_begin(&save->temp_dir, path.text, 0, !chunk_sink_keeps_cache(save), object,
                              error);
    struct part_sink *sink = NULL;
    duct_status status = temp_dir_begin_appending(&save->temp_dir, path.text, &sink, error);
    if (!status && !(*object = part_stream_create(&save->uploads, sink, STREAM_SIZE_UNKNOWN)))
        return FAIL_MEMORY(error, save->destination.path);
    return status;
}

static duct_status write_member(const struct save *save, const char *name,
                                const struct bytes *contents, duct_error *error) {
    return temp_dir_write(&save->temp_dir, file_path(TEMP_DIR_ENTRY, name).text, contents, error);
}

static duct_status begin_folder(struct save *save, duct_error *error) {
    enum old_folder old = OLD_NONE;
    bool is_atomic = save->options.atomic != DUCT_OFF;
    duct_status status = commit_make_folder(save, error);
    if (!status)
        status = temp_dir_open(&save->temp_dir, error);
    if (!status)
        status = parent_groups_check(save, error);
    if (!status)
        status = examine_old(save, false, &old, error);
    save->has_other_files = old == OLD_ZARR_WITH_FILES;
    if (!status && old != OLD_NONE)
        status = node_permissions_read(save, error);
    if (!status)
        status = make_node_folder(save, 0, error);
    if (!status && is_atomic && old != OLD_NONE && old != OLD_EMPTY)
        status = try_exchange(save, error);
    for (size_t node = 1; !status && node < save->tree.group_count + save->tree.array_count; node++)
        status = make_node_folder(save, node, error);
    if (!status && !is_atomic && old != OLD_NONE)
        status = remove_old(save, error);
    if (!status && temp_dir_only_appends(&save->temp_dir))
        uploads_start(save);
    return status ? status : chunk_sink_begin(save, begin_shard, error);
}

/* It comes last in its folder, whose sync then covers the chunks' names too. */
static duct_status write_document(void *context, size_t node, duct_error *error) {
    const struct save *save = context;
    const char *path = zarr_tree_path(&save->tree, node);
    struct bytes name = {0}, text = {0};
    bytes_print(&name, TEMP_DIR_ENTRY "/%s%szarr.json", path, *path ? "/" : "");
    duct_status status = save_print_document(save, node, &text, error);
    if (!status)
        status = bytes_text(&name) ? temp_dir_write(&save->temp_dir, name.data, &text, error)
                                   : FAIL_MEMORY(error, save->destination.path);
    bytes_free(&name);
    bytes_free(&text);
    return status ? status : node_permissions_apply(save, node, error);
}

static duct_status finish_folder(struct save *save, duct_error *error) {
    duct_status status = save_copy_verbatim(save, write_member, error);
    if (!status)
        status = members_write(save, write_member, error);
    if (status || (status = uploads_wait(save, error)))
        return status;
    return thread_for_each(save->tree.group_count + save->tree.array_count, SYNCING_THREADS,
                           write_document, save, error);
}

/* A plain rename replaces only an empty folder, so it needs no flag that NFS lacks. */
static duct_status exchange(const struct save *save, duct_error *error) {
    const struct temp_dir *temp_dir = &save->temp_dir;
    const char *name = save->destination.name;
    if (renameat(temp_dir->descriptor, TEMP_DIR_ENTRY, temp_dir->folder, name) == 0)
        return DUCT_OK;
    if (errno != EEXIST && errno != ENOTEMPTY && errno != ENOTDIR)
        return commit_fail_move(save, errno, error);
    enum old_folder old;
    duct_status status = examine_old(save, true, &old, error);
    if (!status && renameat2(temp_dir->descriptor, TEMP_DIR_ENTRY, temp_dir->folder, name,
                             RENAME_EXCHANGE) != 0)
        return fail_exchange(save, errno, error);
    return status;
}

/* Another save may have filled the path again. */
static duct_status clear_and_merge(const struct save *save, enum member_outcome *outcome,
                                   duct_error *error) {
    enum old_folder old;
    duct_status status = old_folder_examine(save, false, &old, error);
    if (status)
        return status;
    *outcome = MEMBER_REMOVED;
    status = old_folder_clear(save, false, error);
    if (!status && (status = folder_merge(save, error)))
        old_folder_clear(save, true, NULL);
    return status;
}

/* The old one is then in the temporary directory, and goes with that. */
static duct_status commit_folder(struct save *save, duct_error *error) {
    if (!commit_order_acquire(&save->order))
        return DUCT_OK;
    bool is_atomic = save->options.atomic != DUCT_OFF;
    enum member_outcome outcome = MEMBER_UNCHANGED;
    struct parent_groups groups;
    duct_status status =
        parent_groups_begin(save, !is_atomic || save->has_other_files, &groups, error);
    if (!status)
        status = in_place_check_again(save, error);
    if (!status)
        status = is_atomic ? exchange(save, error) : clear_and_merge(save, &outcome, error);
    if (!status) {
        outcome = MEMBER_REPLACED;
        status = commit_sync_folder(save, save->destination.folder, error);
    }
    duct_status ended = parent_groups_end(save, &groups, outcome, status ? NULL : error);
    commit_order_release(&save->order, outcome == MEMBER_REPLACED);
    return status ? status : ended ? ended : temp_dir_close(&save->temp_dir, error);
}

const struct save_output folder_output = {
    .begin = begin_folder, .finish = finish_folder, .publish = commit_folder};
