/* Writes a zip archive of uncompressed members, from the frame's current position on. */
#pragma once

#include "format/writer.h"

struct zip_writer {
    struct frame *frame;
    uint64_t start, count;
    struct bytes directory;
};

struct zip_writer zip_begin(struct frame *frame);
void zip_add_bytes(struct zip_writer *zip, const char *name, const void *data, size_t length);

/* The tensor's data starts at a multiple of FRAME_ALIGNMENT in the file. Its CRC follows it, as
 * in torch's own files, so that an archive can be written from front to back. */
void zip_add_tensor(struct zip_writer *zip, const char *name, struct outgoing_tensor *tensor);

/* Takes the archive's tensors again. */
void zip_end(struct zip_writer *zip, struct outgoing_tensor *tensors, size_t count);
