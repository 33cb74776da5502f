/* Codecs that compute on the numbers, to the bits that numcodecs gives. Their sizes are exact. */
#include "base/arithmetic.h"
#include "transform/chunk/coding.h"

#include <math.h>
#include <string.h>

/* What a filter carries from one strip to the next. */
struct running {
    bool has_begun;
    double real;
    uint64_t whole;
};

typedef void strip_filter(const struct stage *stage, struct number_strip *strip,
                          struct running *running);

static codec_problem run(const struct stage *stage, struct decoding *decoding,
                         strip_filter *filter) {
    size_t count = decoding->output_bytes / stage->plain_type.width;
    struct number_strip strip;
    struct running running = {0};
    for (size_t done = 0; done < count; done += strip.count) {
        numbers_load(&strip, stage->stored_type, decoding->input + done * stage->stored_type.width,
                     smaller(count - done, STRIP_NUMBERS));
        if (filter)
            filter(stage, &strip, &running);
        numbers_convert(&strip, stage->plain_type);
        numbers_store(&strip, stage->plain_type, decoding->output + done * stage->plain_type.width);
    }
    return NULL;
}

static codec_problem decode_astype(const struct stage *stage, struct decoding *decoding) {
    return run(stage, decoding, NULL);
}

/* The width of the float that NumPy would compute in for this type, beside a float. */
static size_t promoted_width(struct number_type type) {
    return type.kind == NUMBER_FLOAT ? type.width : smaller(2 * type.width, sizeof(double));
}

static void add_up(const struct stage *stage, struct number_strip *strip, struct running *running) {
    if (stage->plain_type.kind != NUMBER_FLOAT && stage->stored_type.kind != NUMBER_FLOAT) {
        for (size_t index = 0; index < strip->count; index++)
            strip->wholes[index] = running->whole += strip->wholes[index];
        return;
    }
    size_t width = larger(promoted_width(stage->plain_type), promoted_width(stage->stored_type));
    numbers_convert(strip, (struct number_type){NUMBER_FLOAT, width});
    for (size_t index = 0; index < strip->count; index++) {
        if (running->has_begun)
            strip->reals[index] = number_round(running->real + strip->reals[index], width);
        running->real = strip->reals[index];
        running->has_begun = true;
    }
}

static codec_problem decode_delta(const struct stage *stage, struct decoding *decoding) {
    return run(stage, decoding, add_up);
}

/* NumPy divides whole numbers as float64, and floats in their own width. */
static void rescale(const struct stage *stage, struct number_strip *strip,
                    struct running *running) {
    (void)running;
    struct number_type type = stage->stored_type;
    if (type.kind != NUMBER_FLOAT)
        type = (struct number_type){NUMBER_FLOAT, sizeof(double)};
    double scale = number_round(stage->scale, type.width);
    double offset = number_round(stage->offset, type.width);
    numbers_convert(strip, type);
    for (size_t index = 0; index < strip->count; index++)
        strip->reals[index] /= scale;
    numbers_convert(strip, type);
    for (size_t index = 0; index < strip->count; index++)
        strip->reals[index] += offset;
    numbers_convert(strip, type);
}

static codec_problem decode_scale_offset(const struct stage *stage, struct decoding *decoding) {
    return run(stage, decoding, rescale);
}

/* The first byte counts the bits that pad the last. */
static codec_problem unpack_bits(const struct stage *stage, struct decoding *decoding) {
    (void)stage;
    if (decoding->input[0] != -decoding->output_bytes % 8)
        return CODEC_DAMAGED;
    for (size_t index = 0; index < decoding->output_bytes; index++)
        decoding->output[index] = decoding->input[1 + index / 8] >> (7 - index % 8) & 1;
    return NULL;
}

static bool run_forwards(const struct stage *stage, struct decoding *work, strip_filter *filter) {
    size_t count = work->input_bytes / stage->plain_type.width;
    struct number_strip strip;
    struct running running = {0};
    for (size_t done = 0; done < count; done += strip.count) {
        numbers_load(&strip, stage->plain_type, work->input + done * stage->plain_type.width,
                     smaller(count - done, STRIP_NUMBERS));
        if (filter)
            filter(stage, &strip, &running);
        numbers_convert(&strip, stage->stored_type);
        numbers_store(&strip, stage->stored_type, work->output + done * stage->stored_type.width);
    }
    return true;
}

static bool encode_astype(const struct stage *stage, struct decoding *work) {
    return run_forwards(stage, work, NULL);
}

