#include "format/dcp/archives.h"

#include "base/arithmetic.h"
#include "base/error.h"
#include "base/thread.h"
#include "format/dcp/metadata.h"
#include "format/torch/torch.h"

#include <stdlib.h>
#include <string.h>

/* All of an archive but the values of its one tensor lies within this much of its two ends. */
enum { END_BYTES = 2048 };
/* These threads mostly wait for the disk or the server. */
enum { LOCAL_THREADS = 8, REMOTE_THREADS = 32, LOCAL_ARCHIVES_PER_THREAD = 16 };

/* The file, with the ends of one archive in memory, so that its headers take two reads and not a
 * dozen. Views of the archive keep reading through it after the ends are gone. */
struct buffered_file {
    struct store_object object, *file;
    struct buffered_range {
        uint64_t offset, length;
        const unsigned char *bytes;
    } ends[2];
};

static duct_status read_part(struct store_object *object, uint64_t offset, unsigned char *to,
                             size_t length, duct_error *error) {
    const struct buffered_file *buffered = (const struct buffered_file *)object;
    for (const struct buffered_range *end = buffered->ends; end < buffered->ends + 2; end++)
        if (end->bytes && offset >= end->offset && offset + length <= end->offset + end->length) {
            memcpy(to, end->bytes + (offset - end->offset), length);
            return DUCT_OK;
        }
    return store_read(buffered->file, offset, to, length, error);
}

static duct_status read_buffered(struct store_object *object, uint64_t offset, struct iovec *parts,
                                 size_t count, duct_error *error) {
    return store_each_part(read_part, object, offset, parts, count, error);
}

static duct_status check_file(struct store_object *object, duct_error *error) {
    return store_check_unchanged(((struct buffered_file *)object)->file, error);
}

static const struct store_reader buffered_reader = {.read = read_buffered,
                                                    .check_unchanged = check_file};

/* `bytes` has room for both ends. */
static duct_status read_ends(struct buffered_file *buffered, struct chunk archive,
                             unsigned char *bytes, duct_error *error) {
    uint64_t head = archive.length <= 2 * (uint64_t)END_BYTES ? archive.length : END_BYTES;
    buffered->ends[0] = (struct buffered_range){archive.offset, head, bytes};
    duct_status status = store_read(archive.object, archive.offset, bytes, head, error);
    if (status || head == archive.length)
        return status;
    uint64_t tail = archive.offset + archive.length - END_BYTES;
    buffered->ends[1] = (struct buffered_range){tail, END_BYTES, bytes + END_BYTES};
    return store_read(archive.object, tail, bytes + END_BYTES, END_BYTES, error);
}

/* A planner may store any bytes for an entry that is not a tensor. */
static duct_status list_extents(struct chunk archive, const char *head, struct catalog *catalog,
                                duct_error *error) {
    if (zip_starts_with(head, archive.length))
        return zip_open(archive, catalog, &(struct zip){0}, error);
    return catalog_add_extent(catalog, &(struct catalog_extent){.chunk = archive})
               ? DUCT_OK
               : FAIL_MEMORY(error, archive.object->path);
}

/* Plain ranges must name the file itself, or they would not take the engine's routes. */
static void bypass_buffer(struct catalog *catalog, const struct buffered_file *buffered) {
    for (size_t index = 0; index < catalog->count; index++)
        if (catalog->tensors[index].chunk.object == &buffered->object)
            catalog->tensors[index].chunk.object = buffered->file;
    for (size_t index = 0; index < catalog->extent_count; index++)
        if (catalog->extents[index].chunk.object == &buffered->object)
            catalog->extents[index].chunk.object = buffered->file;
}

static duct_status read_headers(struct chunk archive, bool is_tensor, struct catalog *catalog,
                                duct_error *error) {
    struct buffered_file *buffered = arena_allocate(&catalog->arena, sizeof *buffered);
    if (!buffered)
        return FAIL_MEMORY(error, archive.object->path);
    *buffered = (struct buffered_file){
        .object = store_view_of(archive.object, &buffered_reader, archive.object->size),
        .file = archive.object};
    unsigned char bytes[2 * END_BYTES];
    duct_status status = read_ends(buffered, archive, bytes, error);
    archive.object = &buffered->object;
    if (!status)
        status = is_tensor ? torch_read(archive, "", catalog, error)
                           : list_extents(archive, (const char *)bytes, catalog, error);
    memset(buffered->ends, 0, sizeof buffered->ends);
    bypass_buffer(catalog, buffered);
    return status;
}

