/* The way from a chunk's elements to its stored bytes. */
#include "base/arithmetic.h"
#include "base/error.h"
#include "transform/chunk/coding.h"
#include "transform/chunk/packing.h"

#include <string.h>

static duct_status check_stage(const struct stage *stage, duct_error *error) {
    const struct codec *codec = stage->codec;
    duct_status status = codec_check_presence(codec, error);
    if (!status && (!codec->encode || (codec->can_encode && !codec->can_encode(stage))))
        return FAIL(error, DUCT_ERROR_UNSUPPORTED,
                    "its codec '%s' has settings with which tensorduct cannot encode", codec->name);
    if (!status && codec == &shard_codec && !(status = coding_check_encoders(stage->inner, error)))
        status = coding_check_encoders(stage->index, error);
    return status;
}

duct_status coding_check_encoders(const struct coding *coding, duct_error *error) {
    duct_status status = DUCT_OK;
    for (size_t index = 0; !status && index < coding->stage_count; index++)
        status = check_stage(&coding->stages[index], error);
    for (size_t index = 0; !status && index < coding->rounding_count; index++)
        status = check_stage(&coding->roundings[index], error);
    return status;
}

bool coding_is_fill(const struct coding *coding, const unsigned char *chunk) {
    size_t width = coding->item_bytes;
    return memcmp(chunk, coding->fill, width) == 0 &&
           memcmp(chunk, chunk + width, coding->nbytes - width) == 0;
}

/* The bytes between two stages. They are the caller's until a stage has run. */
struct progress {
    const unsigned char *data;
    size_t nbytes;
    struct pooled_buffer held, spare;
};

static bool run_stage(const struct stage *stage, size_t room, struct progress *progress) {
    if (stage->codec == &blosc_codec)
        room = larger(room, packing_room(progress->nbytes));
    bool is_in_place = stage->codec->only_checks && !stage->is_at_start &&
                       progress->held.capacity >= progress->nbytes + CHECKSUM_BYTES;
    if (!is_in_place) {
        struct pooled_buffer next = progress->spare;
        progress->spare = progress->held;
        progress->held = next;
        if (!buffer_pool_take(&progress->held, room + CHECKSUM_BYTES))
            return false;
    }
    struct decoding work = {progress->data, progress->nbytes, progress->held.data, room};
    bool is_done = stage->codec->encode(stage, &work);
    progress->data = work.output;
    progress->nbytes = work.output_bytes;
    return is_done;
}

/* Stored bytes may wait long for the rest of their shard, so they keep little room to spare. */
static bool hand_over(struct progress *progress, struct pooled_buffer *stored) {
    if (progress->held.data && progress->nbytes >= progress->held.capacity / 2) {
        *stored = progress->held;
        progress->held = (struct pooled_buffer){0};
        return true;
    }
    return buffer_pool_take(stored, progress->nbytes) &&
           memcpy(stored->data, progress->data, progress->nbytes);
}

bool coding_encode(const struct coding *coding, const unsigned char *chunk,
                   struct pooled_buffer *stored, size_t *stored_bytes) {
    struct progress progress = {.data = chunk, .nbytes = coding->nbytes};
    bool is_done = true;
    for (size_t index = 0, rounded = 0; is_done && index <= coding->stage_count; index++) {
        while (is_done && rounded < coding->rounding_count &&
               coding->roundings[rounded].place == index)
            is_done = run_stage(&coding->roundings[rounded++], progress.nbytes, &progress);
        if (!is_done || index == coding->stage_count)
            break;
        const struct stage *stage = &coding->stages[index];
        is_done = run_stage(
            stage, (index + 1 < coding->stage_count ? stage[1].decoded : coding->stored).nbytes,
            &progress);
    }
    is_done = is_done && hand_over(&progress, stored);
    *stored_bytes = progress.nbytes;
    buffer_pool_return(&progress.held);
    buffer_pool_return(&progress.spare);
    return is_done;
}
