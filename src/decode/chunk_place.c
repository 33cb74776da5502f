#include "decode/chunk_place.h"

#include "base/error.h"
#include "decode/table_file.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

static unsigned name_file(struct chunk_file *file, unsigned candidate) {
    const struct chunked_array *array = file->array;
    uint64_t origin[LIMIT_RANK];
    grid_origin(&array->grid, file->number, origin);
    return array->locator->write_key(array->locator, &array->grid, origin, candidate, file->key);
}

static void look_in_table(struct chunk_file *file) {
    const struct chunk_table *table = file->array->grid.table;
    file->listed = table->list ? chunk_table_find(table, file->number) : NULL;
    file->is_absent = !file->listed;
    file->has_ranges = !file->listed || file->listed->length != DUCT_WHOLE_FILE;
    if (file->listed)
        file->coding = file->listed->coding;
}

void chunk_file_begin(struct chunk_file *file, struct chunked_array *array, uint64_t number,
                      double start) {
    file->array = array;
    file->number = number;
    file->coding = chunked_array_coding(array);
    file->listed = NULL;
    file->has_ranges = array->grid.level_count > 1;
    file->since = array->folder->is_immutable ? 0 : start;
    file->version = file->asked = (struct store_version){0};
    file->is_confirmed = file->is_absent = file->has_waited = file->has_bypassed = false;
    memset(file->indexes, 0, sizeof file->indexes);
    if (array->grid.table)
        look_in_table(file);
    else
        file->candidate_count = name_file(file, 0);
}

static duct_status confirm_listed(struct chunk_file *file, duct_error *error) {
    struct table_file *holder =
        file->listed && file->listed->file ? file->listed->file : file->array->grid.table->source;
    duct_status status = holder ? table_file_confirm(holder, file->since, error) : DUCT_OK;
    file->is_confirmed = !status;
    return status;
}

static duct_status ask_store(struct chunk_file *file, const struct store_version *version,
                             duct_error *error) {
    if (store_is_same_version(&file->asked, version))
        return DUCT_OK;
    if (file->is_confirmed) { /* then a decoding thread never waits for a server */
        file->asked = *version;
        file->was_current = store_is_same_version(&file->version, version);
        return DUCT_OK;
    }
    file->asked = *version;
    return store_is_current(file->array->folder, file->key, version, &file->was_current, error);
}

duct_status chunk_file_check_entry(struct chunk_file *file, struct cache_entry *entry,
                                   bool *is_current, duct_error *error) {
    *is_current = entry->checked >= file->since;
    if (file->array->grid.table) { /* whose files have one version, or fail */
        *is_current = true;
        return confirm_listed(file, error);
    }
    if (*is_current || !entry->version.is_settled)
        return DUCT_OK;
    duct_status status = ask_store(file, &entry->version, error);
    if ((*is_current = file->was_current))
        entry->checked = file->since;
    return status;
}

static void note_confirmed(struct chunk_file *file) {
    file->is_confirmed = true;
    for (size_t level = 0; level < MOST_GRID_LEVELS && file->indexes[level]; level++)
        if (file->indexes[level]->checked < file->since)
            file->indexes[level]->checked = file->since;
}

duct_status chunk_file_confirm(struct chunk_file *file, duct_error *error) {
    if (file->array->grid.table)
        return confirm_listed(file, error);
    if (file->is_confirmed || !file->version.is_known)
        return DUCT_OK;
    duct_status status = ask_store(file, &file->version, error);
    if (status)
        return status;
    if (file->was_current) {
        note_confirmed(file);
        return DUCT_OK;
    }
    status = store_meet_version(&file->version, (struct store_version){0}, error);
    store_name_key(file->array->folder, file->key, error);
    return status;
}

