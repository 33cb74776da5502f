#include "format/dcp/metadata.h"

#include "base/arithmetic.h"
#include "base/array.h"
#include "base/error.h"
#include "base/limits.h"
#include "base/utf8.h"
#include "catalog/part.h"
#include "store/path.h"
#include "transform/arrangement.h"

#include <inttypes.h>
#include <limits.h>
#include <stdio.h>

/* An item of `storage_data`: where the shard that starts at `start` is stored. */
struct location {
    struct pickle_value name, info;
    const uint64_t *start;
    uint32_t rank;
};

struct reader {
    const char *path;
    struct catalog *catalog;
    struct dcp_metadata *metadata;
    struct arena values;
    struct location *locations; /* sorted */
    size_t location_count;
    /* A pickle can share one value among many places, so the work needs a bound of its own. */
    uint64_t spent_bytes, most_bytes;
    duct_error *error;
};

int dcp_compare_indices(const uint64_t *first, const uint64_t *second, uint32_t rank) {
    for (uint32_t axis = 0; axis < rank; axis++)
        if (first[axis] != second[axis])
            return compare_numbers(first[axis], second[axis]);
    return 0;
}

struct indices_text dcp_indices_text(const uint64_t *indices, uint32_t rank) {
    struct indices_text list = {"["};
    size_t used = 1;
    uint32_t axis = 0;
    for (; axis < rank && used + sizeof ", 18446744073709551615, ...]" <= sizeof list.text; axis++)
        used += (size_t)snprintf(list.text + used, sizeof list.text - used, "%s%" PRIu64,
                                 axis ? ", " : "", indices[axis]);
    snprintf(list.text + used, sizeof list.text - used, "%s]", axis < rank ? ", ..." : "");
    return list;
}

static duct_status fail_damaged(const struct reader *reader, const char *problem) {
    return FAIL(reader->error, DUCT_ERROR_FORMAT, "%s", problem);
}

/* For bytes that are copied or compared. */
static duct_status spend(struct reader *reader, uint64_t nbytes) {
    if ((reader->spent_bytes += nbytes) <= reader->most_bytes)
        return DUCT_OK;
    return FAIL(reader->error, DUCT_ERROR_LIMIT,
                "its names and shards unfold to more than the limit of %" PRIu64 " bytes",
                reader->most_bytes);
}

/* An attribute of a dataclass, or None. */
static struct pickle_value field(struct pickle_value value, const char *name) {
    enum { MOST_FIELDS = 64 }; /* or one long dictionary could be searched for every shard */
    struct pickle_value none = {0},
                        state = value.kind == PICKLE_OBJECT ? value.object->state : none;
    return state.kind == PICKLE_DICT && state.list->count <= 2 * MOST_FIELDS
               ? pickle_lookup(state, name)
               : none;
}

/* Of a dict or an OrderedDict. Otherwise NULL. */
static const struct pickle_list *pairs_of(struct pickle_value value) {
    if (value.kind == PICKLE_OBJECT && pickle_global_in(value.object->callable, "collections").kind)
        return &value.object->pairs;
    return value.kind == PICKLE_DICT ? value.list : NULL;
}

static bool is_count(struct pickle_value value) {
    return value.kind == PICKLE_INTEGER && value.integer >= 0;
}

static bool is_text(struct pickle_value value, size_t most_bytes) {
    return value.kind == PICKLE_TEXT && value.length <= most_bytes &&
           !memchr(value.text, 0, value.length) &&
           utf8_valid_length(value.text, value.length) == value.length;
}

static duct_status read_size(struct reader *reader, struct pickle_value value, struct arena *arena,
                             const uint64_t **result, uint32_t *rank) {
    static const char problem[] = "a size or an offset is not a list of whole numbers";
    value = pickle_plain_tuple(value);
    if (value.kind != PICKLE_SEQUENCE)
        return fail_damaged(reader, problem);
    *rank = value.list->count;
    if (*rank > LIMIT_RANK)
        return FAIL(reader->error, DUCT_ERROR_LIMIT, "%" PRIu32 " axes are over the limit of %d",
                    *rank, LIMIT_RANK);
    duct_status status = spend(reader, sizeof(struct dcp_record) + *rank * sizeof(uint64_t));
    if (status)
        return status;
    uint64_t *numbers = arena_allocate(arena, *rank * sizeof *numbers);
    if (!numbers)
        return fail_memory(reader->error);
    for (uint32_t axis = 0; axis < *rank; axis++) {
        if (!is_count(value.list->values[axis]))
            return fail_damaged(reader, problem);
        numbers[axis] = (uint64_t)value.list->values[axis].integer;
    }
    *result = numbers;
    return DUCT_OK;
}

static int compare_locations(const void *left, const void *right) {
    const struct location *first = left, *second = right;
    int order = compare_numbers(first->name.length, second->name.length);
    if (!order && first->name.text != second->name.text)
        order = memcmp(first->name.text, second->name.text, first->name.length);
    order = order ? order : compare_numbers(first->rank, second->rank);
    return order ? order : dcp_compare_indices(first->start, second->start, first->rank);
}

