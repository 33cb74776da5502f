#include "cli.h"
#include "output.h"

#include <stdio.h>
#include <string.h>

static void print_verdict(const duct_checkpoint *checkpoint, uint64_t nbytes) {
    size_t count = duct_checkpoint_count(checkpoint);
    size_t checksums = duct_checkpoint_checksum_count(checkpoint);
    warn_of_omitted(checkpoint);
    print_text(duct_checkpoint_path(checkpoint), SIZE_MAX);
    printf(": ok: %zu tensor%s, %s; the structure is sound and every byte is readable ", count,
           count == 1 ? "" : "s", human_bytes((double)nbytes).text);
    if (checksums)
        printf("(%zu checksum%s)\n", checksums, checksums == 1 ? " matches" : "s match");
    else if (strcmp(duct_checkpoint_format(checkpoint), "zarr") == 0)
        puts("(every chunk decodes, and matches any checksum that it has)");
    else
        puts("(it stores no checksums)");
}

duct_status command_verify(const struct invocation *invocation, duct_error *error) {
    duct_checkpoint *checkpoint = NULL;
    duct_future *future = NULL;
    duct_status status =
        duct_checkpoint_open(invocation->path, &invocation->open, &checkpoint, error);
    if (!status)
        status = duct_verify_async(checkpoint, &invocation->load, &future, error);
    if (!status)
        status = wait_with_bar(future, error);
    if (!status)
        print_verdict(checkpoint, duct_future_report(future)->bytes);
    duct_future_release(future);
    duct_checkpoint_close(checkpoint);
    return status;
}
