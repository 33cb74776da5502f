#include "cli.h"
#include "output.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { TENSOR_ALIGNMENT = 256 };

struct load {
    const struct invocation *invocation;
    int device;
    char device_name[32], gpu_name[128];
    duct_checkpoint *checkpoint;
    duct_buffer *buffer;
    duct_future *future;
};

/* Starts the GPU here, so that the time reported is the load's own. */
static duct_status choose_device(struct load *load, duct_error *error) {
    int wanted = load->invocation->device;
    load->device = wanted == DEVICE_ANY ? 0 : wanted;
    duct_status status = DUCT_OK;
    if (wanted != DEVICE_HOST)
        status = duct_gpu_name(load->device, load->gpu_name, sizeof load->gpu_name, error);
    if (status && wanted == DEVICE_ANY) {
        fprintf(stderr, "tensorduct: loading into host memory: %s\n", error->message);
        load->device = DEVICE_HOST;
    }
    if (load->device == DEVICE_HOST) {
        snprintf(load->device_name, sizeof load->device_name, "cpu");
        return DUCT_OK;
    }
    snprintf(load->device_name, sizeof load->device_name, "cuda:%d", load->device);
    duct_buffer *first = NULL;
    if (!status)
        status = duct_buffer_create(DUCT_MEMORY_CUDA, load->device, 1, &first, error);
    duct_buffer_destroy(first);
    return status ? fail_for(duct_checkpoint_path(load->checkpoint), status, error->message, error)
                  : DUCT_OK;
}

static uint64_t padded(uint64_t nbytes) {
    return (nbytes + TENSOR_ALIGNMENT - 1) / TENSOR_ALIGNMENT * TENSOR_ALIGNMENT;
}

static duct_status submit(struct load *load, duct_error *error) {
    const char *path = duct_checkpoint_path(load->checkpoint);
    size_t count = duct_checkpoint_count(load->checkpoint);
    uint64_t total = 0;
    for (size_t index = 0; index < count; index++)
        if ((total += padded(duct_checkpoint_tensor(load->checkpoint, index)->nbytes)) >
            INT64_MAX / 2)
            return fail_for(path, DUCT_ERROR_MEMORY, "the tensors are too large for any memory",
                            error);
    duct_memory memory = load->device == DEVICE_HOST ? DUCT_MEMORY_HOST : DUCT_MEMORY_CUDA;
    duct_status status = duct_buffer_create(memory, load->device, total, &load->buffer, error);
    if (status)
        return fail_for(path, status, error->message, error);
    duct_request *requests = calloc(count + 1, sizeof *requests);
    if (!requests)
        return fail_for(path, DUCT_ERROR_MEMORY, "out of host memory", error);
    char *data = duct_buffer_data(load->buffer);
    for (size_t index = 0; index < count; index++) {
        const duct_tensor *tensor = duct_checkpoint_tensor(load->checkpoint, index);
        requests[index] = (duct_request){.size = sizeof *requests,
                                         .name = tensor->name,
                                         .data = data,
                                         .nbytes = tensor->nbytes,
                                         .memory = memory};
        data += padded(tensor->nbytes);
    }
    status = duct_load_async(load->checkpoint, requests, count, &load->invocation->load,
                             &load->future, error);
    free(requests);
    return status;
}

static void print_decodings_as_json(const duct_report *report) {
    static const char *const sides[] = {"gpu", "host"};
    fputs("\"decoded_on\": {", stdout);
    const char *separator = "";
    for (size_t side = 0; side < 2; side++) {
        uint64_t nbytes = 0;
        for (size_t index = 0; index < report->decoding_count; index++)
            if (strcmp(report->decodings[index]->side, sides[side]) == 0)
                nbytes += report->decodings[index]->bytes;
        if (nbytes) {
            printf("%s\"%s\": %" PRIu64, separator, sides[side], nbytes);
            separator = ", ";
        }
    }
    fputs("}, \"decodings\": [", stdout);
    for (size_t index = 0; index < report->decoding_count; index++) {
        const duct_decoding *decoding = report->decodings[index];
        printf("%s{\"side\": \"%s\", \"bytes\": %" PRIu64 ", \"code\": \"%s\", \"text\": ",
               index ? ", " : "", decoding->side, decoding->bytes, decoding->code);
        print_json_string(decoding->text);
        putchar('}');
    }
    putchar(']');
}

