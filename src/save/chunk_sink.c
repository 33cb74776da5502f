#include "save/chunk_sink.h"

#include "base/arithmetic.h"
#include "base/buffer_pool.h"
#include "base/error.h"
#include "save/tiling.h"
#include "store/local/io.h"
#include "transform/chunk/packing.h"
#include "transform/chunk/shard.h"
#include "transform/isal.h"

#include <inttypes.h>
#include <pthread.h>
#include <semaphore.h>
#include <stdlib.h>
#include <string.h>

/* A chunk that is written past the page cache is padded to whole grains. From this many grains on,
 * that costs under 1% on average. */
enum { LEAST_DIRECT_GRAINS = 64 };
/* What compression may add to a chunk. */
enum { MOST_FRAME_BYTES = 32 };
/* The budget for uploads counts only bytes, and would let millions of tiny files queue up. */
enum { MOST_QUEUED_UPLOADS = 2048 };

struct chunk_extent {
    const struct zarr_array *array;
    uint64_t start, nbytes; /* within its tensor */
};

struct partial_chunk {
    struct partial_chunk *next;
    struct chunk_extent extent;
    struct pooled_buffer memory;
    uint64_t missing_bytes;
};

/* Where a chunk's stored bytes go. */
struct placement {
    struct open_shard *shard;
    uint64_t offset, length;
    uint64_t padded_length; /* 0 unless it is written with O_DIRECT */
};

struct open_shard {
    struct open_shard *next;
    const struct zarr_array *array;
    uint64_t number;
    struct store_object *file; /* NULL until a chunk is stored */
    uint64_t end, missing_chunks;
    bool is_reserved;
    struct shard_entry entries[]; /* and room for their checksum */
};

struct chunk_sink {
    struct store_object object;
    struct save *save;
    shard_opener *begin_shard;
    bool keeps_cache;
    sem_t compressors;
    /* Both lists are as short as what is in flight. */
    pthread_mutex_t mutex;
    struct partial_chunk *chunks;
    struct open_shard *shards;
};

/* Where a chunk goes. */
struct chunk_address {
    uint64_t shard[LIMIT_RANK];
    uint64_t shard_number, place_in_shard, stored_in_shard;
};

static void find_address(const struct zarr_array *array, const uint64_t *origin,
                         struct chunk_address *address) {
    const duct_tensor *info = array->info;
    uint64_t shards = 1, places = 1;
    *address = (struct chunk_address){.stored_in_shard = 1};
    for (uint32_t axis = info->rank; axis-- > 0;) {
        uint64_t position = origin[axis], length = array->chunk_shape[axis];
        uint64_t span = array->shard_shape[axis],
                 left = info->shape[axis] - round_down(position, span);
        address->shard[axis] = position / span;
        address->shard_number += position / span * shards;
        address->place_in_shard += position % span / length * places;
        address->stored_in_shard *= round_up(smaller(span, left), length) / length;
        shards *= round_up(info->shape[axis], span) / span;
        places *= span / length;
    }
}

static duct_status begin_file(struct chunk_sink *sink, const struct zarr_array *array,
                              const struct chunk_address *address, struct store_object **file,
                              duct_error *error) {
    struct bytes name = {0};
    bytes_print(&name, "%s%sc", array->path, *array->path ? "/" : "");
    for (uint32_t axis = 0; axis < array->info->rank; axis++)
        bytes_print(&name, ".%" PRIu64, address->shard[axis]);
    uint64_t most_bytes = 2 * address->stored_in_shard * (array->chunk_bytes + MOST_FRAME_BYTES) +
                          array->chunks_in_shard * sizeof(struct shard_entry);
    duct_status status = bytes_text(&name)
                             ? sink->begin_shard(sink->save, name.data, most_bytes, file, error)
                             : FAIL_MEMORY(error, sink->object.path);
    bytes_free(&name);
    return status;
}

