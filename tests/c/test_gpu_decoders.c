/* The decoders' kernels against libzstd, liblz4 and c-blosc, on a real GPU or the double.
 * TENSORDUCT_TEST_MUTATIONS is the number of damaged chunks. An argument chooses tests by name. */
#include "memory/cuda/copy_stream.h"
#include "memory/cuda/place.h"
#include "memory/cuda/scratch.h"
#include "support_decoders.h"
#include "support_gpu.h"
#include "transform/chunk/packing.h"

#include <blosc.h>
#include <lz4.h>
#include <lz4hc.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <zstd.h>

#define ARENA_BYTES (48 * MIB)
#define ENOUGH_HEAP UINT64_MAX
enum { MOST_SAMPLES = 64, GUARD_BYTES = 32 };

struct coded {
    uint32_t codec;
    unsigned char *plain, *stored; /* `plain` is NULL if the host refuses it */
    size_t nbytes, stored_bytes;
    bool is_mutated;
    uint32_t first_verdict;
};

static struct channel *channel;
static struct gpu_scratch *scratch;
static unsigned char *noise;

/* The next work, and the results of the last. */
static struct coded samples[MOST_SAMPLES];
static uint32_t sample_count;
static struct gpu_chunk chunks[MOST_SAMPLES];
static struct gpu_progress progress;

static int set_up(void **state) {
    (void)state;
    struct place place;
    assert_ok(cuda_primary_place(0, &place, &last_error));
    assert_ok(cuda_memory.open(&place, true, &channel, &last_error));
    assert_ok(gpu_scratch_create(channel, ARENA_BYTES, &scratch, &last_error));
    noise = random_bytes(ARENA_BYTES);
    return 0;
}

static int tear_down(void **state) {
    (void)state;
    gpu_scratch_destroy(scratch);
    cuda_memory.close(channel);
    copy_stream_trim();
    free(noise);
    return 0;
}

static int drop_samples(void **state) {
    (void)state;
    for (; sample_count; sample_count--) {
        free(samples[sample_count - 1].plain);
        free(samples[sample_count - 1].stored);
    }
    return 0;
}

static size_t rounds_of(size_t count) {
    return runs_slowly() ? divide_up(count, 10) : count;
}

/* From 1 to `most`. Each power of two is about as likely. */
static size_t any_size(size_t most) {
    size_t power = (size_t)2 << random_below(64 - (unsigned)__builtin_clzll(most));
    return 1 + random_below(smaller(power, most));
}

/* Making data. */

enum data_kind { NOISE, ZEROS, SKEWED, FIELD, WORDS, RECORDS, MATCHES, LONG_MATCHES, MIXED };

UNWATCHED static void make_skewed(unsigned char *data, size_t nbytes) {
    size_t symbols = 1 + any_size(255), first = random_below(2) ? 0 : random_below(257 - symbols);
    bool is_steep = random_below(2);
    for (size_t index = 0; index < nbytes; index++)
        data[index] = (unsigned char)(first + (is_steep ? any_size(any_size(symbols)) - 1
                                                        : random_below(symbols)));
}

UNWATCHED static void make_field(unsigned char *data, size_t nbytes) {
    for (size_t at = 0; at < nbytes; at += 4) {
        float value = 280 + roundf(1280 * sinf((float)at / 360) + (float)random_below(40)) / 64;
        memcpy(data + at, &value, smaller(4, nbytes - at));
    }
}

/* Few literals, and as many sequences as there can be. */
UNWATCHED static void make_words(unsigned char *data, size_t nbytes, size_t length) {
    const unsigned char *words = noise + random_below(MIB);
    for (size_t at = 0; at < nbytes; at += length)
        memcpy(data + at, words + length * random_below(1024), smaller(length, nbytes - at));
}

/* Sequences that are all alike. */
UNWATCHED static void make_records(unsigned char *data, size_t nbytes) {
    size_t length = 5 + any_size(300), changed = any_size(length - 4);
    for (size_t index = 0; index < nbytes; index++)
        if (index >= length && index % length >= changed)
            data[index] = data[index - length];
}

