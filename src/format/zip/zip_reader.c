#include "format/zip/zip_reader.h"

#include "base/arithmetic.h"
#include "base/bytes.h"
#include "base/error.h"
#include "base/limits.h"
#include "base/thread.h"
#include "decode/caches.h"
#include "decode/checked_view.h"
#include "decode/view.h"
#include "format/zip/records.h"
#include "transform/isal.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

enum {
    MOST_DEFLATE_RATIO = 1032,
    MOST_COMPARED_NAME_BYTES = 4096,
    MEMBERS_PER_THREAD = 64, /* each local header is a read, which may wait for the disk */
};

/* Offsets count from the archive's start. */
struct reader {
    struct chunk archive;
    struct catalog *catalog;
    struct zip *zip;
    uint64_t directory_offset, directory_bytes, count;
    uint64_t end_offset; /* of the records that follow the directory */
    bool spans_disks;
    duct_error *error;
};

static duct_status fail_damaged(const struct reader *reader, const char *problem, const char *name,
                                duct_error *error) {
    return FAIL(error, DUCT_ERROR_FORMAT, "%s: the zip archive is damaged: %s%s%s%s",
                reader->archive.object->path, name ? "member '" : "", name ? name : "",
                name ? "' " : "", problem);
}

static duct_status read_at(const struct reader *reader, uint64_t offset, void *data, size_t length,
                           duct_error *error) {
    if (offset > reader->archive.length || length > reader->archive.length - offset)
        return fail_damaged(reader, "a record lies beyond its end", NULL, error);
    return store_read(reader->archive.object, reader->archive.offset + offset, data, length, error);
}

/* The record is read from just before its locator, because the locator's offset is wrong if another
 * archive comes first. */
static duct_status read_zip64_end(struct reader *reader) {
    char end[ZIP64_END_BYTES];
    reader->end_offset -= ZIP64_LOCATOR_BYTES + ZIP64_END_BYTES;
    duct_status status = read_at(reader, reader->end_offset, end, sizeof end, reader->error);
    if (status)
        return status;
    if (number_at(end, 4) != ZIP64_END_SIGNATURE)
        return fail_damaged(reader, "its zip64 end record is missing", NULL, reader->error);
    reader->spans_disks = number_at(end + 16, 8);
    reader->count = number_at(end + 32, 8);
    reader->directory_bytes = number_at(end + 40, 8);
    reader->directory_offset = number_at(end + 48, 8);
    return DUCT_OK;
}

/* Looks for the end record in the last `length` bytes. A comment may follow it. */
static duct_status search_end(struct reader *reader, size_t length, bool *is_found) {
    length = smaller(length, reader->archive.length);
    char *tail = NULL;
    duct_status status = store_read_text(reader->archive.object,
                                         reader->archive.offset + reader->archive.length - length,
                                         length, &tail, reader->error);
    for (size_t after = length; !status && !*is_found && after >= ZIP_END_BYTES; after--) {
        const char *end = tail + after - ZIP_END_BYTES;
        if (number_at(end, 4) != ZIP_END_SIGNATURE || number_at(end + 20, 2) > length - after ||
            (end - tail < ZIP64_LOCATOR_BYTES && length < reader->archive.length))
            continue;
        *is_found = true;
        reader->end_offset = reader->archive.length - length + (uint64_t)(end - tail);
        reader->spans_disks = number_at(end + 4, 4);
        reader->count = number_at(end + 10, 2);
        reader->directory_bytes = number_at(end + 12, 4);
        reader->directory_offset = number_at(end + 16, 4);
        if (end - tail >= ZIP64_LOCATOR_BYTES &&
            number_at(end - ZIP64_LOCATOR_BYTES, 4) == ZIP64_LOCATOR_SIGNATURE)
            status = read_zip64_end(reader);
    }
    free(tail);
    return status;
}

/* Refuses concatenated archives. The last one's offsets would point into the first, and could find
 * valid members there. */
static duct_status refuse_several(const struct reader *reader) {
    uint64_t true_offset = reader->end_offset - reader->directory_bytes;
    if (true_offset == reader->directory_offset || !reader->count)
        return DUCT_OK;
    char signature[4];
    duct_status status = read_at(reader, true_offset, signature, sizeof signature, reader->error);
    if (status || number_at(signature, sizeof signature) != ZIP_CENTRAL_SIGNATURE)
        return status;
    return FAIL(reader->error, DUCT_ERROR_FORMAT,
                "%s: the zip archive is damaged, or this is several in a row, as a file of a "
                "distributed checkpoint is",
                reader->archive.object->path);
}