static duct_status find_tensor(const struct tensor_shard *shard, struct shard_contents *contents,
                               duct_error *error) {
    const struct sharding *sharding = shard->sharding;
    const char *path = shard->archive.object->path;
    contents->tensor = catalog_find(&contents->catalog, "");
    if (!contents->tensor)
        return FAIL(error, DUCT_ERROR_UNSUPPORTED,
                    "%s: it is not a plain tensor; load it with torch.distributed.checkpoint",
                    path);
    const duct_tensor *info = &contents->tensor->info;
    if (strcmp(info->stored_dtype, sharding->stored_dtype) == 0 && info->rank == sharding->rank &&
        !dcp_compare_indices(info->shape, shard->shape, info->rank))
        return DUCT_OK;
    return FAIL(error, DUCT_ERROR_FORMAT, "%s: it is %s %s, but the metadata describes %s %s", path,
                info->stored_dtype, dcp_indices_text(info->shape, info->rank).text,
                sharding->stored_dtype, dcp_indices_text(shard->shape, sharding->rank).text);
}

/* Close the catalog also after a failure. */
static duct_status read_contents(const struct tensor_shard *shard, struct chunk archive,
                                 struct shard_contents *contents, duct_error *error) {
    const struct sharding *sharding = shard->sharding;
    *contents = (struct shard_contents){.catalog.caches = sharding->caches};
    duct_status status = read_headers(archive, sharding->name, &contents->catalog, error);
    if (!status && sharding->name)
        status = find_tensor(shard, contents, error);
    /* A file that is being overwritten looks damaged. */
    duct_status changed = status ? store_check_unchanged(archive.object, error) : DUCT_OK;
    return changed ? changed : status;
}

/* Ranks that save without collectives each write their own copy, and the copies may differ. */
static duct_status compare_replicas(const struct tensor_shard *shard, const struct crc_check *check,
                                    duct_error *error) {
    duct_status status = DUCT_OK;
    for (const struct tensor_shard *each = shard->replica; !status && each; each = each->replica) {
        struct shard_contents other;
        status = read_contents(shard, each->archive, &other, error);
        if (!status && other.tensor->check && other.tensor->check->stated != check->stated)
            status = FAIL(error, DUCT_ERROR_FORMAT,
                          "%s and %s hold different values for it; load it with "
                          "torch.distributed.checkpoint, on the ranks that saved it",
                          shard->archive.object->path, each->archive.object->path);
        format_close(&other.catalog);
    }
    return status;
}

duct_status dcp_open_archive(struct tensor_shard *shard, duct_error *error) {
    if (shard->contents)
        return DUCT_OK;
    struct shard_contents *contents = malloc(sizeof *contents), *none = NULL;
    if (!contents)
        return FAIL_MEMORY(error, shard->archive.object->path);
    duct_status status = read_contents(shard, shard->archive, contents, error);
    if (!status && contents->tensor && contents->tensor->check)
        status = compare_replicas(shard, contents->tensor->check, error);
    if (status || !atomic_compare_exchange_strong(&shard->contents, &none, contents)) {
        format_close(&contents->catalog);
        free(contents);
    }
    const struct sharding *sharding = shard->sharding;
    if (status && sharding->name)
        error_prefix(error, "tensor '%.400s', shard at %s", sharding->name,
                     dcp_indices_text(shard->start, sharding->rank).text);
    return status;
}

static duct_status open_numbered(void *reads, size_t index, duct_error *error) {
    return dcp_open_archive(((const struct shard_read *)reads)[index].shard, error);
}

duct_status dcp_open_archives(const struct shard_read *reads, size_t count, duct_error *error) {
    size_t local = 0, remote = 0;
    for (const struct shard_read *read = reads; count && read < reads + count; read++)
        if (!read->shard->contents)
            ++*(read->shard->archive.object->is_from_server ? &remote : &local);
    uint64_t threads = remote ? smaller(remote, REMOTE_THREADS)
                              : smaller(local / LOCAL_ARCHIVES_PER_THREAD + 1, LOCAL_THREADS);
    return local || remote
               ? thread_for_each(count, (unsigned)threads, open_numbered, (void *)reads, error)
               : DUCT_OK;
}