static void subtract(const struct stage *stage, struct number_strip *strip,
                     struct running *running) {
    for (size_t index = 0; index < strip->count; index++) {
        if (strip->kind == NUMBER_FLOAT) {
            double value = strip->reals[index];
            strip->reals[index] -= running->real;
            running->real = value;
        } else {
            uint64_t value = strip->wholes[index];
            strip->wholes[index] -= running->whole;
            running->whole = value;
        }
    }
    numbers_convert(strip, stage->plain_type);
}

static bool encode_delta(const struct stage *stage, struct decoding *work) {
    return run_forwards(stage, work, subtract);
}

static void scale_to_wholes(const struct stage *stage, struct number_strip *strip,
                            struct running *running) {
    (void)running;
    struct number_type type = stage->plain_type;
    if (type.kind != NUMBER_FLOAT)
        type = (struct number_type){NUMBER_FLOAT, sizeof(double)};
    double scale = number_round(stage->scale, type.width);
    double offset = number_round(stage->offset, type.width);
    numbers_convert(strip, type);
    for (size_t index = 0; index < strip->count; index++)
        strip->reals[index] -= offset;
    numbers_convert(strip, type);
    for (size_t index = 0; index < strip->count; index++)
        strip->reals[index] *= scale;
    numbers_convert(strip, type);
    for (size_t index = 0; index < strip->count; index++)
        strip->reals[index] = rint(strip->reals[index]);
}

static bool encode_scale_offset(const struct stage *stage, struct decoding *work) {
    return run_forwards(stage, work, scale_to_wholes);
}

/* The scale is a power of two, so only the rounding is inexact. */
static void round_to_scale(const struct stage *stage, struct number_strip *strip,
                           struct running *running) {
    (void)running;
    for (size_t index = 0; index < strip->count; index++) {
        double scaled = strip->reals[index] * stage->scale;
        if (isfinite(scaled))
            strip->reals[index] = rint(scaled) / stage->scale;
    }
}

static bool quantize(const struct stage *stage, struct decoding *work) {
    return run_forwards(stage, work, round_to_scale);
}

static bool can_quantize(const struct stage *stage) {
    return stage->plain_type.kind == NUMBER_FLOAT && isnormal(stage->scale);
}

static int mantissa_bits(size_t width) {
    return width == 2 ? 10 : width == 4 ? 23 : 52;
}

static bool can_round_bits(const struct stage *stage) {
    return stage->plain_type.kind == NUMBER_FLOAT && stage->level >= 0 &&
           stage->level <= mantissa_bits(stage->plain_type.width);
}

/* To the nearest, ties to even. A NaN is left alone: the carry would turn a GPU's into -0.0. */
static bool round_bits(const struct stage *stage, struct decoding *work) {
    struct number_type bits = {NUMBER_UNSIGNED, stage->plain_type.width};
    int mantissa = mantissa_bits(bits.width), dropped = mantissa - stage->level;
    uint64_t magnitude = UINT64_MAX >> (65 - 8 * bits.width);
    uint64_t infinity = magnitude >> mantissa << mantissa, low = ((uint64_t)1 << dropped) - 1;
    struct number_strip strip;
    for (size_t done = 0; done < work->input_bytes; done += strip.count * bits.width) {
        numbers_load(&strip, bits, work->input + done,
                     smaller((work->input_bytes - done) / bits.width, STRIP_NUMBERS));
        for (uint64_t *each = strip.wholes; dropped && each < strip.wholes + strip.count; each++)
            if ((*each & magnitude) <= infinity)
                *each = (*each + (*each >> dropped & 1) + low / 2) & ~low;
        numbers_store(&strip, bits, work->output + done);
    }
    return true;
}

static bool pack_bits(const struct stage *stage, struct decoding *work) {
    (void)stage;
    memset(work->output, 0, work->output_bytes);
    work->output[0] = (unsigned char)(-work->input_bytes % 8);
    for (size_t index = 0; index < work->input_bytes; index++)
        work->output[1 + index / 8] |=
            (unsigned char)((work->input[index] != 0) << (7 - index % 8));
    return true;
}

const struct codec astype_codec = {
    .name = "astype", .decode = decode_astype, .encode = encode_astype};
const struct codec delta_codec = {.name = "delta", .decode = decode_delta, .encode = encode_delta};
const struct codec scale_offset_codec = {
    .name = "fixedscaleoffset", .decode = decode_scale_offset, .encode = encode_scale_offset};
const struct codec packbits_codec = {
    .name = "packbits", .decode = unpack_bits, .encode = pack_bits};
const struct codec quantize_codec = {
    .name = "quantize", .encode = quantize, .can_encode = can_quantize};
const struct codec bitround_codec = {
    .name = "bitround", .encode = round_bits, .can_encode = can_round_bits};
