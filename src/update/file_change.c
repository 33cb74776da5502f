#include "update/file_change.h"

#include "base/arithmetic.h"
#include "base/array.h"
#include "base/error.h"
#include "base/thread.h"
#include "format/zarr/keys.h"
#include "transform/chunk/shard.h"
#include "update/filter_check.h"

/* Less does not repay starting a thread. */
#define BYTES_PER_THREAD MIB
/* Sending more in vain costs more than asking first. */
#define MOST_GUESSED_BYTES (4 * MIB)

void patch_apply(const struct patch *patch, const struct coding *coding, unsigned char *chunk) {
    int64_t strides[LIMIT_RANK];
    uint64_t stride = coding->item_bytes;
    for (uint32_t axis = coding->rank; axis-- > 0; stride *= patch->count[axis])
        strides[axis] = (int64_t)stride;
    struct box box;
    box.rank = 0;
    for (uint32_t axis = 0; axis < coding->rank; axis++) {
        uint64_t each = (uint64_t)coding->strides[axis];
        box_add_axis(&box, patch->count[axis], strides[axis], (int64_t)(each * patch->step[axis]));
        chunk += patch->first[axis] * each;
    }
    box_copy(&box, coding->item_bytes, chunk, patch->data);
}

void chunk_clear(const struct coding *coding, unsigned char *chunk) {
    struct box box;
    box.rank = 0;
    box_add_axis(&box, coding->nbytes / coding->item_bytes, 0, (int64_t)coding->item_bytes);
    box_copy(&box, coding->item_bytes, chunk, coding->fill);
}

/* A fill value that nobody wrote, such as an edge chunk's padding, need not survive the filters. */
static duct_status check_filters(const struct target *target, const unsigned char *chunk,
                                 const struct patch *written, struct iovec stored,
                                 duct_error *error) {
    const struct coding *coding = chunked_array_coding(target->array);
    duct_dtype dtype = target->info->dtype;
    if (!filters_may_lose(coding, dtype))
        return DUCT_OK;
    struct pooled_buffer decoded = {0}, expected = {0};
    duct_status status =
        buffer_pool_take(&decoded, coding->nbytes) && buffer_pool_take(&expected, coding->nbytes)
            ? coding_decode(coding, stored.iov_base, stored.iov_len, decoded.data, error)
            : fail_memory(error);
    for (size_t at = 0, width = coding->item_bytes; !status && at < coding->nbytes; at += width)
        memcpy(expected.data + at,
               (memcmp(chunk + at, coding->fill, width) ? chunk : decoded.data) + at, width);
    if (!status && written)
        patch_apply(written, coding, expected.data);
    if (!status)
        status = filters_compare(coding, dtype, expected.data, decoded.data, error);
    buffer_pool_return(&decoded);
    buffer_pool_return(&expected);
    return status;
}

/* Where version 2 has no fill value, a missing chunk's elements are undefined. */
duct_status chunk_encode(const struct target *target, const unsigned char *chunk,
                         const struct patch *written, struct pooled_buffer *stored, size_t *nbytes,
                         duct_error *error) {
    const struct coding *coding = chunked_array_coding(target->array);
    *nbytes = 0;
    if (target->info->fill_value && coding_is_fill(coding, chunk))
        return DUCT_OK;
    return coding_encode(coding, chunk, stored, nbytes)
               ? check_filters(target, chunk, written, (struct iovec){stored->data, *nbytes}, error)
               : fail_memory(error);
}

struct file_change *file_change_create(uint32_t rank) {
    return calloc(1, sizeof(struct file_change) + rank * sizeof(uint64_t));
}

void file_change_free(struct file_change *change) {
    for (struct chunk_change *chunk; change && (chunk = change->chunks);) {
        change->chunks = chunk->next;
        buffer_pool_return(&chunk->memory);
        free(chunk);
    }
    free(change);
}

/* An old chunk that is decoded, changed and encoded again. */
struct merge {
    size_t place;
    const struct chunk_change *patch; /* NULL if it is trimmed */
    struct pooled_buffer stored;
};