/* Offsets often repeat, exactly or less 1. Literals are noise, or all the same. */
UNWATCHED static void make_matches(unsigned char *data, size_t nbytes, size_t least, size_t most) {
    size_t recent[3] = {1, 4, 8}, at = least ? 600 * KIB : 0;
    bool has_one_literal = !least && !random_below(4);
    while (at < nbytes) {
        size_t literals = smaller(least + any_size(most) - 1, nbytes - at);
        if (has_one_literal && at > 2000)
            memset(data + at, 'x', literals);
        at += literals;
        size_t slot = random_below(3), choice = least ? 3 : random_below(4);
        size_t offset = choice < 2    ? recent[slot]
                        : choice == 2 ? recent[0] - 1
                        : least       ? at - random_below(least)
                                      : any_size(at + 1);
        memmove(recent + 1, recent, (choice < 2 ? slot : 2) * sizeof *recent);
        recent[0] = offset;
        for (size_t end = smaller(at + least + 2 + any_size(most), nbytes); at < end; at++)
            if (offset && offset <= at)
                data[at] = data[at - offset];
    }
}

static void make_data(unsigned char *data, size_t nbytes, enum data_kind kind) {
    while (nbytes) {
        size_t part = kind == MIXED ? smaller(nbytes, 100 * any_size(2000)) : nbytes;
        enum data_kind now = kind == MIXED ? (enum data_kind)random_below(MIXED) : kind;
        memcpy(data, noise + random_below(ARENA_BYTES - part), part);
        if (now == ZEROS)
            memset(data, random_below(2) ? 0 : 255, part);
        else if (now == SKEWED)
            make_skewed(data, part);
        else if (now == FIELD)
            make_field(data, part);
        else if (now == WORDS)
            make_words(data, part, 3 + random_below(3));
        else if (now == RECORDS)
            make_records(data, part);
        else if (now == MATCHES)
            make_matches(data, part, 0, 4 * any_size(5000));
        else if (now == LONG_MATCHES)
            make_matches(data, part, 33000, 9000);
        data += part;
        nbytes -= part;
    }
}

static struct coded *add_sample(uint32_t codec, size_t nbytes, enum data_kind kind) {
    assert_true(sample_count < MOST_SAMPLES);
    struct coded *sample = &samples[sample_count++];
    *sample = (struct coded){codec, malloc(nbytes), malloc(2 * nbytes + MIB), .nbytes = nbytes};
    assert_true(sample->plain && sample->stored);
    make_data(sample->plain, nbytes, kind);
    return sample;
}

/* Encoding it. */

static void append(struct coded *sample, const void *bytes, size_t length) {
    memcpy(sample->stored + sample->stored_bytes, bytes, length);
    sample->stored_bytes += length;
}

static void encode_zstd_at(struct coded *sample, int level) {
    sample->stored_bytes = ZSTD_compress(sample->stored, ZSTD_compressBound(sample->nbytes),
                                         sample->plain, sample->nbytes, level);
    assert_false(ZSTD_isError(sample->stored_bytes));
}

static void append_frame(struct coded *sample, size_t start, size_t nbytes) {
    ZSTD_CCtx *context = ZSTD_createCCtx();
    int level = (int)random_below(nbytes < 100 * KIB ? 25 : 13) - 5;
    ZSTD_CCtx_setParameter(context, ZSTD_c_compressionLevel, level);
    ZSTD_CCtx_setParameter(context, ZSTD_c_checksumFlag, !random_below(3));
    ZSTD_CCtx_setParameter(context, ZSTD_c_hashLog, 15);
    ZSTD_CCtx_setParameter(context, ZSTD_c_chainLog, 15);
    if (!random_below(4))
        ZSTD_CCtx_setParameter(context, ZSTD_c_windowLog, 10 + (int)random_below(10));
    if (random_below(3))
        ZSTD_CCtx_setPledgedSrcSize(context, nbytes);
    size_t most_flushed = random_below(2) ? 0 : 200 * any_size(100);
    ZSTD_outBuffer output = {sample->stored, 2 * sample->nbytes + MIB, sample->stored_bytes};
    ZSTD_inBuffer input = {sample->plain + start, 0, 0};
    while (most_flushed && input.size < nbytes) {
        input.size = smaller(nbytes, input.size + 200 + random_below(most_flushed));
        assert_int_equal(ZSTD_compressStream2(context, &output, &input, ZSTD_e_flush), 0);
    }
    input.size = nbytes;
    assert_int_equal(ZSTD_compressStream2(context, &output, &input, ZSTD_e_end), 0);
    sample->stored_bytes = output.pos;
    ZSTD_freeCCtx(context);
}

