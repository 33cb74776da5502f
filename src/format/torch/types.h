/* torch's names for element types, as pickles have them. */
#pragma once

#include "format/torch/pickle.h"

struct torch_type {
    duct_dtype dtype;   /* what it is delivered as */
    const char *stored; /* torch's name */
};

/* From a global such as torch.FloatStorage, or torch.uint16. The dtype is 0 for any other value. */
struct torch_type torch_type_of_storage(struct pickle_value global);
struct torch_type torch_type_of_dtype(struct pickle_value global);

/* Such as "FloatStorage". NULL for the newer dtypes, which lie in untyped storages. */
const char *torch_storage_class(duct_dtype dtype);
