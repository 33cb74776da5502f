#include "format/table/table.h"

#include "base/arithmetic.h"
#include "base/array.h"
#include "base/clock.h"
#include "base/error.h"
#include "base/utf8.h"
#include "format/format.h"
#include "format/zarr/node.h"
#include "store/remote.h"
#include "store/url.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* Opening another file than the table's own takes a descriptor or a request. */
#define LEAST_PLAIN_BYTES (4 * MIB)

static void close_table(struct store_folder *folder) {
    struct table *table = (struct table *)folder;
    for (size_t index = 0; index < table->array_count; index++)
        chunk_list_free(table->arrays[index]->chunks.list);
    for (size_t index = 0; index < table->file_count; index++)
        table_file_close(table->files[index]);
    store_close_folder(table->local);
    free(table->files);
    free(table->arrays);
}

static const struct store_namespace table_namespace = {.close_folder = close_table};

static void *allocate(struct table *table, size_t nbytes) {
    void *memory = arena_allocate(&table->catalog->arena, nbytes);
    return memory ? memset(memory, 0, nbytes) : NULL;
}

static const char *keep(struct table *table, const char *text) {
    return text ? arena_copy_text(&table->catalog->arena, text, strlen(text)) : NULL;
}

/* Copies the text into the arena, and frees it. */
static const char *keep_made(struct table *table, char *text) {
    const char *copy = keep(table, text);
    free(text);
    return copy;
}

/* ---- Files ---- */

static struct table_file *add_file(struct table *table, struct table_file file) {
    struct table_file *kept =
        file.path && file.given &&
                array_reserve(&table->files, &table->file_capacity, table->file_count + 1,
                              sizeof(struct table_file *))
            ? arena_copy(&table->catalog->arena, &file, sizeof file)
            : NULL;
    if (kept) {
        kept->local = table->local;
        table->files[table->file_count++] = kept;
        table->folder.is_remote |= store_is_url(file.path);
    }
    return kept;
}

static duct_status make_absolute(struct table *table, const char *path, const char **absolute,
                                 duct_error *error) {
    bool is_relative = *path != '/' && !store_is_url(path);
    char *folder = is_relative ? getcwd(NULL, 0) : NULL;
    if (is_relative && !folder)
        return fail_errno(error, errno, path, "cannot find the working directory");
    *absolute = keep_made(table, store_path_inside(folder ? folder : "", path));
    free(folder);
    return *absolute ? DUCT_OK : FAIL_MEMORY(error, path);
}

duct_status table_begin(const char *path, struct catalog *catalog, duct_error *error) {
    struct table *table = arena_allocate(&catalog->arena, sizeof *table);
    if (!table)
        return FAIL_MEMORY(error, path);
    *table = (struct table){
        .folder.names = &table_namespace, .catalog = catalog, .is_self_contained = true};
    catalog->table = table;
    catalog->folder = &table->folder;
    struct table_file file = {.path = table->folder.path = keep(table, path),
                              .shared_remote = catalog->remote};
    duct_status status = make_absolute(table, path, &file.given, error);
    if (status)
        return status;
    /* A folder knows the ways of its file system, which the table's files are likely to share. */
    char *parent = store_is_url(path) ? strdup("/") : store_path_beside(file.given, "");
    status =
        parent ? store_open_folder(NULL, parent, &table->local, error) : FAIL_MEMORY(error, path);
    free(parent);
    if (status)
        return status;
    return add_file(table, file) ? table_file_open(table->files[0], &table->source, error)
                                 : FAIL_MEMORY(error, path);
}

/* The objects of one bucket share a remote, which remembers the bucket's region. */
static duct_status share_remote(struct table *table, struct table_file *file, duct_error *error) {
    const struct table_file *last = table->files[table->file_count - 1];
    struct url url = url_split(file->given);
    size_t length = (size_t)(url.path.text - file->given) + 1;
    if (!url_part_is(url.scheme, "s3") || !url.path.length)
        return DUCT_OK;
    if (last->options == file->options && strncmp(last->given, file->given, length) == 0) {
        file->shared_remote = last->shared_remote;
        return DUCT_OK;
    }
    const char *bucket = arena_copy_text(&table->catalog->arena, file->given, length);
    file->owns_shared_remote = true;
    return bucket ? remote_create(&bucket, 1, file->options, &file->shared_remote, error)
                  : FAIL_MEMORY(error, file->path);
}

