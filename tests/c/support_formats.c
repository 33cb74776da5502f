#include "support_formats.h"

#include "base/bytes.h"
#include "format/torch/opcodes.h"
#include "format/zip/records.h"
#include "transform/chunk/coding.h"
#include "transform/isal.h"

#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

enum { COLUMNS = 256, ROWS = FORMAT_SAMPLE_BYTES / 2 / COLUMNS, MOST_TENSORS = 2 };
static const char *const names[MOST_TENSORS] = {"a", "g/b"};

static void write_bytes(const char *path, struct bytes *bytes) {
    FILE *file = fopen(path, "wb");
    assert_true(file && fwrite(bytes->data, bytes->length, 1, file) == 1 && fclose(file) == 0);
    bytes_free(bytes);
}

static void add_big_endian(struct bytes *to, uint64_t number, size_t width) {
    bytes_add_number(to, __builtin_bswap64(number) >> (64 - 8 * width), width);
}

static void add_npy(struct bytes *to, const unsigned char *data, bool is_rearranged) {
    enum { HEADER_BYTES = 117 }; /* which leaves the data unaligned */
    char header[HEADER_BYTES];
    snprintf(header, sizeof header, "{'descr': '%ci2', 'fortran_order': %s, 'shape': (%d, %d)}",
             is_rearranged ? '>' : '<', is_rearranged ? "True" : "False", ROWS, COLUMNS);
    bytes_add(to, "\x93NUMPY\1", 8);
    bytes_add_number(to, HEADER_BYTES, 2);
    bytes_print(to, "%-*s\n", HEADER_BYTES - 1, header);
    for (size_t at = 0; is_rearranged && at < (size_t)ROWS * COLUMNS; at++)
        add_big_endian(to, number_at(data + 2 * (at % ROWS * COLUMNS + at / ROWS), 2), 2);
    bytes_add(to, data, is_rearranged ? 0 : FORMAT_SAMPLE_BYTES);
}

static void write_npy(const struct format_sample *sample, const unsigned char *data) {
    struct bytes file = {0};
    add_npy(&file, data, true);
    write_bytes(sample->path, &file);
}

/* Uses deflate's stored blocks, which need no compressor. */
static void add_deflated(struct bytes *to, const struct bytes *plain) {
    for (size_t at = 0, length; at < plain->length; at += length) {
        length = smaller(plain->length - at, UINT16_MAX);
        bytes_add_number(to, at + length == plain->length, 1);
        bytes_add_number(to, length | ~length << 16, 4);
        bytes_add(to, plain->data + at, length);
    }
}

struct archive {
    struct bytes file, directory;
    size_t count;
};

/* Frees `plain`. */
static void add_member(struct archive *zip, const char *name, const char *ending,
                       struct bytes *plain, bool is_deflated) {
    struct bytes stored = {0}, common = {0};
    if (is_deflated)
        add_deflated(&stored, plain);
    else
        bytes_add(&stored, plain->data, plain->length);
    bytes_add_number(&common, (uint64_t)(is_deflated ? ZIP_DEFLATED : ZIP_STORED) << 32 | 20, 8);
    bytes_add_number(&common, (uint64_t)crc32_of(plain->data, plain->length) << 16, 6);
    bytes_add_number(&common, plain->length << 32 | stored.length, 8);
    bytes_add_number(&common, strlen(name) + strlen(ending), 4);
    bytes_add_number(&zip->directory, ZIP_CENTRAL_SIGNATURE, 6);
    bytes_add(&zip->directory, common.data, common.length);
    bytes_add_repeated(&zip->directory, 0, 10);
    bytes_add_number(&zip->directory, zip->file.length, 4);
    bytes_print(&zip->directory, "%s%s", name, ending);
    bytes_add_number(&zip->file, ZIP_LOCAL_SIGNATURE, 4);
    bytes_add(&zip->file, common.data, common.length);
    bytes_print(&zip->file, "%s%s", name, ending);
    bytes_add(&zip->file, stored.data, stored.length);
    bytes_free(plain), bytes_free(&stored), bytes_free(&common);
    zip->count++;
}

static void write_archive(const char *path, struct archive *zip) {
    size_t start = zip->file.length;
    bytes_add(&zip->file, zip->directory.data, zip->directory.length);
    bytes_add_number(&zip->file, ZIP_END_SIGNATURE, 8);
    bytes_add_number(&zip->file, zip->count << 16 | zip->count, 4);
    bytes_add_number(&zip->file, zip->directory.length, 4);
    bytes_add_number(&zip->file, start, 6);
    bytes_free(&zip->directory);
    write_bytes(path, &zip->file);
}

static void write_npz(const struct format_sample *sample, const unsigned char *data) {
    struct archive zip = {0};
    for (size_t index = 0; index < MOST_TENSORS; index++) {
        struct bytes plain = {0};
        add_npy(&plain, data, index);
        add_member(&zip, names[index], ".npy", &plain, true);
    }
    write_archive(sample->path, &zip);
}

#define PLAIN_CODECS "[{\"name\":\"bytes\",\"configuration\":{\"endian\":\"little\"}}]"