static duct_status find_directory(struct reader *reader) {
    enum { BARE_END_BYTES = ZIP64_LOCATOR_BYTES + ZIP_END_BYTES };
    const char *path = reader->archive.object->path;
    bool is_found = false;
    duct_status status = search_end(reader, BARE_END_BYTES, &is_found);
    if (!status && !is_found)
        status = search_end(reader, BARE_END_BYTES + UINT16_MAX, &is_found);
    if (status)
        return status;
    if (!is_found)
        return FAIL(reader->error, DUCT_ERROR_FORMAT,
                    "%s: the file is truncated: its zip archive has no directory at its end", path);
    if (reader->spans_disks)
        return FAIL(reader->error, DUCT_ERROR_FORMAT,
                    "%s: this is one part of a split zip archive; join the parts first", path);
    if (reader->directory_offset > reader->end_offset ||
        reader->directory_bytes > reader->end_offset - reader->directory_offset ||
        reader->count > reader->directory_bytes / ZIP_CENTRAL_BYTES)
        return fail_damaged(reader, "its directory does not fit", NULL, reader->error);
    if (reader->directory_bytes > LIMIT_ZIP_DIRECTORY_BYTES || reader->count > LIMIT_TENSORS)
        return FAIL(reader->error, DUCT_ERROR_LIMIT,
                    "%s: the zip directory is over the limit of %d members or %d bytes", path,
                    LIMIT_TENSORS, LIMIT_ZIP_DIRECTORY_BYTES);
    return refuse_several(reader);
}

/* The zip64 field holds, in this order, only those numbers that did not fit. */
static void widen(struct zip_member *member, const char *extra, size_t length) {
    uint64_t *numbers[] = {&member->nbytes, &member->stored_bytes, &member->offset};
    while (length >= ZIP_EXTRA_HEAD_BYTES) {
        size_t field_bytes = smaller(ZIP_EXTRA_HEAD_BYTES + number_at(extra + 2, 2), length);
        size_t at = ZIP_EXTRA_HEAD_BYTES;
        for (size_t index = 0; number_at(extra, 2) == ZIP64_EXTRA_TAG && index < 3; index++)
            if (*numbers[index] == UINT32_MAX && at + 8 <= field_bytes) {
                *numbers[index] = number_at(extra + at, 8);
                at += 8;
            }
        extra += field_bytes, length -= field_bytes;
    }
}

static duct_status check_method(struct reader *reader, const char *entry,
                                struct zip_member *member) {
    const char *path = reader->archive.object->path;
    uint64_t method = number_at(entry + 10, 2);
    uint64_t flags = number_at(entry + 8, 2);
    if (flags & (ZIP_IS_ENCRYPTED | ZIP_IS_STRONGLY_ENCRYPTED))
        return FAIL(reader->error, DUCT_ERROR_FORMAT, "%s: '%s' is encrypted", path, member->name);
    if (flags & ZIP_IS_PATCH || number_at(entry + 6, 1) > ZIP_NEWEST_VERSION)
        return FAIL(reader->error, DUCT_ERROR_FORMAT,
                    "%s: '%s' is a patch, or needs a version of zip after 6.3", path, member->name);
    if (method != ZIP_STORED && method != ZIP_DEFLATED)
        return FAIL(reader->error, DUCT_ERROR_FORMAT,
                    "%s: '%s' has zip method %" PRIu64 ", but must be stored or deflated", path,
                    member->name, method);
    if (method == ZIP_STORED ? member->nbytes != member->stored_bytes
                             : member->nbytes / MOST_DEFLATE_RATIO > member->stored_bytes)
        return fail_damaged(reader, "has sizes that disagree", member->name, reader->error);
    if (method == ZIP_STORED)
        return DUCT_OK;
    duct_status status = isal_check("a deflated member", reader->error);
    member->is_deflated = true;
    return WITH_PREFIX(status, reader->error, "%s", path);
}

