#include "format/folder_rules.h"

#include "base/arithmetic.h"
#include "format/dcp/dcp.h"
#include "format/foreign.h"
#include "format/gguf/gguf.h"
#include "format/index.h"
#include "format/library_names.h"

#include <fnmatch.h>
#include <string.h>

/* The first rule that matches anything decides. */
static const struct rule {
    const char *pattern;
    enum folder_taking takes;
    bool needs_config; /* only beside a config.json, whose library prefers this name */
} rules[] = {
    {.pattern = "model.safetensors"}, /* url_folder.c relies on these two being the first */
    {.pattern = "model.safetensors.index.json"},
    {.pattern = "diffusion_pytorch_model.safetensors"},
    {.pattern = "diffusion_pytorch_model.safetensors.index.json"},
    {.pattern = "@(|diffusion_)pytorch_model.bin?(.index.json)", .needs_config = true},
    {.pattern = "*.safetensors.index.json"},
    {.pattern = "*.safetensors.index.*.json"}, /* a variant, such as fp16 */
    {.pattern = "*-[0-9]*-of-[0-9]*.safetensors", .takes = NUMBERED_SET},
    {.pattern = "adapter_model.safetensors"},
    {.pattern = "*.safetensors", .takes = ALL_FILES},
    {.pattern = "pytorch_model.bin"},
    {.pattern = "pytorch_model.bin.index.json"},
    {.pattern = "*.bin.index.json"},
    {.pattern = "diffusion_pytorch_model.bin"},
    {.pattern = "@(adapter_model|pytorch_lora_weights).bin"},
    {.pattern = "*.@(pt|pth|ckpt).index.json"},
    {.pattern = "*.bin.index.*.json"},
    {.pattern = "*-[0-9]*-of-[0-9]*.bin", .takes = NUMBERED_SET},
    {.pattern = "*.@(pt|pth|ckpt)"},
    {.pattern = "*.gguf"},
    {.pattern = "*.np[yz]"},
    {.pattern = "@(" ZARR_WEIGHTS ")", .takes = ZARR_FOLDER}, /* not a name to probe as a file */
    {.pattern = DCP_METADATA, .takes = DISTRIBUTED},
    {.pattern = "@(__+([0-9]))" DCP_METADATA, .takes = DISTRIBUTED}, /* one for each rank */
    {.pattern = "*.distcp", .takes = DISTRIBUTED},                   /* unfinished */
};

/* The usual names that only a pattern above matches. A folder is known by a file in it. */
static const char *const more_usual_names[] = {
    "pytorch_lora_weights.safetensors", "adapter_model.bin", "pytorch_lora_weights.bin",
    ZARR_WEIGHTS "/zarr.json", ZARR_WEIGHTS "/.zmetadata"};

/* What trainers save beside the weights: transformers, accelerate, DeepSpeed, Megatron, torchtune.
 */
static const char *const training_state[] = {
    "@(optimizer|optim|scheduler|lr_scheduler|scaler|sampler)?([-_]+([0-9])|[-_]state*|_rank*).*",
    "@(rng_state|random_states|training_args|trainer_state|recipe_state|custom_checkpoint)*",
    "*optim_states.pt",
    "distrib_optim.pt",
};

/* FNM_PERIOD skips hidden files, such as the "._" ones that macOS leaves. */
static bool matches(const char *pattern, const char *name) {
    return fnmatch(pattern, name, FNM_PERIOD | FNM_CASEFOLD | FNM_EXTMATCH) == 0;
}

static bool is_distributed(const struct store_listing *entries) {
    for (size_t index = 0; index < entries->count; index++)
        if (matches("*.distcp", entries->names[index]))
            return true;
    return false;
}

bool folder_is_training_state(const char *name) {
    for (size_t index = 0; index < COUNT_OF(training_state); index++)
        if (matches(training_state[index], name))
            return true;
    return false;
}

static bool is_training_state(const struct store_listing *entries, const char *name) {
    /* Lightning and Megatron keep the rest of a distributed checkpoint's state in these. */
    return (matches("@(meta|common).pt", name) && is_distributed(entries)) ||
           folder_is_training_state(name);
}

/* Whether the checkpoint also exists as a single file, or in torch's format. Shards without an
 * index then belong to an unfinished save. */
static bool has_other_form(const void *entries, const char *whole) {
    for (const struct library_names *names = library_names; names < library_names + LIBRARY_COUNT;
         names++)
        if (strcmp(whole, names->safetensors) == 0 && listing_has_checkpoint(entries, names->torch))
            return true;
    return store_listing_has(entries, whole);
}

static bool has_shards(const struct store_listing *entries, const char *whole) {
    for (size_t index = 0; index < entries->count; index++)
        if (shard_name_is_of(entries->names[index], whole))
            return true;
    return false;
}

/* Chooses between a single file and its index, as their library does. An index without shards is a
 * leftover, and never wins. */
static struct file_name preferred_form(const struct store_listing *entries, const char *name) {
    struct file_name whole = index_whole(name), index = index_name(whole.text);
    if (!store_listing_has(entries, whole.text) || !store_listing_has(entries, index.text))
        return file_name_of(name);
    return index_is_preferred(whole.text) && has_shards(entries, whole.text) ? index : whole;
}

/* Any part of a GGUF set is mapped to the first part, so that a set without one fails to open. */
static bool add_match(const struct store_listing *entries, const char *name,
                      struct store_listing *files) {
    struct file_name taken =
        matches("*.gguf", name) ? gguf_first_part(name) : preferred_form(entries, name);
    return (files->count && strcmp(files->names[files->count - 1], taken.text) == 0) ||
           store_listing_add(files, taken.text);
}

bool folder_choose(const struct store_listing *entries, struct folder_choice *choice) {
    *choice = (struct folder_choice){0};
    bool has_config = store_listing_has(entries, "config.json");
    for (const struct rule *rule = rules; !choice->files.count && rule < rules + COUNT_OF(rules);
         rule++) {
        choice->takes = rule->takes;
        for (size_t index = 0; (has_config || !rule->needs_config) && index < entries->count;
             index++) {
            const char *name = entries->names[index];
            if (matches(rule->pattern, name) && !is_training_state(entries, name) &&
                !shard_name_has_whole(name, has_other_form, entries) &&
                !add_match(entries, name, &choice->files))
                return false;
        }
    }
    return true;
}

const char *folder_usual_name(size_t number) {
    for (const struct rule *rule = rules; rule < rules + COUNT_OF(rules); rule++)
        if (!strpbrk(rule->pattern, "*@") && !number--)
            return rule->pattern;
    return number < COUNT_OF(more_usual_names) ? more_usual_names[number] : NULL;
}

bool folder_is_cache(const struct store_listing *entries) {
    return store_listing_has(entries, "snapshots") && !foreign_check_folder("", entries, NULL) &&
           (store_listing_has(entries, "blobs") || store_listing_has(entries, "refs"));
}
