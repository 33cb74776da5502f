#include "save/model_files.h"

#include "base/error.h"
#include "base/limits.h"
#include "save/commit.h"
#include "save/config_dtype.h"
#include "save/model_folder.h"
#include "save/module_folders.h"

#include <errno.h>
#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/stat.h>

#define CONFIG "config.json"

/* What libraries read beside the weights. A configuration's auto_map may name Python files. */
#define CARRIED "*.@(json|txt|jinja|py|model|model.v[0-9]*|tokenizer|spm|bpe|codes|tiktoken)"
#define NOT_CARRIED "@(*.index?(.*)|trainer_state|?(*_)results).json"
#define LICENCES                                                                                   \
    "@(*LICEN[CS]E|NOTICE|COPYING|USE_POLICY)?([-_]*([!.]))?(.@(md|rst|pdf|html|MODEL|CODE))"
#define TEMPLATES_FOLDER "additional_chat_templates"
#define ADAPTER_WEIGHTS "adapter_model.@(safetensors|bin)"

struct model_file {
    struct model_file *next;
    struct bytes contents;
    char name[];
};

static bool matches(const char *pattern, const char *name) {
    return fnmatch(pattern, name, FNM_PERIOD | FNM_EXTMATCH) == 0;
}

static bool is_card(const char *name) {
    return strcasecmp(name, "README.md") == 0;
}

static bool holds(const struct bytes *bytes, const char *text, size_t length) {
    return bytes->length == length && (!length || memcmp(bytes->data, text, length) == 0);
}

/* As after an earlier conversion of the same model. */
static bool differs_in_dtype_alone(const struct model_file *file, const char *text, size_t length) {
    struct bytes ours = {0}, theirs = {0};
    config_add_with_dtype(&ours, file->contents.data, file->contents.length, DUCT_FLOAT32);
    config_add_with_dtype(&theirs, text, length, DUCT_FLOAT32);
    bool is_same =
        !ours.has_failed && !theirs.has_failed && holds(&ours, theirs.data, theirs.length);
    bytes_free(&ours);
    bytes_free(&theirs);
    return is_same;
}

enum old_file { OLD_FILE_ABSENT, OLD_FILE_KEPT, OLD_FILE_REPLACEABLE };

static duct_status examine_old(const struct save *save, const struct model_file *file,
                               enum old_file *old, duct_error *error) {
    char *text = NULL;
    size_t length = 0;
    duct_status status =
        store_read_small(save->destination.remote, save->destination.folder, file->name,
                         LIMIT_MODEL_FILE_BYTES, &text, &length, error);
    *old = status == DUCT_ERROR_NO_FILE                      ? OLD_FILE_ABSENT
           : !status && holds(&file->contents, text, length) ? OLD_FILE_KEPT
                                                             : OLD_FILE_REPLACEABLE;
    if (*old == OLD_FILE_REPLACEABLE && is_card(file->name) && save->options.overwrite != DUCT_ON)
        *old = OLD_FILE_KEPT;
    if (*old != OLD_FILE_REPLACEABLE)
        status = DUCT_OK;
    else if (!status && save->options.overwrite != DUCT_ON &&
             !(strcmp(file->name, CONFIG) == 0 && differs_in_dtype_alone(file, text, length)))
        status = FAIL(error, DUCT_ERROR_ARGUMENT,
                      "its %s differs from the source's; move that away, name the file to save, or "
                      "ask to `overwrite`",
                      file->name);
    free(text);
    return status;
}

static duct_status read_one(struct save *save, const char *folder, const char *name,
                            duct_error *error) {
    struct model_file *file = calloc(1, sizeof *file + strlen(name) + 1);
    if (!file)
        return fail_memory(error);
    memcpy(file->name, name, strlen(name) + 1);
    file->next = save->model_files;
    save->model_files = file;
    char *text = NULL;
    size_t length = 0;
    duct_status status = store_read_small(
        folder == save->destination.folder ? save->destination.remote : save->source->remote,
        folder, name, LIMIT_MODEL_FILE_BYTES, &text, &length, error);
    if (!status && strcmp(name, CONFIG) == 0 && config_takes_dtype(save->options.dtype))
        config_add_with_dtype(&file->contents, text, length, save->options.dtype);
    else if (!status)
        bytes_add(&file->contents, text, length);
    free(text);
    if (!status && !bytes_text(&file->contents))
        return fail_memory(error);
    return status ? status : examine_old(save, file, &(enum old_file){0}, error);
}

