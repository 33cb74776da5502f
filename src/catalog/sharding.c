#include "catalog/sharding.h"

#include "base/arithmetic.h"

static struct tensor_shard *first_from_row(const struct sharding *sharding, uint64_t row) {
    size_t low = 0;
    for (size_t high = sharding->count; low < high;) {
        size_t middle = low + (high - low) / 2;
        if (sharding->shards[middle].start[0] >= row)
            high = middle;
        else
            low = middle + 1;
    }
    return sharding->shards + low;
}

struct shard_range sharding_find_rows(const struct sharding *sharding, uint64_t start,
                                      uint64_t stop) {
    if (!sharding->rank)
        return (struct shard_range){sharding->shards, sharding->shards + sharding->count};
    return (struct shard_range){
        first_from_row(sharding, start - smaller(start, sharding->most_rows - 1)),
        first_from_row(sharding, stop)};
}