/* Each array is one shard of two chunks. The second array is deflated. */
static void write_zipped_zarr(const struct format_sample *sample, const unsigned char *data) {
    static const char *const groups[] = {"top", "top/g"}, *const arrays[] = {"top\\a", "top/g/b"};
    enum { HALF = FORMAT_SAMPLE_BYTES / 2 };
    struct archive zip = {0};
    struct bytes plain = {0};
    for (size_t index = 0; index < MOST_TENSORS; index++) {
        bytes_add_text(&plain, "{\"zarr_format\":3,\"node_type\":\"group\"}");
        add_member(&zip, groups[index], "/zarr.json", &plain, index);
        bytes_print(
            &plain,
            "{\"zarr_format\":3,\"node_type\":\"array\",\"shape\":[%d,%d],\"fill_value\":0,"
            "\"data_type\":\"int16\",\"chunk_key_encoding\":\"v2\",\"chunk_grid\":{\"name\":"
            "\"regular\",\"configuration\":{\"chunk_shape\":[%d,%d]}},\"codecs\":[{\"name\":"
            "\"sharding_indexed\",\"configuration\":{\"chunk_shape\":[%d,%d],"
            "\"codecs\":%s,\"index_codecs\":%s}}]}",
            ROWS, COLUMNS, ROWS, COLUMNS, ROWS / 2, COLUMNS, PLAIN_CODECS, PLAIN_CODECS);
        add_member(&zip, arrays[index], "/zarr.json", &plain, index);
        bytes_add_text(&plain, "replaced by the next member");
        add_member(&zip, arrays[index], "/0.0", &plain, index);
        bytes_add(&plain, data, FORMAT_SAMPLE_BYTES);
        bytes_add(&plain, (uint64_t[]){0, HALF, HALF, HALF}, 4 * sizeof(uint64_t));
        add_member(&zip, arrays[index], "/0.0", &plain, index);
    }
    write_archive(sample->path, &zip);
}

/* Writes a set of two parts. The second is big-endian. */
static void write_gguf(const struct format_sample *sample, const unsigned char *data) {
    enum { UINT16 = 2, I16 = 25 };
    for (size_t index = 0; index < MOST_TENSORS; index++) {
        void (*add)(struct bytes *, uint64_t, size_t) = index ? add_big_endian : bytes_add_number;
        struct bytes file = {0};
        bytes_add_text(&file, "GGUF");
        add(&file, 3, 4), add(&file, 1, 8), add(&file, 2, 8);
        for (size_t entry = 0; entry < 2; entry++) {
            const char *key = entry ? "split.count" : "split.no";
            add(&file, strlen(key), 8), bytes_add_text(&file, key);
            add(&file, UINT16, 4), add(&file, entry ? MOST_TENSORS : index, 2);
        }
        add(&file, strlen(names[index]), 8), bytes_add_text(&file, names[index]);
        add(&file, 2, 4), add(&file, COLUMNS, 8), add(&file, ROWS, 8);
        add(&file, I16, 4), add(&file, 0, 8);
        bytes_add_repeated(&file, 0, -file.length % 32);
        for (size_t at = 0; at < FORMAT_SAMPLE_BYTES; at += 2)
            add(&file, number_at(data + at, 2), 2);
        write_bytes(index ? "m-00002-of-00002.gguf" : sample->path, &file);
    }
}

static void add_text(struct bytes *to, const char *text) {
    pickle_counted_text(to, text, strlen(text));
}

/* Its fields' names and values follow, and then END_OBJECT. */
static void begin_object(struct bytes *to, const char *class_name) {
    bytes_print(to, "ctorch.distributed.checkpoint.metadata\n%s\n)\x81}(", class_name);
}
#define END_OBJECT "ub"

static void add_pair(struct bytes *to, const char *field, const uint64_t *pair) {
    add_text(to, field), pickle_number(to, pair[0]), pickle_number(to, pair[1]);
    bytes_add_text(to, "\x86");
}