static duct_status read_subfolders(struct save *save, const char *source_folder, const char *name,
                                   duct_error *error) {
    struct module_walk walk = {.model_folder = source_folder, .remote = save->source->remote};
    duct_status status = strcmp(name, MODULES_LIST) == 0
                             ? module_folders_add_listed(&walk, save->model_files->contents.data,
                                                         save->model_files->contents.length, error)
                             : module_folders_add(&walk, name, error);
    for (size_t index = 0; !status && index < walk.files.count; index++)
        status = read_one(save, source_folder, walk.files.names[index], error);
    store_listing_free(&walk.files);
    return status;
}

/* An adapter beside its base is part of the model, but not of the weights that are converted. */
static duct_status read_entry(struct save *save, const char *source_folder, const char *name,
                              bool has_base, duct_error *error) {
    bool is_adapter = has_base && matches(ADAPTER_WEIGHTS, name);
    if (is_adapter && save->destination.writer->is_folder)
        return FAIL(error, DUCT_ERROR_ARGUMENT,
                    "a load would take the source's %s, and not compressed weights beside it; "
                    "merge the adapter, or move it away",
                    name);
    char *path = store_path_inside(source_folder, name);
    duct_status status = path ? DUCT_OK : fail_memory(error);
    bool is_folder = path && store_is_known_folder(save->source->remote, path);
    if (is_folder && strcmp(name, TEMPLATES_FOLDER) == 0)
        status = read_subfolders(save, source_folder, name, error);
    else if (path && !is_folder &&
             (is_adapter || is_card(name) ||
              fnmatch(LICENCES, name, FNM_CASEFOLD | FNM_EXTMATCH) == 0 ||
              (matches(CARRIED, name) && !matches(NOT_CARRIED, name))))
        status = read_one(save, source_folder, name, error);
    if (!status && !is_folder && strcmp(name, MODULES_LIST) == 0)
        status = read_subfolders(save, source_folder, name, error);
    free(path);
    return status;
}

static duct_status read_source(struct save *save, const char *source_folder, duct_error *error) {
    struct store_listing entries;
    duct_status status = store_list(save->source->remote, source_folder, &entries, error);
    bool has_base =
        save->source->count && model_folder_library_of(save->source) != &library_names[FOR_PEFT];
    for (size_t index = 0; !status && index < entries.count; index++)
        status = read_entry(save, source_folder, entries.names[index], has_base, error);
    store_listing_free(&entries);
    return status;
}

bool model_files_has(const struct save *save, const char *name) {
    size_t length = strlen(name);
    for (const struct model_file *file = save->model_files; file; file = file->next)
        if (strncmp(file->name, name, length + (name[length - 1] != '/')) == 0)
            return true;
    return false;
}

/* With other storage options, the same URL is on another server. */
bool model_files_have_source(const struct save *save) {
    const char *folder = save->source->model_folder;
    return folder && (store_is_url(folder) || strcmp(folder, save->destination.folder) != 0);
}

duct_status model_files_read(struct save *save, duct_error *error) {
    const char *source_folder = save->source->model_folder, *folder = save->destination.folder;
    duct_status status =
        model_files_have_source(save) ? read_source(save, source_folder, error) : DUCT_OK;
    /* A configuration that the target keeps must name the new dtype too. */
    bool has_config =
        save->destination.remote ? save->destination.has_config : store_exists_in(folder, CONFIG);
    if (!status && config_takes_dtype(save->options.dtype) && !model_files_has(save, CONFIG) &&
        !model_folder_is_adapter(save->destination.library) && has_config)
        status = read_one(save, folder, CONFIG, error);
    return status;
}

