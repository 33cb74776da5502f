/* Compiles only if our DLPack layouts agree with the real header, here PyTorch's copy. */
#include "native/dlpack.h"

#include <ATen/dlpack.h>
#include <stddef.h>

#define SAME(ours, theirs) _Static_assert((ours) == (theirs), #ours)
#define SAME_FIELD(ours, theirs)                                                                   \
    SAME(offsetof(struct dlpack_tensor, ours), offsetof(DLTensor, theirs))

SAME(sizeof(struct dlpack_tensor), sizeof(DLTensor));
SAME_FIELD(data, data);
SAME_FIELD(rank, ndim);
SAME_FIELD(type_code, dtype.code);
SAME_FIELD(bits, dtype.bits);
SAME_FIELD(lanes, dtype.lanes);
SAME_FIELD(shape, shape);
SAME_FIELD(strides, strides);
SAME_FIELD(byte_offset, byte_offset);
SAME(offsetof(DLManagedTensor, dl_tensor), 0);
SAME(offsetof(struct dlpack_versioned, flags), offsetof(struct DLManagedTensorVersioned, flags));
SAME(offsetof(struct dlpack_versioned, tensor),
     offsetof(struct DLManagedTensorVersioned, dl_tensor));
SAME(DLPACK_READ_ONLY, DLPACK_FLAG_BITMASK_READ_ONLY);
SAME(DLPACK_IS_COPY, DLPACK_FLAG_BITMASK_IS_COPIED);
