/* Loads one tensor onto the first GPU, or into host memory if there is none.
 *
 *     cc load_tensor.c $(pkg-config --cflags --libs tensorduct) -o load_tensor
 *     ./load_tensor model.safetensors lm_head.weight
 */
#include <inttypes.h>
#include <stdio.h>
#include <tensorduct.h>

int main(int count, char **words) {
    if (count != 3) {
        fprintf(stderr, "usage: %s PATH NAME\n", words[0]);
        return 2;
    }
    char gpu[128];
    duct_memory memory =
        duct_gpu_name(0, gpu, sizeof gpu, NULL) ? DUCT_MEMORY_HOST : DUCT_MEMORY_CUDA;

    duct_error error;
    duct_checkpoint *checkpoint = NULL;
    const duct_tensor *tensor = NULL;
    duct_buffer *buffer = NULL;
    bool failed = duct_checkpoint_open(words[1], NULL, &checkpoint, &error) ||
                  duct_checkpoint_find(checkpoint, words[2], &tensor, &error) ||
                  duct_buffer_create(memory, 0, tensor->nbytes, &buffer, &error);
    unsigned char first_byte = 0;
    if (!failed) {
        duct_request request = DUCT_REQUEST_INIT;
        request.name = tensor->name;
        request.data = duct_buffer_data(buffer); /* or memory from cudaMalloc, or malloc */
        request.nbytes = tensor->nbytes;
        failed = duct_load(checkpoint, &request, 1, NULL, &error) ||
                 duct_buffer_read(buffer, 0, &first_byte, 1, &error);
    }
    if (failed)
        fprintf(stderr, "%s\n", error.message);
    else
        printf("%" PRIu64 " bytes of %s in %s, starting with 0x%02x\n", tensor->nbytes,
               duct_dtype_name(tensor->dtype), memory == DUCT_MEMORY_CUDA ? gpu : "host memory",
               first_byte);
    duct_buffer_destroy(buffer);
    duct_checkpoint_close(checkpoint);
    return failed;
}
