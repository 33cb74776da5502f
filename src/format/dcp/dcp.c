#include "format/dcp/dcp.h"

#include "base/arithmetic.h"
#include "base/error.h"
#include "base/limits.h"
#include "catalog/part.h"
#include "format/dcp/coverage.h"
#include "format/dcp/data_files.h"
#include "format/dcp/joined_view.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

struct assembly {
    const char *path;
    struct catalog *catalog;
    struct dcp_metadata metadata;
    struct sharding *unlisted; /* the archives of omitted entries, and replicas */
    uint64_t steps_left;
    duct_error *error;
};

static int compare_entries(const void *left, const void *right) {
    const struct dcp_entry *first = *(struct dcp_entry *const *)left,
                           *second = *(struct dcp_entry *const *)right;
    int order = strcmp(first->name, second->name);
    return order ? order : compare_numbers((uintptr_t)first, (uintptr_t)second);
}

static bool is_same_tensor(const struct dcp_entry *one, const struct dcp_entry *other) {
    return !other->problem && strcmp(one->type.stored, other->type.stored) == 0 &&
           one->rank == other->rank && !dcp_compare_indices(one->shape, other->shape, one->rank);
}

/* Where each rank has its own metadata, the first entry of a name gets the records of all. */
static bool merge_entries(struct dcp_metadata *metadata) {
    struct dcp_entry **by_name = calloc(metadata->entry_count + 1, sizeof(struct dcp_entry *));
    if (!by_name)
        return false;
    for (size_t index = 0; index < metadata->entry_count; index++)
        by_name[index] = &metadata->entries[index];
    qsort(by_name, metadata->entry_count, sizeof(struct dcp_entry *), compare_entries);
    struct dcp_entry *original = NULL;
    for (size_t index = 0; index < metadata->entry_count; index++) {
        struct dcp_entry *entry = by_name[index];
        if (!original || strcmp(original->name, entry->name) != 0)
            original = entry;
        else if (!original->problem && !is_same_tensor(original, entry))
            original->problem = "the ranks saved it with different shapes or dtypes";
        entry->original = (size_t)(original - metadata->entries);
    }
    for (size_t index = 0; index < metadata->record_count; index++)
        metadata->records[index].entry = metadata->entries[metadata->records[index].entry].original;
    free(by_name);
    return true;
}

static int compare_records(const void *left, const void *right) {
    const struct dcp_record *first = left, *second = right;
    int order = compare_numbers(first->entry, second->entry);
    order = order ? order : compare_numbers(first->rank, second->rank);
    order = order ? order : dcp_compare_indices(first->start, second->start, first->rank);
    return order ? order : compare_numbers(first->position, second->position);
}

/* With room for `capacity` shards. */
static struct sharding *add_sharding(struct catalog *catalog, struct sharding wanted,
                                     size_t capacity) {
    wanted.shards = arena_allocate(&catalog->arena, capacity * sizeof *wanted.shards);
    wanted.caches = catalog->caches;
    struct sharding *sharding =
        wanted.shards ? arena_copy(&catalog->arena, &wanted, sizeof wanted) : NULL;
    return sharding && catalog_add_sharding(catalog, sharding) ? sharding : NULL;
}

static struct tensor_shard *add_shard(struct sharding *sharding, const struct dcp_record *record) {
    struct tensor_shard *shard = &sharding->shards[sharding->count++];
    *shard = (struct tensor_shard){.sharding = sharding,
                                   .start = record->start,
                                   .shape = record->shape,
                                   .archive = record->archive,
                                   .file_number = record->file_number};
    sharding->most_rows = larger(sharding->most_rows, record->rank ? record->shape[0] : 1);
    return shard;
}

/* Whether it has the same elements as the record before it. */
static bool is_replica(const struct dcp_record *records, size_t index) {
    const struct dcp_record *record = &records[index];
    return index && record[-1].entry == record->entry && record[-1].rank == record->rank &&
           !dcp_compare_indices(record[-1].start, record->start, record->rank) &&
           !dcp_compare_indices(record[-1].shape, record->shape, record->rank);
}

