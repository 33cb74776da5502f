#include "transform/chunk/shard.h"

#include "base/array.h"
#include "base/buffer_pool.h"
#include "base/bytes.h"
#include "base/error.h"
#include "transform/box.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

duct_status shard_find_index(const struct stage *stage, uint64_t shard_bytes,
                             struct shard_entry *place, duct_error *error) {
    uint64_t length = stage->index->stored.nbytes;
    if (shard_bytes < length)
        return FAIL(error, DUCT_ERROR_FORMAT,
                    "the shard is truncated: it has %" PRIu64
                    " bytes, but its index alone %" PRIu64,
                    shard_bytes, length);
    *place = (struct shard_entry){stage->is_at_start ? 0 : shard_bytes - length, length};
    return DUCT_OK;
}

duct_status shard_decode_index(const struct stage *stage, const unsigned char *stored,
                               unsigned char *index, duct_error *error) {
    duct_status status =
        coding_decode(stage->index, stored, stage->index->stored.nbytes, index, error);
    return WITH_PREFIX(status, error, "the shard's index");
}

static size_t place_in_index(const struct stage *stage, const uint64_t *position) {
    const struct coding *outer = stage->outer;
    size_t place = 0;
    for (uint32_t axis = 0; axis < outer->rank; axis++)
        place += position[axis] % outer->shape[axis] / stage->inner->shape[axis] *
                 (uint64_t)stage->index->strides[axis];
    return place;
}

duct_status shard_look_up(const struct stage *stage, const unsigned char *index,
                          uint64_t shard_bytes, const uint64_t *position, struct shard_entry *entry,
                          duct_error *error) {
    const struct coding *outer = stage->outer;
    index += place_in_index(stage, position);
    *entry = (struct shard_entry){number_at(index, sizeof(uint64_t)),
                                  number_at(index + stage->index->strides[outer->rank], 8)};
    if ((entry->offset == SHARD_ABSENT && entry->length == SHARD_ABSENT) ||
        (entry->offset <= shard_bytes && entry->length <= shard_bytes - entry->offset))
        return DUCT_OK;
    return FAIL(error, DUCT_ERROR_FORMAT,
                "the shard is damaged: it has %" PRIu64 " bytes, but its index places %" PRIu64
                " at %" PRIu64,
                shard_bytes, entry->length, entry->offset);
}

static bool step_to_next_chunk(const struct stage *stage, uint64_t *position) {
    for (uint32_t axis = stage->outer->rank; axis-- > 0; position[axis] = 0)
        if ((position[axis] += stage->inner->shape[axis]) < stage->outer->shape[axis])
            return true;
    return false;
}

/* NULL stands for the fill value. */
static void place_chunk(const struct stage *stage, const uint64_t *position,
                        const unsigned char *chunk, unsigned char *shard) {
    const struct coding *inner = stage->inner;
    const int64_t *strides = stage->outer->strides;
    struct box box;
    box.rank = 0;
    for (uint32_t axis = 0; axis < inner->rank; axis++) {
        box_add_axis(&box, inner->shape[axis], chunk ? inner->strides[axis] : 0, strides[axis]);
        shard += position[axis] * (uint64_t)strides[axis];
    }
    box_copy(&box, inner->item_bytes, shard, chunk ? chunk : inner->fill);
}

static duct_status decode_chunks(const struct stage *stage, const unsigned char *index,
                                 unsigned char *chunk, const struct decoding *decoding,
                                 duct_error *error) {
    uint64_t position[LIMIT_RANK] = {0};
    duct_status status;
    do {
        struct shard_entry entry;
        status = shard_look_up(stage, index, decoding->input_bytes, position, &entry, error);
        bool is_stored = !status && entry.offset != SHARD_ABSENT;
        if (is_stored)
            status = coding_decode(stage->inner, decoding->input + entry.offset, entry.length,
                                   chunk, error);
        if (!status)
            place_chunk(stage, position, is_stored ? chunk : NULL, decoding->output);
    } while (!status && step_to_next_chunk(stage, position));
    return status;
}