static void encode_zstd(struct coded *sample) {
    size_t start = 0;
    for (size_t left = random_below(4) ? 1 : 3; left--;) {
        size_t nbytes = left ? random_below(sample->nbytes - start + 1) : sample->nbytes - start;
        append_frame(sample, start, nbytes);
        start += nbytes;
        if (!random_below(8))
            append(sample, "\x5a\x2a\x4d\x18\3\0\0\0abc", 11);
    }
}

static void encode_lz4(struct coded *sample) {
    const char *from = (const char *)sample->plain;
    char *to = (char *)sample->stored + 4;
    int nbytes = (int)sample->nbytes, room = LZ4_compressBound(nbytes);
    int count = random_below(3) ? LZ4_compress_fast(from, to, nbytes, room, (int)any_size(16))
                                : LZ4_compress_HC(from, to, nbytes, room, (int)any_size(12));
    for (size_t index = 0; index < 4; index++)
        sample->stored[index] = (unsigned char)(sample->nbytes >> 8 * index);
    sample->stored_bytes = 4 + (size_t)count;
}

static void encode_blosc_as(struct coded *sample, const char *codec, int level, size_t width,
                            size_t block_bytes) {
    int count =
        blosc_compress_ctx(level, (int)random_below(3), width, sample->nbytes, sample->plain,
                           sample->stored, sample->nbytes + 16, codec, block_bytes, 1);
    assert_true(count > 0);
    sample->stored_bytes = (size_t)count;
}

static void encode_blosc(struct coded *sample) {
    static const char *const codecs[] = {"lz4", "lz4hc", "zstd", "zstd"};
    static const size_t widths[] = {1, 2, 2, 3, 4, 4, 8, 16, 17, 255};
    blosc_set_splitmode(random_below(3)   ? BLOSC_FORWARD_COMPAT_SPLIT
                        : random_below(2) ? BLOSC_NEVER_SPLIT
                                          : BLOSC_AUTO_SPLIT);
    encode_blosc_as(
        sample, codecs[random_below(4)], (int)random_below(sample->nbytes < 20 * KIB ? 10 : 6),
        widths[random_below(COUNT_OF(widths))], random_below(2) ? 0 : 255 + any_size(256 * KIB));
    append(sample, "pad", random_below(4)); /* the header has the length that counts */
}

static struct coded *add_any(uint32_t codec, size_t most_bytes) {
    size_t nbytes = random_below(2) ? any_size(most_bytes) : 1 + random_below(most_bytes);
    struct coded *sample = add_sample(codec, nbytes, (enum data_kind)random_below(MIXED + 1));
    (codec == GPU_ZSTD ? encode_zstd : codec == GPU_LZ4 ? encode_lz4 : encode_blosc)(sample);
    return sample;
}

static uint32_t any_codec(void) {
    return GPU_ZSTD + (uint32_t)random_below(3);
}

/* Decoding it. */

static unsigned char *take(size_t *used, size_t nbytes, size_t misalignment) {
    size_t offset = round_up(*used, GPU_GRAIN) + GUARD_BYTES + misalignment;
    *used = offset + nbytes;
    return gpu_scratch_data(scratch) + offset;
}

static size_t offset_of(const unsigned char *place) {
    return (size_t)(place - gpu_scratch_data(scratch));
}

static void copy_bytes(void *to, const void *from, size_t length) {
    struct copy copy = {.to = to, .from = from, .length = length};
    assert_ok(cuda_memory.copy(&channel->place, &copy, &last_error));
}

