/* The output of a save that is one file, or a set of shards. */
#include "base/error.h"
#include "save/commit.h"
#include "save/framed_stream.h"
#include "save/output.h"
#include "save/uploads.h"
#include "store/local/append.h"

static duct_status begin_appending(struct save *save, duct_error *error) {
    uploads_start(save);
    duct_status status = DUCT_OK;
    for (size_t index = 0; !status && index < save->file_count; index++) {
        struct part_sink *sink = NULL;
        status = temp_dir_begin_appending(&save->temp_dir, commit_file_name(save, index).text,
                                          &sink, error);
        if (!status)
            status = framed_stream_begin(save, &save->files[index], sink, true, error);
    }
    return status;
}

static duct_status begin_files(struct save *save, duct_error *error) {
    duct_status status = commit_prepare(save, error);
    if (!status && temp_dir_only_appends(&save->temp_dir))
        return begin_appending(save, error);
    for (size_t index = 0; !status && index < save->file_count; index++) {
        struct write_target *target = &save->files[index].target;
        status = temp_dir_begin(&save->temp_dir, commit_file_name(save, index).text,
                                save->files[index].nbytes, false, &target->object, error);
        if (!status)
            target->grain = target->object->write_grain;
    }
    return status;
}

static duct_status write_framing(void *file, uint64_t offset, const struct bytes *bytes,
                                 duct_error *error) {
    return store_put(file, offset, bytes->data, bytes->length, error);
}

static duct_status finish_file(const struct save *save, const struct save_file *file,
                               duct_error *error) {
    struct frame frame = {.write = write_framing, .context = file->target.object, .error = error};
    duct_status status = writer_frame(save->destination.writer, &file->outgoing, &frame);
    if (status == DUCT_ERROR_MEMORY)
        return FAIL_MEMORY(error, save->destination.path);
    return status ? status : store_commit(file->target.object, error);
}

static duct_status finish_files(struct save *save, duct_error *error) {
    if (save->files->stream)
        return uploads_finish_files(save, error);
    duct_status status = DUCT_OK;
    for (size_t index = 0; !status && index < save->file_count; index++)
        status = finish_file(save, &save->files[index], error);
    return status;
}

const struct save_output files_output = {
    .begin = begin_files, .finish = finish_files, .publish = commit};