/* The first tensor is cut into two halves by rows, and the second by columns. */
static void write_dcp(const struct format_sample *sample, const unsigned char *data) {
    static const uint64_t whole[] = {ROWS, COLUMNS};
    struct bytes file = {0}, places = {0};
    assert_int_equal(mkdir("halves", 0700), 0);
    bytes_add_text(&file, "\x80\2"), begin_object(&file, "Metadata");
    add_text(&file, "state_dict_metadata"), bytes_add_text(&file, "}(");
    for (size_t axis = 0; axis < MOST_TENSORS; axis++) {
        add_text(&file, names[axis]), begin_object(&file, "TensorStorageMetadata");
        add_text(&file, "properties"), bytes_add_text(&file, "ctorch\nint16\n\x85");
        add_pair(&file, "size", whole), add_text(&file, "chunks"), bytes_add_text(&file, "(");
        for (size_t half = 0; half < 2; half++) {
            uint64_t start[] = {0, 0}, shape[] = {ROWS, COLUMNS}, end;
            start[axis] = half * (shape[axis] /= 2);
            char path[32];
            snprintf(path, sizeof path, "halves/__%zu_%zu.distcp", half, axis);
            duct_source source = {sizeof source,
                                  "",
                                  DUCT_INT16,
                                  2,
                                  shape,
                                  .data = data + 2 * (start[0] * COLUMNS + start[1]),
                                  .strides = (int64_t[]){2L * COLUMNS, 2}};
            duct_future *future;
            assert_ok(duct_save_parts_async(path, &source, 1, NULL, &end, &future, &last_error));
            assert_ok(duct_future_wait(future, &last_error));
            duct_future_release(future);
            begin_object(&file, "ChunkStorageMetadata");
            add_pair(&file, "offsets", start), add_pair(&file, "sizes", shape);
            bytes_add_text(&file, END_OBJECT);
            begin_object(&places, "MetadataIndex"), add_text(&places, "fqn");
            add_text(&places, names[axis]), add_pair(&places, "offset", start);
            bytes_add_text(&places, END_OBJECT), begin_object(&places, "_StorageInfo");
            add_text(&places, "relative_path"), add_text(&places, strchr(path, '/') + 1);
            add_text(&places, "offset"), pickle_number(&places, 0);
            add_text(&places, "length"), pickle_number(&places, end);
            bytes_add_text(&places, END_OBJECT);
        }
        bytes_add_text(&file, "l" END_OBJECT);
    }
    bytes_add_text(&file, "u"), add_text(&file, "storage_data"), bytes_add_text(&file, "}(");
    bytes_add(&file, places.data, places.length), bytes_add_text(&file, "u" END_OBJECT ".");
    bytes_free(&places);
    write_bytes(sample->path, &file);
}

duct_status format_sample_save(const struct format_sample *sample, const char *path,
                               duct_engine *runner, const void *from, duct_error *error) {
    static const uint64_t shape[] = {ROWS, COLUMNS};
    duct_source sources[MOST_TENSORS];
    for (size_t index = 0; index < MOST_TENSORS; index++)
        sources[index] =
            (duct_source){sizeof *sources, names[index], DUCT_INT16, 2, shape, .data = from};
    duct_save_options options = DUCT_SAVE_OPTIONS_INIT;
    options.engine = runner;
    options.metadata = "{\"made\":\"by a \\\"test\\\"\"}";
    options.max_shard_bytes = sample->max_shard_bytes;
    options.compress = sample->compress;
    duct_future *future = NULL;
    duct_status status = duct_save_async(path, sources, MOST_TENSORS, &options, &future, error);
    if (!status)
        status = duct_future_wait(future, error);
    duct_future_release(future);
    return status;
}

static void write_ours(const struct format_sample *sample, const unsigned char *data) {
    assert_ok(format_sample_save(sample, sample->path, NULL, data, &last_error));
}

const struct format_sample format_samples[] = {
    {"one.safetensors", 2, .write = write_ours},
    {"set.safetensors", 2, write_ours, .max_shard_bytes = FORMAT_SAMPLE_BYTES},
    {"one.pt", 2, write_ours, .needs_isal = true},
    {"raw.zarr", 2, write_ours, .needs_isal = true, .max_shard_bytes = FORMAT_SAMPLE_BYTES / 2},
    {"packed.zarr", 2, write_ours, .needs_isal = true, .needs_blosc = true, .compress = DUCT_ON},
    {"rearranged.npy", 1, .write = write_npy},
    {"deflated.npz", 2, write_npz, .needs_isal = true},
    {"m-00001-of-00002.gguf", 2, .write = write_gguf},
    {"halves/.metadata", 2, write_dcp, .needs_isal = true},
    {"zarr.zip", 2, write_zipped_zarr, .needs_isal = true},
    {0},
};

bool format_sample_is_possible(const struct format_sample *sample) {
    return !(sample->needs_isal && isal_check("", NULL)) &&
           !(sample->needs_blosc && codec_check_presence(&blosc_codec, NULL));
}

bool format_sample_can_be_saved(const struct format_sample *sample) {
    return sample->write == write_ours && format_sample_is_possible(sample);
}

duct_status format_sample_load(const struct format_sample *sample, const char *path,
                               const duct_open_options *options, unsigned char *to,
                               duct_error *error) {
    duct_checkpoint *checkpoint = NULL;
    duct_request requests[MOST_TENSORS];
    for (size_t index = 0; index < sample->count; index++) {
        requests[index] = (duct_request)DUCT_REQUEST_INIT;
        requests[index].name = sample->count == 1 ? "" : names[index];
        requests[index].data = to + index * FORMAT_SAMPLE_BYTES;
        requests[index].nbytes = FORMAT_SAMPLE_BYTES;
    }
    duct_status status = duct_checkpoint_open(path, options, &checkpoint, error);
    if (!status)
        status = duct_load(checkpoint, requests, sample->count, NULL, error);
    duct_checkpoint_close(checkpoint);
    return status;
}

bool format_sample_arrived(const struct format_sample *sample, const unsigned char *found,
                           const unsigned char *data) {
    for (size_t index = 0; index < sample->count; index++)
        if (memcmp(found + index * FORMAT_SAMPLE_BYTES, data, FORMAT_SAMPLE_BYTES) != 0)
            return false;
    return true;
}