static duct_status add_shards(struct assembly *assembly, const struct dcp_entry *entry,
                              const struct dcp_record *records, size_t count,
                              struct catalog_tensor *tensor) {
    struct arena *arena = &assembly->catalog->arena;
    struct sharding wanted = {.name = entry->name,
                              .stored_dtype = entry->type.stored,
                              .dtype = entry->type.dtype,
                              .rank = entry->rank,
                              .shape = entry->shape};
    struct sharding *sharding = add_sharding(assembly->catalog, wanted, count);
    if (!sharding)
        return fail_memory(assembly->error);
    struct tensor_shard *last = NULL;
    for (size_t index = 0; index < count; index++) {
        struct chunk archive = records[index].archive;
        if (!last || !is_replica(records, index)) {
            last = add_shard(sharding, &records[index]);
        } else if (archive.object != last->archive.object ||
                   archive.offset != last->archive.offset) {
            struct tensor_shard *replica = add_shard(assembly->unlisted, &records[index]);
            last->replica = replica;
            last = replica;
        }
    }
    duct_status status = coverage_check(sharding, &assembly->steps_left, assembly->error);
    if (status)
        return status;
    tensor->sharding = sharding;
    tensor->chunk.object = joined_view_create(arena, sharding, &tensor->info, false);
    tensor->checked_object = joined_view_create(arena, sharding, &tensor->info, true);
    return tensor->chunk.object && tensor->checked_object ? DUCT_OK : fail_memory(assembly->error);
}

/* A tensor outside the part gets no shards, since it is about to be dropped. */
static duct_status add_tensor(struct assembly *assembly, const struct dcp_entry *entry,
                              const struct dcp_record *records, size_t count) {
    struct catalog *catalog = assembly->catalog;
    struct catalog_tensor tensor = {
        .info = {.name = entry->name,
                 .dtype = entry->type.dtype,
                 .rank = entry->rank,
                 .shape = entry->shape,
                 .nbytes = entry->nbytes,
                 .stored_dtype = entry->type.stored,
                 .stored_rank = entry->rank,
                 .stored_shape = entry->shape,
                 .file = entry->file},
        .chunk = {catalog->objects[0], 0, entry->nbytes},
        .is_disguised = strcmp(entry->type.stored, duct_dtype_name(entry->type.dtype)) != 0};
    duct_status status = entry->nbytes && part_inner_name(catalog->part, entry->name)
                             ? add_shards(assembly, entry, records, count, &tensor)
                             : DUCT_OK;
    if (!status && !catalog_add(catalog, &tensor))
        status = fail_memory(assembly->error);
    return WITH_PREFIX(status, assembly->error, "%s: tensor '%.400s'", entry->file, entry->name);
}

static duct_status add_omitted(struct assembly *assembly, const struct dcp_entry *entry,
                               const struct dcp_record *records, size_t count) {
    for (size_t index = 0; index < count; index++)
        add_shard(assembly->unlisted, &records[index]);
    duct_node node = {.name = entry->name, .problem = entry->problem};
    return catalog_add_node(assembly->catalog, &node) ? DUCT_OK
                                                      : FAIL_MEMORY(assembly->error, entry->file);
}

static duct_status add_entries(struct assembly *assembly) {
    const struct dcp_metadata *metadata = &assembly->metadata;
    struct catalog *catalog = assembly->catalog;
    size_t unlisted = 0;
    for (size_t index = 0; index < metadata->record_count; index++)
        unlisted += metadata->entries[metadata->records[index].entry].problem ||
                    is_replica(metadata->records, index);
    assembly->unlisted = add_sharding(catalog, (struct sharding){0}, unlisted);
    assembly->steps_left = LIMIT_DCP_COVERAGE_STEPS + LIMIT_RANK * metadata->record_count;
    duct_status status =
        assembly->unlisted ? DUCT_OK : FAIL_MEMORY(assembly->error, assembly->path);
    for (size_t index = 0, stop = 0; !status && index < metadata->entry_count; index++) {
        const struct dcp_entry *entry = &metadata->entries[index];
        size_t first = stop;
        while (stop < metadata->record_count && metadata->records[stop].entry == index)
            stop++;
        const struct dcp_record *records = first < stop ? &metadata->records[first] : NULL;
        if (entry->original == index)
            status = entry->problem ? add_omitted(assembly, entry, records, stop - first)
                                    : add_tensor(assembly, entry, records, stop - first);
        if (!status && catalog->count + catalog->node_count > LIMIT_TENSORS)
            status = FAIL(assembly->error, DUCT_ERROR_LIMIT,
                          "%s: there are more tensors than the limit of %d", assembly->path,
                          LIMIT_TENSORS);
    }
    return status;
}

