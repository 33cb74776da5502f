#include "format/zarr/cut.h"

#include "base/arithmetic.h"
#include "base/error.h"
#include "transform/chunk/shard.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

/* A chunk fits a staging slot of the default size. */
#define CHUNK_BYTES (2 * MIB)
/* Large enough that there are few files to list and sync, and small enough that each soon leaves
 * the page cache. */
#define SHARD_BYTES (256 * MIB)
enum { MOST_DIGITS = 18 };

/* Returns where the length ends, at a comma or at the end of the text. NULL if there is none. */
static const char *parse_length(const char *text, uint64_t *length) {
    text += strspn(text, " ");
    bool is_whole = strncmp(text, "-1", 2) == 0;
    size_t digits = is_whole ? 2 : strspn(text, "0123456789");
    *length = is_whole ? WHOLE_AXIS : strtoull(text, NULL, 10);
    const char *end = text + digits + strspn(text + digits, " ");
    return digits && digits <= MOST_DIGITS && *length && (!*end || *end == ',') ? end : NULL;
}

/* A name ends at the first "=" that a length follows, so it may hold commas. */
static const char *parse_named(const char *text, size_t *name_bytes, uint64_t *length) {
    const char *end = NULL;
    for (const char *sign = text; !end && (sign = strchr(sign, '=')); sign++) {
        *name_bytes = (size_t)(sign - text);
        end = parse_length(sign + 1, length);
    }
    return end;
}

static duct_status parse_lengths(struct axis_lengths *lengths, const char *text,
                                 struct arena *arena, duct_error *error) {
    size_t most = 1;
    for (const char *comma = text; (comma = strchr(comma, ',')); comma++)
        most++;
    if (!(lengths->each = arena_allocate(arena, most * sizeof *lengths->each)))
        return fail_memory(error);
    lengths->is_given = true;
    bool is_named = strchr(text, '=');
    for (const char *at = text;; at++) {
        struct axis_length *each = &lengths->each[lengths->count++];
        *each = (struct axis_length){0};
        const char *name = at + strspn(at, " ");
        size_t name_bytes = 0;
        at = is_named ? parse_named(name, &name_bytes, &each->length)
                      : parse_length(at, &each->length);
        if (!at)
            return FAIL(error, DUCT_ERROR_ARGUMENT,
                        "%s is '%.200s', but must be positive lengths such as 1,180,-1 or "
                        "time=1,lat=180, with -1 for a whole axis",
                        lengths->option, text);
        if (is_named && !(each->dimension = arena_copy_text(arena, name, name_bytes)))
            return fail_memory(error);
        if (!*at)
            return DUCT_OK;
    }
}

duct_status zarr_cutting_parse(struct zarr_cutting *cutting, const char *chunks, const char *shards,
                               struct arena *arena, duct_error *error) {
    cutting->chunks.option = "chunks";
    cutting->shards.option = "shards";
    cutting->shards.is_none = shards && strcmp(shards, "none") == 0;
    duct_status status = chunks ? parse_lengths(&cutting->chunks, chunks, arena, error) : DUCT_OK;
    return status || !shards || cutting->shards.is_none
               ? status
               : parse_lengths(&cutting->shards, shards, arena, error);
}

/* Sets the axes that the lengths name. Returns those as bits. */
static uint64_t apply(struct axis_lengths *lengths, const duct_tensor *info, uint64_t *shape) {
    uint64_t named = 0;
    for (uint32_t index = 0; index < lengths->count; index++) {
        struct axis_length *each = &lengths->each[index];
        for (uint32_t axis = 0; axis < info->rank; axis++) {
            const char *name = info->dimension_names ? info->dimension_names[axis] : NULL;
            if (each->dimension ? !name || strcmp(name, each->dimension) != 0
                                : axis != index || lengths->count != info->rank)
                continue;
            each->is_used = true;
            shape[axis] = each->length == WHOLE_AXIS ? larger(info->shape[axis], 1) : each->length;
            named |= (uint64_t)1 << axis;
        }
    }
    return named;
}

static duct_status check_used(const struct axis_lengths *lengths, duct_error *error) {
    for (uint32_t index = 0; index < lengths->count; index++) {
        const struct axis_length *each = &lengths->each[index];
        if (!each->is_used && each->dimension)
            return FAIL(error, DUCT_ERROR_ARGUMENT,
                        "%s names '%.200s', but no array of numbers has such a dimension",
                        lengths->option, each->dimension);
        if (!each->is_used)
            return FAIL(error, DUCT_ERROR_ARGUMENT,
                        "%s has %" PRIu32 " lengths, but no array of numbers has as many axes",
                        lengths->option, lengths->count);
    }
    return DUCT_OK;
}

duct_status zarr_cutting_check_used(const struct zarr_cutting *cutting, duct_error *error) {
    duct_status status = check_used(&cutting->chunks, error);
    return status ? status : check_used(&cutting->shards, error);
}

/* The length, at most `most`, that divides `length` into equal parts with the least padding. */
static uint64_t even_part(uint64_t length, uint64_t most) {
    return divide_up(length, divide_up(length, larger(most, 1)));
}

void zarr_cut_runs(uint32_t rank, const uint64_t *shape, uint64_t item_bytes, uint64_t most_bytes,
                   uint64_t *run) {
    bool is_whole = true; /* so far */
    for (uint32_t axis = rank; axis-- > 0; item_bytes *= run[axis]) {
        uint64_t length = larger(shape[axis], 1);
        run[axis] = is_whole ? even_part(length, most_bytes / item_bytes) : 1;
        is_whole &= run[axis] == length;
    }
}