/* For a shard that must be decoded whole, because another codec follows it. */
static duct_status decode_whole(const struct stage *stage, struct decoding *decoding,
                                duct_error *error) {
    struct pooled_buffer index = {0}, chunk = {0};
    struct shard_entry place;
    duct_status status = shard_find_index(stage, decoding->input_bytes, &place, error);
    if (!status && (!buffer_pool_take(&index, stage->index->nbytes) ||
                    !buffer_pool_take(&chunk, stage->inner->nbytes)))
        status = FAIL(error, DUCT_ERROR_MEMORY, "%s", codec_lacks_memory);
    if (!status)
        status = shard_decode_index(stage, decoding->input + place.offset, index.data, error);
    if (!status)
        status = decode_chunks(stage, index.data, chunk.data, decoding, error);
    buffer_pool_return(&index);
    buffer_pool_return(&chunk);
    return status;
}

/* A walk through the levels of one stored object. */
struct walk {
    uint64_t steps[LIMIT_RANK]; /* between neighbours in the list of chunks */
    const struct coding *innermost;
    struct iovec *chunks;
    struct shard_parts *parts;
};

static void begin_walk(struct walk *walk, const struct coding *object,
                       const struct coding *innermost) {
    walk->innermost = innermost;
    uint64_t step = 1;
    for (uint32_t axis = object->rank; axis-- > 0;) {
        walk->steps[axis] = step;
        step *= object->shape[axis] / innermost->shape[axis];
    }
}

static const struct coding *innermost_of(const struct coding *coding) {
    while (coding_is_shard(coding))
        coding = coding->stages->inner;
    return coding;
}

static size_t chunks_before(const struct walk *walk, const uint64_t *position) {
    size_t count = 0;
    for (uint32_t axis = 0; axis < walk->innermost->rank; axis++)
        count += position[axis] / walk->innermost->shape[axis] * walk->steps[axis];
    return count;
}

static duct_status split(const struct walk *walk, const struct coding *coding, size_t first,
                         struct iovec stored, duct_error *error) {
    if (coding == walk->innermost) {
        walk->chunks[first] = stored;
        return stored.iov_len ? DUCT_OK
                              : FAIL(error, DUCT_ERROR_FORMAT, "the chunk is damaged: it is empty");
    }
    const struct stage *stage = coding->stages;
    unsigned char *bytes = stored.iov_base;
    struct pooled_buffer index = {0};
    struct shard_entry entry;
    duct_status status = shard_find_index(stage, stored.iov_len, &entry, error);
    if (!status)
        status = buffer_pool_take(&index, stage->index->nbytes)
                     ? shard_decode_index(stage, bytes + entry.offset, index.data, error)
                     : fail_memory(error);
    uint64_t position[LIMIT_RANK] = {0};
    for (bool has_more = !status; has_more;) {
        status = shard_look_up(stage, index.data, stored.iov_len, position, &entry, error);
        if (!status && entry.offset != SHARD_ABSENT)
            status = split(walk, stage->inner, first + chunks_before(walk, position),
                           (struct iovec){bytes + entry.offset, entry.length}, error);
        has_more = !status && step_to_next_chunk(stage, position);
    }
    buffer_pool_return(&index);
    return status;
}

duct_status shard_split(const struct coding *coding, struct iovec stored, struct iovec *chunks,
                        duct_error *error) {
    struct walk walk = {.chunks = chunks};
    begin_walk(&walk, coding, innermost_of(coding));
    return split(&walk, coding, 0, stored, error);
}

static bool add_part(struct shard_parts *parts, struct iovec part) {
    if (!array_reserve(&parts->all, &parts->capacity, parts->count + 1, sizeof part))
        return false;
    parts->all[parts->count++] = part;
    parts->nbytes += part.iov_len;
    return true;
}

static bool encode_index(const struct stage *stage, const unsigned char *index,
                         struct shard_parts *parts, size_t part) {
    struct pooled_buffer stored = {0};
    size_t length;
    bool is_done = coding_encode(stage->index, index, &stored, &length) &&
                   (parts->all[part].iov_base = arena_copy(&parts->indexes, stored.data, length));
    buffer_pool_return(&stored);
    return is_done;
}

