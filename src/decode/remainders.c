#include "decode/remainders.h"

#include "base/arithmetic.h"
#include "base/array.h"
#include "base/error.h"
#include "base/thread.h"
#include "catalog/sharding.h"
#include "store/store.h"
#include "transform/crc_check.h"

#include <stdlib.h>

/* What one load may read for remainders that are larger than their tensors: a few milliseconds. */
#define ALLOWANCE_BYTES (16 * MIB)
/* A local step stays in the CPU's cache. A server wants larger requests. */
#define LOCAL_STEP_BYTES MIB
#define REMOTE_STEP_BYTES (16 * MIB)

struct partial_read {
    const struct catalog_tensor *tensor;
    uint64_t nbytes;
};

static bool awaits_comparison(const struct catalog_tensor *tensor) {
    return tensor->check && tensor->info.nbytes && !tensor->check->is_compared &&
           crc_check_is_possible();
}

bool partial_reads_add(struct partial_reads *reads, const struct catalog_tensor *tensor,
                       uint64_t nbytes) {
    const struct crc_check *check = tensor->check;
    if (!check || (tensor->info.is_plain && tensor->info.nbytes == check->end - check->start) ||
        !awaits_comparison(tensor))
        return true;
    if (!array_reserve(&reads->all, &reads->capacity, reads->count + 1, sizeof *reads->all))
        return false;
    reads->all[reads->count++] = (struct partial_read){tensor, nbytes};
    return true;
}

void partial_reads_free(struct partial_reads *reads) {
    free(reads->all);
}

static duct_status read_remainder(struct crc_check *check, duct_error *error) {
    uint64_t step = check->object->is_from_server ? REMOTE_STEP_BYTES : LOCAL_STEP_BYTES;
    void *bytes = malloc(smaller(step, check->end - check->start));
    duct_status status = bytes ? DUCT_OK : FAIL_MEMORY(error, check->path);
    for (uint64_t offset = check->start; !status && !check->is_compared;) {
        struct crc_span gap = crc_check_first_gap(check, (struct crc_span){offset, check->end});
        size_t length = smaller(gap.end - gap.start, step);
        if (!length)
            break;
        status = thread_should_stop()
                     ? FAIL(error, DUCT_ERROR_CANCELLED, "%s: the read was cancelled", check->path)
                     : store_read(check->object, gap.start, bytes, length, error);
        offset = gap.start + length;
    }
    free(bytes);
    return status;
}

/* A tensor that is decoded has all its bytes read for any slice. */
static bool is_read_whole(const struct catalog_tensor *tensor) {
    if (!tensor->info.is_plain)
        return true;
    struct crc_span own = {tensor->chunk.offset, tensor->chunk.offset + tensor->chunk.length};
    struct crc_span gap = crc_check_first_gap(tensor->check, own);
    return gap.start == gap.end;
}

static int compare_reads(const void *left, const void *right) {
    const struct catalog_tensor *one = ((const struct partial_read *)left)->tensor,
                                *other = ((const struct partial_read *)right)->tensor;
    int order = compare_numbers((uintptr_t)one->check, (uintptr_t)other->check);
    return order ? order : compare_numbers((uintptr_t)one, (uintptr_t)other);
}

/* The reads are those of one storage. */
static duct_status check_storage(const struct partial_read *reads, size_t count,
                                 uint64_t *allowance, uint64_t *unchecked_bytes,
                                 duct_error *error) {
    struct crc_check *check = reads->tensor->check;
    uint64_t tensor_bytes = 0, read_bytes = 0;
    for (size_t index = 0; index < count; index++) {
        const struct catalog_tensor *tensor = reads[index].tensor;
        if (!is_read_whole(tensor))
            continue;
        read_bytes += reads[index].nbytes;
        if (!index || tensor != reads[index - 1].tensor)
            tensor_bytes += tensor->info.nbytes;
    }
    uint64_t remainder = crc_check_missing_bytes(check);
    if (!read_bytes || check->is_compared)
        return DUCT_OK;
    if (remainder > larger(tensor_bytes, *allowance)) {
        *unchecked_bytes += read_bytes;
        return DUCT_OK;
    }
    *allowance -= remainder > tensor_bytes ? remainder : 0;
    return read_remainder(check, error);
}

duct_status remainders_check_cheap(struct partial_reads *reads, uint64_t *unchecked_bytes,
                                   duct_error *error) {
    qsort(reads->all, reads->count, sizeof *reads->all, compare_reads);
    uint64_t allowance = ALLOWANCE_BYTES;
    duct_status status = DUCT_OK;
    for (size_t first = 0, stop = 0; !status && first < reads->count; first = stop) {
        const struct crc_check *check = reads->all[first].tensor->check;
        while (stop < reads->count && reads->all[stop].tensor->check == check)
            stop++;
        status =
            check_storage(reads->all + first, stop - first, &allowance, unchecked_bytes, error);
        if (!status) /* another load may have completed it */
            status = crc_check_verdict(check, error);
    }
    return status;
}

static duct_status check_shards(const struct sharding *sharding, duct_error *error) {
    duct_status status = DUCT_OK;
    for (size_t index = 0; !status && index < sharding->count; index++) {
        const struct shard_contents *contents = sharding->shards[index].contents;
        status = contents ? remainders_check_all(&contents->catalog, error) : DUCT_OK;
    }
    return status;
}

duct_status remainders_check_all(const struct catalog *catalog, duct_error *error) {
    duct_status status = DUCT_OK;
    for (size_t index = 0; !status && index < catalog->count; index++) {
        const struct catalog_tensor *tensor = &catalog->tensors[index];
        if (awaits_comparison(tensor))
            status = read_remainder(tensor->check, error);
        if (!status && tensor->check)
            status = crc_check_verdict(tensor->check, error);
        if (!status && tensor->sharding)
            status = check_shards(tensor->sharding, error);
    }
    return status;
}
