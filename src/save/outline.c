#include "save/outline.h"

#include "base/arithmetic.h"
#include "base/array.h"
#include "base/error.h"

static duct_status add_stretch(void *context, uint64_t offset, const struct bytes *bytes,
                               duct_error *error) {
    struct outline *outline = context;
    size_t length = bytes->length;
    while (length && !bytes->data[length - 1]) /* padding */
        length--;
    struct stretch stretch = {offset, bytes->length, outline->framing.length, length};
    bytes_add(&outline->framing, bytes->data, length);
    if (outline->framing.has_failed ||
        !array_reserve(&outline->stretches, &outline->capacity, outline->count + 1, sizeof stretch))
        return fail_memory(error);
    outline->stretches[outline->count++] = stretch;
    return DUCT_OK;
}

/* The last that does not start after the offset. */
static const struct stretch *stretch_at(const struct outline *outline, uint64_t offset) {
    size_t first = 0;
    for (size_t past = outline->count; past - first > 1;) {
        size_t middle = (first + past) / 2;
        *(outline->stretches[middle].offset <= offset ? &first : &past) = middle;
    }
    return &outline->stretches[first];
}

static duct_status read_part(struct store_object *object, uint64_t offset, unsigned char *data,
                             size_t length, duct_error *error) {
    (void)error;
    const struct outline *outline = (struct outline *)object;
    memset(data, 0, length);
    for (const struct stretch *stretch = stretch_at(outline, offset);
         stretch < outline->stretches + outline->count && stretch->offset < offset + length;
         stretch++) {
        uint64_t from = larger(offset, stretch->offset),
                 to = smaller(offset + length, stretch->offset + stretch->kept_length);
        if (from < to)
            memcpy(data + (from - offset),
                   outline->framing.data + stretch->start + (from - stretch->offset), to - from);
    }
    return DUCT_OK;
}

static duct_status read_parts(struct store_object *object, uint64_t offset, struct iovec *parts,
                              size_t count, duct_error *error) {
    return store_each_part(read_part, object, offset, parts, count, error);
}

static const struct store_reader outline_reader = {.read = read_parts};

duct_status outline_make(const struct writer *writer, const struct outgoing_file *file,
                         struct outline *outline, duct_error *error) {
    *outline = (struct outline){.object.reader = &outline_reader};
    struct frame frame = {.write = add_stretch, .context = outline, .error = error};
    duct_status status = writer_frame(writer, file, &frame);
    outline->object.size = frame.start;
    return status;
}

/* A signature follows each CRC in its stretch, so none is among the zeros that were left out. */
void outline_set_crc(struct outline *outline, const struct outgoing_tensor *tensor) {
    uint32_t crc = tensor->checksum.value;
    for (size_t index = 0; index < COUNT_OF(tensor->crc_offsets); index++) {
        uint64_t offset = tensor->crc_offsets[index];
        const struct stretch *stretch = offset ? stretch_at(outline, offset) : NULL;
        if (stretch)
            memcpy(outline->framing.data + stretch->start + (offset - stretch->offset), &crc,
                   sizeof crc);
    }
}

void outline_free(struct outline *outline) {
    bytes_free(&outline->framing);
    free(outline->stretches);
}
