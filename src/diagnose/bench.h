/* This machine's ceilings, and every route against them. */
#pragma once

#include "diagnose/trial.h"

duct_status bench_run(const struct site *site, const duct_bench_options *options,
                      json_object *document, duct_error *error);
