#include "format/zip/zip_writer.h"

#include "base/arithmetic.h"
#include "format/zip/records.h"
#include "transform/isal.h"

#include <string.h>

enum {
    PLAIN_VERSION = 20,
    ZIP64_VERSION = 45,
    /* 1980-01-01, the earliest zip date. A fixed date makes the files reproducible. */
    FIXED_DATE = 1 << 5 | 1,
    PADDING_TAG = 'F' | 'B' << 8, /* the tag that torch uses */
};

struct member {
    const char *name;
    uint64_t nbytes, header_offset;
    uint32_t crc32;
    bool is_tensor; /* then it is aligned, and a descriptor after it has its sizes and CRC */
};

struct zip_writer zip_begin(struct frame *frame) {
    return (struct zip_writer){.frame = frame, .start = frame_position(frame)};
}

static bool is_large(const struct member *member) {
    return member->nbytes >= UINT32_MAX;
}

static bool is_far(const struct member *member) {
    return member->header_offset >= UINT32_MAX;
}

/* What both kinds of header hold, from the version needed to the length of the extra fields. */
static void add_shared_fields(struct bytes *out, const struct member *member, size_t extra_bytes,
                              bool is_local) {
    bool is_deferred = is_local && member->is_tensor;
    uint64_t nbytes = is_large(member) ? UINT32_MAX : is_deferred ? 0 : member->nbytes;
    bytes_add_number(out, is_large(member) || is_far(member) ? ZIP64_VERSION : PLAIN_VERSION, 2);
    bytes_add_number(out, ZIP_NAME_IS_UTF8 | (member->is_tensor ? ZIP_HAS_DESCRIPTOR : 0), 2);
    bytes_add_number(out, ZIP_STORED, 2);
    bytes_add_number(out, 0, 2);
    bytes_add_number(out, FIXED_DATE, 2);
    bytes_add_number(out, is_deferred ? 0 : member->crc32, 4);
    bytes_add_number(out, nbytes, 4);
    bytes_add_number(out, nbytes, 4);
    bytes_add_number(out, strlen(member->name), 2);
    bytes_add_number(out, extra_bytes, 2);
}

static size_t zip64_field_bytes(bool has_sizes, bool has_offset) {
    size_t numbers = 2 * (size_t)has_sizes + has_offset;
    return numbers ? ZIP_EXTRA_HEAD_BYTES + 8 * numbers : 0;
}

static void add_zip64_field(struct bytes *out, const struct member *member, bool has_offset) {
    size_t field_bytes = zip64_field_bytes(is_large(member), has_offset);
    if (!field_bytes)
        return;
    bytes_add_number(out, ZIP64_EXTRA_TAG, 2);
    bytes_add_number(out, field_bytes - ZIP_EXTRA_HEAD_BYTES, 2);
    for (int size = 0; is_large(member) && size < 2; size++)
        bytes_add_number(out, member->nbytes, 8);
    if (has_offset)
        bytes_add_number(out, member->header_offset, 8);
}

static void add_local_header(struct frame *frame, const struct member *member) {
    struct bytes *out = &frame->pending;
    size_t zip64_bytes = zip64_field_bytes(is_large(member), false);
    uint64_t end = frame_position(frame) + ZIP_LOCAL_BYTES + strlen(member->name) + zip64_bytes;
    size_t padding =
        member->is_tensor ? round_up(end + ZIP_EXTRA_HEAD_BYTES, FRAME_ALIGNMENT) - end : 0;
    bytes_add_number(out, ZIP_LOCAL_SIGNATURE, 4);
    add_shared_fields(out, member, zip64_bytes + padding, true);
    bytes_add_text(out, member->name);
    add_zip64_field(out, member, false);
    if (!padding)
        return;
    bytes_add_number(out, PADDING_TAG, 2);
    bytes_add_number(out, padding - ZIP_EXTRA_HEAD_BYTES, 2);
    bytes_add_repeated(out, 0, padding - ZIP_EXTRA_HEAD_BYTES);
}

