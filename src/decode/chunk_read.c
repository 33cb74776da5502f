#include "decode/chunk_read.h"

#include "base/arithmetic.h"
#include "base/clock.h"
#include "base/digest.h"
#include "base/error.h"
#include "base/huge_pages.h"
#include "catalog/grid_lists.h"
#include "decode/metadata_watch.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* The threads bound what smaller chunks take together. */
#define LARGE_CHUNK_BYTES (8 * MIB)
/* This fits a slot, and a core's own cache. */
#define LOCAL_PART_BYTES (2 * MIB)
/* Lists take a local raw chunk in slabs this long, each from its first point to its last. */
#define LOCAL_SLAB_BYTES (256 * KIB)
/* Reading a gap this long costs about as much as another request. */
#define LONGEST_GAP (64 * KIB)
/* At a file that changes between its index and its chunks. */
enum { MOST_ATTEMPTS = 4 };

bool chunk_read_is_large(const struct chunked_array *array) {
    return array->grid.chunk_bytes > LARGE_CHUNK_BYTES;
}

/* `data` holds the decoded chunk from byte `start` on. NULL stands for the fill value. */
static duct_status deliver_use(struct chunk_read *read, const struct chunk_use *use,
                               const struct chunk_slab *slab, const unsigned char *data,
                               uint64_t start) {
    struct overlap_walk walk;
    duct_status status;
    overlap_walk_begin(&walk, use, data ? read->coding->strides : NULL, slab);
    do
        status = read->request.deliver(
            read->request.context, use->selection, &walk.overlap,
            data ? data + (walk.overlap.from - start) : read->coding->fill, read->error);
    while (!status && overlap_walk_advance(&walk));
    return status;
}

static duct_status deliver(struct chunk_read *read, const struct wanted_chunk *wanted,
                           const unsigned char *data, uint64_t start) {
    duct_status status = DUCT_OK;
    read->has_filled |= !data;
    for (size_t index = 0; !status && index < wanted->use_count; index++)
        status = deliver_use(read, &wanted->uses[index], NULL, data, start);
    return status;
}

bool chunk_read_may_cache(const struct chunk_read *read) {
    return !read->request.is_read_once && chunk_cache_takes(read->cache, read->coding->nbytes);
}

/* A chunk that is wanted whole is not likely to be wanted again soon. Of a raw one, a part is read
 * alone if that saves most of the reading. */
static struct chunk_need need_of(const struct chunk_read *read, const struct wanted_chunk *wanted) {
    uint64_t nbytes = read->coding->nbytes;
    struct used_part used = chunk_used_part(wanted->uses, wanted->use_count, read->coding->strides);
    bool is_kept = !used.is_all && chunk_read_may_cache(read);
    if (!read->coding->stage_count && read->count == 1 &&
        (!is_kept || used.length <= larger(nbytes / 4, 2 * used.selected_bytes)))
        return (struct chunk_need){used.start, used.length, false};
    return (struct chunk_need){0, nbytes, is_kept};
}

static duct_status blame(const struct chunk_read *read, const struct wanted_chunk *wanted,
                         duct_status status) {
    return chunk_file_blame(&read->file, wanted->uses->number, status, read->error);
}

static duct_status take_room(const struct chunk_read *read, struct pooled_buffer *buffer,
                             size_t nbytes) {
    if (buffer_pool_take(buffer, nbytes))
        return DUCT_OK;
    return blame(read, read->wanted,
                 FAIL(read->error, DUCT_ERROR_MEMORY, "out of host memory for %zu bytes", nbytes));
}

static struct cache_key key_of(const struct chunk_read *read, const struct wanted_chunk *wanted) {
    const struct chunked_array *array = read->request.array;
    return (struct cache_key){array, wanted->uses->number, array->grid.level_count - 1};
}

