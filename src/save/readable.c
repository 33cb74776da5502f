#include "save/readable.h"

#include "base/error.h"
#include "base/limits.h"
#include "base/utf8.h"
#include "format/archive.h"
#include "format/torch/torch.h"
#include "save/outline.h"
#include "save/set_index.h"

#include <string.h>

static duct_status open_outline(struct outline *outline, duct_error *error) {
    struct catalog catalog = {0};
    outline->object.path = "it could not be loaded again";
    duct_status status = archive_format.read(&outline->object, &catalog, error);
    format_close(&catalog);
    return status;
}

/* Whether it can be near any limit on pickles or archives. The stand-in for torch.save is exempt:
 * it takes what torch.save takes, and its files are read by torch's unpickler. */
static bool needs_trial(const struct save *save, const struct outgoing_file *file) {
    enum { SAFE_BYTES = LIMIT_PICKLE_MEMORY / 100, BYTES_A_TENSOR = 100 };
    if (save->destination.writer != &torch_writer || save->options.replace_set == DUCT_OFF)
        return false;
    uint64_t nbytes = file->metadata ? strlen(file->metadata) : 0;
    nbytes += file->module_versions ? strlen(file->module_versions) : 0;
    for (size_t index = 0; index < file->count; index++)
        nbytes += strlen(file->tensors[index].info.name) +
                  (uint64_t)BYTES_A_TENSOR * (1 + file->tensors[index].info.rank / 4);
    return file->pickle || nbytes > SAFE_BYTES;
}

duct_status readable_frame(const struct save *save, struct save_file *file, duct_error *error) {
    const struct writer *writer = save->destination.writer;
    if (!needs_trial(save, &file->outgoing)) {
        struct frame frame = {.error = error};
        duct_status status = writer_frame(writer, &file->outgoing, &frame);
        file->nbytes = frame.start;
        return status;
    }
    struct outline outline;
    duct_status status = outline_make(writer, &file->outgoing, &outline, error);
    file->nbytes = outline.object.size;
    if (!status)
        status = open_outline(&outline, error);
    outline_free(&outline);
    return status;
}

static duct_status check_set(const struct save *save, duct_error *error) {
    enum { LATE_EDITION = 1000 };
    const char *name = save->destination.name;
    if (utf8_valid_length(name, strlen(name)) < strlen(name))
        return FAIL(error, DUCT_ERROR_ARGUMENT,
                    "its name is not UTF-8, so no index could name its shards");
    struct bytes text = {0};
    set_print_index(save, LATE_EDITION, &text);
    duct_status status =
        text.has_failed ? fail_memory(error)
        : text.length > LIMIT_HEADER_BYTES
            ? FAIL(error, DUCT_ERROR_LIMIT, "its index would be over the limit of %d bytes",
                   LIMIT_HEADER_BYTES)
            : DUCT_OK;
    bytes_free(&text);
    return status;
}

/* All else in a document is short: a name, escaped, and a few lists of numbers. */
static duct_status check_attributes(const char *attributes, duct_error *error) {
    enum { MOST_BYTES = LIMIT_HEADER_BYTES - 8 * LIMIT_NAME_BYTES };
    return attributes && strlen(attributes) > MOST_BYTES
               ? FAIL(error, DUCT_ERROR_LIMIT,
                      "its metadata or attributes would be over the limit of %d bytes", MOST_BYTES)
               : DUCT_OK;
}

static duct_status check_tree(const struct zarr_tree *tree, duct_error *error) {
    if (tree->group_count + tree->array_count > LIMIT_TENSORS)
        return FAIL(error, DUCT_ERROR_LIMIT,
                    "it would have more arrays and groups than the limit of %d", LIMIT_TENSORS);
    duct_status status = check_attributes(tree->metadata, error);
    for (size_t index = 0; !status && index < tree->group_count; index++)
        status = check_attributes(tree->groups[index].attributes, error);
    for (size_t index = 0; !status && index < tree->array_count; index++)
        status = check_attributes(tree->arrays[index].info->attributes, error);
    return status;
}

duct_status readable_check(const struct save *save, duct_error *error) {
    return save->destination.writer->is_folder ? check_tree(&save->tree, error)
           : save->is_set                      ? check_set(save, error)
                                               : DUCT_OK;
}
