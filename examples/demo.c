/* `make demo`: writes a small Llama-shaped checkpoint, loads it, checks every byte, and compares
 * the speed with the most that this machine could do. */
#include <inttypes.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <tensorduct.h>
#include <time.h>

enum { HIDDEN = 2048, FEED_FORWARD = 5632, KEY_VALUE = 256, VOCABULARY = 32000, LAYERS = 8 };
enum { TENSORS = 9 * LAYERS + 3, CHUNK_WORDS = 1 << 20, ROUNDS = 5, MOST_THREADS = 1024 };

static struct weight {
    char name[64];
    uint64_t rows, columns; /* a vector has no columns */
    uint64_t offset, nbytes;
} weights[TENSORS];
static uint64_t total_bytes, chunk[CHUNK_WORDS];
static duct_error error;

static void require(bool condition, const char *problem) {
    if (!condition) {
        fprintf(stderr, "demo: %s\n", problem);
        exit(1);
    }
}

static void check(duct_status status) {
    require(status == DUCT_OK, error.message);
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec * 1e-9;
}

static void describe_model(void) {
    static const struct weight outer[] = {{"model.embed_tokens", VOCABULARY, HIDDEN, 0, 0},
                                          {"lm_head", VOCABULARY, HIDDEN, 0, 0},
                                          {"model.norm", HIDDEN, 0, 0, 0}};
    static const struct weight layer[] = {{"input_layernorm", HIDDEN, 0, 0, 0},
                                          {"self_attn.q_proj", HIDDEN, HIDDEN, 0, 0},
                                          {"self_attn.k_proj", KEY_VALUE, HIDDEN, 0, 0},
                                          {"self_attn.v_proj", KEY_VALUE, HIDDEN, 0, 0},
                                          {"self_attn.o_proj", HIDDEN, HIDDEN, 0, 0},
                                          {"post_attention_layernorm", HIDDEN, 0, 0, 0},
                                          {"mlp.gate_proj", FEED_FORWARD, HIDDEN, 0, 0},
                                          {"mlp.up_proj", FEED_FORWARD, HIDDEN, 0, 0},
                                          {"mlp.down_proj", HIDDEN, FEED_FORWARD, 0, 0}};
    for (int index = 0; index < TENSORS; index++) {
        const struct weight *kind = index < 3 ? &outer[index] : &layer[(index - 3) % 9];
        struct weight *weight = &weights[index];
        *weight = *kind;
        if (index < 3)
            snprintf(weight->name, sizeof weight->name, "%.30s.weight", kind->name);
        else
            snprintf(weight->name, sizeof weight->name, "model.layers.%d.%.30s.weight",
                     (index - 3) / 9, kind->name);
        weight->offset = total_bytes;
        weight->nbytes = 2 * kind->rows * (kind->columns ? kind->columns : 1);
        total_bytes += weight->nbytes;
    }
}

/* Differs for every word of the data, so a byte in the wrong place shows. */
static uint64_t word_at(uint64_t offset) {
    return (offset + 1) * 0x9e3779b97f4a7c15;
}

static size_t words_from(uint64_t offset) {
    return total_bytes - offset < sizeof chunk ? (total_bytes - offset) / 8 : CHUNK_WORDS;
}

static void write_checkpoint(const char *path) {
    FILE *file = fopen(path, "wb");
    require(file && fseek(file, 8, SEEK_SET) == 0, "cannot create the checkpoint");
    for (const struct weight *weight = weights; weight < weights + TENSORS; weight++) {
        fprintf(file, "%c\"%s\":{\"dtype\":\"BF16\",\"shape\":[%" PRIu64,
                weight == weights ? '{' : ',', weight->name, weight->rows);
        if (weight->columns)
            fprintf(file, ",%" PRIu64, weight->columns);
        fprintf(file, "],\"data_offsets\":[%" PRIu64 ",%" PRIu64 "]}", weight->offset,
                weight->offset + weight->nbytes);
    }
    fprintf(file, "%-*s", (int)(8 - ftell(file) % 8), "}");
    uint64_t header_bytes = (uint64_t)ftell(file) - 8;
    for (uint64_t offset = 0; offset < total_bytes; offset += sizeof chunk) {
        for (size_t word = 0; word < CHUNK_WORDS; word++)
            chunk[word] = word_at(offset + 8 * word);
        fwrite(chunk, 8, words_from(offset), file);
    }
    require(fseek(file, 0, SEEK_SET) == 0 && fwrite(&header_bytes, 8, 1, file) == 1 &&
                !ferror(file) && fclose(file) == 0,
            "cannot write the checkpoint; is the disk full?");
}