/* Lets go of a ready entry, unless it is what the file holds now. */
static duct_status drop_if_stale(struct chunk_read *read, struct wanted_chunk *wanted) {
    struct cache_entry *entry = wanted->entry;
    bool is_current = true;
    duct_status status = entry && entry->is_ready
                             ? chunk_file_check_entry(&read->file, entry, &is_current, read->error)
                             : DUCT_OK;
    if (status || is_current)
        return status;
    uint64_t digest = entry->digest;
    buffer_pool_return(&wanted->earlier);
    chunk_cache_retire(entry, &wanted->earlier);
    wanted->earlier_digest = wanted->earlier.data ? digest : 0;
    wanted->entry = NULL;
    return DUCT_OK;
}

static duct_status claim(struct chunk_read *read, struct wanted_chunk *wanted, bool may_wait) {
    read->request.array->has_cached = true;
    duct_status status = DUCT_OK;
    while (!status && !wanted->entry) {
        status = blame(read, wanted,
                       chunk_cache_claim(read->cache, key_of(read, wanted), may_wait,
                                         &wanted->entry, read->error));
        if (!status)
            status = drop_if_stale(read, wanted);
    }
    return status;
}

/* The caller's place for the needed part, if that is exactly a lone use's values. */
static unsigned char *offered_place(const struct chunk_read *read,
                                    const struct wanted_chunk *wanted, struct chunk_need need) {
    if (!read->request.offer || wanted->use_count > 1 || need.is_kept)
        return NULL;
    struct overlap_walk walk;
    overlap_walk_begin(&walk, wanted->uses, read->coding->strides, NULL);
    const struct grid_overlap *overlap = &walk.overlap;
    bool is_run = !overlap->has_more && overlap->nbytes == need.length &&
                  box_is_dense(&overlap->box, overlap->box.from_strides, read->coding->item_bytes);
    return is_run ? read->request.offer(read->request.context, wanted->uses->selection, overlap)
                  : NULL;
}

static duct_status decode_into(struct chunk_read *read, struct wanted_chunk *wanted,
                               const unsigned char *stored, size_t length, unsigned char *to) {
    struct cache_entry *entry = wanted->entry;
    bool has_earlier = entry && wanted->earlier_digest;
    if (has_earlier || (entry && !read->file.version.is_settled))
        entry->digest = digest_of(stored, length);
    bool is_decoded = has_earlier && entry->digest == wanted->earlier_digest;
    read->undecoded_count += is_decoded;
    duct_status status =
        is_decoded
            ? DUCT_OK
            : blame(read, wanted, coding_decode(read->coding, stored, length, to, read->error));
    if (!status && entry) {
        entry->version = read->file.version;
        entry->checked = read->file.since;
        chunk_cache_publish(entry);
    }
    return status ? status : deliver(read, wanted, to, 0);
}

static duct_status decode(struct chunk_read *read, struct wanted_chunk *wanted,
                          struct chunk_need need, const unsigned char *stored, size_t length) {
    duct_status status = need.is_kept && !wanted->entry ? claim(read, wanted, false) : DUCT_OK;
    if (status || (wanted->entry && wanted->entry->is_ready))
        return status ? status : deliver(read, wanted, wanted->entry->memory.data, 0);
    if (!wanted->entry && !read->coding->stage_count)
        return deliver(read, wanted, stored, 0);
    unsigned char *to = wanted->entry ? NULL : offered_place(read, wanted, need);
    struct pooled_buffer own = {0}, *room = wanted->entry ? &wanted->entry->memory : &own;
    if (wanted->entry) {
        *room = wanted->earlier;
        wanted->earlier = (struct pooled_buffer){0};
    }
    if (!to && (status = take_room(read, room, read->coding->nbytes)))
        return status;
    status = decode_into(read, wanted, stored, length, to ? to : room->data);
    buffer_pool_return(&own);
    return status;
}

/* Into the read's own memory, unless `fetch` names a place. A direct read gets a whole huge page
 * however short it is, since the disk is slower into small ones. */
