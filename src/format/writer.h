/* Lays out a file: its headers and padding, around the space for the tensors. A writer is a struct
 * writer, and an entry in writer_list.c. Messages do not name the file. */
#pragma once

#include "format/json_string.h"
#include "transform/checksum.h"

#include <tensorduct.h>

struct outgoing_tensor {
    duct_tensor info; /* the writer sets `offset`. `stored_dtype` may be NULL */
    const struct outgoing_tensor
        *duplicate_of; /* an earlier tensor of the file with the same elements */
    struct checksum checksum;
    uint64_t crc_offsets[2]; /* where the writer puts that in the framing after it; or 0 */
    uint64_t part_end;
};

struct outgoing_file {
    struct outgoing_tensor *tensors;
    size_t count;
    const char *metadata;        /* or NULL */
    const struct bytes *pickle;  /* the caller's own, or NULL */
    const char *module_versions; /* as in torch/versions.h, or NULL */
};

/* The bytes around the tensors. A writer produces them twice: first to place the tensors, and again
 * to write the bytes once the checksums are known. */
struct frame {
    struct bytes pending;
    uint64_t start; /* the offset of the pending bytes */
    /* NULL on the first pass. */
    duct_status (*write)(void *context, uint64_t offset, const struct bytes *bytes,
                         duct_error *error);
    void *context;
    duct_status status; /* once it is set, nothing more is written */
    duct_error *error;
};

struct writer {
    const char *name;
    const char *const *endings; /* ends with NULL */
    bool has_checksums, shares_duplicates;
    bool is_folder; /* the frame then describes no real file: see save/chunk_sink.h */
    void (*frame)(const struct outgoing_file *file, struct frame *frame);
};

/* Runs the writer. Afterwards `frame->start` is the file's size. */
duct_status writer_frame(const struct writer *writer, const struct outgoing_file *file,
                         struct frame *frame);

/* For the writers. */
uint64_t frame_position(const struct frame *frame);
void frame_leave_room(struct frame *frame, struct outgoing_tensor *tensor);

/* Tensors start at a multiple of this if the format allows, so that O_DIRECT and DMA can move them
 * whole. */
enum { FRAME_ALIGNMENT = 4096 };
