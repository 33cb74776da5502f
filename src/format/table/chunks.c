#include "format/table/chunks.h"

#include "base/arithmetic.h"
#include "base/error.h"
#include "format/zarr/codecs.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

/* Each set of skipped codecs needs a coding of its own. HDF5's filters make two or three. */
enum { MOST_VARIANTS = 64 };

struct listing {
    const struct table_array *array;
    struct chunk_list *list;
    uint64_t chunk_count, data_bytes;
    struct {
        uint32_t skipped;
        const struct coding *coding;
    } variants[MOST_VARIANTS];
    size_t variant_count;
    duct_error *error;
};

static duct_status make_variant(struct listing *listing, uint32_t skipped,
                                const struct coding **coding) {
    const struct coding *whole = chunked_array_coding(listing->array->array);
    const char *text = listing->array->metadata;
    struct chunk_form form = {&listing->list->arena, whole->rank, whole->shape, whole->fill, {0}};
    struct zarr_document document;
    duct_status status = zarr_document_read((struct json_span){text, text + strlen(text)},
                                            &document, listing->error);
    json_object *codecs = status ? NULL : zarr_field(document.fields, "codecs");
    size_t count =
        json_object_is_type(codecs, json_type_array) ? json_object_array_length(codecs) : 0;
    if (!status && count < 32 && skipped >> count)
        status = FAIL(listing->error, DUCT_ERROR_FORMAT, "it skips a codec that the array lacks");
    for (size_t place = smaller(count, 32); !status && place-- > 0;)
        if (skipped >> place & 1)
            json_object_array_del_idx(codecs, place, 1);
    if (!status)
        status =
            zarr_type_parse(zarr_field(document.fields, "data_type"), &form.type, listing->error);
    if (!status)
        status = zarr_coding_v3(&form, document.fields, coding, listing->error);
    json_object_put(document.fields);
    if (!status && memcmp((*coding)->strides, whole->strides, whole->rank * sizeof(int64_t)) != 0)
        return FAIL(listing->error, DUCT_ERROR_FORMAT, "it skips a transposition");
    return status;
}

static duct_status find_coding(struct listing *listing, uint32_t skipped,
                               const struct coding **coding) {
    for (size_t index = 0; index < listing->variant_count; index++)
        if (listing->variants[index].skipped == skipped) {
            *coding = listing->variants[index].coding;
            return DUCT_OK;
        }
    if (listing->variant_count == MOST_VARIANTS)
        return FAIL(listing->error, DUCT_ERROR_LIMIT,
                    "the chunks skip codecs in more ways than the limit of %d", MOST_VARIANTS);
    duct_status status = make_variant(listing, skipped, coding);
    listing->variants[listing->variant_count].skipped = skipped;
    listing->variants[listing->variant_count++].coding = status ? NULL : *coding;
    return status;
}

/* Whether the bytes fit the codecs, and lie within their file, is left to the reads. So a damaged
 * chunk does not keep the others from being read. */
static duct_status take_chunk(struct listing *listing, const duct_chunk *chunk,
                              struct table_entry *entry) {
    const struct table *table = listing->array->table;
    bool is_inline = chunk->file == DUCT_INLINE;
    bool is_whole = !is_inline && chunk->nbytes == DUCT_WHOLE_FILE && !chunk->offset;
    uint64_t end = is_inline ? listing->data_bytes : INT64_MAX;
    if (chunk->index >= listing->chunk_count)
        return FAIL(listing->error, DUCT_ERROR_FORMAT, "the array has only %" PRIu64 " chunks",
                    listing->chunk_count);
    if (!is_inline && chunk->file >= table->file_count)
        return FAIL(listing->error, DUCT_ERROR_FORMAT, "there is no file %" PRIu32, chunk->file);
    if (!chunk->nbytes ||
        (!is_whole && (chunk->offset > end || chunk->nbytes > end - chunk->offset)))
        return FAIL(listing->error, DUCT_ERROR_FORMAT,
                    "it cannot be %" PRIu64 " bytes at offset %" PRIu64, chunk->nbytes,
                    chunk->offset);
    *entry = (struct table_entry){chunk->index, chunk->offset, chunk->nbytes,
                                  is_inline ? NULL : table->files[chunk->file], NULL};
    return find_coding(listing, chunk->skipped, &entry->coding);
}

static int compare_entries(const void *left, const void *right) {
    return compare_numbers(((const struct table_entry *)left)->number,
                           ((const struct table_entry *)right)->number);
}

static duct_status take_chunks(struct listing *listing, const duct_chunk *chunks) {
    struct table_entry *entries = listing->list->entries;
    size_t count = listing->list->count;
    bool is_sorted = true;
    for (size_t index = 0; index < count; index++) {
        duct_status status = take_chunk(listing, &chunks[index], &entries[index]);
        if (status)
            return WITH_PREFIX(status, listing->error, "chunk %" PRIu64, chunks[index].index);
        is_sorted &= !index || chunks[index - 1].index < chunks[index].index;
    }
    if (!is_sorted)
        qsort(entries, count, sizeof *entries, compare_entries);
    for (size_t index = 1; index < count; index++)
        if (entries[index - 1].number == entries[index].number)
            return FAIL(listing->error, DUCT_ERROR_FORMAT, "chunk %" PRIu64 " is listed twice",
                        entries[index].number);
    return DUCT_OK;
}

static struct chunk_list *make_list(size_t count, const void *data, size_t data_bytes) {
    struct chunk_list list = {.count = count};
    uint64_t entry_bytes;
    struct chunk_list *kept = arena_allocate(&list.arena, sizeof list);
    if (kept && checked_multiply(count, sizeof *list.entries, &entry_bytes) &&
        larger(entry_bytes, data_bytes) <= PTRDIFF_MAX &&
        (list.entries = arena_allocate(&list.arena, entry_bytes)) &&
        (list.inline_data = arena_copy(&list.arena, data, data_bytes)))
        return memcpy(kept, &list, sizeof list);
    arena_free(&list.arena);
    return NULL;
}

duct_status table_set_chunks(struct table *table, size_t node, const duct_chunk *chunks,
                             size_t count, const void *data, size_t data_bytes, duct_error *error) {
    if (node >= table->array_count || (count && !chunks) || (data_bytes && !data))
        return FAIL(error, DUCT_ERROR_ARGUMENT, "%s: there is no node %zu, or its chunks are NULL",
                    table->folder.path, node);
    struct table_array *array = table->arrays[node];
    if (!array->array)
        return DUCT_OK;
    const struct grid *grid = &array->array->grid;
    struct listing listing = {.array = array,
                              .list = make_list(count, data, data_bytes),
                              .chunk_count = 1,
                              .data_bytes = data_bytes,
                              .variants[0].coding = chunked_array_coding(array->array),
                              .variant_count = 1,
                              .error = error};
    for (uint32_t axis = 0; axis < grid->rank; axis++)
        listing.chunk_count *= divide_up(grid->shape[axis], grid->cells[0][axis]);
    duct_status status = listing.list ? take_chunks(&listing, chunks) : fail_memory(error);
    if (status || !atomic_compare_exchange_strong(&array->chunks.list, &(struct chunk_list *){NULL},
                                                  listing.list))
        chunk_list_free(listing.list);
    return WITH_PREFIX(status, error, "%s: the array '%s'", table->folder.path, array->array->name);
}
