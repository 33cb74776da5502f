#include "cli.h"
#include "output.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

static uint64_t checkpoint_bytes(const duct_checkpoint *checkpoint) {
    uint64_t total = 0;
    for (size_t index = 0; index < duct_checkpoint_count(checkpoint); index++)
        total += duct_checkpoint_tensor(checkpoint, index)->nbytes;
    return total;
}

static void print_shape(const uint64_t *shape, uint32_t rank) {
    putchar('[');
    for (uint32_t axis = 0; axis < rank; axis++)
        printf("%s%" PRIu64, axis ? ", " : "", shape[axis]);
    putchar(']');
}

static void print_as_json(const duct_checkpoint *checkpoint) {
    const char *metadata = duct_checkpoint_metadata(checkpoint);
    printf("{\"format\": \"%s\", \"metadata\": ", duct_checkpoint_format(checkpoint));
    print_json(metadata ? metadata : "{}");
    fputs(", \"tensors\": [", stdout);
    for (size_t index = 0; index < duct_checkpoint_count(checkpoint); index++) {
        const duct_tensor *tensor = duct_checkpoint_tensor(checkpoint, index);
        printf("%s\n  {\"name\": ", index ? "," : "");
        print_json_string(tensor->name);
        printf(", \"dtype\": \"%s\", \"shape\": ", duct_dtype_name(tensor->dtype));
        print_shape(tensor->shape, tensor->rank);
        printf(", \"nbytes\": %" PRIu64 ", \"stored_dtype\": \"%s\", \"stored_shape\": ",
               tensor->nbytes, tensor->stored_dtype);
        print_shape(tensor->stored_shape, tensor->stored_rank);
        if (tensor->chunk_shape) {
            fputs(", \"chunk_shape\": ", stdout);
            print_shape(tensor->chunk_shape, tensor->rank);
            fputs(", \"attributes\": ", stdout);
            print_json(tensor->attributes ? tensor->attributes : "{}");
        }
        putchar('}');
    }
    puts("\n]}");
}

static bool is_packed(const duct_tensor *tensor) {
    return tensor->rank != tensor->stored_rank ||
           memcmp(tensor->shape, tensor->stored_shape, tensor->rank * sizeof *tensor->shape) != 0;
}

static void print_as_table(const duct_checkpoint *checkpoint) {
    enum { WIDEST_NAME_COLUMN = 72, METADATA_COLUMNS = 400 };
    size_t count = duct_checkpoint_count(checkpoint), name_width = 0, dtype_width = 0;
    for (size_t index = 0; index < count; index++) {
        const duct_tensor *tensor = duct_checkpoint_tensor(checkpoint, index);
        size_t name = strnlen(tensor->name, WIDEST_NAME_COLUMN);
        size_t dtype = strlen(duct_dtype_name(tensor->dtype));
        name_width = name > name_width ? name : name_width;
        dtype_width = dtype > dtype_width ? dtype : dtype_width;
    }
    for (size_t index = 0; index < count; index++) {
        const duct_tensor *tensor = duct_checkpoint_tensor(checkpoint, index);
        size_t used = print_text(tensor->name, SIZE_MAX);
        printf("%*s  %-*s  %9s  ", (int)(used < name_width ? name_width - used : 0), "",
               (int)dtype_width, duct_dtype_name(tensor->dtype),
               human_bytes((double)tensor->nbytes).text);
        print_shape(tensor->shape, tensor->rank);
        if (is_packed(tensor)) {
            printf(", packed from %s ", tensor->stored_dtype);
            print_shape(tensor->stored_shape, tensor->stored_rank);
        }
        if (tensor->chunk_shape) {
            fputs(" in chunks of ", stdout);
            print_shape(tensor->chunk_shape, tensor->rank);
        }
        putchar('\n');
    }
    printf("%s: %zu tensor%s, %s\n", duct_checkpoint_format(checkpoint), count,
           count == 1 ? "" : "s", human_bytes((double)checkpoint_bytes(checkpoint)).text);
    if (duct_checkpoint_metadata(checkpoint)) {
        fputs("metadata: ", stdout);
        print_text(duct_checkpoint_metadata(checkpoint), METADATA_COLUMNS);
        putchar('\n');
    }
}

duct_status command_inspect(const struct invocation *invocation, duct_error *error) {
    duct_checkpoint *checkpoint;
    duct_status status =
        duct_checkpoint_open(invocation->path, &invocation->open, &checkpoint, error);
    if (status)
        return status;
    warn_of_omitted(checkpoint);
    if (invocation->json)
        print_as_json(checkpoint);
    else
        print_as_table(checkpoint);
    duct_checkpoint_close(checkpoint);
    return DUCT_OK;
}
