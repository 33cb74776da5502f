#include "save/other_weights.h"

#include "base/error.h"
#include "base/limits.h"
#include "format/folder_rules.h"
#include "format/index.h"
#include "save/commit.h"
#include "save/model_files.h"
#include "save/model_folder.h"
#include "save/module_folders.h"

#include <errno.h>
#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define WEIGHTS                                                                                    \
    "*.@(safetensors|bin|pt|pth|ckpt|gguf|np[yz]|h5|keras|msgpack|onnx|onnx_data|ot|pb|tflite|"    \
    "pkl|nemo)"

static bool is_between_folders(const struct save *save) {
    return save->source && save->destination.makes_folder && model_files_have_source(save);
}

static bool is_weights(const char *name) {
    return fnmatch(WEIGHTS, name, FNM_CASEFOLD | FNM_EXTMATCH) == 0 &&
           !folder_is_training_state(store_last_name(name));
}

static bool is_converted(const struct catalog *source, const char *name) {
    if (source->folder)
        return strcmp(name, ZARR_WEIGHTS) == 0;
    const char *file = NULL;
    for (size_t index = 0; index < source->count; index++) {
        if (source->tensors[index].info.file == file)
            continue;
        file = source->tensors[index].info.file;
        if (strcmp(store_last_name(file), name) == 0)
            return true;
    }
    return false;
}

static bool is_empty_folder(const char *path) {
    if (store_is_url(path)) /* git and buckets have none */
        return false;
    struct store_listing entries;
    bool is_empty = !store_list(NULL, path, &entries, NULL) && !entries.count;
    store_listing_free(&entries);
    return is_empty;
}

/* `within` is empty, or a subfolder with its final slash. */
static duct_status add_left_out(const struct save *save, const char *within, struct bytes *text,
                                duct_error *error) {
    struct store_listing entries = {0};
    char *folder = store_path_inside(save->source->model_folder, within);
    duct_status status =
        folder ? store_list(save->source->remote, folder, &entries, error) : fail_memory(error);
    for (size_t index = 0; !status && index < entries.count; index++) {
        const char *entry = entries.names[index];
        if (*entry == '.' || (!*within && is_converted(save->source, entry)))
            continue;
        char *path = store_path_inside(folder, entry);
        bool is_folder = path && store_is_known_folder(save->source->remote, path);
        struct bytes name = {0};
        bytes_print(&name, "%s%s%s", within, entry, is_folder ? "/" : "");
        if (!path || !bytes_text(&name))
            status = fail_memory(error);
        else if (model_files_has(save, name.data))
            status = is_folder ? add_left_out(save, name.data, text, error) : DUCT_OK;
        else if (is_folder ? strcmp(path, save->destination.folder) != 0 && !is_empty_folder(path)
                           : is_weights(entry))
            bytes_print(text, "%s%s", text->length ? ", " : "the conversion leaves out ",
                        name.data);
        bytes_free(&name);
        free(path);
    }
    store_listing_free(&entries);
    free(folder);
    return status;
}

duct_status other_weights_warn(const struct save *save, duct_error *error) {
    struct bytes text = {0};
    duct_status status = is_between_folders(save) ? add_left_out(save, "", &text, error) : DUCT_OK;
    if (!status && (text.length || text.has_failed) &&
        !(bytes_text(&text) && (save->job->future->warning = strdup(text.data))))
        status = fail_memory(error);
    bytes_free(&text);
    return status;
}

/* `has_successor` says that the source has such a part too, so that the model is whole without. */
static duct_status settle(const struct save *save, const char *name, bool has_successor,
                          bool removes, duct_error *error) {
    if (!is_weights(index_whole(store_last_name(name)).text) || model_files_has(save, name))
        return DUCT_OK;
    if (!has_successor || save->options.overwrite != DUCT_ON)
        return FAIL(error, DUCT_ERROR_ARGUMENT,
                    "its %s is not the source's, and would be loaded with the new weights; move "
                    "that away, or %s",
                    name, has_successor ? "ask to `overwrite`" : "convert into a new folder");
    if (!removes)
        return DUCT_OK;
    char *path = store_path_inside(save->destination.folder, name);
    char *folder = path ? store_path_beside(path, ".") : NULL;
    duct_status status = !folder ? fail_memory(error)
                         : unlink(path) != 0 && errno != ENOENT
                             ? fail_errno(error, errno, name, "cannot remove it")
                             : commit_sync_folder(save, folder, error);
    free(folder);
    free(path);
    return status;
}

/* By the list that the target will have. Files are written through its links, so those count. */
static duct_status settle_modules(const struct save *save, bool removes, duct_error *error) {
    struct module_walk walk = {save->destination.folder, .follows_links = true};
    bool is_copied = model_files_has(save, MODULES_LIST);
    const char *folder = is_copied ? save->source->model_folder : save->destination.folder;
    if (!is_copied && !store_exists_in(folder, MODULES_LIST))
        return DUCT_OK;
    char *text = NULL;
    size_t length = 0;
    duct_status status = store_read_small(save->source->remote, folder, MODULES_LIST,
                                          LIMIT_MODEL_FILE_BYTES, &text, &length, error);
    if (!status)
        status = module_folders_add_listed(&walk, text, length, error);
    for (size_t index = 0; !status && index < walk.files.count; index++)
        status = settle(save, walk.files.names[index], is_copied, removes, error);
    store_listing_free(&walk.files);
    free(text);
    return status;
}

/* With a list of modules, any subfolder is taken for one of them. */
static duct_status check_bucket(const struct save *save, bool gets_base, duct_error *error) {
    const struct library_names *peft = &library_names[FOR_PEFT];
    struct bucket_listing found;
    duct_status status =
        buckets.list(save->destination.remote, save->destination.folder, LIST_TREE, &found, error);
    bool has_modules = model_files_has(save, MODULES_LIST);
    for (size_t index = 0; index < found.count; index++)
        has_modules |= strcmp(found.entries[index].name, MODULES_LIST) == 0;
    for (size_t index = 0; !status && index < found.count; index++) {
        const char *name = found.entries[index].name;
        bool is_adapter = strcmp(name, peft->safetensors) == 0 || strcmp(name, peft->torch) == 0;
        if (is_adapter ? gets_base : has_modules && strchr(name, '/'))
            status = settle(save, name, false, false, error);
    }
    bucket_listing_free(&found);
    return status;
}

static duct_status settle_all(const struct save *save, bool removes, duct_error *error) {
    if (!is_between_folders(save))
        return DUCT_OK;
    const struct library_names *peft = &library_names[FOR_PEFT];
    const char *adapters[] = {peft->safetensors, peft->torch};
    bool gets_base = model_folder_library_of(save->source) != peft &&
                     (save->destination.library != peft ||
                      store_has(save->source->remote, save->source->model_folder, "config.json"));
    if (save->destination.remote)
        return removes ? DUCT_OK : check_bucket(save, gets_base, error);
    duct_status status = settle_modules(save, removes, error);
    for (int index = 0; !status && gets_base && index < 2; index++)
        if (store_exists_in(save->destination.folder, adapters[index]))
            status = settle(save, adapters[index], model_files_has(save, adapters[!index]), removes,
                            error);
    return status;
}

duct_status other_weights_check(const struct save *save, duct_error *error) {
    return settle_all(save, false, error);
}

duct_status other_weights_remove(const struct save *save, duct_error *error) {
    duct_status status = settle_all(save, true, error);
    return WITH_PREFIX(status, error, "%s", save->destination.path);
}