bool zarr_are_default_chunks(const duct_tensor *info, const uint64_t *chunk_shape) {
    uint64_t run[LIMIT_RANK];
    zarr_cut_runs(info->rank, info->shape, duct_dtype_size(info->dtype), CHUNK_BYTES, run);
    return !info->rank || memcmp(run, chunk_shape, info->rank * sizeof *run) == 0;
}

/* UINT64_MAX if it overflows. */
static uint64_t bytes_of(const duct_tensor *info, const uint64_t *shape) {
    uint64_t nbytes = duct_dtype_size(info->dtype);
    for (uint32_t axis = 0; axis < info->rank; axis++)
        if (!checked_multiply(nbytes, shape[axis], &nbytes))
            return UINT64_MAX;
    return nbytes;
}

/* Shards that are runs of chunks. */
static void choose_shards(struct zarr_array *array, uint64_t file_bytes) {
    const duct_tensor *info = array->info;
    uint64_t counts[LIMIT_RANK] = {0}, *shard = array->shard_shape;
    for (uint32_t axis = 0; axis < info->rank; axis++)
        counts[axis] = divide_up(info->shape[axis], array->chunk_shape[axis]);
    uint64_t entry_bytes = larger(array->chunk_bytes, 2 * sizeof(struct shard_entry));
    zarr_cut_runs(info->rank, counts, entry_bytes, info->nbytes ? file_bytes : 0, shard);
    for (uint32_t axis = 0; axis < info->rank; axis++) {
        array->is_sharded |= shard[axis] > 1;
        shard[axis] *= array->chunk_shape[axis];
    }
}

static duct_status count_chunks_in_shard(struct zarr_array *array, duct_error *error) {
    uint64_t count = 1;
    for (uint32_t axis = 0; axis < array->info->rank; axis++) {
        array->shard_shape[axis] = round_up(array->shard_shape[axis], array->chunk_shape[axis]);
        if (!checked_multiply(count, array->shard_shape[axis] / array->chunk_shape[axis], &count) ||
            count >= LIMIT_SHARD_INDEX_BYTES / sizeof(struct shard_entry))
            return FAIL(error, DUCT_ERROR_LIMIT,
                        "its shards would have so many chunks that their index is over the limit "
                        "of %d bytes",
                        LIMIT_SHARD_INDEX_BYTES);
    }
    array->chunks_in_shard = count;
    return DUCT_OK;
}

/* Whether cells of this shape are contiguous in C order, if the array is counted in `units`. */
static bool are_runs(const duct_tensor *info, const uint64_t *cell, const uint64_t *units,
                     uint32_t *cut) {
    *cut = 0;
    while (*cut + 1 < info->rank && cell[*cut] == (units ? units[*cut] : 1))
        ++*cut;
    for (uint32_t axis = *cut + 1; axis < info->rank; axis++)
        if (units ? cell[axis] < info->shape[axis] : cell[axis] != info->shape[axis])
            return false;
    return true;
}

static bool holds_whole_chunks(const struct zarr_array *array, const uint64_t *shard_shape) {
    for (uint32_t axis = 0; axis < array->info->rank; axis++)
        if (shard_shape[axis] % array->chunk_shape[axis])
            return false;
    return true;
}

/* `shard_shape` and `is_default` are of the array's layout so far. */
static void cut_shards(struct zarr_array *array, const uint64_t *shard_shape, bool is_default,
                       struct zarr_cutting *cutting) {
    const duct_tensor *info = array->info;
    size_t shape_bytes = info->rank * sizeof *shard_shape;
    bool keeps_shards = shard_shape && holds_whole_chunks(array, shard_shape);
    memcpy(array->shard_shape, keeps_shards ? shard_shape : array->chunk_shape, shape_bytes);
    if (cutting->shards.is_none || !info->rank || info->rank == LIMIT_RANK)
        memcpy(array->shard_shape, array->chunk_shape, shape_bytes);
    else if (apply(&cutting->shards, info, array->shard_shape) ||
             (keeps_shards && !cutting->most_file_bytes))
        array->is_sharded = true;
    else if (cutting->most_file_bytes)
        choose_shards(array, cutting->most_file_bytes);
    else if (shard_shape || is_default)
        choose_shards(array, shard_shape ? bytes_of(info, shard_shape) : SHARD_BYTES);
}

duct_status zarr_cut(struct zarr_array *array, const uint64_t *chunk_shape,
                     const uint64_t *shard_shape, struct zarr_cutting *cutting, struct arena *arena,
                     duct_error *error) {
    const duct_tensor *info = array->info;
    uint64_t *chunk = array->chunk_shape = arena_allocate(arena, 2 * sizeof *chunk * info->rank);
    if (!chunk)
        return fail_memory(error);
    array->shard_shape = chunk + info->rank;
    uint64_t most_bytes = cutting->most_file_bytes ? cutting->most_file_bytes : UINT64_MAX;
    bool is_default = !chunk_shape || bytes_of(info, chunk_shape) > most_bytes;
    if (is_default)
        zarr_cut_runs(info->rank, info->shape, duct_dtype_size(info->dtype),
                      smaller(CHUNK_BYTES, most_bytes), chunk);
    else
        memcpy(chunk, chunk_shape, info->rank * sizeof *chunk);
    is_default &= !apply(&cutting->chunks, info, chunk);
    if ((array->chunk_bytes = bytes_of(info, chunk)) > LIMIT_CHUNK_BYTES)
        return FAIL(error, DUCT_ERROR_LIMIT,
                    "its chunks would be over the limit of %d bytes; choose smaller ones",
                    LIMIT_CHUNK_BYTES);
    cut_shards(array, shard_shape, is_default, cutting);
    duct_status status = count_chunks_in_shard(array, error);
    array->has_runs = are_runs(info, chunk, NULL, &array->cut) &&
                      are_runs(info, array->shard_shape, chunk, &(uint32_t){0});
    return status;
}
