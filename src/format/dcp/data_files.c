#include "format/dcp/data_files.h"

#include "base/array.h"
#include "base/error.h"
#include "base/thread.h"
#include "store/store.h"

#include <inttypes.h>

enum { OPENING_THREADS = 16 };

struct opening {
    const char *metadata_path;
    const struct dcp_metadata *metadata;
    struct remote *remote;
    size_t *first_records; /* of each file, and then the number of records */
    struct store_object **files;
};

static int compare_files(const void *left, const void *right) {
    return strcmp(((const struct dcp_record *)left)->file,
                  ((const struct dcp_record *)right)->file);
}

static duct_status open_file(void *context, size_t number, duct_error *error) {
    const struct opening *opening = context;
    const struct dcp_metadata *metadata = opening->metadata;
    struct dcp_record *record = &metadata->records[opening->first_records[number]],
                      *end = &metadata->records[opening->first_records[number + 1]];
    char *path = store_path_beside(opening->metadata_path, record->file);
    duct_status status = path ? store_open(opening->remote, path, &opening->files[number], error)
                              : FAIL_MEMORY(error, opening->metadata_path);
    free(path);
    if (status == DUCT_ERROR_NO_FILE)
        error_prefix(error, "%s: a data file is missing", opening->metadata_path);
    for (; !status && record < end; record++) {
        struct store_object *file = record->archive.object = opening->files[number];
        uint64_t needed = record->archive.offset + record->archive.length;
        record->file_number = number;
        if (needed > file->size)
            status = FAIL(error, DUCT_ERROR_FORMAT,
                          "%s: the file is truncated: it has %" PRIu64
                          " bytes, but '%.400s' ends at byte %" PRIu64,
                          file->path, file->size, metadata->entries[record->entry].name, needed);
    }
    return status;
}

duct_status dcp_open_data_files(const char *metadata_path, struct dcp_metadata *metadata,
                                struct catalog *catalog, duct_error *error) {
    struct dcp_record *records = metadata->records;
    if (!metadata->record_count)
        return DUCT_OK;
    qsort(records, metadata->record_count, sizeof *records, compare_files);
    size_t count = 0, *first_records = calloc(metadata->record_count + 1, sizeof *first_records);
    for (size_t index = 0; first_records && index < metadata->record_count; index++)
        if (!index || compare_files(&records[index - 1], &records[index]))
            first_records[count++] = index;
    struct store_object **files = calloc(count + 1, sizeof(struct store_object *));
    duct_status status = DUCT_OK;
    if (first_records && files &&
        array_reserve(&catalog->objects, &catalog->object_capacity, catalog->object_count + count,
                      sizeof(struct store_object *))) {
        first_records[count] = metadata->record_count;
        struct opening opening = {metadata_path, metadata, catalog->remote, first_records, files};
        status = thread_for_each(count, OPENING_THREADS, open_file, &opening, error);
        for (size_t index = 0; index < count; index++)
            if (files[index])
                catalog->objects[catalog->object_count++] = files[index];
    } else {
        status = FAIL_MEMORY(error, metadata_path);
    }
    free(files);
    free(first_records);
    return status;
}
