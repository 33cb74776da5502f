#include "save/in_place.h"

#include "base/digest.h"
#include "base/error.h"
#include "base/retry.h"
#include "decode/cast_view.h"
#include "format/folder_rules.h"
#include "format/index.h"
#include "format/table/table.h"
#include "format/torch/torch.h"
#include "format/torch/versions.h"
#include "format/zarr/inventory.h"
#include "format/zarr/zarr.h"
#include "save/old_files.h"
#include "store/fetch.h"

#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define ADVICE "convert it to another path"

/* A sum, so that the order does not matter. */
static duct_status add_to_fingerprint(uint64_t *fingerprint, const char *path, duct_error *error) {
    struct stat about;
    if (RETRY(stat(path, &about)) != 0)
        return errno == ENOENT ? DUCT_OK : fail_errno(error, errno, path, "cannot examine it");
    uint64_t digest =
        digest_add_number(digest_add_number(1, about.st_ino), (uint64_t)about.st_size);
    *fingerprint += digest_add_number(digest_add_number(digest, (uint64_t)about.st_mtim.tv_sec),
                                      (uint64_t)about.st_mtim.tv_nsec);
    return DUCT_OK;
}

static duct_status add_finding(void *fingerprint, enum zarr_finding finding, const char *path,
                               const char *within, duct_error *error) {
    (void)within;
    return finding == FOUND_OWN_FILE ? add_to_fingerprint(fingerprint, path, error) : DUCT_OK;
}

static duct_status add_files(uint64_t *fingerprint, const char *folder,
                             const struct store_listing *names, duct_error *error) {
    duct_status status = DUCT_OK;
    for (size_t index = 0; !status && index < names->count; index++)
        status =
            add_to_fingerprint(fingerprint, file_path(folder, names->names[index]).text, error);
    return status;
}

/* Of all the files that the save would remove now. */
static duct_status take_fingerprint(const struct destination *destination, uint64_t *fingerprint,
                                    duct_error *error) {
    *fingerprint = 0;
    if (destination->writer->is_folder)
        return zarr_inventory(file_path(destination->folder, destination->name).text, add_finding,
                              fingerprint, error);
    struct old_files old;
    duct_status status = old_files_list(destination, &old, error);
    if (!status)
        status = add_files(fingerprint, destination->folder, &old.entries, error);
    if (!status)
        status = add_files(fingerprint, destination->folder, &old.shards, error);
    old_files_free(&old);
    if (!status && destination->replaces_zarr)
        status = zarr_inventory(file_path(destination->folder, ZARR_WEIGHTS).text, add_finding,
                                fingerprint, error);
    return status;
}

static duct_status fail_changed(duct_error *error) {
    return FAIL(error, DUCT_ERROR_IO,
                "the source has changed since it was opened, and replacing it would lose that; "
                "convert it again");
}

duct_status in_place_check_again(const struct save *save, duct_error *error) {
    uint64_t fingerprint;
    if (!save->is_in_place)
        return DUCT_OK;
    duct_status status = take_fingerprint(&save->destination, &fingerprint, error);
    if (!status && fingerprint != save->source_fingerprint)
        status = fail_changed(error);
    return WITH_PREFIX(status, error, "%s", save->destination.path);
}

static duct_status allow_in_place(struct save *save, const struct catalog *source,
                                  duct_error *error) {
    if (save->options.atomic == DUCT_OFF)
        return FAIL(error, DUCT_ERROR_ARGUMENT,
                    "with `atomic` off, the source would be removed before it is read");
    if (source->has_other_parts)
        return FAIL(error, DUCT_ERROR_ARGUMENT,
                    "the source holds more than this part, which replacing it would lose; " ADVICE);
    /* What a Zarr store has besides tensors is copied, or no conversion of it starts. */
    for (size_t index = 0; !source->folder && index < source->node_count; index++)
        if (source->nodes[index].problem)
            return FAIL(error, DUCT_ERROR_UNSUPPORTED,
                        "replacing the source would lose its array '%s': %s; " ADVICE,
                        source->nodes[index].name, source->nodes[index].problem);
    if (source->not_carried)
        return FAIL(error, DUCT_ERROR_UNSUPPORTED,
                    "the source holds %s, which replacing it would lose; " ADVICE,
                    source->not_carried);
    if (save->destination.writer != &torch_writer && versions_matter(source))
        return FAIL(error, DUCT_ERROR_UNSUPPORTED,
                    "the source holds the versions of its modules, which only a torch file can "
                    "keep; " ADVICE);
    for (size_t index = 0; index < save->count; index++)
        cast_view_refuse_overflow(save->origins[index].object);
    save->is_in_place = true;
    return take_fingerprint(&save->destination, &save->source_fingerprint, error);
}

