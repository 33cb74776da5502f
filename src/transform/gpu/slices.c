#include "transform/gpu/slices.h"

#include "base/arithmetic.h"
#include "transform/gpu/launches.h"

enum { SLICES_PER_PROCESSOR = 16, MOST_BLOCKS_PER_PROCESSOR = 512 };

struct sizes {
    uint64_t largest, total;
};

static void add_size(struct sizes *sizes, uint64_t nbytes) {
    sizes->largest = larger(sizes->largest, nbytes);
    sizes->total += nbytes;
}

/* Enough slices to give the largest entry its share of the GPU. */
static struct gpu_launch sliced(const char *kernel, uint32_t count, struct sizes sizes,
                                uint64_t least_bytes, uint64_t processors) {
    uint64_t slices =
        divide_up(processors * SLICES_PER_PROCESSOR * sizes.largest, larger(sizes.total, 1));
    slices = smaller(slices, divide_up(sizes.largest, least_bytes));
    slices = smaller(slices, processors * MOST_BLOCKS_PER_PROCESSOR / count);
    return (struct gpu_launch){kernel, (uint32_t)larger(slices, 1) * count, SLICE_THREADS};
}

size_t gpu_sum_launches(const struct gpu_work *work, uint32_t processors, struct gpu_launch *to) {
    if (!work->sum_count)
        return 0;
    struct sizes sizes = {0};
    bool any_is_stated = false;
    for (const struct gpu_sum *sum = work->sums; sum < work->sums + work->sum_count; sum++) {
        add_size(&sizes, sum->length);
        any_is_stated |= sum->stated != NULL;
    }
    to[0] = sliced("sum_ranges", work->sum_count, sizes, (uint64_t)LEAST_SUM_ROWS * ROW_BYTES,
                   processors);
    if (!any_is_stated)
        return 1;
    to[1] = (struct gpu_launch){"compare_sums", (uint32_t)divide_up(work->sum_count, SLICE_THREADS),
                                SLICE_THREADS};
    return 2;
}

size_t gpu_move_launches(const struct gpu_work *work, uint32_t processors, struct gpu_launch *to) {
    if (!work->move_count)
        return 0;
    struct sizes sizes = {0};
    for (const struct gpu_move *move = work->moves; move < work->moves + work->move_count; move++)
        add_size(&sizes, (uint64_t)move->count * move->conversion.item_bytes);
    to[0] = sliced("move_elements", work->move_count, sizes, ROW_BYTES, processors);
    return 1;
}