static void add_headers(struct zip_writer *zip, struct member member) {
    struct bytes *out = &zip->directory;
    member.header_offset = frame_position(zip->frame) - zip->start;
    add_local_header(zip->frame, &member);
    bytes_add_number(out, ZIP_CENTRAL_SIGNATURE, 4);
    bytes_add_number(out, ZIP64_VERSION, 2);
    add_shared_fields(out, &member, zip64_field_bytes(is_large(&member), is_far(&member)), false);
    bytes_add_repeated(out, 0, 10); /* no comment, the first disk, no attributes */
    bytes_add_number(out, smaller(member.header_offset, UINT32_MAX), 4);
    bytes_add_text(out, member.name);
    add_zip64_field(out, &member, is_far(&member));
    zip->count++;
}

void zip_add_bytes(struct zip_writer *zip, const char *name, const void *data, size_t length) {
    add_headers(zip, (struct member){name, length, 0, crc32_of(data, length), false});
    bytes_add(&zip->frame->pending, data, length);
}

void zip_add_tensor(struct zip_writer *zip, const char *name, struct outgoing_tensor *tensor) {
    struct member member = {name, tensor->info.nbytes, 0, tensor->checksum.value, true};
    struct bytes *out = &zip->frame->pending;
    tensor->crc_offsets[1] = zip->directory.length + ZIP_CENTRAL_CRC_OFFSET; /* see zip_end */
    add_headers(zip, member);
    frame_leave_room(zip->frame, tensor);
    bytes_add_number(out, ZIP_DESCRIPTOR_SIGNATURE, 4);
    tensor->crc_offsets[0] = frame_position(zip->frame);
    bytes_add_number(out, member.crc32, 4);
    bytes_add_number(out, member.nbytes, is_large(&member) ? 8 : 4);
    bytes_add_number(out, member.nbytes, is_large(&member) ? 8 : 4);
}

static void add_zip64_end(const struct zip_writer *zip, uint64_t directory_offset) {
    struct bytes *out = &zip->frame->pending;
    bytes_add_number(out, ZIP64_END_SIGNATURE, 4);
    bytes_add_number(out, ZIP64_END_BYTES - 12, 8); /* what follows this number */
    bytes_add_number(out, ZIP64_VERSION, 2);
    bytes_add_number(out, ZIP64_VERSION, 2);
    bytes_add_number(out, 0, 8); /* the first disk, twice */
    bytes_add_number(out, zip->count, 8);
    bytes_add_number(out, zip->count, 8);
    bytes_add_number(out, zip->directory.length, 8);
    bytes_add_number(out, directory_offset, 8);

    bytes_add_number(out, ZIP64_LOCATOR_SIGNATURE, 4);
    bytes_add_number(out, 0, 4);
    bytes_add_number(out, directory_offset + zip->directory.length, 8);
    bytes_add_number(out, 1, 4); /* disks in all */
}

/* Always with the zip64 records, as torch writes it. */
void zip_end(struct zip_writer *zip, struct outgoing_tensor *tensors, size_t count) {
    for (size_t index = 0; index < count; index++)
        if (!tensors[index].duplicate_of)
            tensors[index].crc_offsets[1] += frame_position(zip->frame);
    struct bytes *out = &zip->frame->pending;
    uint64_t directory_offset = frame_position(zip->frame) - zip->start;
    bytes_add(out, zip->directory.data, zip->directory.length);
    add_zip64_end(zip, directory_offset);
    bytes_add_number(out, ZIP_END_SIGNATURE, 4);
    bytes_add_number(out, 0, 4); /* the first disk, twice */
    bytes_add_number(out, smaller(zip->count, UINT16_MAX), 2);
    bytes_add_number(out, smaller(zip->count, UINT16_MAX), 2);
    bytes_add_number(out, smaller(zip->directory.length, UINT32_MAX), 4);
    bytes_add_number(out, smaller(directory_offset, UINT32_MAX), 4);
    bytes_add_number(out, 0, 2); /* no comment */
    out->has_failed |= zip->directory.has_failed;
    bytes_free(&zip->directory);
}