/* Needs the mutex. NULL when out of memory. */
static struct open_shard *shard_at(struct chunk_sink *sink, const struct zarr_array *array,
                                   const struct chunk_address *address) {
    struct open_shard *shard = sink->shards;
    while (shard && (shard->array != array || shard->number != address->shard_number))
        shard = shard->next;
    size_t index_bytes = array->chunks_in_shard * sizeof(struct shard_entry);
    if (shard || !(shard = malloc(sizeof *shard + index_bytes + CHECKSUM_BYTES)))
        return shard;
    *shard = (struct open_shard){
        sink->shards, array, address->shard_number, NULL, 0, address->stored_in_shard, false};
    memset(shard->entries, 0xff, index_bytes);
    return sink->shards = shard;
}

/* Writes into the page cache take a file's lock in turn, which is slower than a fast disk. Padding
 * never makes a shard larger than its chunks would be uncompressed. */
static bool should_write_direct(const struct chunk_sink *sink, const struct open_shard *shard,
                                uint64_t length) {
    struct local_file *file = local_file_of(shard->file);
    uint64_t grain = shard->file->write_grain;
    return !sink->keeps_cache && shard->file->kind == STORE_LOCAL_FILE &&
           length >= LEAST_DIRECT_GRAINS * grain &&
           length + 2 * grain <= shard->array->chunk_bytes && !file->lives_in_memory &&
           file->buffered >= 0 && local_may_write_direct(file);
}

/* The chunk goes wherever the shard ends by now. */
static void append(const struct chunk_sink *sink, struct open_shard *shard,
                   struct placement *place) {
    if (should_write_direct(sink, shard, place->length)) {
        shard->end = round_up(shard->end, shard->file->write_grain);
        place->padded_length = round_up(place->length, shard->file->write_grain);
    }
    /* ext4 and XFS take writes that extend a file one at a time. This guesses the shard's size. */
    if (place->padded_length && !shard->is_reserved) {
        uint64_t each = smaller(place->padded_length * 17 / 16, shard->array->chunk_bytes);
        local_reserve(local_file_of(shard->file), shard->end, each * shard->missing_chunks);
        shard->is_reserved = true;
    }
    place->offset = shard->end;
    shard->end += larger(place->length, place->padded_length);
}

/* A `place` of no length stands for a chunk that is omitted. */
static duct_status place_chunk(struct chunk_sink *sink, const struct zarr_array *array,
                               const struct chunk_address *address, struct placement *place,
                               duct_error *error) {
    pthread_mutex_lock(&sink->mutex);
    struct open_shard *shard = place->shard = shard_at(sink, array, address);
    duct_status status = shard ? DUCT_OK : FAIL_MEMORY(error, sink->object.path);
    if (!status && place->length && !shard->file)
        status = begin_file(sink, array, address, &shard->file, error);
    if (!status && place->length) {
        append(sink, shard, place);
        shard->entries[address->place_in_shard] =
            (struct shard_entry){place->offset, place->length};
    }
    pthread_mutex_unlock(&sink->mutex);
    return status;
}

/* Readers look for the index at the end of the file. */
static duct_status drop_unused_room(struct open_shard *shard, duct_error *error) {
    struct local_file *file = local_file_of(shard->file);
    uint64_t size = 0;
    duct_status status = local_size(file, &size, error);
    return status || size <= shard->end ? status : local_truncate(file, shard->end, error);
}

static duct_status finish_shard(struct open_shard *shard, duct_error *error) {
    duct_status status = shard->is_reserved ? drop_unused_room(shard, error) : DUCT_OK;
    if (!status && shard->file) {
        size_t length = shard->array->chunks_in_shard * sizeof *shard->entries;
        uint32_t sum = crc32c_of(shard->entries, length);
        memcpy((char *)shard->entries + length, &sum, sizeof sum);
        status = store_put(shard->file, shard->end, shard->entries, length + sizeof sum, error);
    }
    if (!status && shard->file)
        status = store_commit(shard->file, error);
    store_close(shard->file);
    free(shard);
    return status;
}

