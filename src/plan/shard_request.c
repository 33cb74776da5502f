#include "plan/shard_request.h"

#include "base/arithmetic.h"
#include "plan/selection.h"

/* How many of the slice's indices lie below `index`. */
static uint64_t count_below(duct_slice slice, uint64_t index) {
    slice.stop = smaller(slice.stop, larger(index, slice.start));
    return selection_length(slice);
}

bool shard_request_make(const duct_tensor *info, const duct_request *request, struct cast cast,
                        const struct tensor_shard *shard, struct shard_request *result) {
    uint64_t dense_stride = duct_dtype_size(cast.to ? cast.to : info->dtype);
    uint64_t nbytes = dense_stride;
    int64_t place = 0;
    for (uint32_t axis = info->rank; axis-- > 0;) {
        duct_slice slice = selection_slice(info, request, axis);
        uint64_t start = shard->start[axis], skipped = count_below(slice, start),
                 count = count_below(slice, start + shard->shape[axis]) - skipped;
        if (!count)
            return false;
        uint64_t first = slice.start + skipped * slice.step - start;
        result->slices[axis] =
            (duct_slice){first, first + (count - 1) * slice.step + 1, slice.step};
        result->strides[axis] = request->strides ? request->strides[axis] : (int64_t)dense_stride;
        place += (int64_t)skipped * result->strides[axis];
        dense_stride *= selection_length(slice);
        nbytes *= count;
    }
    result->request = (duct_request){.data = (unsigned char *)request->data + place,
                                     .nbytes = nbytes,
                                     .slices = result->slices,
                                     .slice_count = info->rank,
                                     .strides = result->strides};
    return true;
}
