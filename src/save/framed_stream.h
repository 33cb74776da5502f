/* A file that is written from front to back. It takes the tensors' bytes, and adds each stretch of
 * framing as soon as the tensors before it are whole, since the framing may hold their CRCs. */
#pragma once

#include "save/state.h"

/* Makes it the file's target, and takes the sink also on failure. With `commits`, the object is
 * completed once it has all its bytes. Otherwise that is left to part_stream_finish of the file's
 * `stream`. Either way, call store_commit on the target: a file may have no tensor bytes at all. */
duct_status framed_stream_begin(struct save *save, struct save_file *file, struct part_sink *sink,
                                bool commits, duct_error *error);
