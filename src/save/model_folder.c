#include "save/model_folder.h"

#include "base/error.h"
#include "base/limits.h"
#include "format/folder_rules.h"
#include "format/index.h"
#include "format/open.h"
#include "format/safetensors/safetensors.h"
#include "format/zarr/document.h"
#include "format/zarr/zarr.h"

#include <stdlib.h>
#include <string.h>

#define ADAPTER_CONFIG "adapter_config.json"
#define ADVICE "name the file to save"

/* NULL if there is none. */
static const char *weights_of(const struct library_names *names,
                              const struct store_listing *entries) {
    return listing_has_checkpoint(entries, names->safetensors) ? names->safetensors
           : listing_has_checkpoint(entries, names->torch)     ? names->torch
                                                               : NULL;
}

/* What a conversion's source says about the weights. All is zero for any other save. */
struct source_kind {
    const struct library_names *library; /* NULL if only a configuration could tell */
    bool has_config, has_adapter_beside, is_pipeline;
};

const struct library_names *model_folder_library_of(const struct catalog *source) {
    const char *name =
        source->count && !source->folder ? store_last_name(source->tensors->info.file) : "";
    for (size_t index = 0; index < LIBRARY_COUNT; index++) {
        const char *own = library_names[index].safetensors;
        size_t stem = strcspn(own, ".");
        if (index != FOR_TRANSFORMERS && strncmp(name, own, stem) == 0 && strchr(".-", name[stem]))
            return &library_names[index];
    }
    return NULL;
}

bool model_folder_is_adapter(const struct library_names *names) {
    return names == &library_names[FOR_PEFT] || names == &library_names[FOR_DIFFUSERS_LORA];
}

static struct source_kind kind_of(const struct catalog *source) {
    struct source_kind kind = {.library = source ? model_folder_library_of(source) : NULL};
    const char *folder = source ? source->model_folder : NULL;
    if (!folder)
        return kind;
    const struct library_names *peft = &library_names[FOR_PEFT];
    kind.has_config = store_exists_in(folder, "config.json");
    kind.is_pipeline = store_exists_in(folder, "model_index.json");
    kind.has_adapter_beside = kind.library != peft && (store_exists_in(folder, peft->safetensors) ||
                                                       store_exists_in(folder, peft->torch));
    if (!kind.library && !kind.has_config && !kind.has_adapter_beside &&
        store_exists_in(folder, ADAPTER_CONFIG))
        kind.library = peft;
    return kind;
}

/* For a folder that has no weights yet. */
static const struct library_names *expected_library(const struct destination *destination,
                                                    const struct store_listing *entries,
                                                    json_object *config,
                                                    const struct source_kind *source) {
    if (model_folder_is_adapter(source->library) &&
        (!destination->has_config || source->has_config))
        return source->library;
    if (config)
        return &library_names[zarr_field(config, "_diffusers_version") ? FOR_DIFFUSERS
                                                                       : FOR_TRANSFORMERS];
    if (!source->has_adapter_beside && store_listing_has(entries, ADAPTER_CONFIG))
        return &library_names[FOR_PEFT];
    return source->library ? source->library : &library_names[FOR_TRANSFORMERS];
}

/* The weights that are there tell, and else the configuration or the source's name. */
static duct_status find_library(struct destination *destination,
                                const struct store_listing *entries, json_object *config,
                                const struct source_kind *source, duct_error *error) {
    const char *found = NULL;
    destination->library = expected_library(destination, entries, config, source);
    for (const struct library_names *names = library_names; names < library_names + LIBRARY_COUNT;
         names++) {
        if (source->has_adapter_beside && names == &library_names[FOR_PEFT])
            continue; /* the source's adapter is copied there */
        const char *own = weights_of(names, entries);
        if (own && found)
            return FAIL(error, DUCT_ERROR_ARGUMENT,
                        "the folder holds both %s and %s, and either could be meant; " ADVICE,
                        found, own);
        if (own) {
            found = own;
            destination->library = names;
        }
    }
    if (!found && store_listing_has(entries, "model_index.json"))
        return FAIL(error, DUCT_ERROR_ARGUMENT,
                    "this is a diffusers pipeline; save into the folder of one of its parts");
    return DUCT_OK;
}

