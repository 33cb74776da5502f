/* One save: tensors are added, laid out in files, and written by a job that commits them. */
#pragma once

#include "save/state.h"

/* For `capacity` tensors. `writer` and a conversion's `source` may be NULL, but not `error`.
 * On success, only save_submit ends it. */
duct_status save_begin(const char *path, const duct_save_options *options,
                       const struct writer *writer, const struct catalog *source, size_t capacity,
                       struct save **save, duct_error *error);

/* Starts the writing if `status` is DUCT_OK, and otherwise fails with `failure`. */
duct_status save_submit(struct save *save, duct_status status, duct_error *failure,
                        duct_future **future);