static duct_status read_locations(struct reader *reader, const struct pickle_list *pairs) {
    reader->locations = arena_allocate(&reader->values, pairs->count / 2 * sizeof(struct location));
    if (!reader->locations)
        return fail_memory(reader->error);
    for (size_t index = 0; index < pairs->count; index += 2) {
        struct pickle_value key = pairs->values[index], start = field(key, "offset");
        struct location *location = &reader->locations[reader->location_count++];
        *location = (struct location){.name = field(key, "fqn"), .info = pairs->values[index + 1]};
        if (location->name.kind != PICKLE_TEXT || location->name.length > LIMIT_NAME_BYTES)
            return fail_damaged(reader, "a key of its storage_data has no name");
        duct_status status = start.kind ? read_size(reader, start, &reader->values,
                                                    &location->start, &location->rank)
                                        : DUCT_OK;
        if (status || (status = spend(reader, location->name.length)))
            return status;
    }
    qsort(reader->locations, reader->location_count, sizeof(struct location), compare_locations);
    return DUCT_OK;
}

static duct_status copy_text(struct reader *reader, struct pickle_value text, struct arena *arena,
                             const char **copy) {
    duct_status status = spend(reader, text.length);
    if (status)
        return status;
    *copy = arena_copy_text(arena, text.text, text.length);
    return *copy ? DUCT_OK : fail_memory(reader->error);
}

static duct_status read_storage_info(struct reader *reader, struct pickle_value info,
                                     struct dcp_record *record) {
    struct pickle_value file = field(info, "relative_path"), offset = field(info, "offset"),
                        length = field(info, "length"),
                        transform = pickle_item(field(info, "transform_descriptors"), 0);
    if (!is_text(file, PATH_MAX) || !file.length || !is_count(offset) || !is_count(length))
        return fail_damaged(reader, "its place is not a file's name, an offset and a length, so "
                                    "FileSystemWriter did not write it");
    duct_status status = copy_text(reader, file, &reader->metadata->file_names, &record->file);
    if (status)
        return status;
    if (store_name_leaves_folder(record->file))
        return FAIL(reader->error, DUCT_ERROR_FORMAT, "its file '%s' lies outside the folder",
                    record->file);
    if (transform.kind) {
        bool is_named = is_text(transform, NAME_MAX);
        return FAIL(reader->error, DUCT_ERROR_UNSUPPORTED,
                    "its data in %s went through the transform '%.*s', such as a compression; load "
                    "it with torch.distributed.checkpoint",
                    record->file, is_named ? (int)transform.length : 0,
                    is_named ? transform.text : "");
    }
    record->archive = (struct chunk){NULL, (uint64_t)offset.integer, (uint64_t)length.integer};
    return DUCT_OK;
}

/* For the last entry. */
static duct_status add_record(struct reader *reader, struct pickle_value name,
                              struct dcp_record record) {
    struct dcp_metadata *metadata = reader->metadata;
    struct location wanted = {.name = name, .start = record.start, .rank = record.rank};
    const struct location *found = bsearch(&wanted, reader->locations, reader->location_count,
                                           sizeof wanted, compare_locations);
    if (!found)
        return FAIL(reader->error, DUCT_ERROR_FORMAT, "no file is given for its shard at %s",
                    dcp_indices_text(record.start, record.rank).text);
    record.entry = metadata->entry_count - 1;
    record.position = metadata->record_count;
    duct_status status = read_storage_info(reader, found->info, &record);
    if (status || (status = spend(reader, name.length)))
        return status;
    if (!array_reserve(&metadata->records, &metadata->record_capacity, metadata->record_count + 1,
                       sizeof record))
        return fail_memory(reader->error);
    metadata->records[metadata->record_count++] = record;
    return DUCT_OK;
}

static duct_status read_shard(struct reader *reader, struct pickle_value name,
                              const struct dcp_entry *entry, struct pickle_value chunk) {
    struct arena *arena = &reader->catalog->arena;
    struct dcp_record record = {0};
    uint32_t rank = 0;
    duct_status status = read_size(reader, field(chunk, "sizes"), arena, &record.shape, &rank);
    if (!status)
        status = read_size(reader, field(chunk, "offsets"), arena, &record.start, &record.rank);
    if (status)
        return status;
    /* torch puts an empty shard anywhere, and gives it any number of axes. */
    for (uint32_t axis = 0; axis < rank; axis++)
        if (!record.shape[axis])
            return DUCT_OK;
    bool fits = rank == entry->rank && record.rank == rank;
    for (uint32_t axis = 0; fits && axis < rank; axis++)
        fits = record.start[axis] + record.shape[axis] <= entry->shape[axis];
    if (!fits)
        return FAIL(reader->error, DUCT_ERROR_FORMAT,
                    "its shard of shape %s at %s does not fit its shape %s",
                    dcp_indices_text(record.shape, rank).text,
                    dcp_indices_text(record.start, record.rank).text,
                    dcp_indices_text(entry->shape, entry->rank).text);
    return add_record(reader, name, record);
}