static duct_status add_path(struct table *table, const char *path, const duct_open_options *options,
                            duct_error *error) {
    const struct table_file *source = table->files[0];
    struct table_file file = {.options = options};
    duct_status status = DUCT_OK;
    if (store_is_url(path)) {
        file.given = keep(table, path);
        file.path = keep_made(table, store_path_to_show(path));
        if (file.given && file.path && (status = share_remote(table, &file, error)))
            return status;
    } else if (store_is_url(source->path) && store_name_leaves_folder(path)) {
        return FAIL(error, DUCT_ERROR_PERMISSION,
                    "%s: it names '%s', but a table behind a URL may name only URLs and the files "
                    "in its own folder",
                    source->path, path);
    } else {
        file.path = file.given = *path == '/'
                                     ? keep(table, path)
                                     : keep_made(table, store_path_beside(source->given, path));
        file.shared_remote = source->shared_remote;
    }
    struct table_file *kept = add_file(table, file);
    if (!kept) {
        table_file_close(&file);
        return FAIL_MEMORY(error, source->path);
    }
    if (!store_is_url(kept->path))
        table_file_note_version(kept);
    return DUCT_OK;
}

duct_status table_add_files(struct table *table, const char *const *paths, size_t count,
                            const duct_open_options *options, duct_error *error) {
    if (count > LIMIT_TABLE_FILES - table->file_count)
        return FAIL(error, DUCT_ERROR_LIMIT, "%s: it names more files than the limit of %d",
                    table->folder.path, LIMIT_TABLE_FILES);
    duct_open_options *kept = arena_copy(&table->catalog->arena, options, sizeof *options);
    /* The environment's options are no more meant for these hosts than the table's own are. */
    if (!kept || !(kept->storage_options =
                       keep(table, options->storage_options ? options->storage_options : "{}")))
        return FAIL_MEMORY(error, table->folder.path);
    duct_status status = DUCT_OK;
    for (size_t index = 0; !status && index < count; index++)
        status = paths[index] && *paths[index]
                     ? add_path(table, paths[index], kept, error)
                     : FAIL(error, DUCT_ERROR_ARGUMENT, "%s: the path of file %zu is empty",
                            table->folder.path, table->file_count);
    table->is_self_contained &= !count;
    return status;
}

duct_status table_check_in_place(const struct table *table, duct_error *error) {
    double now = clock_now();
    duct_status status = DUCT_OK;
    for (size_t index = 0; !status && index < table->file_count; index++)
        if (!index || table->files[index]->checked > 0)
            status = table_file_confirm(table->files[index], now, error);
    return status;
}

/* ---- Nodes ---- */

static duct_status fill_chunks(struct chunk_table *chunks, duct_error *error) {
    const struct table_array *array = (struct table_array *)chunks;
    duct_status status = array->table->ask_for_chunks(array->table->context, array->number, error);
    return status || chunks->list
               ? status
               : FAIL(error, DUCT_ERROR_ARGUMENT, "the array's chunks have not been listed");
}

static struct json_span span_of(const char *text) {
    return (struct json_span){text, text ? text + strlen(text) : NULL};
}

static duct_status add_by_zarr(struct table *table, const duct_table_node *given,
                               duct_error *error) {
    struct zarr_node node = {.name = given->name,
                             .metadata_key = given->name,
                             .document = span_of(given->metadata),
                             .attributes = span_of(given->attributes)};
    struct json_span version, shape;
    if (zarr_find_member(node.document, "zarr_format", &version, NULL) ||
        zarr_find_member(node.document, "shape", &shape, NULL) ||
        (version.start && *version.start == '3'))
        node.kind = NODE_V3;
    else
        node.kind = shape.start ? NODE_V2_ARRAY : NODE_V2_GROUP;
    duct_status status = zarr_node_add(&node, table->catalog, &(bool){false}, error);
    table->catalog->verbatim = NULL; /* a conversion would look for their chunks by keys */
    return status;
}

/* A table lists shards as wholes, so each is decoded as one chunk. */
static void take_tensor(struct table_array *entry, struct catalog_tensor *tensor,
                        const duct_table_node *given) {
    struct chunked_array *array = entry->array = (struct chunked_array *)tensor->chunk.object;
    array->grid.level_count = 1;
    array->grid.chunk_bytes = array->codings[0]->nbytes;
    array->grid.table = &entry->chunks;
    array->name = tensor->info.name;
    grid_count(&array->grid);
    tensor->info.file = entry->table->folder.path;
    tensor->info.chunk_shape = given->is_contiguous ? NULL : array->codings[0]->shape;
}

static bool is_utf8(const char *text) {
    return !text || utf8_valid_length(text, strlen(text)) == strlen(text);
}

static duct_status check_object(const char *text, duct_error *error) {
    json_object *object = NULL;
    duct_status status = zarr_parse_attributes(span_of(text), &object, error);
    json_object_put(object);
    return status;
}