static duct_status put_in_place(const struct save *save, const struct temp_dir *temp_dir,
                                const struct model_file *file, enum old_file old,
                                duct_error *error) {
    char *path = store_path_inside(temp_dir->folder_path, file->name);
    if (!path)
        return fail_memory(error);
    char *name = path + strlen(path) - strlen(file->name);
    for (char *slash = name; (slash = strchr(slash, '/')); *slash++ = '/') {
        *slash = '\0';
        mkdir(path, 0777); /* the move meets any failure */
    }
    int number =
        commit_move_file(save, temp_dir, TEMP_DIR_ENTRY, temp_dir->folder_path,
                         (struct entry){temp_dir->folder, file->name}, old == OLD_FILE_ABSENT);
    duct_status status = number == EEXIST ? examine_old(save, file, &old, error) : DUCT_OK;
    if (!status && number && (number != EEXIST || old == OLD_FILE_ABSENT))
        status = fail_errno(error, number, file->name, "cannot put it in place");
    for (char *slash; !status && (slash = strrchr(name, '/'));) {
        *slash = '\0';
        status = commit_sync_folder(save, path, error);
    }
    free(path);
    return status;
}

static duct_status put_in_bucket(const struct save *save, const struct model_file *file,
                                 enum old_file old, duct_error *error) {
    struct bucket_commit commit = {.condition.state = old == OLD_FILE_ABSENT ? VERSION_ABSENT : 0};
    char *path = store_path_inside(save->destination.folder, file->name);
    duct_status status =
        path ? buckets.put(save->destination.remote, path, &file->contents, &commit, error)
             : fail_memory(error);
    free(path);
    bool was_taken = status && old == OLD_FILE_ABSENT && commit.result.state == VERSION_PRESENT &&
                     error->system_error == ESTALE;
    return was_taken ? examine_old(save, file, &old, error) : status;
}

/* It looks at the old file again, which may have changed while the weights were written. */
static duct_status write_one(const struct save *save, struct temp_dir *temp_dir,
                             const struct model_file *file, enum old_file wanted,
                             duct_error *error) {
    enum old_file old;
    duct_status status = examine_old(save, file, &old, error);
    if (status || old != wanted)
        return status;
    if (save->destination.remote)
        return put_in_bucket(save, file, old, error);
    if (temp_dir->descriptor < 0)
        status = temp_dir_open(temp_dir, error);
    if (!status)
        status = temp_dir_write(temp_dir, TEMP_DIR_ENTRY, &file->contents, error);
    if (!status)
        status = put_in_place(save, temp_dir, file, old, error);
    if (temp_dir->descriptor >= 0)
        temp_dir_remove(temp_dir, TEMP_DIR_ENTRY);
    return status;
}

static duct_status write_all(const struct save *save, enum old_file wanted, duct_error *error) {
    const struct destination *destination = &save->destination;
    struct temp_dir temp_dir = {.name = destination->path,
                                .folder_path = destination->folder,
                                .folder = -1,
                                .descriptor = -1,
                                .is_durable = save->temp_dir.is_durable};
    duct_status status = DUCT_OK;
    for (const struct model_file *file = save->model_files; !status && file; file = file->next)
        status = write_one(save, &temp_dir, file, wanted, error);
    if (!status && temp_dir.descriptor >= 0)
        status = commit_sync_folder(save, destination->folder, error);
    temp_dir_close(&temp_dir, NULL);
    if (status)
        error_prefix(error, "%s", destination->path);
    return status;
}

duct_status model_files_add(const struct save *save, duct_error *error) {
    return write_all(save, OLD_FILE_ABSENT, error);
}

duct_status model_files_replace(const struct save *save, duct_error *error) {
    return write_all(save, OLD_FILE_REPLACEABLE, error);
}

void model_files_free(struct save *save) {
    for (struct model_file *file; (file = save->model_files);) {
        save->model_files = file->next;
        bytes_free(&file->contents);
        free(file);
    }
}