/* `image` starts as the scratch memory, and becomes what it should be. */
static void run_and_compare(const struct gpu_work *work, unsigned char *image, size_t used) {
    unsigned char *found = malloc(used);
    copy_bytes(gpu_scratch_data(scratch), image, used);
    assert_ok(gpu_scratch_run(scratch, work, &last_error));
    copy_bytes(found, gpu_scratch_data(scratch), used);
    for (uint32_t index = 0; index < sample_count; index++) {
        const struct coded *sample = &samples[index];
        size_t decoded = offset_of(chunks[index].decoded), to = offset_of(work->moves[index].to);
        if (!sample->first_verdict)
            memcpy(image + decoded, found + decoded, sample->nbytes);
        if (chunks[index].verdict)
            continue;
        if (!sample->plain || memcmp(found + to, sample->plain, sample->nbytes) != 0)
            fail_msg("chunk %u (codec %u, %zu to %zu bytes) is %s", index, sample->codec,
                     sample->stored_bytes, sample->nbytes,
                     sample->plain ? "wrong" : "accepted, but not by the host");
        else
            memcpy(image + to, sample->plain, sample->nbytes);
    }
    memcpy(image + offset_of(work->heap), found + offset_of(work->heap), work->heap_bytes);
    bool is_rest_intact = memcmp(image, found, used) == 0;
    free(found);
    assert_true(is_rest_intact);
}

/* Asserts that what is accepted has the host's bytes, and that nothing else is written. */
static void decode_samples(uint64_t heap_bytes) {
    static struct gpu_move moves[MOST_SAMPLES];
    size_t used = 0, bound = 0;
    for (uint32_t index = 0; index < sample_count; index++) {
        const struct coded *sample = &samples[index];
        chunks[index] = (struct gpu_chunk){.stored_bytes = (uint32_t)sample->stored_bytes,
                                           .decoded_bytes = (uint32_t)sample->nbytes,
                                           .codec = sample->codec,
                                           .verdict = sample->first_verdict};
        chunks[index].stored = take(&used, sample->stored_bytes, random_below(GPU_GRAIN));
        chunks[index].decoded = take(&used, sample->nbytes, 0);
        moves[index] =
            move_of_chunk(index, (uint32_t)sample->nbytes, take(&used, sample->nbytes, 0));
        bound += gpu_heap_bound(&chunks[index]);
    }
    struct gpu_work work = {NULL, chunks, moves, 0, sample_count, sample_count, &progress, NULL, 0};
    work.heap_bytes = gpu_work_list_bytes(0, sample_count, sample_count) +
                      (heap_bytes == ENOUGH_HEAP ? bound : heap_bytes);
    work.heap = take(&used, work.heap_bytes, 0);
    used += GUARD_BYTES;
    assert_true(used <= ARENA_BYTES);
    unsigned char *image = memcpy(malloc(used), noise, used);
    for (uint32_t index = 0; index < sample_count; index++)
        memcpy(image + offset_of(chunks[index].stored), samples[index].stored,
               samples[index].stored_bytes);
    run_and_compare(&work, image, used);
    free(image);
}

static void assert_sound_ones_decode(void) {
    decode_samples(ENOUGH_HEAP);
    for (uint32_t index = 0; index < sample_count; index++)
        if (!samples[index].is_mutated && chunks[index].verdict != samples[index].first_verdict)
            fail_msg("chunk %u (codec %u, %zu to %zu bytes) has verdict %u", index,
                     samples[index].codec, samples[index].stored_bytes, samples[index].nbytes,
                     chunks[index].verdict);
    drop_samples(NULL);
}

static void check_codec(uint32_t codec, size_t rounds) {
    for (size_t round = 0; round < rounds_of(rounds); round++) {
        for (size_t count = 0; count < 24; count++)
            add_any(codec, count < 2 ? 600 * KIB : count < 10 ? 40 * KIB : 2 * KIB);
        assert_sound_ones_decode();
    }
}

static void zstd_is_decoded(void **state) {
    (void)state;
    check_codec(GPU_ZSTD, 40);
}

static void lz4_is_decoded(void **state) {
    (void)state;
    check_codec(GPU_LZ4, 15);
}

static void blosc_is_decoded(void **state) {
    (void)state;
    check_codec(GPU_BLOSC, 20);
}

