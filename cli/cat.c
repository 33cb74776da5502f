/* `cat`: passes a tensor of any size through one fixed buffer in host memory, the window. */
#include "cli.h"
#include "output.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>

#define WINDOW_BYTES ((uint64_t)64 << 20)
enum { MOST_AXES = 64 };

struct cat {
    const struct invocation *invocation;
    duct_checkpoint *checkpoint;
    duct_buffer *window;
    duct_loader *loader; /* filling the window; NULL while that is empty */
    uint64_t used;
};

/* Waits for the window's load, and writes the window out. With a NULL `error`, as after a failure,
 * it only waits. */
static duct_status drain(struct cat *cat, duct_error *error) {
    if (!cat->loader)
        return DUCT_OK;
    duct_future *future = duct_loader_finish(cat->loader);
    cat->loader = NULL;
    duct_status status = duct_future_wait(future, error);
    duct_future_release(future);
    if (!status && error &&
        fwrite(duct_buffer_data(cat->window), 1, cat->used, stdout) != cat->used)
        status = fail_for("standard output", DUCT_ERROR_IO, strerror(errno), error);
    cat->used = 0;
    return status;
}

static duct_status append(struct cat *cat, duct_request request, duct_error *error) {
    duct_status status = cat->used + request.nbytes > WINDOW_BYTES ? drain(cat, error) : DUCT_OK;
    if (!status && !cat->loader)
        status = duct_loader_create(cat->checkpoint, &cat->invocation->load, &cat->loader, error);
    if (status)
        return status;
    request.memory = DUCT_MEMORY_HOST;
    request.data = (char *)duct_buffer_data(cat->window) + cat->used;
    cat->used += request.nbytes;
    return duct_loader_add(cat->loader, &request, 1, error);
}

/* Splits the tensor along the first axis on which a single index fits the window. */
static duct_status append_in_parts(struct cat *cat, const duct_tensor *tensor, duct_error *error) {
    size_t cut = 0;
    uint64_t step_bytes = tensor->nbytes / tensor->shape[0];
    while (step_bytes > WINDOW_BYTES)
        step_bytes /= tensor->shape[++cut];
    duct_slice slices[MOST_AXES];
    duct_request request = DUCT_REQUEST_INIT;
    request.name = tensor->name;
    request.slices = slices;
    request.slice_count = cut + 1;
    duct_status status = DUCT_OK;
    for (uint64_t step = 0; !status && step < tensor->nbytes / step_bytes;) {
        uint64_t rest = step;
        for (size_t axis = cut + 1; axis-- > 0; rest /= tensor->shape[axis])
            slices[axis] =
                (duct_slice){rest % tensor->shape[axis], rest % tensor->shape[axis] + 1, 1};
        uint64_t run = tensor->shape[cut] - slices[cut].start;
        run = run < WINDOW_BYTES / step_bytes ? run : WINDOW_BYTES / step_bytes;
        slices[cut].stop = slices[cut].start + run;
        request.nbytes = run * step_bytes;
        status = append(cat, request, error);
        step += run;
    }
    return status;
}

static duct_status append_tensor(struct cat *cat, const duct_tensor *tensor, duct_error *error) {
    if (tensor->nbytes > WINDOW_BYTES)
        return append_in_parts(cat, tensor, error);
    duct_request request = DUCT_REQUEST_INIT;
    request.name = tensor->name;
    request.nbytes = tensor->nbytes;
    return append(cat, request, error);
}

/* Shows no progress bar, which would mix with the output of the next program in a pipe. */
duct_status command_cat(const struct invocation *invocation, duct_error *error) {
    struct cat cat = {.invocation = invocation};
    const duct_tensor *tensor = NULL;
    duct_status status =
        duct_checkpoint_open(invocation->path, &invocation->open, &cat.checkpoint, error);
    if (!status)
        status = duct_checkpoint_find(cat.checkpoint, invocation->name, &tensor, error);
    if (!status)
        status = duct_buffer_create(DUCT_MEMORY_HOST, 0, WINDOW_BYTES, &cat.window, error);
    if (!status)
        status = append_tensor(&cat, tensor, error);
    duct_status last = drain(&cat, status ? NULL : error);
    duct_buffer_destroy(cat.window);
    duct_checkpoint_close(cat.checkpoint);
    return status ? status : last;
}
