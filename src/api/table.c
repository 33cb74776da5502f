#include "api/checkpoint.h"
#include "api/sized.h"
#include "base/error.h"
#include "base/thread.h"
#include "engine/engine.h"
#include "format/part.h"
#include "format/table/chunks.h"
#include "store/remote.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

/* It lies in its checkpoint's arena, and the caller's handle is a reference to that checkpoint. */
struct duct_table {
    duct_checkpoint *checkpoint;
    struct table *table;
    const char *part;
    duct_stop_callback *should_stop;
    void *stop_user;
    duct_chunks_callback *on_chunks;
    void *user;
    bool is_final; /* it has been opened, or adding to it has failed */
};

static duct_status ask_for_chunks(void *context, size_t node, duct_error *error) {
    duct_table *table = context;
    duct_error failure = {DUCT_ERROR_IO, 0, "its chunks could not be listed"};
    if (!table->on_chunks || table->on_chunks(table->user, table, node, &failure))
        return DUCT_OK;
    duct_status status = failure.status ? failure.status : DUCT_ERROR_IO;
    error_set(error, status, failure.system_error, "%.*s", (int)sizeof failure.message,
              failure.message);
    return status;
}

static duct_status begin(duct_checkpoint *checkpoint, const duct_open_options *options,
                         duct_table **result, duct_error *error) {
    struct catalog *catalog = &checkpoint->catalog;
    duct_status status = table_begin(checkpoint->path, catalog, error);
    if (status)
        return status;
    const char *part = options->part ? options->part : "";
    duct_table table = {.checkpoint = checkpoint,
                        .table = catalog->table,
                        .part = arena_copy_text(&catalog->arena, part, strlen(part)),
                        .should_stop = options->should_stop,
                        .stop_user = options->user};
    duct_table *kept = table.part ? arena_copy(&catalog->arena, &table, sizeof table) : NULL;
    if (!kept)
        return FAIL_MEMORY(error, checkpoint->path);
    catalog->table->ask_for_chunks = ask_for_chunks;
    catalog->table->context = *result = kept;
    return DUCT_OK;
}

duct_status duct_table_create(const char *path, const duct_open_options *options,
                              duct_table **table, duct_error *error) {
    if (!path || !*path)
        return FAIL(error, DUCT_ERROR_ARGUMENT, "the path is empty");
    duct_open_options ours = DUCT_OPEN_OPTIONS_INIT;
    struct remote *remote = NULL;
    duct_status status = sized_import(&ours, options, "duct_open_options", error);
    if (status || (status = remote_create(&path, 1, &ours, &remote, error)))
        return status;
    atomic_bool stopping = false;
    thread_set_stop_callback(&stopping, ours.should_stop, ours.user);
    status = remote_pin_commits(remote, error);
    path = remote ? remote_path(remote, 0) : path;
    duct_checkpoint *checkpoint = status ? NULL : calloc(1, sizeof *checkpoint + strlen(path) + 1);
    if (checkpoint) {
        checkpoint->references = 1;
        checkpoint->path_count = 1;
        checkpoint->engine = engine_retain(ours.engine);
        checkpoint->catalog =
            (struct catalog){.remote = remote, .caches = engine_caches(ours.engine)};
        memcpy(checkpoint->path, path, strlen(path) + 1);
        if ((status = begin(checkpoint, &ours, table, error)))
            duct_checkpoint_close(checkpoint);
    } else {
        status = status ? status : FAIL_MEMORY(error, path);
        remote_destroy(remote);
    }
    thread_set_stop_flag(NULL);
    return status;
}

void duct_table_close(duct_table *table) {
    if (table)
        duct_checkpoint_close(table->checkpoint);
}

const char *duct_table_path(const duct_table *table) {
    return table->checkpoint->path;
}

uint64_t duct_table_size(const duct_table *table) {
    return table->table->source->size;
}

duct_status duct_table_read(duct_table *table, uint64_t offset, void *data, uint64_t nbytes,
                            duct_error *error) {
    uint64_t size = duct_table_size(table);
    if (offset > size || nbytes > size - offset || (nbytes && !data))
        return FAIL(error, DUCT_ERROR_ARGUMENT,
                    "%s: the destination is NULL, or the range ends past the file's %" PRIu64
                    " bytes",
                    table->checkpoint->path, size);
    if (!nbytes)
        return DUCT_OK;
    atomic_bool stopping = false;
    thread_set_stop_callback(&stopping, table->should_stop, table->stop_user);
    struct store_fetch fetch = {.offset = offset, .length = nbytes, .data = data};
    duct_status status = table_file_fetch(table->table->files[0], &fetch, error);
    thread_set_stop_flag(NULL);
    return status;
}

static duct_status check_not_final(const duct_table *table, duct_error *error) {
    return table->is_final ? FAIL(error, DUCT_ERROR_ARGUMENT,
                                  "%s: the table has been opened, or adding to it has failed",
                                  table->checkpoint->path)
                           : DUCT_OK;
}

duct_status duct_table_add_files(duct_table *table, const char *const *paths, size_t count,
                                 const duct_open_options *options, duct_error *error) {
    duct_open_options ours = DUCT_OPEN_OPTIONS_INIT;
    duct_status status = check_not_final(table, error);
    if (!status && count && !paths)
        status =
            FAIL(error, DUCT_ERROR_ARGUMENT, "%s: the paths are NULL", table->checkpoint->path);
    if (!status && !(status = sized_import(&ours, options, "duct_open_options", error)))
        status = table_add_files(table->table, paths, count, &ours, error);
    if (status)
        table->is_final = true;
    return status;
}

duct_status duct_table_add_node(duct_table *table, const duct_table_node *node, duct_error *error) {
    duct_table_node ours = DUCT_TABLE_NODE_INIT;
    duct_status status = check_not_final(table, error);
    if (!status && !(status = sized_import(&ours, node, "duct_table_node", error)))
        status = table_add_node(table->table, &ours, error);
    if (status)
        table->is_final = true;
    return status;
}

duct_status duct_table_set_chunks(duct_table *table, size_t node, const duct_chunk *chunks,
                                  size_t count, const void *data, size_t data_bytes,
                                  duct_error *error) {
    return table_set_chunks(table->table, node, chunks, count, data, data_bytes, error);
}

duct_status duct_checkpoint_open_table(duct_table *table, const char *format,
                                       duct_chunks_callback *on_chunks, void *user,
                                       duct_checkpoint **result, duct_error *error) {
    duct_checkpoint *checkpoint = table->checkpoint;
    duct_status status = check_not_final(table, error);
    if (status)
        return status;
    table->is_final = true;
    table->on_chunks = on_chunks;
    table->user = user;
    status = table_finish(table->table, format ? format : "table", error);
    if (!status && *table->part)
        status = format_take_part(&checkpoint->catalog, table->part, checkpoint->path, error);
    if (status || (status = table_find_plain_ranges(table->table, error)))
        return status;
    checkpoint->references++;
    *result = checkpoint;
    return DUCT_OK;
}
