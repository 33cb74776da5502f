#include "save/model_folder.h"

#include "base/error.h"
#include "base/limits.h"
#include "format/folder_rules.h"
#include "format/index.h"
#include "format/open.h"
#include "format/safetensors/safetensors.h"
#include "format/zarr/document.h"
#include "format/zarr/zarr.h"

#include <stdio.h>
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
    kind.has_config = store_has(source->remote, folder, "config.json");
    kind.is_pipeline = store_has(source->remote, folder, "model_index.json");
    kind.has_adapter_beside =
        kind.library != peft && (store_has(source->remote, folder, peft->safetensors) ||
                                 store_has(source->remote, folder, peft->torch));
    if (!kind.library && !kind.has_config && !kind.has_adapter_beside &&
        store_has(source->remote, folder, ADAPTER_CONFIG))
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

static bool is_zarr(const struct destination *destination, const struct store_listing *entries) {
    return destination->remote
               ? store_listing_has(entries, "zarr.json") || store_listing_has(entries, ".zgroup") ||
                     store_listing_has(entries, ".zarray")
               : zarr_is_at(destination->folder);
}

static duct_status choose_name(struct destination *destination, const struct store_listing *entries,
                               json_object *config, const struct source_kind *source,
                               duct_error *error) {
    bool gets_adapter = model_folder_is_adapter(source->library);
    if (source->is_pipeline)
        return FAIL(error, DUCT_ERROR_ARGUMENT,
                    "the source is a diffusers pipeline, which cannot be converted whole; convert "
                    "the folder of each of its parts, such as unet/, or name one of its files");
    if (is_zarr(destination, entries) || folder_is_cache(entries))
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
static json_object *read_config(struct remote *remote, const char *folder) {
    char *text = NULL;
    json_object *config = NULL;
    size_t length;
    if (!store_read_small(remote, folder, "config.json", LIMIT_HEADER_BYTES, &text, &length, NULL))
        zarr_parse_attributes((struct json_span){text, text + length}, &config, NULL);
    free(text);
    return config;
}

duct_status model_folder_name(struct destination *destination, const struct catalog *source,
                              duct_error *error) {
    struct store_listing entries;
    duct_status status = store_list(destination->remote, destination->folder, &entries, error);
    /* A folder that is missing is made, and one that may not be listed may still be written. */
    if (status != DUCT_ERROR_MEMORY && status != DUCT_ERROR_IO && status != DUCT_ERROR_CANCELLED) {
        bool lacks_config = !status && !store_listing_has(&entries, "config.json");
        json_object *config =
            lacks_config ? NULL : read_config(destination->remote, destination->folder);
        destination->has_config = config != NULL;
        struct source_kind kind = kind_of(source);
        destination->has_bare_source = source && !kind.has_config;
        destination->has_partial_source = source && source->has_other_parts;
        if (!config && kind.has_config)
            config = read_config(source->remote, source->model_folder);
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
    duct_status status = store_list(destination->remote, destination->folder, &entries, NULL)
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

static bool holds_adapter(const struct destination *destination) {
    struct catalog catalog = {.remote = destination->remote};
    bool is_adapter = !format_open(destination->folder, &catalog, NULL) && catalog.count &&
                      is_adapters(catalog.tensors->info.name);
    format_close(&catalog);
    return is_adapter;
}

static bool is_optimizers(const char *name) {
    return starts_with(name, "optimizer") || starts_with(name, "optim.") ||
           strstr(name, ".exp_avg") || strstr(name, ".momentum_buffer");
}

/* Of torch.compile and DistributedDataParallel. */
static size_t wrappers_length(const char *name) {
    const char *rest = name;
    while (starts_with(rest, "_orig_mod.") || starts_with(rest, "module."))
        rest = strchr(rest, '.') + 1;
    return (size_t)(rest - name);
}

/* The start of a name that stands before the model's own name for the tensor, with its dot. */
struct prefix {
    const char *name;
    size_t length;
};

/* A state may hold an average of the model too. */
static bool is_usual_part(const char *name) {
    return starts_with(name, "model") || starts_with(name, "state_dict.") || wrappers_length(name);
}

static struct prefix likely_prefix(const struct save *save) {
    const char *name = NULL;
    for (size_t index = 0; index < save->count; index++) {
        const char *own = save->tensors[index].info.name;
        if (!is_optimizers(own) && strchr(own, '.') &&
            (!name || (is_usual_part(own) && !is_usual_part(name))))
            name = own;
    }
    size_t first = name && !wrappers_length(name) ? strcspn(name, ".") + 1 : 0;
    return (struct prefix){name, name ? first + wrappers_length(name + first) : 0};
}

/* What the save puts before the name of a weight that the folder has now. Empty if nothing. */
static struct prefix prefix_before(const struct save *save, const char *weight) {
    struct prefix found = {0};
    for (size_t index = 0; index < save->count; index++) {
        const char *name = save->tensors[index].info.name;
        if (strlen(name) < strlen(weight))
            continue;
        size_t length = strlen(name) - strlen(weight);
        if (strcmp(name + length, weight) != 0 || (length && name[length - 1] != '.'))
            continue;
        if (!length)
            return (struct prefix){0};
        if (!is_optimizers(name) &&
            (!found.name || (is_usual_part(name) && !is_usual_part(found.name))))
            found = (struct prefix){name, length};
    }
    return found;
}

/* Empty unless a conversion would put the folder's model under a prefix. */
static struct prefix added_prefix(const struct save *save) {
    struct catalog old = {.remote = save->destination.remote};
    struct prefix found = {0};
    if (!format_open(save->destination.folder, &old, NULL) && old.count) {
        found = prefix_before(save, old.tensors->info.name);
    } else {
        struct prefix likely = likely_prefix(save);
        if (likely.name &&
            (starts_with(likely.name, "model.model.") || starts_with(likely.name, "state_dict.") ||
             starts_with(likely.name, "model_state_dict.") || strstr(likely.name, "._orig_mod.")))
            found = likely;
    }
    format_close(&old);
    return found;
}

/* For a folder with a configuration, whose library must find the weights by their names. */
static duct_status check_prefixes(const struct save *save, duct_error *error) {
    const struct destination *destination = &save->destination;
    size_t wrapped = 0;
    bool has_optimizer = false;
    for (size_t index = 0; index < save->count; index++) {
        wrapped += wrappers_length(save->tensors[index].info.name) > 0;
        has_optimizer |= is_optimizers(save->tensors[index].info.name);
    }
    struct prefix prefix = destination->has_bare_source ? added_prefix(save) : (struct prefix){0};
    if (!prefix.name && !has_optimizer && wrapped < save->count)
        return DUCT_OK;
    prefix = prefix.name ? prefix : likely_prefix(save);
    char part[256] = "";
    if (prefix.name)
        snprintf(part, sizeof part,
                 destination->has_partial_source ? "add .%.*s to the part, or "
                                                 : "convert with `--part %.*s`, or ",
                 (int)prefix.length - 1, prefix.name);
    return FAIL(error, DUCT_ERROR_ARGUMENT,
                "%s would find no weights under names such as '%s'; save the model %s, or %sask to "
                "`overwrite`",
                destination->library->library, prefix.name ? prefix.name : save->tensors->info.name,
                wrapped == save->count ? "within the wrapper" : "without the training state", part);
}

static duct_status check_names(const struct save *save, duct_error *error) {
    const struct destination *destination = &save->destination;
    const char *foreign = NULL;
    for (size_t index = 0; !foreign && index < save->count; index++)
        if (!is_adapters(save->tensors[index].info.name))
            foreign = save->tensors[index].info.name;
    duct_status status =
        destination->has_config && save->count ? check_prefixes(save, error) : DUCT_OK;
    if (status)
        return status;
    if (foreign && destination->library == &library_names[FOR_PEFT] && holds_adapter(destination))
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