static duct_status check_node(const struct table *table, const duct_table_node *node,
                              duct_error *error) {
    if (table->array_count == LIMIT_TENSORS)
        return FAIL(error, DUCT_ERROR_LIMIT, "it has more arrays and groups than the limit of %d",
                    LIMIT_TENSORS);
    if (!node->name || !is_utf8(node->name) || (!node->metadata && !node->problem))
        return FAIL(error, DUCT_ERROR_ARGUMENT,
                    "node %zu needs a name in UTF-8, and metadata or a problem",
                    table->array_count);
    if (strlen(node->name) > LIMIT_NAME_BYTES)
        return FAIL(error, DUCT_ERROR_LIMIT, "a name is over the limit of %d bytes",
                    LIMIT_NAME_BYTES);
    duct_status status = check_object(node->attribute_types, error);
    if (!status && node->problem)
        status = check_object(node->attributes, error);
    return WITH_PREFIX(status, error, "the attributes of '%s'", node->name);
}

static duct_status add_omitted(struct table *table, const duct_table_node *given,
                               duct_error *error) {
    duct_node node = {.name = keep(table, given->name),
                      .attributes = keep(table, given->attributes),
                      .problem = keep(table, given->problem)};
    return node.name && node.problem && (node.attributes || !given->attributes) &&
                   catalog_add_node(table->catalog, &node)
               ? DUCT_OK
               : FAIL_MEMORY(error, table->folder.path);
}

duct_status table_add_node(struct table *table, const duct_table_node *node, duct_error *error) {
    struct catalog *catalog = table->catalog;
    duct_status status = check_node(table, node, error);
    if (status)
        return WITH_PREFIX(status, error, "%s", table->folder.path);
    struct table_array *entry = allocate(table, sizeof *entry);
    const char *types = keep(table, node->attribute_types), *metadata = keep(table, node->metadata);
    if (!entry || (node->attribute_types && !types) || (node->metadata && !metadata) ||
        !array_reserve(&table->arrays, &table->array_capacity, table->array_count + 1,
                       sizeof(struct table_array *)))
        return FAIL_MEMORY(error, table->folder.path);
    *entry = (struct table_array){.chunks.fill = fill_chunks,
                                  .table = table,
                                  .number = table->array_count,
                                  .metadata = metadata};
    table->arrays[table->array_count++] = entry;
    size_t count = catalog->count;
    if ((status = (node->problem ? add_omitted : add_by_zarr)(table, node, error)))
        return status;
    if (catalog->count == count) {
        catalog->nodes[catalog->node_count - 1].attribute_types = types;
    } else {
        catalog->tensors[count].info.attribute_types = types;
        take_tensor(entry, &catalog->tensors[count], node);
    }
    return DUCT_OK;
}

duct_status table_finish(struct table *table, const char *format, duct_error *error) {
    if (!(table->catalog->format = keep(table, format)))
        return FAIL_MEMORY(error, table->folder.path);
    for (size_t index = 0; index < table->array_count; index++) {
        struct table_array *entry = table->arrays[index];
        entry->chunks.source = table->is_self_contained ? table->files[0] : NULL;
        entry->chunks.is_remote = table->folder.is_remote;
        if (entry->array)
            entry->array->object.is_from_server = table->folder.is_remote;
    }
    return format_index_distinct(table->catalog, table->folder.path, error);
}

/* ---- Plain ranges ---- */

/* The tensor's only chunk, if that is its values as they are delivered. */
static const struct table_entry *plain_chunk(const struct catalog_tensor *tensor) {
    const struct chunk_list *list = tensor->grid->table->list;
    if (!list || list->count != 1 || !list->entries->file ||
        list->entries->length != tensor->info.nbytes || list->entries->coding->stage_count)
        return NULL;
    const struct coding *coding = list->entries->coding;
    uint64_t stride = coding->item_bytes;
    for (uint32_t axis = coding->rank; axis-- > 0; stride *= coding->shape[axis])
        if (coding->shape[axis] != tensor->info.shape[axis] ||
            (uint64_t)coding->strides[axis] != stride)
            return NULL;
    return list->entries;
}

/* A file that is missing or too short is left for the reads of its chunks to report. */
duct_status table_find_plain_ranges(struct table *table, duct_error *error) {
    struct catalog *catalog = table->catalog;
    struct catalog_tensor *ranges = allocate(table, catalog->count * sizeof *ranges);
    if (!ranges)
        return FAIL_MEMORY(error, table->folder.path);
    for (size_t index = 0; index < catalog->count; index++) {
        struct catalog_tensor *tensor = &catalog->tensors[index];
        const struct table_entry *chunk = plain_chunk(tensor);
        struct store_object *object;
        if (!chunk || (chunk->file != table->files[0] && chunk->length < LEAST_PLAIN_BYTES) ||
            table_file_open(chunk->file, &object, NULL) ||
            chunk->offset + chunk->length > object->size)
            continue;
        tensor->info.file = chunk->file->path;
        tensor->info.offset = chunk->offset;
        tensor->info.is_plain = true;
        ranges[index] = *tensor;
        ranges[index].chunk = (struct chunk){object, chunk->offset, chunk->length};
        ranges[index].grid = NULL;
        tensor->as_range = &ranges[index];
    }
    return DUCT_OK;
}