static bool is_replaced(const struct destination *destination, const char *name) {
    struct file_name whole = index_whole(name);
    return strcmp(whole.text, destination->name) == 0 ||
           (destination->preferred_name && strcmp(whole.text, destination->preferred_name) == 0);
}

/* Applies a load's rules to the names that the folder will have. */
static duct_status check_later_load(const struct destination *destination,
                                    const struct store_listing *entries, duct_error *error) {
    struct store_listing later = {0};
    struct folder_choice choice = {0};
    bool has_memory = store_listing_add(&later, destination->name);
    for (size_t index = 0; has_memory && index < entries->count; index++)
        has_memory = is_replaced(destination, entries->names[index]) ||
                     store_listing_add(&later, entries->names[index]);
    store_listing_sort(&later);
    duct_status status =
        has_memory && folder_choose(&later, &choice) ? DUCT_OK : fail_memory(error);
    for (size_t index = 0; !status && index < choice.files.count; index++)
        if (strcmp(choice.files.names[index], destination->name) != 0)
            status = FAIL(error, DUCT_ERROR_ARGUMENT,
                          "a load of the folder would take its %s, and not the new %s; move that "
                          "away, or %s",
                          choice.files.names[index], destination->name,
                          destination->writer == &zarr_writer ? "convert or save into a new folder"
                                                              : ADVICE);
    store_listing_free(&choice.files);
    store_listing_free(&later);
    return status;
}

static duct_status choose_name(struct destination *destination, const struct store_listing *entries,
                               json_object *config, const struct source_kind *source,
                               duct_error *error) {
    bool gets_adapter = model_folder_is_adapter(source->library);
    if (source->is_pipeline)
        return FAIL(error, DUCT_ERROR_ARGUMENT,
                    "the source is a diffusers pipeline, which cannot be converted whole; convert "
                    "the folder of each of its parts, such as unet/, or name one of its files");
    if (zarr_is_at(destination->folder) || folder_is_cache(entries))
        return FAIL(error, DUCT_ERROR_ARGUMENT,
                    "a load of the folder would take its %s, and not a new file; " ADVICE,
                    folder_is_cache(entries) ? "snapshot" : "Zarr arrays");
    if (destination->writer == &zarr_writer && gets_adapter)
        return FAIL(error, DUCT_ERROR_ARGUMENT, "%s cannot read a compressed adapter; " ADVICE,
                    source->library->library);
    if (destination->writer == &zarr_writer)
        return (destination->name = strdup(ZARR_WEIGHTS))
                   ? check_later_load(destination, entries, error)
                   : fail_memory(error);
    duct_status status = find_library(destination, entries, config, source, error);
    if (status)
        return status;
    const struct library_names *names = destination->library;
    if (gets_adapter && names != source->library)
        return FAIL(error, DUCT_ERROR_ARGUMENT,
                    "the source is a %s adapter, which would take the place of this folder's "
                    "model; " ADVICE,
                    source->library->library);
    bool is_safetensors = destination->writer == &safetensors_writer;
    destination->name = strdup(is_safetensors ? names->safetensors : names->torch);
    destination->preferred_name = is_safetensors ? NULL : names->safetensors;
    destination->superseded_name = is_safetensors ? names->torch : NULL;
    if (!destination->name)
        return fail_memory(error);
    const char *named = zarr_text(zarr_field(config, "transformers_weights"));
    if (named && strcmp(index_whole(named).text, destination->name) != 0)
        return FAIL(error, DUCT_ERROR_ARGUMENT,
                    "its config.json has transformers load %s, and not the new %s; " ADVICE, named,
                    destination->name);
    return check_later_load(destination, entries, error);
}