/* One attempt at a file's new bytes. */
struct draft {
    const struct target *target;
    const struct file_change *change;
    char key[ZARR_CHUNK_NAME_BYTES];
    struct old_object old;
    struct iovec *chunks;
    struct merge *merges;
    size_t merge_count, merge_capacity;
    atomic_bool has_changed;
    struct shard_parts parts;
    struct pooled_buffer blank; /* an encoded chunk of fill values */
};

static void clear_draft(struct draft *draft) {
    old_object_release(&draft->old);
    free(draft->chunks);
    for (size_t index = 0; index < draft->merge_count; index++)
        buffer_pool_return(&draft->merges[index].stored);
    free(draft->merges);
    shard_parts_free(&draft->parts);
    buffer_pool_return(&draft->blank);
}

/* How much of a chunk, on each axis, lies within the kept shape. Returns its elements. */
static uint64_t find_kept(const struct draft *draft, size_t place, uint64_t *kept) {
    const struct grid *grid = &draft->target->array->grid;
    const uint64_t *chunk_shape = grid->cells[grid->level_count - 1];
    uint64_t elements = 1;
    for (uint32_t axis = grid->rank; axis-- > 0;) {
        uint64_t across = grid->cells[0][axis] / chunk_shape[axis];
        uint64_t origin = draft->change->origin[axis] + place % across * chunk_shape[axis];
        uint64_t end = draft->change->kept_shape[axis];
        place /= across;
        elements *= kept[axis] = smaller(chunk_shape[axis], end - smaller(origin, end));
    }
    return elements;
}

/* Says whether that has changed anything. */
static bool trim(const struct draft *draft, size_t place, const unsigned char *old,
                 unsigned char *chunk) {
    const struct coding *coding = chunked_array_coding(draft->target->array);
    uint64_t kept[LIMIT_RANK] = {0};
    find_kept(draft, place, kept);
    struct box box;
    box.rank = 0;
    for (uint32_t axis = 0; axis < coding->rank; axis++)
        box_add_axis(&box, kept[axis], coding->strides[axis], coding->strides[axis]);
    chunk_clear(coding, chunk);
    box_copy(&box, coding->item_bytes, chunk, old);
    return memcmp(chunk, old, coding->nbytes) != 0;
}

static duct_status merge_chunk(void *context, size_t index, duct_error *error) {
    struct draft *draft = context;
    struct merge *merge = &draft->merges[index];
    const struct coding *coding = chunked_array_coding(draft->target->array);
    const struct chunk_change *patch = merge->patch;
    struct iovec *stored = &draft->chunks[merge->place];
    struct pooled_buffer old = {0}, trimmed = {0};
    duct_status status = buffer_pool_take(&old, coding->nbytes) &&
                                 (patch || buffer_pool_take(&trimmed, coding->nbytes))
                             ? DUCT_OK
                             : fail_memory(error);
    if (!status && stored->iov_len)
        status = coding_decode(coding, stored->iov_base, stored->iov_len, old.data, error);
    else if (!status)
        chunk_clear(coding, old.data);
    struct patch written = {0};
    if (!status && patch) {
        written = (struct patch){patch->bounds, patch->bounds + coding->rank, draft->change->steps,
                                 patch->memory.data};
        patch_apply(&written, coding, old.data);
    }
    if (!status && (patch || trim(draft, merge->place, old.data, trimmed.data))) {
        draft->has_changed = true;
        status = chunk_encode(draft->target, patch ? old.data : trimmed.data,
                              patch ? &written : NULL, &merge->stored, &stored->iov_len, error);
        stored->iov_base = merge->stored.data;
    }
    buffer_pool_return(&old);
    buffer_pool_return(&trimmed);
    return status;
}

static bool add_merge(struct draft *draft, size_t place, const struct chunk_change *patch) {
    if (!array_reserve(&draft->merges, &draft->merge_capacity, draft->merge_count + 1,
                       sizeof *draft->merges))
        return false;
    draft->merges[draft->merge_count++] = (struct merge){.place = place, .patch = patch};
    return true;
}