static bool is_last_of_shard(struct chunk_sink *sink, struct open_shard *shard) {
    pthread_mutex_lock(&sink->mutex);
    bool is_last = !--shard->missing_chunks;
    struct open_shard **link = &sink->shards;
    while (is_last && *link != shard)
        link = &(*link)->next;
    if (is_last)
        *link = shard->next;
    pthread_mutex_unlock(&sink->mutex);
    return is_last;
}

/* Returns the length, or 0 for want of memory. */
static size_t compress(struct chunk_sink *sink, const struct zarr_array *array,
                       const unsigned char *data, struct pooled_buffer *packed) {
    while (sem_wait(&sink->compressors) != 0)
        continue;
    size_t length = buffer_pool_take(packed, packing_room(array->chunk_bytes) + CHECKSUM_BYTES)
                        ? packing_compress(packed->data, data, array->chunk_bytes,
                                           duct_dtype_size(array->info->dtype))
                        : 0;
    if (length)
        memcpy(packed->data + length, &(uint32_t){crc32c_of(packed->data, length)}, CHECKSUM_BYTES);
    sem_post(&sink->compressors);
    return length ? length + CHECKSUM_BYTES : 0;
}

/* Only compressed chunks are padded, and their buffers have room for it. */
static duct_status put_chunk(const struct chunk_sink *sink, uint64_t value_bytes,
                             const struct placement *place, unsigned char *data,
                             duct_error *error) {
    struct store_object *file = place->shard->file;
    if (place->padded_length) {
        memset(data + place->length, 0, place->padded_length - place->length);
        duct_status status = local_write(local_file_of(file), LOCAL_DIRECT, place->offset,
                                         &(struct iovec){data, place->padded_length}, 1, error);
        if (!status)
            sink->save->job->future->report.uncached_encoded_bytes += value_bytes;
        if (status != DUCT_ERROR_UNSUPPORTED)
            return status;
    }
    duct_status status = store_put(file, place->offset, data, place->length, error);
    if (!status && !sink->keeps_cache && file->writer->evict)
        file->writer->evict(file, place->offset, place->length);
    return status;
}

static duct_status store_alone(struct chunk_sink *sink, const struct zarr_array *array,
                               const struct chunk_address *address, const unsigned char *data,
                               size_t length, duct_error *error) {
    struct store_object *file = NULL;
    duct_status status = begin_file(sink, array, address, &file, error);
    if (!status && !(status = store_put(file, 0, data, length, error)))
        status = store_commit(file, error);
    store_close(file);
    return status;
}

/* Compares bits, so -0.0 is not 0.0, and a NaN keeps its payload. */
static bool is_all_fill(const struct zarr_array *array, const unsigned char *data) {
    size_t item_bytes = duct_dtype_size(array->info->dtype);
    return memcmp(data, zarr_array_fill(array), item_bytes) == 0 &&
           memcmp(data, data + item_bytes, array->chunk_bytes - item_bytes) == 0;
}

static uint64_t value_bytes_at(const struct zarr_array *array, const uint64_t *origin) {
    uint64_t nbytes = duct_dtype_size(array->info->dtype);
    for (uint32_t axis = 0; axis < array->info->rank; axis++)
        nbytes *= smaller(array->chunk_shape[axis], array->info->shape[axis] - origin[axis]);
    return nbytes;
}