duct_status chunk_file_blame(const struct chunk_file *file, uint64_t number, duct_status status,
                             duct_error *error) {
    const struct grid *grid = &file->array->grid;
    if (status && (grid->table || (grid->level_count > 1 && file->indexes[grid->level_count - 2] &&
                                   file->indexes[grid->level_count - 2]->is_ready))) {
        uint64_t origin[LIMIT_RANK];
        char place[22 * LIMIT_RANK + 1] = "", *end = place;
        grid_origin(grid, number, origin);
        for (uint32_t axis = 0; axis < grid->rank; axis++)
            end += sprintf(end, "%s%" PRIu64, axis ? ", " : "", origin[axis]);
        error_prefix(error, "at element [%s]", place);
    }
    if (status && grid->table)
        error_prefix(error, "%s: the array '%s'",
                     file->listed && file->listed->file ? file->listed->file->path
                                                        : file->array->folder->path,
                     file->array->name);
    else if (status)
        store_name_key(file->array->folder, file->key, error);
    return status;
}

static duct_status fetch_by_any_key(struct chunk_file *file, struct store_fetch *fetch,
                                    duct_error *error) {
    struct chunked_array *array = file->array;
    unsigned candidate = 0;
    duct_status status;
    while ((status = store_fetch(array->folder, fetch, error)) == DUCT_ERROR_NO_FILE &&
           ++candidate < file->candidate_count)
        name_file(file, candidate);
    if (!status && file->candidate_count > 1)
        array->locator->confirm(array->locator, candidate);
    file->candidate_count = 1;
    return status;
}

static duct_status note_fetch(struct chunk_file *file, const struct store_fetch *fetch,
                              duct_status status) {
    file->version = fetch->version;
    if (!status)
        note_confirmed(file);
    file->has_waited |= fetch->has_waited;
    file->has_bypassed |= fetch->has_bypassed;
    return status;
}

/* A store gives as much of a range as there is. */
static duct_status fetch_listed(struct chunk_file *file, struct store_fetch *fetch,
                                duct_error *error) {
    fetch->since = file->since;
    if (!file->listed->file) {
        const struct chunk_list *list = file->array->grid.table->list;
        if (fetch->data)
            memcpy(fetch->data, list->inline_data + fetch->offset, fetch->length);
        file->version.is_settled = true;
        return confirm_listed(file, error);
    }
    duct_status status =
        note_fetch(file, fetch, table_file_fetch(file->listed->file, fetch, error));
    uint64_t end = fetch->offset + fetch->length;
    if (status || !file->has_ranges || end <= file->version.size)
        return status;
    return FAIL(error, DUCT_ERROR_FORMAT,
                "%s: the file is truncated, or is not the one that the table was made from: it has "
                "%" PRIu64 " bytes, but a chunk of '%s' ends at %" PRIu64,
                file->listed->file->path, file->version.size, file->array->name, end);
}

duct_status chunk_file_fetch(struct chunk_file *file, struct store_fetch *fetch,
                             duct_error *error) {
    if (file->listed)
        return fetch_listed(file, fetch, error);
    fetch->key = file->key;
    fetch->version = file->version;
    fetch->since = file->since;
    fetch->skips_checksums = file->skips_checksums;
    duct_status status = fetch_by_any_key(file, fetch, error);
    if (status != DUCT_ERROR_NO_FILE || file->version.is_known)
        return note_fetch(file, fetch, status);
    file->is_absent = true;
    return DUCT_OK;
}

duct_status chunk_file_finish_fetch(struct chunk_file *file, struct store_fetch *fetch,
                                    duct_error *error) {
    if (!fetch->direct.is_pending)
        return DUCT_OK;
    return note_fetch(file, fetch,
                      file->listed ? table_file_finish_fetch(file->listed->file, fetch, error)
                                   : store_finish_fetch(file->array->folder, fetch, error));
}

/* Only the outermost shard's size is not known before it is read. */
static duct_status read_index(struct chunk_file *file, uint32_t level, uint64_t number,
                              struct cache_entry *index, duct_error *error) {
    const struct stage *stage = file->array->codings[level]->stages;
    struct shard_entry place = {0, stage->index->stored.nbytes};
    struct pooled_buffer stored = {0};
    duct_status status =
        level ? shard_find_index(stage, file->shard.length, &place, error) : DUCT_OK;
    if (!status && (!buffer_pool_take(&stored, place.length) ||
                    !buffer_pool_take(&index->memory, stage->index->nbytes)))
        status = fail_memory(error);
    struct store_fetch fetch = {.part = level || stage->is_at_start ? FETCH_RANGE : FETCH_TAIL,
                                .offset = level ? file->shard.offset + place.offset : 0,
                                .length = place.length,
                                .data = stored.data};
    if (!chunk_file_blame(file, number, status, error))
        status = chunk_file_fetch(file, &fetch, error);
    if (!status && !file->is_absent) {
        status = level ? DUCT_OK : shard_find_index(stage, file->version.size, &place, error);
        if (!status)
            status = shard_decode_index(stage, stored.data, index->memory.data, error);
        index->version = file->version;
        if (!chunk_file_blame(file, number, status, error))
            chunk_cache_publish(index);
    }
    buffer_pool_return(&stored);
    return status;
}