static duct_status start_fetch(struct chunk_read *read, struct store_fetch fetch) {
    duct_status status = DUCT_OK;
    fetch.is_likely_cold = read->request.is_likely_cold;
    fetch.may_queue = read->request.may_queue;
    if (!fetch.data && fetch.length) {
        fetch.should_bypass = read->request.should_bypass && fetch.length >= LEAST_BYPASS_BYTES;
        size_t direct_bytes = larger(fetch.length + FETCH_SLACK, HUGE_PAGE_BYTES);
        status = take_room(read, &read->stored, fetch.should_bypass ? direct_bytes : fetch.length);
        fetch.data = read->stored.data;
    }
    read->fetch = fetch;
    return status || !fetch.length ? status
                                   : chunk_file_fetch(&read->file, &read->fetch, read->error);
}

/* A folder that has been exchanged for another, and is being removed, lacks chunks too. */
static duct_status fill_in(struct chunk_read *read, const struct wanted_chunk *wanted) {
    duct_status status = chunk_file_confirm(&read->file, read->error);
    if (!status && !read->file.version.is_known && !read->has_filled)
        status = store_check_folder(read->request.array->folder, read->error);
    return status ? status : deliver(read, wanted, NULL, 0);
}

/* Cuts the overlap in two along its slowest stored axis. */
static void halve(struct grid_overlap *first, struct grid_overlap *second, size_t item_bytes) {
    struct box *box = &first->box;
    uint32_t slowest = 0;
    for (uint32_t axis = 0; axis < box->rank; axis++)
        if (box->shape[slowest] == 1 ||
            (box->shape[axis] > 1 && box->from_strides[axis] > box->from_strides[slowest]))
            slowest = axis;
    uint64_t length = box->shape[slowest], kept = length / 2,
             stride = (uint64_t)box->from_strides[slowest];
    *second = *first;
    second->box.shape[slowest] -= box->shape[slowest] = kept;
    first->nbytes = item_bytes;
    for (uint32_t axis = 0; axis < box->rank; axis++)
        first->nbytes *= box->shape[axis];
    second->nbytes -= first->nbytes;
    second->from += kept * stride;
    second->to += (int64_t)kept * box->to_strides[slowest];
    second->reach -= kept * stride;
    first->reach -= (length - kept) * stride;
}

static bool is_raw(const struct chunk_read *read) {
    return !read->coding->stage_count;
}

static uint64_t most_part_bytes(const struct chunk_read *read) {
    return read->request.array->folder->is_remote ? LARGE_CHUNK_BYTES : LOCAL_PART_BYTES;
}

static bool has_lists(const struct wanted_chunk *wanted) {
    for (size_t index = 0; index < wanted->use_count; index++)
        if (wanted->uses[index].selection->list_count)
            return true;
    return false;
}

static bool is_in_c_order(const struct coding *coding) {
    uint64_t stride = coding->item_bytes;
    for (uint32_t axis = coding->rank; axis-- > 0; stride *= coding->shape[axis])
        if (coding->shape[axis] > 1 && (uint64_t)coding->strides[axis] != stride)
            return false;
    return true;
}

static bool is_read_in_parts(const struct chunk_read *read) {
    if (read->count > 1 || !is_raw(read) || read->need.is_kept)
        return false;
    bool is_long = read->need.length > most_part_bytes(read);
    return has_lists(read->wanted) ? is_long && is_in_c_order(read->coding)
                                   : is_long || read->wanted->use_count == 1;
}

/* Finds the first slab, from number `part_slab` on, of which the use wants something. Its part is
 * empty if there is none. */
static struct used_part find_slab(const struct chunk_read *read, uint64_t *shape,
                                  struct chunk_slab *slab) {
    const struct coding *coding = read->coding;
    grid_slab_shape(coding->rank, coding->shape, coding->item_bytes,
                    read->request.array->folder->is_remote ? LARGE_CHUNK_BYTES : LOCAL_SLAB_BYTES,
                    shape);
    uint64_t count = 1;
    for (uint32_t axis = 0; axis < coding->rank; axis++)
        count *= divide_up(coding->shape[axis], shape[axis]);
    struct used_part used = {0};
    for (*slab = (struct chunk_slab){shape, read->part_slab}; slab->number < count; slab->number++)
        if ((used = listed_part(&read->wanted->uses[read->part_use], coding->strides, slab)).length)
            break;
    return used;
}