static double time_load(const char *path, duct_buffer *model) {
    double start = now();
    duct_checkpoint *checkpoint;
    check(duct_checkpoint_open(path, NULL, &checkpoint, &error));
    duct_request requests[TENSORS];
    for (int index = 0; index < TENSORS; index++) {
        requests[index] = (duct_request)DUCT_REQUEST_INIT;
        requests[index].name = weights[index].name;
        requests[index].data = (char *)duct_buffer_data(model) + weights[index].offset;
        requests[index].nbytes = weights[index].nbytes;
    }
    check(duct_load(checkpoint, requests, TENSORS, NULL, &error));
    duct_checkpoint_close(checkpoint);
    return now() - start;
}

static void check_bytes(const duct_buffer *model) {
    for (uint64_t offset = 0; offset < total_bytes; offset += sizeof chunk) {
        check(duct_buffer_read(model, offset, chunk, 8 * words_from(offset), &error));
        for (size_t word = 0; word < words_from(offset); word++)
            require(chunk[word] == word_at(offset + 8 * word), "the loaded data is wrong");
    }
}

struct share {
    pthread_t thread;
    duct_buffer *model;
    const char *source;
    uint64_t offset, nbytes;
};

static void *copy_share(void *argument) {
    const struct share *share = argument;
    check(duct_buffer_write(share->model, share->offset, share->source + share->offset,
                            share->nbytes, &error));
    return NULL;
}

/* The ceiling: the same bytes copied from memory, with no file in the way. */
static double time_copy(duct_buffer *model, const duct_buffer *source, unsigned threads) {
    static struct share shares[MOST_THREADS];
    double start = now();
    for (unsigned index = 0; index < threads; index++) {
        uint64_t from = total_bytes * index / threads, to = total_bytes * (index + 1) / threads;
        shares[index] = (struct share){.model = model,
                                       .source = duct_buffer_data(source),
                                       .offset = from,
                                       .nbytes = to - from};
        require(!pthread_create(&shares[index].thread, NULL, copy_share, &shares[index]),
                "cannot start a thread");
    }
    for (unsigned index = 0; index < threads; index++)
        pthread_join(shares[index].thread, NULL);
    return now() - start;
}

static int compare_times(const void *left, const void *right) {
    double first = *(const double *)left, second = *(const double *)right;
    return (first > second) - (first < second);
}

static double median_rate(double *seconds) {
    qsort(seconds, ROUNDS, sizeof *seconds, compare_times);
    return (double)total_bytes / seconds[ROUNDS / 2] / 1e9;
}

int main(int count, char **words) {
    require(count == 2, "usage: demo FILE_TO_WRITE");
    const char *path = words[1];
    describe_model();
    printf("Writing %s: %d bfloat16 tensors, %.2f GB\n", path, TENSORS, (double)total_bytes / 1e9);
    write_checkpoint(path);

    char gpu[128];
    bool has_gpu = duct_gpu_name(0, gpu, sizeof gpu, &error) == DUCT_OK;
    if (has_gpu)
        printf("Loading it onto the %s\n", gpu);
    else
        printf("There is no GPU (%s)\nLoading it into host memory instead\n", error.message);
    duct_buffer *model, *source;
    check(duct_buffer_create(has_gpu ? DUCT_MEMORY_CUDA : DUCT_MEMORY_HOST, 0, total_bytes, &model,
                             &error));
    double loads[ROUNDS], copies[ROUNDS];
    for (int round = 0; round < ROUNDS; round++)
        loads[round] = time_load(path, model);
    check_bytes(model);
    puts("Every byte is right");

    duct_engine_options settings = DUCT_ENGINE_OPTIONS_INIT;
    check(duct_engine_settings(NULL, &settings, &error));
    check(duct_buffer_create(has_gpu ? DUCT_MEMORY_PINNED : DUCT_MEMORY_HOST, 0, total_bytes,
                             &source, &error));
    check(duct_buffer_read(model, 0, duct_buffer_data(source), total_bytes, &error));
    for (int round = 0; round < ROUNDS; round++)
        copies[round] = time_copy(model, source, has_gpu ? 1 : settings.threads);

    double load = median_rate(loads), ceiling = median_rate(copies);
    printf("\n  tensorduct, from the page cache  %6.1f GB/s  (%.0f%% of the ceiling)\n", load,
           100 * load / ceiling);
    printf("  ceiling, %-23s %6.1f GB/s\n\nMedians of %d runs.\n",
           has_gpu ? "pinned memory to GPU" : "memcpy on all workers", ceiling, ROUNDS);
    duct_buffer_destroy(source);
    duct_buffer_destroy(model);
    return 0;
}