/* Adds nothing for a shard without chunks, unless it `must_exist`. */
static bool join(const struct walk *walk, const struct stage *stage, size_t first,
                 bool must_exist) {
    struct shard_parts *parts = walk->parts;
    size_t first_part = parts->count;
    uint64_t start = parts->nbytes, position[LIMIT_RANK] = {0};
    struct iovec room = {NULL, stage->index->stored.nbytes};
    struct pooled_buffer index = {0};
    bool is_done = buffer_pool_take(&index, stage->index->nbytes) &&
                   (!stage->is_at_start || add_part(parts, room));
    for (bool has_more = is_done; has_more;) {
        size_t number = first + chunks_before(walk, position);
        uint64_t before = parts->nbytes;
        if (stage->inner != walk->innermost)
            is_done = join(walk, stage->inner->stages, number, false);
        else if (walk->chunks[number].iov_len)
            is_done = add_part(parts, walk->chunks[number]);
        struct shard_entry entry = {before - start, parts->nbytes - before};
        if (!entry.length)
            entry = (struct shard_entry){SHARD_ABSENT, SHARD_ABSENT};
        unsigned char *place = index.data + place_in_index(stage, position);
        memcpy(place, &entry.offset, sizeof entry.offset);
        memcpy(place + stage->index->strides[stage->outer->rank], &entry.length,
               sizeof entry.length);
        has_more = is_done && step_to_next_chunk(stage, position);
    }
    is_done = is_done && (stage->is_at_start || add_part(parts, room));
    if (is_done && parts->count == first_part + 1 && !must_exist) {
        parts->count = first_part;
        parts->nbytes = start;
    } else if (is_done) {
        is_done = encode_index(stage, index.data, parts,
                               stage->is_at_start ? first_part : parts->count - 1);
    }
    buffer_pool_return(&index);
    return is_done;
}

bool shard_join(const struct coding *coding, const struct iovec *chunks, bool must_exist,
                struct shard_parts *parts) {
    if (!coding_is_shard(coding))
        return !chunks->iov_len || add_part(parts, *chunks);
    struct walk walk = {.chunks = (struct iovec *)chunks, .parts = parts};
    begin_walk(&walk, coding, innermost_of(coding));
    return join(&walk, coding->stages, 0, must_exist);
}

void shard_parts_free(struct shard_parts *parts) {
    free(parts->all);
    arena_free(&parts->indexes);
    *parts = (struct shard_parts){0};
}

/* Keeps the stored bytes in the parts' arena. */
static bool encode_inner(const struct stage *stage, const uint64_t *position,
                         const unsigned char *shard, struct shard_parts *parts,
                         struct iovec *result) {
    const struct coding *inner = stage->inner;
    struct box box;
    box.rank = 0;
    for (uint32_t axis = 0; axis < inner->rank; axis++) {
        box_add_axis(&box, inner->shape[axis], stage->outer->strides[axis], inner->strides[axis]);
        shard += position[axis] * (uint64_t)stage->outer->strides[axis];
    }
    struct pooled_buffer chunk = {0}, stored = {0};
    bool is_done = buffer_pool_take(&chunk, inner->nbytes);
    if (is_done)
        box_copy(&box, inner->item_bytes, chunk.data, shard);
    if (is_done && !coding_is_fill(inner, chunk.data))
        is_done = coding_encode(inner, chunk.data, &stored, &result->iov_len) &&
                  (result->iov_base = arena_copy(&parts->indexes, stored.data, result->iov_len));
    buffer_pool_return(&chunk);
    buffer_pool_return(&stored);
    return is_done;
}

static bool encode_whole(const struct stage *stage, struct decoding *work) {
    struct shard_parts parts = {0};
    struct walk walk = {
        .chunks = calloc(stage->outer->nbytes / stage->inner->nbytes, sizeof(struct iovec)),
        .parts = &parts};
    begin_walk(&walk, stage->outer, stage->inner);
    uint64_t position[LIMIT_RANK] = {0};
    bool is_done = walk.chunks != NULL;
    for (bool has_more = is_done; has_more;) {
        is_done = encode_inner(stage, position, work->input, &parts,
                               &walk.chunks[chunks_before(&walk, position)]);
        has_more = is_done && step_to_next_chunk(stage, position);
    }
    is_done = is_done && join(&walk, stage, 0, true);
    work->output_bytes = 0;
    for (size_t index = 0; is_done && index < parts.count; index++) {
        memcpy(work->output + work->output_bytes, parts.all[index].iov_base,
               parts.all[index].iov_len);
        work->output_bytes += parts.all[index].iov_len;
    }
    free(walk.chunks);
    shard_parts_free(&parts);
    return is_done;
}

const struct codec shard_codec = {
    .name = "shard", .decode_nested = decode_whole, .encode = encode_whole};