static bool list_changes(struct draft *draft) {
    const struct grid *grid = &draft->target->array->grid;
    for (const struct chunk_change *chunk = draft->change->chunks; chunk; chunk = chunk->next) {
        draft->has_changed = true;
        if (!chunk->is_patch)
            draft->chunks[chunk->place] = (struct iovec){chunk->memory.data, chunk->nbytes};
        else if (!add_merge(draft, chunk->place, chunk))
            return false;
    }
    for (size_t place = 0; draft->change->kept_shape && place < grid->chunks_in_cell[0]; place++) {
        if (!draft->chunks[place].iov_len)
            continue;
        uint64_t kept[LIMIT_RANK], nbytes = find_kept(draft, place, kept) * grid->item_bytes;
        if (!nbytes) {
            draft->chunks[place].iov_len = 0;
            draft->has_changed = true;
        } else if (nbytes < grid->chunk_bytes && !add_merge(draft, place, NULL)) {
            return false;
        }
    }
    return true;
}

/* Messages name no file. */
static duct_status compose(struct draft *draft, unsigned threads, duct_error *error) {
    const struct chunked_array *array = draft->target->array;
    if (!(draft->chunks = calloc(array->grid.chunks_in_cell[0], sizeof *draft->chunks)))
        return fail_memory(error);
    duct_status status =
        draft->old.is_there ? shard_split(array->codings[0],
                                          (struct iovec){draft->old.memory.data, draft->old.nbytes},
                                          draft->chunks, error)
                            : DUCT_OK;
    if (status || !list_changes(draft))
        return status ? status : fail_memory(error);
    uint64_t shares = 1 + draft->merge_count * array->grid.chunk_bytes / BYTES_PER_THREAD;
    status = thread_for_each(draft->merge_count, (unsigned)smaller(threads, shares), merge_chunk,
                             draft, error);
    return status || shard_join(array->codings[0], draft->chunks, false, &draft->parts)
               ? status
               : fail_memory(error);
}

/* Makes the parts a chunk of fill values, or a shard without chunks. Leaves none if the filters
 * cannot store the fill value. Messages name no file. */
static duct_status compose_blank(struct draft *draft, duct_error *error) {
    const struct coding *coding = draft->target->array->codings[0];
    struct pooled_buffer chunk = {0};
    duct_status status = DUCT_OK;
    if (!coding_is_shard(coding)) {
        size_t nbytes = 0;
        if (!buffer_pool_take(&chunk, coding->nbytes))
            return fail_memory(error);
        chunk_clear(coding, chunk.data);
        status = coding_encode(coding, chunk.data, &draft->blank, &nbytes)
                     ? coding_decode(coding, draft->blank.data, nbytes, chunk.data, error)
                     : fail_memory(error);
        if (!status && coding_is_fill(coding, chunk.data))
            *draft->chunks = (struct iovec){draft->blank.data, nbytes};
        buffer_pool_return(&chunk);
    }
    return status || shard_join(coding, draft->chunks, true, &draft->parts) ? status
                                                                            : fail_memory(error);
}

/* In a bucket every replacement has a condition, so that a delayed attempt cannot undo a later
 * write. A resize needs one anywhere. */
static bool needs_condition(const struct draft *draft, const struct mutable_folder *folder) {
    return !draft->change->is_whole || draft->change->kept_shape || folder->remote;
}

/* While files are missing, the next is guessed to be so too, which spares a request. */
static duct_status find_version(struct draft *draft, struct mutable_folder *folder, bool may_guess,
                                duct_error *error) {
    if (!may_guess || !folder->was_missing || !draft->parts.count ||
        draft->parts.nbytes > MOST_GUESSED_BYTES)
        return mutable_folder_look(folder, draft->key, &draft->old, error);
    draft->old.version.state = VERSION_ABSENT;
    return DUCT_OK;
}

