#include "save/model_files.h"

#include "base/error.h"
#include "base/limits.h"
#include "base/retry.h"
#include "save/commit.h"
#include "save/config_dtype.h"

#include <errno.h>
#include <fnmatch.h>
#include <json.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#define CONFIG "config.json"

/* What libraries read beside the weights. A configuration's auto_map may name Python files. */
#define CARRIED "*.@(json|txt|jinja|py|model|model.v[0-9]*|tokenizer|spm|bpe|codes|tiktoken)"
#define NOT_CARRIED "@(*.index?(.*)|trainer_state|?(*_)results).json"
#define TEMPLATES_FOLDER "additional_chat_templates"
#define ADAPTER_WEIGHTS "adapter_model.@(safetensors|bin)"

/* json-c's tree is far larger than its text. Real lists take under a kilobyte. */
enum { MOST_MODULES_BYTES = 1 << 20 };

struct model_file {
    struct model_file *next;
    struct bytes contents;
    char name[];
};

static bool matches(const char *pattern, const char *name) {
    return fnmatch(pattern, name, FNM_PERIOD | FNM_EXTMATCH) == 0;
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

enum old_file { OLD_FILE_ABSENT, OLD_FILE_SAME, OLD_FILE_REPLACEABLE };

static duct_status examine_old(const struct save *save, const struct model_file *file,
                               enum old_file *old, duct_error *error) {
    char *text = NULL;
    size_t length = 0;
    duct_status status = store_read_small(save->destination.folder, file->name,
                                          LIMIT_MODEL_FILE_BYTES, &text, &length, error);
    *old = status == DUCT_ERROR_NO_FILE                      ? OLD_FILE_ABSENT
           : !status && holds(&file->contents, text, length) ? OLD_FILE_SAME
                                                             : OLD_FILE_REPLACEABLE;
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
    duct_status status =
        store_read_small(folder, name, LIMIT_MODEL_FILE_BYTES, &text, &length, error);
    if (!status && strcmp(name, CONFIG) == 0 && config_takes_dtype(save->options.dtype))
        config_add_with_dtype(&file->contents, text, length, save->options.dtype);
    else if (!status)
        bytes_add(&file->contents, text, length);
    free(text);
    if (!status && !bytes_text(&file->contents))
        return fail_memory(error);
    return status ? status : examine_old(save, file, &(enum old_file){0}, error);
}

/* A link could lead out of the model's folder, or in a circle. */
static bool is_real_folder(const char *path) {
    struct stat about;
    return RETRY(lstat(path, &about)) == 0 && S_ISDIR(about.st_mode);
}

static duct_status read_folder(struct save *save, const char *source_folder, const char *name,
                               const char *path, duct_error *error) {
    struct store_listing entries;
    duct_status status = store_list(NULL, path, &entries, error);
    for (size_t index = 0; !status && index < entries.count; index++) {
        if (*entries.names[index] == '.')
            continue;
        char *inner = store_path_inside(name, entries.names[index]);
        char *whole = store_path_inside(path, entries.names[index]);
        if (!inner || !whole)
            status = fail_memory(error);
        else if (is_real_folder(whole))
            status = read_folder(save, source_folder, inner, whole, error);
        else if (!store_is_folder(whole))
            status = read_one(save, source_folder, inner, error);
        free(inner);
        free(whole);
    }
    store_listing_free(&entries);
    return status;
}

/* Reads nothing unless `given` leads, by real folders only, to one inside the model's. */
static duct_status read_module(struct save *save, const char *source_folder, const char *given,
                               duct_error *error) {
    struct bytes path = {0};
    bytes_add_text(&path, source_folder);
    size_t name_start = path.length + 1;
    bool is_inside = *given != '/';
    for (size_t length; is_inside && *given; given += length + (given[length] == '/')) {
        length = strcspn(given, "/");
        if (!length || (length == 1 && *given == '.'))
            continue;
        bytes_add_text(&path, "/");
        bytes_add(&path, given, length);
        is_inside = *given != '.' && bytes_text(&path) && is_real_folder(path.data);
    }
    duct_status status = path.has_failed ? fail_memory(error) : DUCT_OK;
    if (!status && is_inside && path.length > name_start)
        status = read_folder(save, source_folder, path.data + name_start, path.data, error);
    bytes_free(&path);
    return status;
}

/* sentence-transformers lists its modules as [{"path": "1_Pooling", ...}, ...]. */
static duct_status read_modules(struct save *save, const char *source_folder,
                                const struct bytes *list, duct_error *error) {
    json_object *modules =
        list->length <= MOST_MODULES_BYTES ? json_tokener_parse(list->data) : NULL;
    size_t count =
        json_object_is_type(modules, json_type_array) ? json_object_array_length(modules) : 0;
    duct_status status = DUCT_OK;
    for (size_t index = 0; !status && index < count; index++) {
        json_object *path =
            json_object_object_get(json_object_array_get_idx(modules, index), "path");
        if (json_object_is_type(path, json_type_string))
            status = read_module(save, source_folder, json_object_get_string(path), error);
    }
    json_object_put(modules);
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
    bool is_folder = path && store_is_folder(path);
    if (is_folder && strcmp(name, TEMPLATES_FOLDER) == 0)
        status = read_folder(save, source_folder, name, path, error);
    else if (path && !is_folder &&
             (is_adapter || (matches(CARRIED, name) && !matches(NOT_CARRIED, name))))
        status = read_one(save, source_folder, name, error);
    if (!status && !is_folder && strcmp(name, "modules.json") == 0)
        status = read_modules(save, source_folder, &save->model_files->contents, error);
    free(path);
    return status;
}

duct_status model_files_read(struct save *save, const char *source_folder, duct_error *error) {
    struct store_listing entries;
    duct_status status = store_list(NULL, source_folder, &entries, error);
    bool has_base = save->source->count &&
                    !matches(ADAPTER_WEIGHTS, store_last_name(save->source->tensors->info.file));
    bool is_in_place = strcmp(source_folder, save->destination.folder) == 0;
    for (size_t index = 0; !status && index < entries.count; index++)
        if (!is_in_place || strcmp(entries.names[index], CONFIG) == 0)
            status = read_entry(save, source_folder, entries.names[index], has_base, error);
    store_listing_free(&entries);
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

/* It looks at the old file again, which may have changed while the weights were written. */
static duct_status write_one(const struct save *save, struct temp_dir *temp_dir,
                             const struct model_file *file, enum old_file wanted,
                             duct_error *error) {
    enum old_file old;
    duct_status status = examine_old(save, file, &old, error);
    if (status || old != wanted)
        return status;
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