static duct_status fetch_slab(struct chunk_read *read) {
    uint64_t shape[LIMIT_RANK];
    struct chunk_slab slab;
    struct used_part used = find_slab(read, shape, &slab);
    read->part_slab = slab.number;
    return start_fetch(read, (struct store_fetch){.offset = read->wanted->place.offset + used.start,
                                                  .length = used.length});
}

static duct_status deliver_slab(struct chunk_read *read) {
    uint64_t shape[LIMIT_RANK];
    struct chunk_slab slab;
    struct used_part used = find_slab(read, shape, &slab);
    duct_status status =
        deliver_use(read, &read->wanted->uses[read->part_use], &slab, read->fetch.data, used.start);
    read->part_slab++;
    bool is_last = !find_slab(read, shape, &slab).length;
    read->part_slab = is_last ? 0 : slab.number;
    read->part_bytes = is_last ? 0 : read->part_bytes + used.selected_bytes;
    read->part_use += is_last;
    read->next += read->part_use == read->wanted->use_count;
    return status;
}

/* A raw chunk may be of any size, so it comes in parts, if it can straight into their place. The
 * next part is found by halving the overlap until it fits, past the bytes that are done. */
static duct_status fetch_part(struct chunk_read *read) {
    const struct chunk_request *request = &read->request;
    const struct chunk_use *use = &read->wanted->uses[read->part_use];
    struct grid_overlap *part = &read->part, second;
    size_t item_bytes = read->coding->item_bytes;
    unsigned char *place = NULL;
    if (use->selection->list_count)
        return fetch_slab(read);
    chunk_use_overlap(use, read->coding->strides, part);
    for (uint64_t done = read->part_bytes;;) {
        if (!done && request->offer && !request->should_bypass &&
            box_is_dense(&part->box, part->box.from_strides, item_bytes))
            place = request->offer(request->context, use->selection, part);
        if (place || (!done && part->reach <= most_part_bytes(read)))
            break;
        halve(part, &second, item_bytes);
        if (done >= part->nbytes) {
            done -= part->nbytes;
            *part = second;
        }
    }
    return start_fetch(read, (struct store_fetch){.offset = read->wanted->place.offset + part->from,
                                                  .length = part->reach,
                                                  .data = place});
}

static duct_status deliver_part(struct chunk_read *read) {
    const struct chunk_use *use = &read->wanted->uses[read->part_use];
    if (use->selection->list_count)
        return deliver_slab(read);
    struct grid_overlap whole;
    chunk_use_overlap(use, read->coding->strides, &whole);
    read->part_bytes = (read->part_bytes + read->part.nbytes) % whole.nbytes;
    read->part_use += !read->part_bytes;
    read->next += read->part_use == read->wanted->use_count;
    return read->request.deliver(read->request.context, use->selection, &read->part,
                                 read->fetch.data, read->error);
}

static duct_status fetch_lone(struct chunk_read *read) {
    struct shard_entry place = read->wanted->place;
    if (is_read_in_parts(read))
        return fetch_part(read);
    if (is_raw(read))
        place = (struct shard_entry){place.offset + read->need.start, read->need.length};
    else if (!read->file.has_ranges)
        return start_fetch(
            read, (struct store_fetch){.part = FETCH_WHOLE, .length = read->coding->stored.nbytes});
    return start_fetch(read, (struct store_fetch){.offset = place.offset, .length = place.length});
}

static duct_status decode_lone(struct chunk_read *read) {
    struct wanted_chunk *wanted = read->wanted;
    uint64_t length = read->file.has_ranges ? wanted->place.length : read->file.version.size;
    duct_status status = blame(read, wanted, coding_check_size(read->coding, length, read->error));
    if (status || is_read_in_parts(read))
        return status ? status : deliver_part(read);
    read->next++;
    return is_raw(read) && !read->need.is_kept
               ? deliver(read, wanted, read->fetch.data, read->need.start)
               : decode(read, wanted, read->need, read->fetch.data, length);
}

