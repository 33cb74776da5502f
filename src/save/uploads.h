/* What the outputs share that send their files in parts: to a bucket, or to a mount that only
 * appends. Paths are whole URLs. */
#pragma once

#include "save/state.h"
#include "store/bucket.h"

/* A bucket cannot show that a writer is alive. What has not changed for this long is taken to have
 * been left by a dead one. */
#define DEAD_SECONDS 3600.0

/* Comes before the first part stream, in the job's first step. */
void uploads_start(struct save *save);

/* Waits until all that is committed or fills a part has been sent. */
duct_status uploads_wait(struct save *save, duct_error *error);

/* store_commit of each file's target, and uploads_wait. */
duct_status uploads_finish_files(struct save *save, duct_error *error);

/* For an object of at most `most_bytes`. Set `commit` and `must_be_new` in the options, or neither.
 */
duct_status uploads_begin_object(struct save *save, const char *path,
                                 struct bucket_upload_options options, struct part_sink **sink,
                                 duct_error *error);

/* Removes the objects of these names in a folder, several at a time. */
duct_status uploads_remove_all(struct save *save, const char *folder,
                               const struct store_listing *names, duct_error *error);

/* Aborts one upload of a listing of `folder`, as far as it can. */
void uploads_abort(const struct save *save, const char *folder, const struct bucket_entry *upload);