/* TensorProperties pickles its fields as a tuple. */
static void read_properties(struct pickle_value properties, struct dcp_entry *entry) {
    enum { DTYPE, LAYOUT };
    struct pickle_value state =
        properties.kind == PICKLE_OBJECT ? properties.object->state : properties;
    struct pickle_value layout = pickle_plain_tuple(pickle_item(state, LAYOUT));
    entry->type = torch_type_of_dtype(pickle_item(state, DTYPE));
    if (!entry->type.dtype)
        entry->problem = "its dtype is unknown to this version";
    else if (*entry->type.stored == 'q' ||
             (layout.kind == PICKLE_TEXT && !pickle_text_is(layout, "torch.strided")))
        entry->problem = "it is quantised or sparse; load it with torch.distributed.checkpoint";
}

static duct_status read_value(struct reader *reader, struct pickle_value name,
                              struct pickle_value value, struct dcp_entry *entry) {
    bool is_wanted = part_inner_name(reader->catalog->part, entry->name);
    if (value.kind == PICKLE_OBJECT &&
        pickle_text_is(pickle_global_in(value.object->callable, "torch"), "BytesStorageMetadata")) {
        entry->problem = "it is a pickled object; load it with torch.distributed.checkpoint";
        return is_wanted ? add_record(reader, name, (struct dcp_record){0}) : DUCT_OK;
    }
    struct pickle_value chunks = field(value, "chunks");
    if (chunks.kind != PICKLE_SEQUENCE)
        return fail_damaged(reader, "it is described as neither a tensor nor bytes");
    read_properties(field(value, "properties"), entry);
    duct_status status = read_size(reader, field(value, "size"), &reader->catalog->arena,
                                   &entry->shape, &entry->rank);
    struct arrangement whole = {entry->type.dtype, 0, entry->rank, entry->shape, NULL};
    if (!status && !arrangement_bytes(&whole, &entry->nbytes))
        return fail_damaged(reader, "the size of its shape overflows 64 bits");
    for (size_t index = 0; !status && is_wanted && index < chunks.list->count; index++)
        status = read_shard(reader, name, entry, chunks.list->values[index]);
    return status;
}

static duct_status read_entry(struct reader *reader, struct pickle_value name,
                              struct pickle_value value) {
    struct dcp_metadata *metadata = reader->metadata;
    if (!is_text(name, LIMIT_NAME_BYTES))
        return fail_damaged(reader, "a name is not UTF-8 text, or is too long");
    if (!array_reserve(&metadata->entries, &metadata->entry_capacity, metadata->entry_count + 1,
                       sizeof *metadata->entries))
        return fail_memory(reader->error);
    struct dcp_entry *entry = &metadata->entries[metadata->entry_count++];
    *entry = (struct dcp_entry){.file = reader->path};
    duct_status status = copy_text(reader, name, &reader->catalog->arena, &entry->name);
    if (status)
        return status;
    status = read_value(reader, name, value, entry);
    return WITH_PREFIX(status, reader->error, "'%.400s'", entry->name);
}

static duct_status read_pickle(struct reader *reader, const char *text, size_t length) {
    struct pickle pickle;
    duct_status status = pickle_read_within(text, length, reader->most_bytes, &reader->values,
                                            &pickle, reader->error);
    if (status)
        return status;
    const struct pickle_list *entries = pairs_of(field(pickle.root, "state_dict_metadata")),
                             *locations = pairs_of(field(pickle.root, "storage_data"));
    if (!entries || !locations)
        return fail_damaged(reader, "this is not the metadata of a distributed checkpoint: it "
                                    "lacks state_dict_metadata or storage_data");
    status = read_locations(reader, locations);
    for (size_t index = 0; !status && index < entries->count; index += 2)
        status = read_entry(reader, entries->values[index], entries->values[index + 1]);
    return status;
}

duct_status dcp_metadata_read(struct store_object *file, struct catalog *catalog,
                              struct dcp_metadata *metadata, duct_error *error) {
    if (file->size > LIMIT_PICKLE_BYTES)
        return FAIL(error, DUCT_ERROR_LIMIT, "%s: the pickle is over the limit of %d bytes",
                    file->path, LIMIT_PICKLE_BYTES);
    char *text;
    duct_status status = store_read_text(file, 0, file->size, &text, error);
    if (status)
        return status;
    struct reader reader = {.path = file->path,
                            .catalog = catalog,
                            .metadata = metadata,
                            .most_bytes =
                                LIMIT_PICKLE_MEMORY + LIMIT_DCP_MEMORY_PER_BYTE * file->size,
                            .error = error};
    status = read_pickle(&reader, text, file->size);
    arena_free(&reader.values);
    free(text);
    return WITH_PREFIX(status, error, "%s", file->path);
}

void dcp_metadata_free(struct dcp_metadata *metadata) {
    free(metadata->entries);
    free(metadata->records);
    arena_free(&metadata->file_names);
}