/* Fetches the next chunk of a shard together with those that follow it closely. */
static duct_status fetch_neighbours(struct chunk_read *read) {
    uint64_t start = read->next->place.offset, end = start;
    for (read->stop = read->next;
         read->stop < read->wanted + read->count && read->stop->place.offset <= end + LONGEST_GAP;
         read->stop++)
        end = larger(end, read->stop->place.offset + read->stop->place.length);
    return start_fetch(read,
                       (struct store_fetch){.offset = start, .length = larger(end - start, 1)});
}

static duct_status decode_neighbours(struct chunk_read *read) {
    duct_status status = DUCT_OK;
    for (; !status && read->next < read->stop; read->next++)
        status = decode(read, read->next, need_of(read, read->next),
                        read->fetch.data + (read->next->place.offset - read->fetch.offset),
                        read->next->place.length);
    return status;
}

static int compare_places(const void *left, const void *right) {
    return compare_numbers(((const struct wanted_chunk *)left)->place.offset,
                           ((const struct wanted_chunk *)right)->place.offset);
}

/* Only a lone chunk is worth waiting for, and only before anything is held. */
static duct_status reserve_lone(struct chunk_read *read) {
    struct wanted_chunk *wanted = read->wanted;
    read->need = need_of(read, wanted);
    duct_status status = read->need.is_kept ? claim(read, wanted, read->request.may_wait) : DUCT_OK;
    read->is_done = wanted->entry && wanted->entry->is_ready;
    if (status || read->is_done)
        return status ? status : deliver(read, wanted, wanted->entry->memory.data, 0);
    uint64_t nbytes =
        read->need.length > LARGE_CHUNK_BYTES && !is_read_in_parts(read) ? read->need.length : 0;
    status = blame(read, wanted, quota_take(read->request.array->caches, nbytes, read->error));
    read->quota_bytes = status ? 0 : nbytes;
    return status;
}

/* Puts the wanted chunks in the order of their places, with those that are not stored last. */
static duct_status locate(struct chunk_read *read) {
    duct_status status = read->count == 1 ? reserve_lone(read) : DUCT_OK;
    if (status || read->is_done)
        return status;
    read->phase = CHUNKS_LOCATED;
    read->next = read->wanted;
    status = chunk_file_enter(&read->file, read->next->uses->number, read->error);
    for (struct wanted_chunk *each = read->wanted;
         !status && read->file.has_ranges && each < read->wanted + read->count; each++)
        status = chunk_file_locate(&read->file, each->uses->number, &each->place, read->error);
    qsort(read->wanted, read->count, sizeof *read->wanted, compare_places);
    return status;
}

/* Lists the rest as wanted. */
static duct_status serve_from_cache(struct chunk_read *read) {
    const struct chunk_use *use = read->request.uses, *stop = use + read->request.use_count;
    duct_status status = DUCT_OK;
    while (!status && use < stop) {
        struct wanted_chunk wanted = {.uses = use};
        for (; use < stop && use->number == wanted.uses->number; use++)
            wanted.use_count++;
        wanted.entry = read->request.array->has_cached
                           ? chunk_cache_find(read->cache, key_of(read, &wanted))
                           : NULL;
        status = drop_if_stale(read, &wanted);
        if (!wanted.entry)
            read->wanted[read->count++] = wanted;
        else if (!status)
            status = deliver(read, &wanted, wanted.entry->memory.data, 0);
        chunk_cache_release(wanted.entry);
    }
    return status;
}

static void note_progress(struct chunk_read *read) {
    read->is_done = read->next == read->wanted + read->count;
    read->has_fetched =
        read->undecoded_count < read->count || read->request.array->folder->is_remote;
}

static duct_status fetch_next(struct chunk_read *read) {
    duct_status status = read->phase == CHUNKS_UNLOCATED ? locate(read) : DUCT_OK;
    while (!status && !read->is_done) {
        if (read->next->place.offset != SHARD_ABSENT) {
            status = read->count == 1 ? fetch_lone(read) : fetch_neighbours(read);
            if (status || !read->file.is_absent)
                break;
        }
        status = fill_in(read, read->next);
        read->next += !status;
        note_progress(read);
    }
    return status;
}

