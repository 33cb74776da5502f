#include "exercise.h"

#include "base/arithmetic.h"
#include "base/limits.h"
#include "base/utf8.h"
#include "store/store.h"

#include <fcntl.h>
#include <ftw.h>
#include <json.h>
#include <limits.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

/* More would only slow the search down. */
enum { MOST_BYTES = 16384, MOST_TENSORS = 8 };

static const char *folder(void) {
    const char *path = getenv("TENSORDUCT_FUZZ_FOLDER");
    DEMAND(path && *path == '/');
    return path;
}

const char *input_path(const char *name) {
    static char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", folder(), name);
    return path;
}

void write_input(const char *name, const void *data, size_t length) {
    if (store_name_leaves_folder(name))
        return;
    char *path = (char *)input_path(name);
    for (char *slash = path + strlen(folder()); (slash = strchr(slash + 1, '/')); *slash = '/') {
        *slash = '\0';
        mkdir(path, 0700);
    }
    int file = open(path, O_WRONLY | O_CREAT | O_TRUNC, 0600);
    if (file < 0)
        return;
    DEMAND(write(file, data, length) == (ssize_t)length);
    close(file);
}

void demand_printable(const duct_error *error) {
    size_t length = strlen(error->message);
    DEMAND(length && utf8_valid_length(error->message, length) == length);
    for (size_t at = 0; at < length; at++)
        DEMAND((unsigned char)error->message[at] >= ' ' && error->message[at] != 0x7f);
}

static void demand_blames_file(duct_status status, const duct_error *error) {
    DEMAND(status == error->status && status != DUCT_ERROR_ARGUMENT);
    DEMAND(strstr(error->message, folder()));
    demand_printable(error);
}

static void demand_text(const char *text) {
    DEMAND(utf8_valid_length(text, strlen(text)) == strlen(text));
}

static void demand_object(const char *text) {
    if (!text)
        return;
    demand_text(text);
    json_tokener *tokener = json_tokener_new_ex(2 * LIMIT_JSON_DEPTH);
    json_object *object = json_tokener_parse_ex(tokener, text, -1);
    DEMAND(json_object_is_type(object, json_type_object));
    json_object_put(object);
    json_tokener_free(tokener);
}

static uint64_t bytes_of(const duct_tensor *tensor, const uint64_t *shape) {
    uint64_t nbytes = duct_dtype_size(tensor->dtype);
    for (uint32_t axis = 0; axis < tensor->rank; axis++)
        if (!checked_multiply(nbytes, shape[axis], &nbytes))
            return UINT64_MAX;
    return nbytes;
}

static bool is_small(const duct_tensor *tensor) {
    return tensor->nbytes <= MOST_BYTES &&
           (!tensor->chunk_shape || bytes_of(tensor, tensor->chunk_shape) <= MOST_BYTES);
}

/* Every other row, alone, must be what it was in the whole. */
static void compare_rows(duct_checkpoint *checkpoint, const duct_tensor *tensor,
                         const unsigned char *whole) {
    uint64_t count = tensor->shape[0] / 2, row_bytes = tensor->nbytes / tensor->shape[0];
    duct_request request = DUCT_REQUEST_INIT;
    request.name = tensor->name;
    request.data = malloc(request.nbytes = count * row_bytes);
    request.memory = DUCT_MEMORY_HOST;
    request.slices = &(duct_slice){1, tensor->shape[0], 2};
    request.slice_count = 1;
    DEMAND(duct_load(checkpoint, &request, 1, NULL, NULL) == DUCT_OK);
    for (uint64_t row = 0; row < count; row++)
        DEMAND(!memcmp((char *)request.data + row * row_bytes, whole + (2 * row + 1) * row_bytes,
                       row_bytes));
    free(request.data);
}

static void read_tensor(duct_checkpoint *checkpoint, const duct_tensor *tensor) {
    duct_request request = DUCT_REQUEST_INIT;
    request.name = tensor->name;
    request.data = malloc(request.nbytes = tensor->nbytes);
    request.memory = DUCT_MEMORY_HOST;
    duct_error error;
    duct_status status = duct_load(checkpoint, &request, 1, NULL, &error);
    if (status)
        demand_blames_file(status, &error);
    else if (tensor->nbytes && tensor->rank && tensor->shape[0] > 1)
        compare_rows(checkpoint, tensor, request.data);
    free(request.data);
}

static void verify(duct_checkpoint *checkpoint) {
    duct_future *future = NULL;
    duct_error error;
    duct_status status = duct_verify_async(checkpoint, NULL, &future, &error);
    if (status || (status = duct_future_wait(future, &error)))
        demand_blames_file(status, &error);
    duct_future_release(future);
}

void exercise_checkpoint(duct_checkpoint *checkpoint) {
    demand_object(duct_checkpoint_metadata(checkpoint));
    const duct_node *node;
    for (size_t index = 0; (node = duct_checkpoint_node(checkpoint, index)); index++) {
        demand_text(node->name);
        demand_text(node->problem ? node->problem : "");
        demand_object(node->attributes);
    }
    bool is_all_small = true;
    const duct_tensor *tensor, *found = NULL;
    for (size_t index = 0; (tensor = duct_checkpoint_tensor(checkpoint, index)); index++) {
        demand_text(tensor->name);
        demand_text(tensor->stored_dtype);
        demand_object(tensor->attributes);
        DEMAND(tensor->rank <= LIMIT_RANK);
        DEMAND(!tensor->nbytes || tensor->nbytes == bytes_of(tensor, tensor->shape));
        DEMAND(!duct_checkpoint_find(checkpoint, tensor->name, &found, NULL) && found == tensor);
        is_all_small &= is_small(tensor);
        if (index < MOST_TENSORS && is_small(tensor))
            read_tensor(checkpoint, tensor);
    }
    if (is_all_small)
        verify(checkpoint);
}

static int remove_entry(const char *path, const struct stat *about, int kind, struct FTW *place) {
    (void)about, (void)kind;
    return place->level ? remove(path) : 0;
}

void exercise(const char *name) {
    duct_checkpoint *checkpoint = NULL;
    duct_error error;
    duct_status status = duct_checkpoint_open(input_path(name), NULL, &checkpoint, &error);
    if (status)
        demand_blames_file(status, &error);
    else
        exercise_checkpoint(checkpoint);
    duct_checkpoint_close(checkpoint);
    DEMAND(nftw(folder(), remove_entry, 16, FTW_DEPTH | FTW_PHYS) == 0);
}
