#include "base/arithmetic.h"
#include "base/error.h"
#include "base/limits.h"
#include "format/torch/opcodes.h"
#include "format/torch/torch.h"
#include "format/torch/types.h"
#include "format/torch/versions.h"
#include "format/zip/zip_writer.h"
#include "transform/isal.h"

#include <stdio.h>
#include <string.h>

#define FOLDER "archive/"
enum { LONGEST_KEY = 200 };

static void pickle_text(struct bytes *out, const char *text) {
    pickle_counted_text(out, text, strlen(text));
}

static void pickle_global(struct bytes *out, const char *module, const char *name) {
    bytes_print(out, "c%s\n%s\n", module, name);
}

static void pickle_numbers(struct bytes *out, const uint64_t *numbers, size_t count) {
    bytes_add_text(out, MARK);
    for (size_t index = 0; index < count; index++)
        pickle_number(out, numbers[index]);
    bytes_add_text(out, TUPLE);
}

/* The storage is marked as a CPU one, so that the file loads on any machine. */
static void pickle_storage(struct bytes *out, const duct_tensor *info, size_t number) {
    const char *storage_class = torch_storage_class(info->dtype);
    char key[24];
    snprintf(key, sizeof key, "%zu", number);
    bytes_add_text(out, MARK);
    pickle_text(out, "storage");
    pickle_global(out, storage_class ? "torch" : "torch.storage",
                  storage_class ? storage_class : "UntypedStorage");
    pickle_text(out, key);
    pickle_text(out, "cpu");
    pickle_number(out, info->nbytes / (storage_class ? duct_dtype_size(info->dtype) : 1));
    bytes_add_text(out, TUPLE BINPERSID);
}

static void pickle_tensor(struct bytes *out, const duct_tensor *info, size_t storage_number) {
    bool names_dtype = !torch_storage_class(info->dtype);
    uint64_t strides[LIMIT_RANK], stride = 1;
    for (uint32_t axis = info->rank; axis-- > 0; stride *= larger(info->shape[axis], 1))
        strides[axis] = stride;
    pickle_global(out, "torch._utils", names_dtype ? "_rebuild_tensor_v3" : "_rebuild_tensor_v2");
    bytes_add_text(out, MARK);
    pickle_storage(out, info, storage_number);
    pickle_number(out, 0);
    pickle_numbers(out, info->shape, info->rank);
    pickle_numbers(out, strides, info->rank);
    bytes_add_text(out, NEWFALSE EMPTY_ORDERED_DICT); /* needs no gradient, and has no hooks */
    if (names_dtype)
        pickle_global(out, "torch", duct_dtype_name(info->dtype));
    bytes_add_text(out, TUPLE REDUCE);
}

/* Sets an attribute of the dictionary, which only an OrderedDict can have. */
static duct_status pickle_versions(struct bytes *out, const char *versions, duct_error *error) {
    bytes_add_text(out, EMPTY_DICT);
    pickle_text(out, "_metadata");
    duct_status status = versions_pickle(versions, out, error);
    bytes_add_text(out, SETITEM BUILD);
    return status;
}

static duct_status pickle_tensors(struct bytes *out, const struct outgoing_file *file, bool is_lone,
                                  duct_error *error) {
    const char *versions = is_lone ? NULL : file->module_versions;
    bytes_add_text(out, PROTO_2);
    bytes_add_text(out, is_lone ? "" : versions ? EMPTY_ORDERED_DICT : EMPTY_DICT);
    for (size_t index = 0; index < file->count; index++) {
        const struct outgoing_tensor *tensor = &file->tensors[index];
        if (!is_lone)
            pickle_text(out, tensor->info.name);
        pickle_tensor(out, &tensor->info,
                      tensor->duplicate_of ? (size_t)(tensor->duplicate_of - file->tensors)
                                           : index);
        bytes_add_text(out, is_lone ? "" : SETITEM);
    }
    duct_status status = versions ? pickle_versions(out, versions, error) : DUCT_OK;
    bytes_add_text(out, STOP);
    return status;
}

static void add_text(struct zip_writer *zip, const char *name, const char *text) {
    zip_add_bytes(zip, name, text, strlen(text));
}

static void add_storage(struct zip_writer *zip, const struct outgoing_file *file, size_t index) {
    struct outgoing_tensor *tensor = &file->tensors[index];
    char name[sizeof FOLDER "data/" + LONGEST_KEY];
    int length = file->pickle ? snprintf(name, sizeof name, FOLDER "data/%s", tensor->info.name)
                              : snprintf(name, sizeof name, FOLDER "data/%zu", index);
    if (length >= (int)sizeof name)
        zip->frame->status = FAIL(zip->frame->error, DUCT_ERROR_LIMIT,
                                  "a storage's key is over the limit of %d bytes", LONGEST_KEY);
    zip_add_tensor(zip, name, tensor);
}

/* Writes no ".format_version", which would promise exactly the offsets of torch's own writer. */
static void frame_archive(const struct outgoing_file *file, bool is_lone, struct frame *frame) {
    if (frame->status || (frame->status = isal_check("writing a torch.save file", frame->error)))
        return;
    struct bytes own = {0};
    if (!file->pickle && (frame->status = pickle_tensors(&own, file, is_lone, frame->error))) {
        bytes_free(&own);
        return;
    }
    const struct bytes *pickle = file->pickle ? file->pickle : &own;
    frame->pending.has_failed |= pickle->has_failed;
    struct zip_writer zip = zip_begin(frame);
    zip_add_bytes(&zip, FOLDER "data.pkl", pickle->data, pickle->length);
    bytes_free(&own);
    add_text(&zip, FOLDER "byteorder", "little");
    add_text(&zip, FOLDER "version", "3\n");
    if (file->metadata)
        add_text(&zip, FOLDER TORCH_METADATA_MEMBER, file->metadata);
    for (size_t index = 0; index < file->count; index++)
        if (!file->tensors[index].duplicate_of)
            add_storage(&zip, file, index);
    zip_end(&zip, file->tensors, file->count);
}

static void frame_torch(const struct outgoing_file *file, struct frame *frame) {
    frame_archive(file, file->count == 1 && !*file->tensors[0].info.name, frame);
}

static void frame_parts(const struct outgoing_file *file, struct frame *frame) {
    for (size_t index = 0; index < file->count; index++) {
        frame_archive(&(struct outgoing_file){.tensors = &file->tensors[index], .count = 1}, true,
                      frame);
        file->tensors[index].part_end = frame_position(frame);
    }
}

const struct writer torch_writer = {
    .name = "torch",
    .endings = (const char *const[]){".pt", ".pth", ".bin", ".ckpt", ".pth.tar", ".pt.tar", NULL},
    .has_checksums = true,
    .shares_duplicates = true,
    .frame = frame_torch,
};

const struct writer torch_parts_writer = {
    .name = "torch", .has_checksums = true, .frame = frame_parts};
