#include "cli.h"
#include "output.h"

#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static _Atomic(duct_future *) running;

/* A signal cancels the conversion, so that it removes its temporary files. A second one kills. */
static void cancel_running(int number) {
    (void)number;
    duct_future_cancel(running);
}

static duct_status wait_until_interrupted(duct_future *future, duct_error *error) {
    struct sigaction action = {.sa_handler = cancel_running, .sa_flags = (int)SA_RESETHAND};
    running = future;
    sigaction(SIGINT, &action, NULL);
    sigaction(SIGTERM, &action, NULL);
    duct_status status = wait_with_bar(future, error);
    running = NULL;
    return status;
}

static void warn_about(const duct_checkpoint *checkpoint, const char *before, const char *text,
                       const char *after) {
    if (!text)
        return;
    fputs("tensorduct: ", stderr);
    print_text_to(stderr, duct_checkpoint_path(checkpoint));
    fprintf(stderr, ": %s", before);
    print_text_to(stderr, text);
    fprintf(stderr, "%s\n", after);
}

static void print_outcome(const char *path, size_t count, const duct_report *report) {
    /* The query of an Azure URL is its credential. */
    bool has_query = strstr(path, "://") && strchr("ahAH", *path);
    char *shown = strndup(path, has_query ? strcspn(path, "?") : SIZE_MAX);
    print_text(shown ? shown : "", SIZE_MAX);
    free(shown);
    printf(": wrote %zu tensor%s, %s, in %.3f s\n", count, count == 1 ? "" : "s",
           human_bytes((double)report->bytes).text, report->seconds);
}

duct_status command_convert(const struct invocation *invocation, duct_error *error) {
    duct_save_options options = DUCT_SAVE_OPTIONS_INIT;
    options.route = invocation->load.route;
    options.cache = invocation->load.cache;
    options.format = invocation->format;
    options.dtype = invocation->dtype;
    options.max_shard_bytes = invocation->max_shard_bytes;
    options.chunks = invocation->chunks;
    options.shards = invocation->shards;
    options.budget_bytes = invocation->budget_bytes;
    options.compress = invocation->compress ? DUCT_ON : DUCT_OFF;
    options.atomic = invocation->is_not_atomic ? DUCT_OFF : DUCT_ON;
    options.overwrite = invocation->overwrite ? DUCT_ON : DUCT_OFF;
    const char *target_options = getenv("TENSORDUCT_TARGET_OPTIONS");
    options.storage_options = target_options && *target_options ? target_options : NULL;
    duct_checkpoint *checkpoint = NULL;
    duct_future *future = NULL;
    duct_status status =
        duct_checkpoint_open(invocation->path, &invocation->open, &checkpoint, error);
    if (!status)
        status = duct_convert_async(checkpoint, invocation->name, &options, &future, error);
    if (!status) {
        /* From Zarr, omitted arrays are copied as stored, or else the conversion has been
         * refused. */
        if (strcmp(duct_checkpoint_format(checkpoint), "zarr") != 0)
            warn_of_omitted(checkpoint);
        warn_about(checkpoint, "it holds ", duct_checkpoint_extras(checkpoint),
                   ", and the result has only its arrays and metadata");
        warn_about(checkpoint, "", duct_future_warning(future), "");
        status = wait_until_interrupted(future, error);
    }
    if (!status)
        print_outcome(invocation->name, duct_checkpoint_count(checkpoint),
                      duct_future_report(future));
    duct_future_release(future);
    duct_checkpoint_close(checkpoint);
    return status;
}