static void print_as_json(const struct load *load, const duct_report *report, double seconds) {
    printf(
        "{\"bytes\": %" PRIu64 ", \"seconds\": %.6f, \"device\": \"%s\", \"pinned_bytes\": %" PRIu64
        ", \"unchecked_bytes\": %" PRIu64 ", \"routes\": {",
        report->bytes, seconds, load->device_name, report->pinned_bytes, report->unchecked_bytes);
    const char *separator = "";
    for (duct_route route = DUCT_ROUTE_CACHED; duct_route_name(route); route++) {
        uint64_t nbytes = 0;
        for (size_t index = 0; index < report->reason_count; index++)
            nbytes += report->reasons[index]->route == route ? report->reasons[index]->bytes : 0;
        if (nbytes) {
            printf("%s\"%s\": %" PRIu64, separator, duct_route_name(route), nbytes);
            separator = ", ";
        }
    }
    fputs("}, \"reasons\": [", stdout);
    for (size_t index = 0; index < report->reason_count; index++) {
        const duct_reason *reason = report->reasons[index];
        printf("%s{\"route\": \"%s\", \"bytes\": %" PRIu64
               ", \"dma\": \"%s\", \"via\": \"%s\", \"code\": \"%s\", \"text\": ",
               index ? ", " : "", duct_route_name(reason->route), reason->bytes,
               duct_dma_name(reason->dma), reason->via, reason->code);
        print_json_string(reason->text);
        putchar('}');
    }
    fputs("], ", stdout);
    print_decodings_as_json(report);
    puts("}");
}

static void print_as_text(const struct load *load, const duct_report *report, double seconds) {
    size_t count = duct_checkpoint_count(load->checkpoint);
    printf("loaded %zu tensor%s, %s, into %s (%s) in %.3f s: %s/s\n", count, count == 1 ? "" : "s",
           human_bytes((double)report->bytes).text, load->device_name,
           load->device == DEVICE_HOST ? "host memory" : load->gpu_name, seconds,
           human_bytes((double)report->bytes / seconds).text);
    for (size_t index = 0; index < report->reason_count; index++) {
        const duct_reason *reason = report->reasons[index];
        printf("  %9s  %-8s  %s (via: %s, storage-to-GPU DMA: %s)\n",
               human_bytes((double)reason->bytes).text, duct_route_name(reason->route),
               reason->text, reason->via, duct_dma_name(reason->dma));
    }
    for (size_t index = 0; index < report->decoding_count; index++) {
        const duct_decoding *decoding = report->decodings[index];
        printf("  %9s  decoded on %s: %s\n", human_bytes((double)decoding->bytes).text,
               decoding->side, decoding->text);
    }
    if (report->unchecked_bytes)
        printf("  %9s  not compared with the file's checksums\n",
               human_bytes((double)report->unchecked_bytes).text);
}

duct_status command_load(const struct invocation *invocation, duct_error *error) {
    struct load load = {.invocation = invocation};
    double start = seconds_now();
    duct_status status =
        duct_checkpoint_open(invocation->path, &invocation->open, &load.checkpoint, error);
    double opening_seconds = seconds_now() - start;
    if (!status && !(status = duct_checkpoint_check_complete(load.checkpoint, error))) {
        warn_of_omitted(load.checkpoint);
        status = choose_device(&load, error);
    }
    start = seconds_now() - opening_seconds;
    if (!status)
        status = submit(&load, error);
    if (!status)
        status = wait_with_bar(load.future, error);
    if (!status)
        (invocation->json ? print_as_json : print_as_text)(&load, duct_future_report(load.future),
                                                           seconds_now() - start);
    duct_future_release(load.future);
    duct_buffer_destroy(load.buffer);
    duct_checkpoint_close(load.checkpoint);
    return status;
}
