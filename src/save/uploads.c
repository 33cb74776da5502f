#include "save/uploads.h"

#include "base/arithmetic.h"
#include "base/clock.h"
#include "base/error.h"
#include "base/thread.h"
#include "engine/scheduler.h"
#include "save/output.h"
#include "transform/isal.h"

/* Large enough that a server's cost for each request does not show, and small enough that the
 * default budget holds a part for each of 64 connections. */
#define PART_BYTES (16 * MIB)
enum { LEAST_PARTS_IN_BUDGET = 16, REMOVING_THREADS = 16 };
/* The server that has failed a save may not answer its clean-up either. */
#define CLEAN_UP_SECONDS 5.0

static bool is_out_of_time(void *context) {
    return clock_now() > ((const struct save *)context)->clean_up_deadline;
}

static duct_status clean_up(void *context, duct_error *error) {
    (void)error;
    struct save *save = context;
    upload_group_wait(&save->uploads);
    for (size_t index = 0; index < save->file_count; index++) {
        store_close(save->files[index].target.object);
        save->files[index].target.object = NULL;
    }
    atomic_bool gives_up = false;
    save->clean_up_deadline = clock_now() + CLEAN_UP_SECONDS;
    thread_set_stop_callback(&gives_up, is_out_of_time, save);
    upload_group_close(&save->uploads);
    if (save->output->clean_up)
        save->output->clean_up(save);
    thread_set_stop_flag(NULL);
    return DUCT_OK;
}

void uploads_start(struct save *save) {
    scheduler_add_uploads(save->job, &save->uploads, clean_up);
}

duct_status uploads_wait(struct save *save, duct_error *error) {
    return !save->uploads.queue || upload_group_wait(&save->uploads)
               ? DUCT_OK
               : FAIL(error, DUCT_ERROR_CANCELLED, "%s: the save was cancelled",
                      save->destination.path);
}

duct_status uploads_finish_files(struct save *save, duct_error *error) {
    duct_status status = DUCT_OK;
    for (size_t index = 0; !status && index < save->file_count; index++)
        status = store_commit(save->files[index].target.object, error);
    return status ? status : uploads_wait(save, error);
}

duct_status uploads_begin_object(struct save *save, const char *path,
                                 struct bucket_upload_options options, struct part_sink **sink,
                                 duct_error *error) {
    uint64_t share = save->job->settings->upload_bytes / LEAST_PARTS_IN_BUDGET;
    options.part_bytes = smaller(PART_BYTES, round_down(share, MIB));
    options.crc32c = isal_check("", NULL) ? NULL : crc32c_of_pieces;
    return buckets.begin_upload(save->destination.remote, path, &options, sink, error);
}

struct removal {
    struct save *save;
    const char *folder;
    const struct store_listing *names;
};

static duct_status remove_one(void *context, size_t index, duct_error *error) {
    const struct removal *removal = context;
    char *path = store_path_inside(removal->folder, removal->names->names[index]);
    duct_status status = path ? buckets.remove(removal->save->destination.remote, path, NULL, error)
                              : FAIL_MEMORY(error, removal->folder);
    free(path);
    if (!status)
        removal->save->clean_up_deadline = clock_now() + CLEAN_UP_SECONDS;
    return status;
}

duct_status uploads_remove_all(struct save *save, const char *folder,
                               const struct store_listing *names, duct_error *error) {
    return thread_for_each(names->count, REMOVING_THREADS, remove_one,
                           &(struct removal){save, folder, names}, error);
}

void uploads_abort(const struct save *save, const char *folder, const struct bucket_entry *upload) {
    char *path = upload->upload_id ? store_path_inside(folder, upload->name) : NULL;
    if (path)
        buckets.abort_upload(save->destination.remote, path, upload->upload_id, NULL);
    free(path);
}