static void release(struct chunk_read *read, bool has_failed) {
    if (read->fetch.direct.is_pending)
        close(read->fetch.direct.descriptor);
    for (size_t index = 0; index < read->count; index++) {
        chunk_cache_release(read->wanted[index].entry);
        read->wanted[index].entry = NULL;
    }
    buffer_pool_return(&read->stored);
    quota_give_back(read->request.array->caches, read->quota_bytes);
    read->quota_bytes = 0;
    chunk_file_end(&read->file, has_failed);
}

/* After a failure: if the file has changed, starts over for the chunks that are left. Not within
 * a chunk, which must be of one version. */
static bool start_over(struct chunk_read *read) {
    if (read->phase != CHUNKS_LOCATED || !read->file.version.is_outdated || read->part_use ||
        read->part_bytes)
        return false;
    size_t done = (size_t)(read->next - read->wanted);
    read->attempt = done ? 0 : read->attempt + 1;
    if (read->attempt == MOST_ATTEMPTS)
        return false;
    release(read, true);
    for (size_t index = 0; index < done; index++)
        buffer_pool_return(&read->wanted[index].earlier);
    read->count -= done;
    read->undecoded_count = 0;
    memmove(read->wanted, read->next, read->count * sizeof *read->wanted);
    chunk_file_begin(&read->file, read->request.array, read->request.uses->number,
                     read->request.start);
    read->phase = CHUNKS_UNLOCATED;
    read->is_done = false;
    return true;
}

/* Its lists are too long to be cleared for each small chunk. */
void chunk_read_begin(struct chunk_read *read, const struct chunk_request *request) {
    read->request = *request;
    read->cache = &request->array->caches->chunks;
    read->phase = CHUNKS_UNSEEN;
    read->is_done = read->has_fetched = read->has_filled = read->fetch.direct.is_pending = false;
    read->count = read->undecoded_count = read->part_use = 0;
    read->quota_bytes = read->part_slab = read->part_bytes = read->attempt = 0;
    read->stored = (struct pooled_buffer){0};
    read->file.skips_checksums = request->skips_checksums;
    chunk_file_begin(&read->file, request->array, request->uses->number, request->start);
    read->coding = read->file.coding;
}

duct_status chunk_read_fetch(struct chunk_read *read, duct_error *error) {
    read->error = error;
    duct_status status = DUCT_OK;
    if (read->phase == CHUNKS_UNSEEN) {
        status = serve_from_cache(read);
        read->phase = CHUNKS_UNLOCATED;
        read->is_done = !read->count;
    }
    if (status || read->is_done)
        return status;
    while ((status = fetch_next(read)) && start_over(read))
        continue;
    return status;
}

uint64_t chunk_read_bytes_to_decode(const struct chunk_read *read) {
    uint64_t count = read->count == 1 ? 1 : (uint64_t)(read->stop - read->next);
    return is_raw(read) ? 0 : count * read->coding->nbytes;
}

duct_status chunk_read_decode(struct chunk_read *read, duct_error *error) {
    read->error = error;
    duct_status status = chunk_file_finish_fetch(&read->file, &read->fetch, error);
    if (status)
        return start_over(read) ? DUCT_OK : status;
    status = read->count == 1 ? decode_lone(read) : decode_neighbours(read);
    buffer_pool_return(&read->stored);
    note_progress(read);
    return status;
}

void chunk_read_end(struct chunk_read *read, bool has_failed) {
    release(read, has_failed);
    for (size_t index = 0; index < read->count; index++)
        buffer_pool_return(&read->wanted[index].earlier);
}

duct_status chunk_read_explain(const struct chunk_read *read, duct_status status,
                               duct_error *error) {
    duct_error cause;
    if (status == DUCT_ERROR_FORMAT &&
        metadata_watch_check(read->request.array, read->request.start, clock_now(), &cause))
        return fail_with(error, &cause);
    return status;
}
