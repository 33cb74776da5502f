#include "format/writer.h"

#include "base/arithmetic.h"
#include "base/error.h"
#include "format/safetensors/safetensors.h"
#include "format/torch/torch.h"
#include "format/zarr/zarr.h"

#include <string.h>
#include <strings.h>

static const struct writer *const writers[] = {&safetensors_writer, &torch_writer, &zarr_writer};

const struct writer *writer_named(const char *name) {
    for (size_t index = 0; index < COUNT_OF(writers); index++)
        if (strcmp(writers[index]->name, name) == 0)
            return writers[index];
    return NULL;
}

const struct writer *writer_for_ending(const char *ending) {
    for (size_t index = 0; index < COUNT_OF(writers); index++)
        for (const char *const *own = writers[index]->endings; *own; own++)
            if (strcasecmp(*own, ending) == 0)
                return writers[index];
    return NULL;
}

uint64_t frame_position(const struct frame *frame) {
    return frame->start + frame->pending.length;
}

static void flush(struct frame *frame) {
    if (!frame->status && frame->pending.has_failed)
        frame->status = FAIL(frame->error, DUCT_ERROR_MEMORY, "out of host memory");
    if (!frame->status && frame->write && frame->pending.length)
        frame->status = frame->write(frame->context, frame->start, &frame->pending, frame->error);
    frame->start = frame_position(frame);
    frame->pending.length = 0;
}

void frame_leave_room(struct frame *frame, struct outgoing_tensor *tensor) {
    flush(frame);
    tensor->info.offset = frame->start;
    frame->start += tensor->info.nbytes;
}

duct_status writer_frame(const struct writer *writer, const struct outgoing_file *file,
                         struct frame *frame) {
    writer->frame(file, frame);
    flush(frame);
    bytes_free(&frame->pending);
    return frame->status;
}
