/* What the program's files share. Commands return a status; main prints the error. */
#pragma once

#include <tensorduct.h>

enum { DEVICE_HOST = -1, DEVICE_ANY = -2 };

/* `doctor` and `bench` try the routes up to this one. */
#define LAST_LOCAL_ROUTE DUCT_ROUTE_FGDS

struct invocation {
    const char *path, *name; /* the operands */
    const char *format, *chunks, *shards;
    duct_dtype dtype;
    uint64_t max_shard_bytes, budget_bytes;
    bool json, compress, is_not_atomic, overwrite;
    int device; /* a GPU's number, or one of the constants above */
    duct_open_options open;
    duct_load_options load;
    unsigned required_routes; /* a bit for each duct_route */
    double timeout_seconds;
    uint64_t nbytes;
    bool tune;
};

duct_status command_inspect(const struct invocation *invocation, duct_error *error);
duct_status command_cat(const struct invocation *invocation, duct_error *error);
duct_status command_load(const struct invocation *invocation, duct_error *error);
duct_status command_verify(const struct invocation *invocation, duct_error *error);
duct_status command_convert(const struct invocation *invocation, duct_error *error);
duct_status command_doctor(const struct invocation *invocation, duct_error *error);
duct_status command_bench(const struct invocation *invocation, duct_error *error);
