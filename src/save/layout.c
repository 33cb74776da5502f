#include "save/layout.h"

#include "base/arithmetic.h"
#include "base/error.h"
#include "base/limits.h"
#include "save/model_folder.h"
#include "save/readable.h"
#include "save/zarr_layout.h"

#include <stdlib.h>
#include <string.h>

struct member {
    struct outgoing_tensor *tensor;
    const struct origin *origin;
};

static int compare_names(const void *left, const void *right) {
    return strcmp(((const struct member *)left)->tensor->info.name,
                  ((const struct member *)right)->tensor->info.name);
}

static int compare_elements(const struct member *first, const struct member *second) {
    const duct_tensor *one = &first->tensor->info, *other = &second->tensor->info;
    const uint64_t numbers[][2] = {
        {(uintptr_t)first->origin->identity, (uintptr_t)second->origin->identity},
        {first->origin->position, second->origin->position},
        {!first->origin->strides, !second->origin->strides},
        {one->dtype, other->dtype},
        {one->rank, other->rank}};
    for (size_t index = 0; index < COUNT_OF(numbers); index++)
        if (numbers[index][0] != numbers[index][1])
            return compare_numbers(numbers[index][0], numbers[index][1]);
    size_t axis_bytes = one->rank * sizeof *one->shape;
    int order = memcmp(one->shape, other->shape, axis_bytes);
    return order || !first->origin->strides
               ? order
               : memcmp(first->origin->strides, second->origin->strides, axis_bytes);
}

static int compare_elements_then_order(const void *left, const void *right) {
    const struct member *first = left, *second = right;
    int order = compare_elements(first, second);
    return order ? order : compare_numbers((uintptr_t)first->tensor, (uintptr_t)second->tensor);
}

/* NULL when out of memory. */
static struct member *sorted_members(const struct save *save, const struct outgoing_tensor *first,
                                     size_t count, int (*compare)(const void *, const void *)) {
    struct member *members = calloc(count + 1, sizeof *members);
    for (size_t index = 0, at = (size_t)(first - save->tensors); members && index < count;
         index++, at++)
        members[index] = (struct member){&save->tensors[at], &save->origins[at]};
    if (members)
        qsort(members, count, sizeof *members, compare);
    return members;
}

static duct_status check_names(const struct save *save, duct_error *error) {
    size_t count = save->count;
    struct member *members = sorted_members(save, save->tensors, count, compare_names);
    duct_status status = members ? DUCT_OK : fail_memory(error);
    for (size_t index = 1; !status && index < count; index++)
        if (!compare_names(&members[index - 1], &members[index]))
            status = FAIL(error, DUCT_ERROR_ARGUMENT, "tensor '%s' appears twice",
                          members[index].tensor->info.name);
    free(members);
    return status;
}

static duct_status find_duplicates(const struct save *save, const struct outgoing_file *file,
                                   duct_error *error) {
    size_t count = file->count;
    struct member *members =
        sorted_members(save, file->tensors, count, compare_elements_then_order);
    if (!members)
        return fail_memory(error);
    for (size_t first = 0, index = 1; index < count; index++) {
        if (members[index].tensor->info.nbytes &&
            !compare_elements(&members[first], &members[index]))
            members[index].tensor->duplicate_of = members[first].tensor;
        else
            first = index;
    }
    free(members);
    return DUCT_OK;
}

/* In the order given. Only counts the files if there is no room for them yet. */
static size_t assign_files(struct save *save) {
    uint64_t limit = save->options.max_shard_bytes && !save->destination.writer->is_folder
                         ? save->options.max_shard_bytes
                         : UINT64_MAX;
    size_t file_count = 0, next = 0;
    do {
        size_t first = next;
        for (uint64_t nbytes = 0; next < save->count; next++) {
            uint64_t own = save->tensors[next].info.nbytes;
            if (nbytes && own && nbytes + own > limit)
                break;
            nbytes += own;
        }
        if (save->files)
            save->files[file_count].outgoing =
                (struct outgoing_file){save->tensors + first, next - first, save->metadata,
                                       save->options.pickle ? &save->pickle : NULL,
                                       file_count ? NULL : save->module_versions};
        file_count++;
    } while (next < save->count);
    return file_count;
}

static duct_status make_files(struct save *save, duct_error *error) {
    uint64_t total = 0;
    for (size_t index = 0; index < save->count; index++)
        if ((total += save->tensors[index].info.nbytes) > INT64_MAX / 2)
            return FAIL(error, DUCT_ERROR_ARGUMENT, "the tensors are too large for any disk");
    size_t file_count = assign_files(save);
    if (file_count > LIMIT_SHARDS)
        return FAIL(error, DUCT_ERROR_LIMIT, "there would be more shards than the limit of %d",
                    LIMIT_SHARDS);
    /* An index may not be empty. */
    save->is_set = file_count > 1 || (save->destination.must_be_set && save->count);
    if (save->is_set && (save->options.pickle || !save->destination.replaces_set))
        return FAIL(error, DUCT_ERROR_ARGUMENT, "this save is of one file, and cannot be sharded");
    save->files = calloc(file_count, sizeof *save->files);
    if (!save->files)
        return fail_memory(error);
    save->file_count = assign_files(save);
    if (!save->is_set)
        destination_keep_hidden_set(&save->destination);
    return DUCT_OK;
}

duct_status save_lay_out(struct save *save, duct_error *error) {
    const struct writer *writer = save->destination.writer;
    duct_status status = make_files(save, error);
    if (!status && save->has_unique_names)
        status = check_names(save, error);
    for (size_t index = 0; !status && index < save->file_count; index++) {
        struct save_file *file = &save->files[index];
        if (writer->shares_duplicates && !file->outgoing.pickle)
            status = find_duplicates(save, &file->outgoing, error);
        if (!status)
            status = readable_frame(save, file, error);
    }
    if (!status && writer->is_folder)
        status = save_lay_out_zarr(save, error);
    if (!status)
        status = model_folder_check(save, error);
    return status ? status : readable_check(save, error);
}

struct write_item save_item(const struct save *save, const struct save_file *file, size_t index) {
    struct outgoing_tensor *tensor = &file->outgoing.tensors[index];
    const struct origin *origin = &save->origins[tensor - save->tensors];
    bool is_tiled = save->tree.arrays && save->tree.arrays[index].way == ZARR_IN_TILES;
    return (struct write_item){
        .target = &file->target,
        .offset = tensor->info.offset,
        .nbytes = tensor->duplicate_of || is_tiled ? 0 : tensor->info.nbytes,
        .channel = origin->channel,
        .data = origin->data,
        .object = origin->object,
        .position = origin->position,
        .checksum =
            save->destination.writer->has_checksums || origin->deferral ? &tensor->checksum : NULL,
        .deferral = origin->deferral,
    };
}