static duct_status assemble(struct assembly *assembly) {
    struct dcp_metadata *metadata = &assembly->metadata;
    if (!merge_entries(metadata))
        return FAIL_MEMORY(assembly->error, assembly->path);
    duct_status status =
        dcp_open_data_files(assembly->path, metadata, assembly->catalog, assembly->error);
    if (status)
        return status;
    if (metadata->record_count)
        qsort(metadata->records, metadata->record_count, sizeof *metadata->records,
              compare_records);
    status = add_entries(assembly);
    return status ? status
                  : format_index_distinct(assembly->catalog, assembly->path, assembly->error);
}

/* The catalog's objects are the metadata files. A save replaces those last, so if they are still in
 * place once the data files are open, no save has ended in between. */
static duct_status read_checkpoint(struct catalog *catalog, duct_error *error) {
    size_t count = catalog->object_count;
    struct assembly assembly = {
        .path = catalog->objects[0]->path, .catalog = catalog, .error = error};
    catalog->format = dcp_format.name;
    duct_status status = DUCT_OK;
    for (size_t index = 0; !status && index < count; index++)
        status = dcp_metadata_read(catalog->objects[index], catalog, &assembly.metadata, error);
    if (!status)
        status = assemble(&assembly);
    dcp_metadata_free(&assembly.metadata);
    for (size_t index = 0; status != DUCT_ERROR_CANCELLED && index < count; index++)
        if (format_is_replaced(catalog->objects[index]))
            return format_fail_replaced(assembly.path, error);
    return status;
}

/* Without collectives nothing says how many ranks there are, but their files have their numbers. */
static duct_status check_every_rank(const char *folder, const struct store_listing *entries,
                                    size_t metadata_count, duct_error *error) {
    size_t ranks = metadata_count;
    for (size_t index = 0; index < entries->count; index++) {
        const char *name = entries->names[index], *ending = strrchr(name, '.');
        if (strncmp(name, "__", 2) == 0 && ending && strcmp(ending, ".distcp") == 0)
            ranks = larger(ranks, smaller(strtoul(name + 2, NULL, 10), metadata_count) + 1);
    }
    for (size_t rank = 0; rank < ranks; rank++) {
        char name[sizeof "__18446744073709551615" DCP_METADATA];
        snprintf(name, sizeof name, "__%zu" DCP_METADATA, rank);
        if (!store_listing_has(entries, name))
            return FAIL(error, DUCT_ERROR_NO_FILE,
                        "%s: the distributed checkpoint is unfinished: it has no %s, which a save "
                        "writes last",
                        folder, name);
    }
    return DUCT_OK;
}

duct_status dcp_open_folder(const char *folder, const struct store_listing *entries,
                            const struct store_listing *names, struct catalog *catalog,
                            duct_error *error) {
    bool has_metadata = strcmp(strrchr(names->names[0], '.'), DCP_METADATA) == 0;
    if (!has_metadata)
        return FAIL(error, DUCT_ERROR_NO_FILE,
                    "%s: the distributed checkpoint is unfinished: it has no " DCP_METADATA
                    ", which a save writes last and a copy of * leaves out",
                    folder);
    duct_status status = strcmp(names->names[0], DCP_METADATA) == 0
                             ? DUCT_OK
                             : check_every_rank(folder, entries, names->count, error);
    for (size_t index = 0; !status && index < names->count; index++) {
        char *path = store_path_inside(folder, names->names[index]);
        status = path ? format_open_object(path, catalog, &(struct store_object *){0}, error)
                      : FAIL_MEMORY(error, folder);
        free(path);
    }
    if (!status)
        status = read_checkpoint(catalog, error);
    if (status)
        format_close(catalog);
    return status;
}

/* The pickle starts with the module of its class. */
static bool recognises_metadata(const struct file_head *head) {
    enum { WITHIN_BYTES = 64 };
    static const char module[] = "torch.distributed.checkpoint.metadata";
    return head->length && head->bytes[0] == '\x80' &&
           memmem(head->bytes, smaller(head->length, WITHIN_BYTES), module, strlen(module));
}

static duct_status read_metadata_file(struct store_object *object, struct catalog *catalog,
                                      duct_error *error) {
    (void)object;
    return read_checkpoint(catalog, error);
}

const struct format dcp_format = {"dcp", recognises_metadata, read_metadata_file};