/* An older one will do if a change to its file is sure to show. */
static bool may_use_index(const struct chunk_file *file, const struct cache_entry *index) {
    return (index->checked >= file->since || index->version.is_settled) &&
           (!file->version.is_known || store_is_same_version(&file->version, &index->version));
}

static duct_status take_index(struct chunk_file *file, uint32_t level, uint64_t number,
                              duct_error *error) {
    struct chunked_array *array = file->array;
    struct cache_key key = {array, number / array->grid.chunks_in_cell[level], level};
    struct cache_entry **index = &file->indexes[level];
    array->has_cached = true;
    duct_status status;
    while (!(status = chunk_cache_claim(&array->caches->chunks, key, true, index, error)) &&
           (*index)->is_ready && !may_use_index(file, *index)) {
        chunk_cache_forget(*index);
        chunk_cache_release(*index);
        *index = NULL;
    }
    if (status)
        return chunk_file_blame(file, number, status, error);
    if (!(*index)->is_ready)
        return read_index(file, level, number, *index, error);
    if (!level) {
        file->version = (*index)->version;
        file->is_confirmed = (*index)->checked >= file->since;
    }
    return DUCT_OK;
}

static duct_status look_up(const struct chunk_file *file, uint32_t level, uint64_t number,
                           struct shard_entry *entry, duct_error *error) {
    uint64_t origin[LIMIT_RANK];
    grid_origin(&file->array->grid, number, origin);
    duct_status status =
        shard_look_up(file->array->codings[level]->stages, file->indexes[level]->memory.data,
                      file->shard.length, origin, entry, error);
    if (!status && entry->offset != SHARD_ABSENT)
        entry->offset += file->shard.offset;
    return chunk_file_blame(file, number, status, error);
}

duct_status chunk_file_enter(struct chunk_file *file, uint64_t number, duct_error *error) {
    if (file->array->grid.table && !file->array->grid.table->list)
        return FAIL(error, DUCT_ERROR_ARGUMENT, "%s: its chunks have not been listed",
                    file->array->object.path);
    duct_status status = DUCT_OK;
    for (uint32_t level = 0;
         !status && !file->is_absent && level + 1 < file->array->grid.level_count; level++) {
        struct shard_entry shard = {0};
        if (level && !(status = look_up(file, level - 1, number, &shard, error)))
            file->is_absent = shard.offset == SHARD_ABSENT;
        file->shard = shard;
        if (!status && !file->is_absent)
            status = take_index(file, level, number, error);
        if (!level)
            file->shard.length = file->version.size;
    }
    return status;
}

duct_status chunk_file_locate(const struct chunk_file *file, uint64_t number,
                              struct shard_entry *entry, duct_error *error) {
    *entry = (struct shard_entry){SHARD_ABSENT, SHARD_ABSENT};
    if (file->is_absent)
        return DUCT_OK;
    const struct grid *grid = &file->array->grid;
    const struct table_entry *listed = grid->table ? chunk_table_find(grid->table, number) : NULL;
    if (listed)
        *entry = (struct shard_entry){listed->offset, listed->length};
    duct_status status =
        grid->table ? DUCT_OK : look_up(file, grid->level_count - 2, number, entry, error);
    if (status || entry->offset == SHARD_ABSENT)
        return status;
    return chunk_file_blame(file, number, coding_check_size(file->coding, entry->length, error),
                            error);
}

void chunk_file_end(struct chunk_file *file, bool has_failed) {
    for (size_t level = 0; level < MOST_GRID_LEVELS && file->indexes[level]; level++) {
        if (has_failed)
            chunk_cache_forget(file->indexes[level]);
        chunk_cache_release(file->indexes[level]);
    }
}