/* Leaves the offset of its local header in the member. */
static duct_status read_entry(struct reader *reader, const char *directory, size_t *at,
                              struct zip_member *member) {
    const char *entry = directory + *at;
    if (reader->directory_bytes - *at < ZIP_CENTRAL_BYTES ||
        number_at(entry, 4) != ZIP_CENTRAL_SIGNATURE)
        return fail_damaged(reader, "its directory has too few entries", NULL, reader->error);
    size_t name_bytes = number_at(entry + 28, 2), extra_bytes = number_at(entry + 30, 2);
    *at += ZIP_CENTRAL_BYTES + name_bytes + extra_bytes + number_at(entry + 32, 2);
    if (*at > reader->directory_bytes)
        return fail_damaged(reader, "an entry passes the end of its directory", NULL,
                            reader->error);
    *member = (struct zip_member){
        .name = arena_copy_text(&reader->catalog->arena, entry + ZIP_CENTRAL_BYTES, name_bytes),
        .offset = number_at(entry + 42, 4),
        .stored_bytes = number_at(entry + 20, 4),
        .nbytes = number_at(entry + 24, 4),
        .crc32 = (uint32_t)number_at(entry + 16, 4),
        .is_link = number_at(entry + 5, 1) == ZIP_MADE_ON_UNIX && S_ISLNK(number_at(entry + 40, 2)),
    };
    if (!member->name)
        return FAIL_MEMORY(reader->error, reader->archive.object->path);
    widen(member, entry + ZIP_CENTRAL_BYTES + name_bytes, extra_bytes);
    return check_method(reader, entry, member);
}

static duct_status read_directory(struct reader *reader) {
    struct store_object *object = reader->archive.object;
    struct zip *zip = reader->zip;
    zip->count = reader->count;
    zip->members = arena_allocate(&reader->catalog->arena, zip->count * sizeof *zip->members);
    if (!zip->members)
        return FAIL_MEMORY(reader->error, object->path);
    char *directory = NULL;
    duct_status status = store_read_text(object, reader->archive.offset + reader->directory_offset,
                                         reader->directory_bytes, &directory, reader->error);
    size_t at = 0;
    for (size_t index = 0; !status && index < zip->count; index++)
        status = read_entry(reader, directory, &at, &zip->members[index]);
    if (!status && reader->directory_bytes - at >= ZIP_CENTRAL_BYTES)
        status = fail_damaged(reader, "its directory has more entries than it states", NULL,
                              reader->error);
    zip->has_leftover = at < reader->directory_bytes;
    free(directory);
    return status;
}

/* Only the local header says where the data starts. No CRC covers a name, but it is stored twice.
 */
duct_status zip_locate(const struct zip *zip, const struct zip_member *member, const char *header,
                       uint64_t end, uint64_t *start, duct_error *error) {
    const struct reader *reader = &(struct reader){.archive = zip->archive};
    char own[ZIP_LOCAL_BYTES + MOST_COMPARED_NAME_BYTES];
    size_t name_bytes = strlen(member->name),
           compared = smaller(name_bytes, MOST_COMPARED_NAME_BYTES);
    if (header && end - member->offset < ZIP_LOCAL_BYTES + compared)
        return fail_damaged(reader, "does not fit", member->name, error);
    duct_status status =
        header ? DUCT_OK : read_at(reader, member->offset, own, ZIP_LOCAL_BYTES + compared, error);
    if (status)
        return status;
    header = header ? header : own;
    if (number_at(header, 4) != ZIP_LOCAL_SIGNATURE)
        return fail_damaged(reader, "has no header", member->name, error);
    if (number_at(header + 26, 2) != name_bytes ||
        memcmp(header + ZIP_LOCAL_BYTES, member->name, compared) != 0)
        return fail_damaged(reader, "has another name in its header", member->name, error);
    *start = member->offset + ZIP_LOCAL_BYTES + name_bytes + number_at(header + 28, 2);
    return *start > end || member->stored_bytes > end - *start
               ? fail_damaged(reader, "does not fit", member->name, error)
               : DUCT_OK;
}

static duct_status locate(void *context, size_t index, duct_error *error) {
    const struct zip *zip = context;
    struct zip_member *member = &zip->members[index];
    uint64_t start = 0;
    duct_status status = zip_locate(zip, member, NULL, zip->directory_offset, &start, error);
    member->offset = zip->archive.offset + start;
    return status;
}

static bool prepare_check(struct arena *arena, struct zip_member *member) {
    struct chunk contents = member->contents;
    member->check = arena_allocate(arena, sizeof *member->check);
    if (!member->check)
        return false;
    *member->check = (struct crc_check){.path = contents.object->path,
                                        .name = member->name,
                                        .start = contents.offset,
                                        .end = contents.offset + contents.length,
                                        .stated = member->crc32};
    if (member->deflated)
        member->deflated->check = member->check;
    member->checked_object = member->check->object =
        checked_view_create(arena, contents.object, member->check, !member->deflated);
    return member->checked_object;
}