/* NULL if it is not there, or is no JSON: it is no part of the checkpoint. */
static json_object *read_config(const char *folder) {
    char *text = NULL;
    json_object *config = NULL;
    size_t length;
    if (!store_read_small(folder, "config.json", LIMIT_HEADER_BYTES, &text, &length, NULL))
        zarr_parse_attributes((struct json_span){text, text + length}, &config, NULL);
    free(text);
    return config;
}

duct_status model_folder_name(struct destination *destination, const struct catalog *source,
                              duct_error *error) {
    struct store_listing entries;
    duct_status status = store_list(NULL, destination->folder, &entries, error);
    /* A folder that is missing is made, and one that may not be listed may still be written. */
    if (status != DUCT_ERROR_MEMORY && status != DUCT_ERROR_IO) {
        json_object *config = read_config(destination->folder);
        destination->has_config = config != NULL;
        struct source_kind kind = kind_of(source);
        if (!config && kind.has_config)
            config = read_config(source->model_folder);
        status = choose_name(destination, &entries, config, &kind, error);
        json_object_put(config);
    }
    if (status)
        error_prefix(error, "%s", destination->path);
    store_listing_free(&entries);
    return status;
}

duct_status model_folder_check_again(const struct destination *destination, duct_error *error) {
    if (!destination->makes_folder || destination->writer != &zarr_writer)
        return DUCT_OK;
    struct store_listing entries;
    duct_status status = store_list(NULL, destination->folder, &entries, NULL)
                             ? DUCT_OK
                             : check_later_load(destination, &entries, error);
    if (status)
        error_prefix(error, "%s", destination->path);
    store_listing_free(&entries);
    return status;
}

static bool starts_with(const char *name, const char *start) {
    return strncmp(name, start, strlen(start)) == 0;
}

/* As peft saves it. The state of a whole PeftModel has the base's layers too. */
static bool is_adapters(const char *name) {
    return (starts_with(name, "base_model.") || starts_with(name, "prompt_")) &&
           !strstr(name, ".base_layer.");
}

static bool holds_adapter(const char *folder) {
    struct catalog catalog = {0};
    bool is_adapter = !format_open(folder, &catalog, NULL) && catalog.count &&
                      is_adapters(catalog.tensors->info.name);
    format_close(&catalog);
    return is_adapter;
}

static duct_status check_names(const struct save *save, duct_error *error) {
    const struct destination *destination = &save->destination;
    const char *foreign = NULL;
    size_t compiled = 0, parallel = 0;
    for (const struct outgoing_tensor *each = save->tensors; each < save->tensors + save->count;
         each++) {
        foreign = foreign || is_adapters(each->info.name) ? foreign : each->info.name;
        compiled += starts_with(each->info.name, "_orig_mod.");
        parallel += starts_with(each->info.name, "module.");
    }
    if (destination->has_config && save->count &&
        (compiled == save->count || parallel == save->count))
        return FAIL(error, DUCT_ERROR_ARGUMENT,
                    "%s would find no weights under names such as '%s'; save the model within "
                    "the wrapper, or ask to `overwrite`",
                    destination->library->library, save->tensors->info.name);
    if (foreign && destination->library == &library_names[FOR_PEFT] &&
        holds_adapter(destination->folder))
        return FAIL(error, DUCT_ERROR_ARGUMENT,
                    "the folder holds a peft adapter, and '%s' is no tensor of one; save what "
                    "get_peft_model_state_dict gives, or " ADVICE,
                    foreign);
    return DUCT_OK;
}

duct_status model_folder_check(const struct save *save, duct_error *error) {
    const struct library_names *names = save->destination.library;
    if (!names)
        return DUCT_OK;
    bool is_safetensors = save->destination.writer == &safetensors_writer;
    if (save->is_set && !(is_safetensors ? names->reads_sets : names->reads_torch_sets))
        return FAIL(error, DUCT_ERROR_ARGUMENT, "%s reads %s only as one file, and not in shards",
                    names->library, save->destination.name);
    return save->options.overwrite == DUCT_ON ? DUCT_OK : check_names(save, error);
}