/* An open store keeps the arrays and shapes that it had, and would drop what was added since. */
static duct_status check_is_current(const struct catalog *source, const char *location,
                                    duct_error *error) {
    struct catalog now = {0};
    duct_status status = zarr_open(location, &now, &(bool){false}, error);
    if (!status && (now.count != source->count || now.node_count != source->node_count ||
                    now.nbytes != source->nbytes))
        status = fail_changed(error);
    format_close(&now);
    return status;
}

static bool lies_in(const char *path, const char *folder) {
    return strncmp(path, folder, strlen(folder)) == 0 && strchr("/", path[strlen(folder)]);
}

static duct_status check_folder(struct save *save, const struct catalog *source,
                                duct_error *error) {
    const char *location = store_folder_location(source->folder);
    char *path = store_path_inside(save->destination.folder, save->destination.name);
    if (!path)
        return fail_memory(error);
    bool overlaps =
        location && (lies_in(location, path) || (lies_in(path, location) && zarr_is_at(path)));
    duct_status status = overlaps ? allow_in_place(save, source, error) : DUCT_OK;
    if (!status && overlaps && strcmp(path, location) != 0 && save->options.overwrite != DUCT_ON)
        status = FAIL(error, DUCT_ERROR_ARGUMENT, "%s; " ADVICE ", or ask to `overwrite`",
                      lies_in(location, path) ? "the source is only a part of what it would replace"
                                              : "it would replace a part of its source");
    free(path);
    return status || !overlaps ? status : check_is_current(source, location, error);
}

static int compare_inodes(const void *left, const void *right) {
    const struct stat *first = left, *second = right;
    return first->st_ino != second->st_ino
               ? (first->st_ino > second->st_ino ? 1 : -1)
               : (first->st_dev > second->st_dev) - (first->st_dev < second->st_dev);
}

struct source_files {
    struct stat *all; /* sorted */
    size_t count;
    int lookup_errno;
};

static bool list_source_files(const struct catalog *source, struct source_files *files) {
    *files = (struct source_files){calloc(source->object_count + 1, sizeof *files->all), 0, 0};
    for (size_t index = 0; files->all && index < source->object_count; index++) {
        struct store_object *object = source->objects[index];
        if (!object->reader->identify)
            continue;
        struct store_identity file = object->reader->identify(object);
        files->all[files->count++] = (struct stat){.st_dev = file.device, .st_ino = file.inode};
    }
    if (files->all)
        qsort(files->all, files->count, sizeof *files->all, compare_inodes);
    return files->all != NULL;
}

static bool is_source(struct source_files *files, const char *folder, const char *name) {
    struct stat about;
    if (RETRY(stat(file_path(folder, name).text, &about)) == 0)
        return bsearch(&about, files->all, files->count, sizeof about, compare_inodes) != NULL;
    if (errno != ENOENT && errno != ENOTDIR && errno != ELOOP && errno != ENAMETOOLONG)
        files->lookup_errno = errno;
    return false;
}

/* The first of them that is a file of the source, other than `except`; or NULL. */
static const char *first_of_source(struct source_files *files, const char *folder,
                                   const struct store_listing *names, const char *except) {
    for (size_t index = 0; index < names->count; index++)
        if (strcmp(names->names[index], except) != 0 &&
            is_source(files, folder, names->names[index]))
            return names->names[index];
    return NULL;
}

static bool is_same_folder(const char *path, const char *folder) {
    struct stat first, second;
    return path && RETRY(stat(path, &first)) == 0 && RETRY(stat(folder, &second)) == 0 &&
           !compare_inodes(&first, &second);
}

/* Whether the two paths say that one checkpoint is to be replaced: they are the same, or a folder
 * and the name that a save gives the checkpoint in it. */
static bool is_told_to_replace(const struct destination *destination, const char *source_path) {
    if (is_same_folder(source_path, destination->folder))
        return destination->makes_folder;
    char *folder = store_path_beside(source_path, ".");
    const char *name = store_last_name(source_path);
    struct file_name whole = index_whole(name);
    bool names_index = strcmp(whole.text, name) != 0;
    bool is_told = is_same_folder(folder, destination->folder) &&
                   strcmp(whole.text, destination->name) == 0 &&
                   (destination->makes_folder || names_index == destination->must_be_set);
    free(folder);
    return is_told;
}