static bool enter_in_catalog(const struct reader *reader, struct zip_member *member) {
    struct catalog *catalog = reader->catalog;
    member->contents = (struct chunk){reader->archive.object, member->offset, member->nbytes};
    if (member->is_deflated) {
        if (!(member->deflated = arena_allocate(&catalog->arena, sizeof *member->deflated)))
            return false;
        *member->deflated = (struct scratch){.caches = caches_or_default(catalog->caches),
                                             .object = reader->archive.object,
                                             .offset = member->offset,
                                             .stored_bytes = member->stored_bytes,
                                             .nbytes = member->nbytes,
                                             .is_deflated = true,
                                             .name = member->name};
        struct arrangement bytes = {DUCT_UINT8, 0, 1, &member->nbytes, &(int64_t){1}};
        member->contents.offset = 0;
        member->contents.object = view_of_scratch(&catalog->arena, member->deflated, 0, &bytes);
        if (!member->contents.object || !catalog_add_object(catalog, member->contents.object))
            return false;
    }
    /* torch writes a CRC of 0 when told to compute none. */
    return (!member->crc32 || prepare_check(&catalog->arena, member)) &&
           catalog_add_extent(catalog, &(struct catalog_extent){member->contents, member->check});
}

static int compare_offsets(const void *left, const void *right) {
    return compare_numbers(((const struct zip_member *)left)->offset,
                           ((const struct zip_member *)right)->offset);
}

static int compare_names(const void *left, const void *right) {
    return strcmp(((const struct zip_member *)left)->name,
                  ((const struct zip_member *)right)->name);
}

static duct_status arrange(const struct reader *reader) {
    struct zip_member *members = reader->zip->members;
    qsort(members, reader->count, sizeof *members, compare_offsets);
    for (size_t index = 0; index < reader->count; index++) {
        if (index &&
            members[index].offset - members[index - 1].offset < members[index - 1].stored_bytes)
            return fail_damaged(reader, "overlaps another", members[index].name, reader->error);
        if (!enter_in_catalog(reader, &members[index]))
            return FAIL_MEMORY(reader->error, reader->archive.object->path);
    }
    qsort(members, reader->count, sizeof *members, compare_names);
    for (size_t index = 1; index < reader->count; index++)
        if (!compare_names(&members[index - 1], &members[index]))
            return fail_damaged(reader, "appears twice", members[index].name, reader->error);
    return DUCT_OK;
}

bool zip_starts_with(const char *bytes, size_t length) {
    return length >= 4 &&
           (number_at(bytes, 4) == ZIP_LOCAL_SIGNATURE || number_at(bytes, 4) == ZIP_END_SIGNATURE);
}

unsigned zip_reading_threads(const struct store_object *file, size_t members) {
    return (unsigned)(members / (file->kind == STORE_REMOTE ? 1 : MEMBERS_PER_THREAD) + 1);
}

duct_status zip_list(struct chunk archive, struct catalog *catalog, struct zip *zip,
                     duct_error *error) {
    struct reader reader = {.archive = archive, .catalog = catalog, .zip = zip, .error = error};
    duct_status status = find_directory(&reader);
    *zip = (struct zip){.archive = archive, .directory_offset = reader.directory_offset};
    return status ? status : read_directory(&reader);
}

duct_status zip_prepare(struct zip *zip, struct catalog *catalog, duct_error *error) {
    struct reader reader = {.archive = zip->archive,
                            .catalog = catalog,
                            .zip = zip,
                            .count = zip->count,
                            .error = error};
    duct_status status = thread_for_each(
        zip->count, zip_reading_threads(zip->archive.object, zip->count), locate, zip, error);
    return status ? status : arrange(&reader);
}

duct_status zip_open(struct chunk archive, struct catalog *catalog, struct zip *zip,
                     duct_error *error) {
    duct_status status = zip_list(archive, catalog, zip, error);
    return status ? status : zip_prepare(zip, catalog, error);
}

duct_status zip_read_text(const struct zip_member *member, char **text, duct_error *error) {
    struct chunk contents = member->contents;
    duct_status status =
        store_read_text(contents.object, contents.offset, contents.length, text, error);
    if (!status && member->check && !member->deflated)
        crc_check_add(member->check, contents.offset, *text, contents.length);
    return status;
}

/* Tied tensors share one object, which is how a save recognises them. */
bool zip_cover_tensor(const struct zip_member *member, struct catalog *catalog,
                      struct catalog_tensor *tensor) {
    if (!member->check)
        return true;
    tensor->check = member->check;
    tensor->checked_object =
        tensor->chunk.object == member->contents.object
            ? member->checked_object
            : checked_view_create(&catalog->arena, tensor->chunk.object, member->check, false);
    return tensor->checked_object;
}

const struct zip_member *zip_find(const struct zip *zip, const char *name) {
    return bsearch(&(struct zip_member){.name = name}, zip->members, zip->count,
                   sizeof *zip->members, compare_names);
}