static void the_longest_and_the_most_sequences_are_decoded(void **state) {
    (void)state;
    encode_zstd_at(add_sample(GPU_ZSTD, 2 * MIB, LONG_MATCHES), 3);
    struct coded *words = add_sample(GPU_ZSTD, 384 * KIB, NOISE);
    make_words(words->plain, words->nbytes, 3);
    encode_zstd_at(words, 16);
    encode_lz4(add_sample(GPU_LZ4, MIB, ZEROS));
    encode_lz4(add_sample(GPU_LZ4, MIB, NOISE));
    assert_sound_ones_decode();
}

static void our_own_frames_need_almost_no_heap(void **state) {
    (void)state;
    struct coded *sample = add_sample(GPU_BLOSC, 2 * MIB + 6, NOISE);
    for (size_t index = 1; index < sample->nbytes; index += 2)
        sample->plain[index] &= (unsigned char)(0x83 | random_below(32));
    sample->stored_bytes = packing_compress(sample->stored, sample->plain, sample->nbytes, 2);
    assert_in_range(sample->stored_bytes, MIB, 7 * MIB / 4);
    assert_sound_ones_decode();
    assert_in_range(progress.heap_demand, 1, 16 * KIB);
}

static void a_small_heap_leaves_chunks_for_later(void **state) {
    size_t verdicts[GPU_REFUSED + 1] = {0};
    for (size_t round = 0; round < rounds_of(20); round++) {
        while (sample_count < 10)
            add_any(any_codec(), 20 * KIB);
        decode_samples(ENOUGH_HEAP);
        uint64_t demand = progress.heap_demand;
        decode_samples(demand);
        for (uint32_t index = 0; index < sample_count; index++)
            assert_int_equal(chunks[index].verdict, GPU_DECODED);
        const uint64_t heaps[] = {demand - 1, random_below(demand), any_size(demand) - 1, 0};
        for (size_t each = 0; each < COUNT_OF(heaps); each++) {
            decode_samples(heaps[each]);
            assert_in_range(progress.heap_demand, heaps[each] + 1, demand);
            for (uint32_t index = 0; index < sample_count; index++)
                verdicts[chunks[index].verdict]++;
        }
        drop_samples(state);
    }
    assert_true(verdicts[GPU_DECODED] && verdicts[GPU_NO_ROOM] && !verdicts[GPU_REFUSED]);
}

static void refused_chunks_are_skipped(void **state) {
    (void)state;
    while (sample_count < 20)
        add_any(any_codec(), 20 * KIB)->first_verdict = random_below(2) ? GPU_REFUSED : GPU_DECODED;
    assert_sound_ones_decode();
}

static void other_codecs_in_blosc_are_left_to_the_host(void **state) {
    (void)state;
    encode_blosc_as(add_sample(GPU_BLOSC, 50 * KIB, ZEROS), "blosclz", 5, 4, 0);
    encode_blosc_as(add_sample(GPU_BLOSC, 50 * KIB, ZEROS), "zlib", 5, 4, 0);
    decode_samples(ENOUGH_HEAP);
    assert_true(chunks[0].verdict == GPU_REFUSED && chunks[1].verdict == GPU_REFUSED);
}

static void ask_the_host(struct coded *sample) {
    free(sample->plain);
    sample->plain = malloc(sample->nbytes);
    if (!host_decodes(sample->codec, sample->stored, sample->stored_bytes, sample->plain,
                      sample->nbytes)) {
        free(sample->plain);
        sample->plain = NULL;
    }
}

/* 8 literals, a match, and then the last literals. */
static void an_lz4_match_may_not_be_near_the_end(void **state) {
    for (unsigned char match = 4; match < 12; match++) {
        for (unsigned char last = 0; last < 12; last++) {
            unsigned char nbytes = (unsigned char)(8 + match + last);
            struct coded *sample = add_sample(GPU_LZ4, nbytes, NOISE);
            append(sample, (unsigned char[]){nbytes, 0, 0, 0, (unsigned char)(0x7c + match)}, 5);
            append(sample, noise, 8);
            append(sample, (unsigned char[]){8, 0, (unsigned char)(last << 4)}, 3);
            append(sample, noise + 8, last);
            ask_the_host(sample);
        }
        decode_samples(ENOUGH_HEAP);
        for (uint32_t last = 0; last < sample_count; last++)
            assert_int_equal(chunks[last].verdict == GPU_DECODED, last >= 5 && match + last >= 12);
        drop_samples(state);
    }
}