duct_status chunk_sink_store(struct store_object *object, const struct zarr_array *array,
                             const uint64_t *origin, unsigned char *data, bool may_omit,
                             duct_error *error) {
    struct chunk_sink *sink = (struct chunk_sink *)object;
    bool is_stored = data && !(may_omit && is_all_fill(array, data));
    if (!is_stored && !array->is_sharded)
        return DUCT_OK;
    struct chunk_address address;
    find_address(array, origin, &address);
    if (address.shard_number && sink->save->uploads.sending > MOST_QUEUED_UPLOADS)
        upload_group_wait(&sink->save->uploads);
    struct placement place = {.length = is_stored ? array->chunk_bytes : 0};
    struct pooled_buffer packed = {0};
    if (is_stored && sink->save->tree.is_compressed) {
        place.length = compress(sink, array, data, &packed);
        data = packed.data;
    }
    duct_status status = is_stored && !place.length ? FAIL_MEMORY(error, object->path)
                         : array->is_sharded
                             ? place_chunk(sink, array, &address, &place, error)
                             : store_alone(sink, array, &address, data, place.length, error);
    if (!status && is_stored && place.shard)
        status = put_chunk(sink, value_bytes_at(array, origin), &place, data, error);
    buffer_pool_return(&packed);
    return !status && place.shard && is_last_of_shard(sink, place.shard)
               ? finish_shard(place.shard, error)
               : status;
}

/* `data` has the array's `chunk_bytes`. */
static duct_status store_chunk(struct chunk_sink *sink, const struct chunk_extent *chunk,
                               unsigned char *data, duct_error *error) {
    const duct_tensor *info = chunk->array->info;
    uint64_t origin[LIMIT_RANK] = {0}, element = chunk->start / duct_dtype_size(info->dtype);
    for (uint32_t axis = info->rank; axis-- > 0; element /= info->shape[axis])
        origin[axis] = element % info->shape[axis];
    return chunk_sink_store(&sink->object, chunk->array, origin, data, chunk->array->omits_fill,
                            error);
}

/* The last whose start is not after the offset: empty ones before it share that start. */
static const struct zarr_array *array_at(const struct zarr_tree *tree, uint64_t offset) {
    size_t low = 0;
    for (size_t high = tree->array_count; high - low > 1;) {
        size_t middle = (low + high) / 2;
        *(tree->arrays[middle].info->offset <= offset ? &low : &high) = middle;
    }
    return &tree->arrays[low];
}

/* The chunk that holds the byte, or all of an array that is staged. */
static struct chunk_extent extent_at(const struct zarr_tree *tree, uint64_t offset) {
    const struct zarr_array *array = array_at(tree, offset);
    const duct_tensor *info = array->info;
    if (array->way == ZARR_STAGED)
        return (struct chunk_extent){array, 0, info->nbytes};
    uint64_t run_bytes =
        info->rank ? array->chunk_bytes / array->chunk_shape[array->cut] * info->shape[array->cut]
                   : info->nbytes;
    offset -= info->offset;
    uint64_t start = offset - offset % run_bytes % array->chunk_bytes;
    return (struct chunk_extent){array, start,
                                 smaller(array->chunk_bytes, run_bytes - start % run_bytes)};
}

/* NULL when out of memory. */
static struct partial_chunk *partial_chunk_of(struct chunk_sink *sink, struct chunk_extent extent) {
    pthread_mutex_lock(&sink->mutex);
    struct partial_chunk *chunk = sink->chunks;
    while (chunk && (chunk->extent.array != extent.array || chunk->extent.start != extent.start))
        chunk = chunk->next;
    if (!chunk && (chunk = malloc(sizeof *chunk))) {
        *chunk = (struct partial_chunk){sink->chunks, extent, {0}, extent.nbytes};
        buffer_pool_take(&chunk->memory, extent.array->chunk_bytes);
        sink->chunks = chunk;
    }
    pthread_mutex_unlock(&sink->mutex);
    return chunk && chunk->memory.data ? chunk : NULL;
}

static bool completes(struct chunk_sink *sink, struct partial_chunk *chunk, uint64_t nbytes) {
    pthread_mutex_lock(&sink->mutex);
    bool is_complete = !(chunk->missing_bytes -= nbytes);
    struct partial_chunk **link = &sink->chunks;
    while (is_complete && *link != chunk)
        link = &(*link)->next;
    if (is_complete)
        *link = chunk->next;
    pthread_mutex_unlock(&sink->mutex);
    return is_complete;
}

