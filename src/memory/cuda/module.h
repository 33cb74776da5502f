/* The kernels, as loaded into one context. */
#pragma once

#include "memory/cuda/driver.h"

struct module;

/* Empty if the build has no kernels. */
extern const char kernels_ptx[];

/* Into the current context. The driver compiles them, unless it finds them in its cache. */
duct_status module_load(struct module **module, duct_error *error);

/* NULL if there is no such kernel. */
cuda_function module_kernel(const struct module *module, const char *name);

/* `context` is NULL if it has ended, and taken the kernels with it. */
void module_destroy(struct module *module, void *context);
