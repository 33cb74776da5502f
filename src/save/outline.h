/* A file as it will be, but with zeros for its tensors. Messages name no file. */
#pragma once

#include "format/writer.h"
#include "store/object.h"

/* The bytes between two tensors. */
struct stretch {
    uint64_t offset, length;
    size_t start, kept_length; /* in the framing, which leaves out the zeros at its end */
};

struct outline {
    struct store_object object; /* can be read */
    struct bytes framing;
    struct stretch *stretches;
    size_t count, capacity;
};

/* Places the tensors too. Free the outline also after a failure. */
duct_status outline_make(const struct writer *writer, const struct outgoing_file *file,
                         struct outline *outline, duct_error *error);

/* Fills in a tensor's CRC wherever the framing has it. */
void outline_set_crc(struct outline *outline, const struct outgoing_tensor *tensor);

void outline_free(struct outline *outline);