/* Resizes meet the blanks of earlier ones again and again. */
static duct_status compare_with_blank(struct draft *draft, struct mutable_folder *folder,
                                      duct_error *error) {
    const struct iovec *blank = draft->parts.all;
    if (draft->parts.count != 1 || draft->old.version.size != blank->iov_len)
        return DUCT_OK;
    duct_status status = mutable_folder_read(folder, draft->key, INT64_MAX, &draft->old, error);
    draft->has_changed = status || draft->old.nbytes != blank->iov_len ||
                         memcmp(draft->old.memory.data, blank->iov_base, blank->iov_len) != 0;
    return status;
}

/* An object in a bucket is overwritten with a blank, not removed. MinIO ignores the condition of a
 * removal, and that of a replacement once the object is gone. */
static duct_status make_draft(struct draft *draft, struct mutable_folder *folder, bool may_guess,
                              unsigned threads, duct_error *error) {
    target_key(draft->target, draft->change->origin, draft->key);
    const struct coding *coding = draft->target->array->codings[0];
    uint64_t most_bytes = coding_is_shard(coding) ? INT64_MAX : coding->stored.nbytes;
    duct_status status =
        draft->change->is_whole
            ? DUCT_OK
            : mutable_folder_read(folder, draft->key, most_bytes, &draft->old, error);
    if (!status && (status = compose(draft, threads, error)))
        store_name_key(folder->reader, draft->key, error);
    draft->has_changed |= draft->change->is_whole;
    if (!status && draft->change->is_whole && needs_condition(draft, folder))
        status = find_version(draft, folder, may_guess, error);
    if (status || !folder->remote || !draft->has_changed || !draft->old.is_there ||
        draft->parts.count)
        return status;
    if ((status = compose_blank(draft, error)))
        store_name_key(folder->reader, draft->key, error);
    else if (draft->change->is_whole && draft->change->kept_shape)
        status = compare_with_blank(draft, folder, error);
    return status;
}

static bool needs_replacing(const struct draft *draft, const struct mutable_folder *folder) {
    return draft->has_changed &&
           (draft->old.is_there || draft->parts.count || !needs_condition(draft, folder));
}

/* Leaves the changes that have lost in `changes`. */
static duct_status attempt(const struct target *target, struct mutable_folder *folder,
                           const struct file_change **changes, size_t *count, bool is_first,
                           unsigned threads, duct_error *error) {
    struct draft drafts[MOST_FILES_IN_COMMIT];
    struct replacement replacements[MOST_FILES_IN_COMMIT];
    size_t made = 0;
    duct_status status = DUCT_OK;
    for (size_t index = 0; !status && index < *count; index++) {
        struct draft *draft = &drafts[made];
        *draft = (struct draft){.target = target, .change = changes[index]};
        status = make_draft(draft, folder, is_first, threads, error);
        if (status || !needs_replacing(draft, folder))
            clear_draft(draft);
        else
            replacements[made++] =
                (struct replacement){.key = draft->key,
                                     .parts = draft->parts.all,
                                     .count = draft->parts.count,
                                     .old = needs_condition(draft, folder) ? &draft->old : NULL};
    }
    /* If another process has grown the array by now, what was to be cleared may be its data. */
    if (!status && made && drafts->change->kept_shape)
        status = target_check(target, error);
    if (!status)
        status = mutable_folder_replace(folder, replacements, made, error);
    *count = 0;
    for (size_t index = 0; index < made; index++) {
        if (replacements[index].has_lost)
            changes[(*count)++] = drafts[index].change;
        clear_draft(&drafts[index]);
    }
    return status;
}

duct_status file_changes_commit(const struct target *target, struct mutable_folder *folder,
                                struct file_change *const *changes, size_t count, unsigned threads,
                                duct_error *error) {
    const struct file_change *left[MOST_FILES_IN_COMMIT];
    for (size_t index = 0; index < count; index++)
        left[index] = changes[index];
    duct_status status = attempt(target, folder, left, &count, true, threads, error);
    for (unsigned losses = 1; !status && count; losses++) {
        char key[ZARR_CHUNK_NAME_BYTES];
        target_key(target, left[0]->origin, key);
        if (!(status = mutable_folder_back_off(folder, key, losses, error)))
            status = attempt(target, folder, left, &count, false, threads, error);
    }
    return status;
}