static duct_status check_files(struct save *save, const struct catalog *source,
                               const char *source_path, struct source_files *files,
                               const struct old_files *old, duct_error *error) {
    struct destination *destination = &save->destination;
    const char *folder = destination->folder;
    struct file_name entry =
        save->is_set ? index_name(destination->name) : file_name_of(destination->name);
    bool is_named = is_source(files, folder, entry.text);
    const char *other = first_of_source(files, folder, &old->entries, entry.text);
    other = other ? other : first_of_source(files, folder, &old->shards, "");
    if (files->lookup_errno)
        return fail_errno(error, files->lookup_errno, "cannot tell whether it is the source", NULL);
    if (!is_named && !other)
        return DUCT_OK;
    if (is_named && !save->is_set && files->count > 1 && !old->shards.count)
        return FAIL(error, DUCT_ERROR_ARGUMENT, "it is one of its source's files; " ADVICE);
    bool names_entry = !destination->makes_folder && save->is_set == destination->must_be_set;
    if ((is_named && names_entry) || (is_named && !other && !old->shards.count) ||
        is_told_to_replace(destination, source_path))
        return allow_in_place(save, source, error);
    if (names_entry && !save->is_set) {
        destination->replaces_set = false;
        return old_files_permissions(destination, old, &save->tensor_permissions,
                                     &save->index_permissions, error);
    }
    return FAIL(error, DUCT_ERROR_ARGUMENT,
                "it would remove %s, of its source; give one path as both to replace the source, "
                "or " ADVICE,
                other ? other : entry.text);
}

/* The source is the target's model.zarr. It is replaced unless other weights hide it already. */
static duct_status check_zarr_weights(struct save *save, const struct catalog *source,
                                      duct_error *error) {
    struct store_listing entries;
    struct folder_choice choice = {0};
    duct_status status = store_list(NULL, save->destination.folder, &entries, error);
    if (!status && !folder_choose(&entries, &choice))
        status = fail_memory(error);
    save->destination.replaces_zarr = choice.takes == ZARR_FOLDER;
    store_listing_free(&choice.files);
    store_listing_free(&entries);
    if (status || !save->destination.replaces_zarr)
        return status;
    status = allow_in_place(save, source, error);
    return status ? status : check_is_current(source, store_folder_location(source->folder), error);
}

static duct_status remove_finding(void *context, enum zarr_finding finding, const char *path,
                                  const char *within, duct_error *error) {
    (void)context, (void)within;
    if (finding == FOUND_END)
        rmdir(path); /* fails if it holds files that are not Zarr's, which stay */
    return finding == FOUND_OWN_FILE && unlink(path) != 0 && errno != ENOENT
               ? fail_errno(error, errno, path,
                            "the new weights are in place, but this cannot be removed")
               : DUCT_OK;
}

duct_status in_place_remove_zarr(const struct save *save, duct_error *error) {
    if (!save->destination.replaces_zarr)
        return DUCT_OK;
    char *path = store_path_inside(save->destination.folder, ZARR_WEIGHTS);
    struct stat about;
    duct_status status = !path ? FAIL_MEMORY(error, save->destination.path)
                         : RETRY(lstat(path, &about)) == 0 && S_ISDIR(about.st_mode)
                             ? zarr_inventory(path, remove_finding, NULL, error)
                             : remove_finding(NULL, FOUND_OWN_FILE, path, "", error); /* a link */
    free(path);
    return status;
}

/* A table shows only a part of what its files hold, so they are never replaced. */
static duct_status check_table(const struct save *save, const struct table *table,
                               duct_error *error) {
    struct file_path path = file_path(save->destination.folder, save->destination.name);
    char target[PATH_MAX], found[PATH_MAX];
    if (!RETRY_POINTER(realpath(path.text, target)))
        return errno == ENOMEM ? fail_memory(error) : DUCT_OK;
    for (size_t index = 0; index < table->file_count; index++) {
        const struct table_file *file = table->files[index];
        if (!store_is_url(file->path) && RETRY_POINTER(realpath(file->given, found)) &&
            lies_in(found, target))
            return FAIL(error, DUCT_ERROR_ARGUMENT,
                        "it would replace %s, which its source is read from; " ADVICE, file->path);
    }
    return DUCT_OK;
}

duct_status in_place_check(struct save *save, const struct catalog *source, const char *source_path,
                           duct_error *error) {
    if (source->table)
        return check_table(save, source->table, error);
    if (save->destination.writer->is_folder && source->folder)
        return check_folder(save, source, error);
    if (source->folder && save->destination.makes_folder &&
        is_same_folder(store_folder_location(source->folder),
                       file_path(save->destination.folder, ZARR_WEIGHTS).text))
        return check_zarr_weights(save, source, error);
    bool would_be_hidden = source->sharding_count || source->has_other_parts;
    if (would_be_hidden && source->model_folder && save->destination.makes_folder &&
        is_same_folder(source->model_folder, save->destination.folder))
        return allow_in_place(save, source, error); /* the new weights will hide the source */
    if (save->destination.writer->is_folder)
        return DUCT_OK;
    struct source_files files;
    struct old_files old;
    if (!list_source_files(source, &files))
        return fail_memory(error);
    duct_status status = old_files_list(&save->destination, &old, error);
    if (!status)
        status = check_files(save, source, source_path, &files, &old, error);
    old_files_free(&old);
    free(files.all);
    return status;
}
