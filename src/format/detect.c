#include "format/detect.h"

#include "base/arithmetic.h"
#include "base/error.h"
#include "format/archive.h"
#include "format/dcp/dcp.h"
#include "format/foreign.h"
#include "format/gguf/gguf.h"
#include "format/numpy/numpy.h"
#include "format/safetensors/safetensors.h"
#include "format/shard_set.h"
#include "format/torch/torch.h"
#include "store/fetch.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

/* safetensors comes before zip: it has no magic number, and its length may look like zip's. */
static const struct format *const formats[] = {&gguf_format,        &npy_format,     &dcp_format,
                                               &safetensors_format, &archive_format, &torch_format};

/* Recognises the files that people often get in place of a checkpoint. */
static const char *describe_wrong_file(const struct file_head *head) {
    static const struct {
        const char *start, *description;
    } wrong_files[] = {
        {"version https://git-lfs", "this is a Git LFS pointer, not the data; run `git lfs pull`"},
        {"<?xml", "this is XML, probably a server's error message; download the file again"},
        {"<", "this is an HTML page, probably a server's error or login page; download the file "
              "again"},
        {"\x80", "this is a plain pickle, which torch.save did not write"},
        {"lmgg", "this is a GGML file, of the format before GGUF; convert it with llama.cpp"},
        {"tjgg", "this is a GGML file, of the format before GGUF; convert it with llama.cpp"},
    };
    enum { TAR_MAGIC_AT = 257 };
    static const char zeros[sizeof head->bytes];
    if (!head->length)
        return "the file is empty";
    if (head->length == sizeof zeros && memcmp(head->bytes, zeros, sizeof zeros) == 0)
        return "the file starts with zeros, as an unfinished download does";
    if (head->length == sizeof zeros && memcmp(head->bytes + TAR_MAGIC_AT, "ustar", 5) == 0)
        return "this is a tar archive; unpack it, or if PyTorch 0.1 wrote it, load it with "
               "torch.load and save it again";
    const char *text = format_text_start(head->bytes, head->length);
    size_t left = head->length - (size_t)(text - head->bytes);
    for (size_t index = 0; index < COUNT_OF(wrong_files); index++) {
        size_t length = strlen(wrong_files[index].start);
        if (length <= left && strncasecmp(text, wrong_files[index].start, length) == 0)
            return wrong_files[index].description;
    }
    return NULL;
}

static duct_status fail_unrecognised(const struct store_object *object,
                                     const struct file_head *head, duct_error *error) {
    /* A truncated safetensors file may start with any byte, so the length is checked first. */
    if (head->length && head->length <= sizeof(uint64_t))
        return FAIL(error, DUCT_ERROR_FORMAT,
                    "%s: the file is truncated: it has only %" PRIu64 " bytes", object->path,
                    object->size);
    const char *description = describe_wrong_file(head);
    if (description)
        return FAIL(error, DUCT_ERROR_FORMAT, "%s: %s", object->path, description);
    return FAIL(error, DUCT_ERROR_FORMAT,
                "%s: this is not a safetensors, torch.save, GGUF or NumPy file, or an index; it "
                "starts with \"%.*s\"",
                object->path, (int)smaller(head->length, 40), head->bytes);
}

static duct_status read_by_head(struct store_object *object, const struct file_head *head,
                                const struct format *fallback, struct catalog *catalog,
                                duct_error *error) {
    for (size_t index = 0; index < COUNT_OF(formats); index++)
        if (formats[index]->recognises(head)) {
            catalog->format = formats[index]->name;
            return formats[index]->read(object, catalog, error);
        }
    duct_status status = foreign_check_head(object->path, head, error);
    if (status || !fallback || !fallback->recognises(head))
        return status ? status : fail_unrecognised(object, head, error);
    catalog->format = fallback->name;
    return fallback->read(object, catalog, error);
}

static duct_status read_object(struct store_object *object, const struct format *fallback,
                               struct catalog *catalog, duct_error *error) {
    struct file_head head = {.length = smaller(object->size, sizeof head.bytes)};
    duct_status status = store_read(object, 0, head.bytes, head.length, error);
    if (!status)
        status = read_by_head(object, &head, fallback, catalog, error);
    bool is_no_checkpoint = status == DUCT_ERROR_FORMAT || status == DUCT_ERROR_LIMIT;
    duct_status other = is_no_checkpoint ? foreign_check_user_block(object, error) : DUCT_OK;
    return other ? other : status;
}

duct_status format_read_object(struct store_object *object, const struct format *fallback,
                               struct catalog *catalog, duct_error *error) {
    bool is_added = catalog_add_object(catalog, object);
    duct_status status =
        is_added ? read_object(object, fallback, catalog, error) : FAIL_MEMORY(error, object->path);
    if (!is_added)
        store_close(object);
    if (status)
        format_close(catalog);
    return status;
}

duct_status format_open_file(const char *path, const struct format *fallback,
                             struct catalog *catalog, duct_error *error) {
    struct store_object *object;
    duct_status status = format_open_object(path, catalog, &object, error);
    if (!status)
        status = read_object(object, fallback, catalog, error);
    if (status)
        format_close(catalog);
    return status;
}

struct named_files {
    const char *neighbour;
    const struct store_listing *names;
};

static duct_status read_named_file(void *context, size_t index, struct catalog *shard,
                                   duct_error *error) {
    const struct named_files *files = context;
    char *path = store_path_beside(files->neighbour, files->names->names[index]);
    duct_status status =
        path ? format_open_file(path, NULL, shard, error) : FAIL_MEMORY(error, files->neighbour);
    free(path);
    if (status == DUCT_ERROR_NO_FILE)
        error_prefix(error, "%s: a shard is missing", files->neighbour);
    if (!status && shard->folder)
        return FAIL(error, DUCT_ERROR_FORMAT,
                    "%s: a zipped Zarr store cannot be one of a set of shards",
                    shard->folder->path);
    return status;
}

duct_status format_open_shards(const char *neighbour, const struct store_listing *names,
                               struct catalog *catalog, duct_error *error) {
    return shard_set_join_files(neighbour, names->count, read_named_file,
                                &(struct named_files){neighbour, names}, catalog, error);
}