/* "abc" after some empty blocks, in a frame with the longest header. */
static void add_padded_frame(size_t empty_blocks) {
    struct coded *sample = add_sample(GPU_ZSTD, 3, NOISE);
    append(sample, "\x28\xb5\x2f\xfd\xc3\0\0\0\0\0\3\0\0\0\0\0\0\0", 18);
    while (empty_blocks--)
        append(sample, "\0\0\0", 3);
    append(sample, "\x19\0\0abc", 6);
    assert_true(host_decodes(GPU_ZSTD, sample->stored, sample->stored_bytes, sample->plain, 3));
}

static void a_frame_of_very_many_blocks_is_left_to_the_host(void **state) {
    (void)state;
    add_padded_frame(1000);
    add_padded_frame(2000);
    decode_samples(MIB);
    assert_true(chunks[0].verdict == GPU_DECODED && chunks[1].verdict == GPU_REFUSED);
}

/* Headers and tables are near the start, and the rules for a stream's end are near the end. */
static void mutate(struct coded *sample) {
    for (size_t count = any_size(3); count--;) {
        size_t length = sample->stored_bytes, at = any_size(length) - 1;
        at = !random_below(3) ? random_below(length) : random_below(3) ? at : length - 1 - at;
        unsigned char *byte = sample->stored + at;
        uint64_t choice = random_below(16);
        if (choice < 7)
            *byte ^= (unsigned char)(1 << random_below(8));
        else if (choice < 10)
            *byte = (unsigned char)(*byte + random_below(5) - 2);
        else if (choice < 12)
            *byte = (unsigned char)random_below(256);
        else if (choice == 12)
            memset(byte, random_below(2) ? 0 : 255, any_size(length - at));
        else if (choice == 13)
            memmove(byte, sample->stored, any_size(length - at));
        else if (choice == 14)
            sample->stored_bytes = at + 1;
        else
            sample->nbytes = larger(sample->nbytes + random_below(9), 5) - 4;
    }
    sample->is_mutated = true;
    ask_the_host(sample);
}

static void add_mutation(const struct coded *sound) {
    struct coded *sample = add_sample(sound->codec, sound->nbytes, NOISE);
    append(sample, sound->stored, sound->stored_bytes);
    mutate(sample);
}

static void damage_is_refused_or_decoded_as_on_the_host(void **state) {
    (void)state;
    const char *wanted = getenv("TENSORDUCT_TEST_MUTATIONS");
    size_t total_count = wanted ? strtoul(wanted, NULL, 10) : rounds_of(6000);
    for (size_t done = 0; done < total_count;) {
        while (sample_count < MOST_SAMPLES) {
            uint32_t codec = random_below(2) ? GPU_ZSTD : any_codec();
            struct coded *sound = add_any(codec, random_below(40) ? 6 * KIB : 300 * KIB);
            for (size_t count = 0; count < 7; count++, done++)
                add_mutation(sound);
        }
        assert_sound_ones_decode();
    }
}

#define DECODER_TEST(name) cmocka_unit_test_teardown(name, drop_samples)

int main(int count, char **arguments) {
    if (!has_gpu()) {
        puts("skipped: there is no GPU");
        return 77;
    }
    if (count > 1)
        cmocka_set_test_filter(arguments[1]);
    const struct CMUnitTest tests[] = {
        DECODER_TEST(zstd_is_decoded),
        DECODER_TEST(lz4_is_decoded),
        DECODER_TEST(blosc_is_decoded),
        DECODER_TEST(the_longest_and_the_most_sequences_are_decoded),
        DECODER_TEST(our_own_frames_need_almost_no_heap),
        DECODER_TEST(a_small_heap_leaves_chunks_for_later),
        DECODER_TEST(refused_chunks_are_skipped),
        DECODER_TEST(other_codecs_in_blosc_are_left_to_the_host),
        DECODER_TEST(an_lz4_match_may_not_be_near_the_end),
        DECODER_TEST(a_frame_of_very_many_blocks_is_left_to_the_host),
        DECODER_TEST(damage_is_refused_or_decoded_as_on_the_host),
    };
    return cmocka_run_group_tests(tests, set_up, tear_down);
}
