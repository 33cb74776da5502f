#include "save/parent_groups.h"

#include "base/array.h"
#include "base/error.h"
#include "base/limits.h"
#include "format/format.h"
#include "format/shard_name.h"
#include "format/zarr/document.h"
#include "format/zarr/reconsolidate.h"
#include "format/zarr/zarr.h"
#include "save/commit.h"
#include "store/local/move.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

#define NEW_DOCUMENT "parent"
/* Saves of one group's members queue here, each for a few syncs. */
#define LOCK_SECONDS 60.0

struct parent_group {
    char folder[PATH_MAX];
    char *document;
    size_t length;
};

/* In doubt it has, and reading it then fails or succeeds. */
static bool has_file(const char *folder, const char *member, const char *name) {
    struct stat about;
    return lstat(file_path(file_path(folder, member).text, name).text, &about) == 0 || errno == EIO;
}

static bool is_dataset(const char *folder) {
    struct catalog catalog = {0};
    bool has_names = false;
    if (zarr_is_at(folder) && !zarr_open(folder, &catalog, &(bool){false}, NULL))
        for (size_t index = 0; index < catalog.count; index++)
            has_names |= catalog.tensors[index].info.dimension_names &&
                         !strchr(catalog.tensors[index].info.name, '/');
    format_close(&catalog);
    return has_names;
}

duct_status parent_groups_check(const struct save *save, duct_error *error) {
    const char *folder = save->destination.folder, *name = save->destination.name;
    const struct zarr_tree *tree = &save->tree;
    if (has_file(folder, ".", ".zgroup") && !has_file(folder, ".", "zarr.json") &&
        (has_file(folder, name, ".zarray") || has_file(folder, name, ".zgroup")))
        return FAIL(error, DUCT_ERROR_UNSUPPORTED,
                    "%s: it is a member of a version 2 group, whose readers would not see the "
                    "version 3 that we write; convert the whole group first",
                    save->destination.path);
    bool is_unnamed =
        !tree->group_count && tree->arrays->info->rank && !tree->arrays->info->dimension_names;
    if (is_unnamed && save->options.overwrite != DUCT_ON && is_dataset(folder))
        return FAIL(error, DUCT_ERROR_ARGUMENT,
                    "%s: an array without dimension names would keep xarray from opening the "
                    "dataset around it; write it with xarray, or ask to `overwrite`",
                    save->destination.path);
    return DUCT_OK;
}

/* Cuts the last name off an absolute path, if what is left is a group. */
static bool go_up(char folder[PATH_MAX]) {
    char *slash = strrchr(folder, '/');
    if (!slash || slash == folder)
        return false;
    *slash = '\0';
    if (has_file(folder, ".", "zarr.json"))
        return true;
    *slash = '/';
    return false;
}

static struct json_span document_of(const struct parent_group *group) {
    return (struct json_span){group->document, group->document + group->length};
}

static int move_document(const struct save *save, const char *folder) {
    struct entry to = {open(folder, O_PATH | O_DIRECTORY | O_CLOEXEC), "zarr.json"};
    if (to.folder < 0)
        return errno;
    int number = commit_move_file(save, &save->temp_dir, NEW_DOCUMENT, folder, to, false);
    close(to.folder);
    return number;
}

static duct_status replace_document(const struct save *save, const char *folder,
                                    const struct bytes *text, duct_error *error) {
    duct_status status = temp_dir_write(&save->temp_dir, NEW_DOCUMENT, text, error);
    int number = status ? 0 : move_document(save, folder);
    temp_dir_remove(&save->temp_dir, NEW_DOCUMENT);
    if (number) {
        status = fail_errno(error, number, folder, "cannot update its consolidated metadata");
        error_prefix(error, "%s", save->destination.path);
    }
    return status;
}

/* Leaves the document NULL unless it has consolidated metadata. */
static duct_status read_group(struct parent_group *group, duct_error *error) {
    struct json_span found = {0};
    duct_status status = store_read_small(NULL, group->folder, "zarr.json", LIMIT_HEADER_BYTES,
                                          &group->document, &group->length, error);
    if (!status &&
        (status = zarr_find_member(document_of(group), "consolidated_metadata", &found, error)))
        error_prefix(error, "%s/zarr.json", group->folder);
    if (status || !found.start) {
        free(group->document);
        group->document = NULL;
    }
    return status;
}

static duct_status strip_group(const struct save *save, const char *folder,
                               struct parent_groups *groups, duct_error *error) {
    if (!array_reserve(&groups->all, &groups->capacity, groups->count + 1, sizeof *groups->all))
        return FAIL_MEMORY(error, save->destination.path);
    struct parent_group *group = &groups->all[groups->count];
    *group = (struct parent_group){0};
    snprintf(group->folder, sizeof group->folder, "%s", folder);
    struct bytes text = {0};
    duct_status status = read_group(group, error);
    if (!status && group->document)
        status = zarr_unconsolidate(document_of(group), &text, error);
    if (status)
        error_prefix(error, "%s", save->destination.path);
    else if (group->document)
        status = replace_document(save, folder, &text, error);
    bytes_free(&text);
    if (status || !group->document) {
        free(group->document);
        return status;
    }
    groups->count++;
    return commit_sync_folder(save, folder, error);
}

duct_status parent_groups_begin(const struct save *save, bool needs_lock,
                                struct parent_groups *groups, duct_error *error) {
    *groups = (struct parent_groups){.lock = -1};
    char folder[PATH_MAX];
    snprintf(folder, sizeof folder, "%s", save->destination.folder);
    bool is_member = has_file(folder, ".", "zarr.json");
    while (is_member && go_up(folder))
        continue;
    if ((is_member || needs_lock) &&
        folder_lock(folder, LOCK_SECONDS, &save->job->future->stopping, &groups->lock))
        return save->job->future->stopping
                   ? FAIL(error, DUCT_ERROR_CANCELLED, "%s: the save was cancelled",
                          save->destination.path)
                   : FAIL(error, DUCT_ERROR_IO, "%s: another program keeps %s locked",
                          save->destination.path, folder);
    snprintf(folder, sizeof folder, "%s", save->destination.folder);
    duct_status status = DUCT_OK;
    for (; !status && is_member; is_member = go_up(folder))
        status = strip_group(save, folder, groups, error);
    return status;
}

static duct_status restore_group(const struct save *save, const struct parent_group *group,
                                 enum member_outcome outcome, duct_error *error) {
    const struct destination *destination = &save->destination;
    const char *between = destination->folder + strlen(group->folder);
    char *member = store_path_inside(between + (*between == '/'), destination->name);
    struct bytes text = {0};
    duct_status status = member ? DUCT_OK : fail_memory(error);
    if (outcome == MEMBER_UNCHANGED)
        bytes_add(&text, group->document, group->length);
    else if (!status)
        status = zarr_reconsolidate(document_of(group), member,
                                    outcome == MEMBER_REPLACED ? &save->tree : NULL, &text, error);
    if (status)
        error_prefix(error, "%s: %s/zarr.json", destination->path, group->folder);
    else
        status = replace_document(save, group->folder, &text, error);
    bytes_free(&text);
    free(member);
    return status ? status : commit_sync_folder(save, group->folder, error);
}

duct_status parent_groups_end(const struct save *save, struct parent_groups *groups,
                              enum member_outcome outcome, duct_error *error) {
    duct_status status = DUCT_OK;
    for (size_t index = 0; index < groups->count; index++) {
        if (!status)
            status = restore_group(save, &groups->all[index], outcome, error);
        free(groups->all[index].document);
    }
    free(groups->all);
    folder_unlock(groups->lock);
    return status;
}