static void free_chunk(struct partial_chunk *chunk) {
    buffer_pool_return(&chunk->memory);
    free(chunk);
}

/* Keeps a piece of a chunk, and stores the chunk if that was its last. */
static duct_status add_piece(struct chunk_sink *sink, struct chunk_extent extent, uint64_t within,
                             const unsigned char *data, size_t length, duct_error *error) {
    struct partial_chunk *chunk = partial_chunk_of(sink, extent);
    if (!chunk)
        return FAIL_MEMORY(error, sink->object.path);
    memcpy(chunk->memory.data + within, data, length);
    if (!completes(sink, chunk, length))
        return DUCT_OK;
    size_t item_bytes = duct_dtype_size(extent.array->info->dtype);
    fill_elements(chunk->memory.data + extent.nbytes, zarr_array_fill(extent.array), item_bytes,
                  (extent.array->chunk_bytes - extent.nbytes) / item_bytes);
    duct_status status = store_chunk(sink, &extent, chunk->memory.data, error);
    free_chunk(chunk);
    return status;
}

static duct_status write_part(struct store_object *object, uint64_t offset, unsigned char *data,
                              size_t length, duct_error *error) {
    struct chunk_sink *sink = (struct chunk_sink *)object;
    duct_status status = DUCT_OK;
    for (size_t taken; !status && length; offset += taken, data += taken, length -= taken) {
        struct chunk_extent extent = extent_at(&sink->save->tree, offset);
        uint64_t within = offset - extent.array->info->offset - extent.start;
        taken = smaller(extent.nbytes - within, length);
        status = extent.array->way == ZARR_STAGED
                     ? store_put(sink->save->staged, extent.array->staged_at + within, data, taken,
                                 error)
                 : taken == extent.array->chunk_bytes
                     ? store_chunk(sink, &extent, data, error)
                     : add_piece(sink, extent, within, data, taken, error);
    }
    return status;
}

static duct_status write_parts(struct store_object *object, uint64_t offset, struct iovec *parts,
                               size_t count, duct_error *error) {
    return store_each_part(write_part, object, offset, parts, count, error);
}

/* Something is left only after a failure. */
static void close_sink(struct store_object *object) {
    struct chunk_sink *sink = (struct chunk_sink *)object;
    for (struct partial_chunk *chunk; (chunk = sink->chunks);) {
        sink->chunks = chunk->next;
        free_chunk(chunk);
    }
    for (struct open_shard *shard; (shard = sink->shards);) {
        sink->shards = shard->next;
        store_close(shard->file);
        free(shard);
    }
    sem_destroy(&sink->compressors);
    pthread_mutex_destroy(&sink->mutex);
    free(sink);
}

static const struct store_writer sink_writer = {.put = write_parts, .close = close_sink};

bool chunk_sink_keeps_cache(const struct save *save) {
    const struct job_options *options = &save->job->options;
    return options->cache == DUCT_CACHE_KEEP || options->route == DUCT_ROUTE_CACHED;
}

duct_status chunk_sink_begin(struct save *save, shard_opener *begin_shard, duct_error *error) {
    const struct destination *destination = &save->destination;
    struct chunk_sink *sink = malloc(sizeof *sink);
    if (!sink)
        return FAIL_MEMORY(error, destination->path);
    *sink = (struct chunk_sink){.object = {.is_from_server = destination->remote != NULL,
                                           .writer = &sink_writer,
                                           .path = destination->path},
                                .save = save,
                                .begin_shard = begin_shard,
                                .keeps_cache = chunk_sink_keeps_cache(save)};
    sem_init(&sink->compressors, 0, save->job->settings->threads);
    pthread_mutex_init(&sink->mutex, NULL);
    save->files->target = (struct write_target){&sink->object, 1};
    return DUCT_OK;
}
