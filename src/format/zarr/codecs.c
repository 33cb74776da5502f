#include "format/zarr/codecs.h"

#include "base/arithmetic.h"
#include "base/error.h"
#include "format/zarr/validate.h"
#include "transform/box.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

/* The state while a list of codecs is read: the coding so far, and the chunk's form at this
 * point. */
struct chain {
    struct chunk_form form;
    bool is_v3;
    bool has_bytes;             /* in version 3, a codec has turned the array into bytes */
    unsigned depth;             /* the number of shards around it */
    uint32_t order[LIMIT_RANK]; /* the array's axes, from the slowest in storage to the fastest */
    duct_dtype dtype;
    struct coded_size size;
    struct coding *coding;
    struct stage stages[LIMIT_CODECS];
    struct stage *roundings; /* in the arena, or NULL */
    size_t rounding_count;
    duct_error *error;
};

static duct_status fail_setting(const struct chain *chain, const char *codec, const char *setting) {
    return FAIL(chain->error, DUCT_ERROR_FORMAT, "the codec '%s' has no valid '%s'", codec,
                setting);
}

static void find_strides(const struct chain *chain, int64_t *strides) {
    uint64_t stride = duct_dtype_size(chain->dtype);
    for (uint32_t place = chain->form.rank; place-- > 0;) {
        strides[chain->order[place]] = (int64_t)stride;
        stride *= chain->form.shape[chain->order[place]];
    }
}

/* Transpositions at the start cost nothing: they only change the decoded chunk's strides. */
static void settle_strides(struct chain *chain) {
    if (!chain->coding->stage_count)
        find_strides(chain, (int64_t *)chain->coding->strides);
}

static duct_status add_stage(struct chain *chain, struct stage stage, struct coded_size stored) {
    if (chain->coding->stage_count == LIMIT_CODECS)
        return FAIL(chain->error, DUCT_ERROR_LIMIT, "it has more codecs than the limit of %d",
                    LIMIT_CODECS);
    if (stage.codec != &shard_codec && chain->size.nbytes > LIMIT_CHUNK_BYTES)
        return FAIL(chain->error, DUCT_ERROR_LIMIT,
                    "its encoded chunks are over the limit of %d bytes", LIMIT_CHUNK_BYTES);
    stage.decoded = chain->size;
    chain->stages[chain->coding->stage_count++] = stage;
    chain->size = stored;
    return DUCT_OK;
}

static duct_status add_swap(struct chain *chain, struct zarr_type type) {
    size_t width = zarr_number_bytes(type.dtype);
    if (!type.is_big_endian || width == 1)
        return DUCT_OK;
    return add_stage(chain, (struct stage){.codec = &swap_codec, .width = width}, chain->size);
}

static int setting_or(json_object *settings, const char *key, int otherwise) {
    json_object *stated = zarr_field(settings, key);
    return stated ? (int)json_object_get_int64(stated) : otherwise;
}

/* Version 3 names the shuffles, and numcodecs numbers them, with -1 to choose by the width. */
static void read_blosc_settings(const struct chain *chain, json_object *settings,
                                struct stage *stage) {
    static const char *const shuffles[] = {"noshuffle", "shuffle", "bitshuffle"};
    json_object *shuffle = zarr_field(settings, "shuffle");
    const char *name = zarr_text(zarr_field(settings, "cname"));
    int width = setting_or(settings, "typesize", 0), block = setting_or(settings, "blocksize", 0);
    snprintf(stage->compressor, sizeof stage->compressor, "%s", name ? name : "lz4");
    stage->level = setting_or(settings, "clevel", 5);
    stage->width = width > 0 ? (size_t)width : duct_dtype_size(chain->dtype);
    stage->block_bytes = block > 0 ? (size_t)block : 0;
    stage->variant = setting_or(settings, "shuffle", 1);
    for (size_t index = 0; index < COUNT_OF(shuffles); index++)
        stage->variant = zarr_text_is(shuffle, shuffles[index]) ? (int)index : stage->variant;
    if (stage->variant == -1)
        stage->variant = stage->width == 1 ? 2 : 1;
}

/* The numbers are those of Python's lzma module. A chain of filters gets no container, and so no
 * encoder. */
static void read_lzma_settings(json_object *settings, struct stage *stage) {
    enum { XZ = 1, DEFAULT_PRESET = 6, CRC64 = 4 };
    int check = setting_or(settings, "check", -1);
    stage->level = setting_or(settings, "preset", DEFAULT_PRESET);
    stage->variant = check < 0 ? CRC64 : check;
    if (!zarr_field(settings, "filters"))
        snprintf(stage->compressor, sizeof stage->compressor, "%s",
                 setting_or(settings, "format", XZ) == XZ ? "xz" : "alone");
}

/* Settings that only encoding needs are never refused here, since the array can still be read. */
static struct stage compressor_stage(const struct chain *chain, const struct codec *codec,
                                     json_object *settings) {
    struct stage stage = {.codec = codec,
                          .level =
                              setting_or(settings, codec == &lz4_codec ? "acceleration" : "level",
                                         codec != &zstd_codec),
                          .variant = json_object_get_boolean(zarr_field(settings, "checksum"))};
    if (codec == &blosc_codec)
        read_blosc_settings(chain, settings, &stage);
    if (codec == &lzma_codec)
        read_lzma_settings(settings, &stage);
    return stage;
}

/* Incompressible data grows by far less than this bound, with any of the compressors. */
static duct_status add_compressor(struct chain *chain, const struct codec *codec,
                                  json_object *settings) {
    if (codec == &lzma_codec && json_object_get_int(zarr_field(settings, "format")) == 3)
        return FAIL(chain->error, DUCT_ERROR_UNSUPPORTED, "its lzma streams are raw");
    uint64_t most = chain->size.nbytes + chain->size.nbytes / 8 + 4 * KIB;
    return add_stage(chain, compressor_stage(chain, codec, settings),
                     (struct coded_size){most, false});
}

static duct_status add_checksum(struct chain *chain, const struct codec *codec,
                                json_object *settings) {
    json_object *place = zarr_field(settings, "location");
    bool is_at_start =
        place ? zarr_text_is(place, "start") : codec == &adler32_codec || codec == &crc32_codec;
    return add_stage(
        chain, (struct stage){.codec = codec, .is_at_start = is_at_start},
        (struct coded_size){chain->size.nbytes + CHECKSUM_BYTES, chain->size.is_exact});
}

static duct_status add_shuffle(struct chain *chain, const struct codec *codec,
                               json_object *settings) {
    json_object *stated = zarr_field(settings, "elementsize");
    int64_t width = stated ? json_object_get_int64(stated) : 4;
    /* netCDF writes the string "0" to mean the array's element size. */
    if (stated ? zarr_text_is(stated, "0") : chain->is_v3)
        width = (int64_t)duct_dtype_size(chain->dtype);
    return width <= 1 ? DUCT_OK
                      : add_stage(chain, (struct stage){.codec = codec, .width = (size_t)width},
                                  chain->size);
}

/* Rounding filters need no decoding, so they are kept apart from the stages. */
static duct_status add_rounding(struct chain *chain, struct stage stage) {
    if (chain->rounding_count == LIMIT_CODECS)
        return FAIL(chain->error, DUCT_ERROR_LIMIT, "it has more codecs than the limit of %d",
                    LIMIT_CODECS);
    struct stage *all =
        arena_allocate(chain->form.arena, (chain->rounding_count + 1) * sizeof stage);
    if (!all)
        return fail_memory(chain->error);
    if (chain->rounding_count)
        memcpy(all, chain->roundings, chain->rounding_count * sizeof stage);
    stage.place = chain->coding->stage_count;
    stage.stored_type = stage.plain_type;
    all[chain->rounding_count++] = stage;
    chain->roundings = all;
    return DUCT_OK;
}

/* It gets a type only where its input is little-endian floats, and otherwise cannot encode. */
static duct_status add_bitround(struct chain *chain, const struct codec *codec,
                                json_object *settings) {
    struct stage stage = {.codec = codec, .level = setting_or(settings, "keepbits", -1)};
    size_t count = chain->coding->stage_count;
    if (chain->size.is_exact && chain->size.nbytes % duct_dtype_size(chain->dtype) == 0 &&
        (!count || chain->stages[count - 1].codec != &swap_codec))
        number_type_of(chain->dtype, &stage.plain_type);
    return add_rounding(chain, stage);
}

/* It rounds to the largest power of two that is no coarser than its decimal digits. */
static duct_status add_quantizing(struct chain *chain, json_object *settings,
                                  struct number_type type) {
    json_object *digits = zarr_field(settings, "digits");
    double scale = digits ? exp2(ceil(json_object_get_double(digits) * log2(10))) : 0;
    return add_rounding(
        chain, (struct stage){.codec = &quantize_codec, .plain_type = type, .scale = scale});
}

static duct_status add_packbits(struct chain *chain, const struct codec *codec,
                                json_object *settings) {
    (void)settings;
    if (!chain->size.is_exact)
        return fail_setting(chain, codec->name, "place among the codecs");
    chain->dtype = DUCT_UINT8;
    return add_stage(chain, (struct stage){.codec = codec},
                     (struct coded_size){1 + round_up(chain->size.nbytes, 8) / 8, true});
}

/* `type` is left as it is if the setting is missing. */
static duct_status read_filter_type(const struct chain *chain, json_object *settings,
                                    const char *const keys[2], struct zarr_type *type,
                                    struct number_type *number) {
    json_object *value = zarr_field(settings, keys[0]);
    value = value ? value : zarr_field(settings, keys[1]);
    duct_status status = value ? zarr_type_parse(value, type, chain->error) : DUCT_OK;
    if (status || number_type_of(type->dtype, number))
        return status;
    return FAIL(chain->error, DUCT_ERROR_UNSUPPORTED, "a filter of it computes in %s",
                duct_dtype_name(type->dtype));
}

static duct_status add_filter(struct chain *chain, const struct codec *codec,
                              json_object *settings) {
    json_object *scale = zarr_field(settings, "scale"), *offset = zarr_field(settings, "offset");
    struct stage stage = {.codec = codec == &quantize_codec ? &astype_codec : codec,
                          .scale = json_object_get_double(scale),
                          .offset = json_object_get_double(offset)};
    struct zarr_type plain = {.dtype = chain->dtype};
    duct_status status = read_filter_type(
        chain, settings, (const char *[]){"dtype", "decode_dtype"}, &plain, &stage.plain_type);
    struct zarr_type stored = plain;
    if (!status)
        status = read_filter_type(chain, settings, (const char *[]){"astype", "encode_dtype"},
                                  &stored, &stage.stored_type);
    if (status)
        return status;
    if (codec == &scale_offset_codec && (stage.scale == 0 || !offset))
        return fail_setting(chain, codec->name, offset ? "scale" : "offset");
    if (!chain->size.is_exact || chain->size.nbytes % stage.plain_type.width)
        return fail_setting(chain, codec->name, "dtype");
    uint64_t nbytes = chain->size.nbytes / stage.plain_type.width * stage.stored_type.width;
    /* In version 3, a filter outputs values, and only the codec `bytes` gives them a byte order. */
    plain.is_big_endian &= !chain->is_v3;
    stored.is_big_endian &= !chain->is_v3;
    status = add_swap(chain, plain);
    if (!status && codec == &quantize_codec)
        status = add_quantizing(chain, settings, stage.plain_type);
    if (!status && (stage.codec != &astype_codec || plain.dtype != stored.dtype))
        status = add_stage(chain, stage, (struct coded_size){nbytes, true});
    chain->dtype = stored.dtype;
    return status ? status : add_swap(chain, stored);
}

static duct_status add_bytes(struct chain *chain, const struct codec *codec,
                             json_object *settings) {
    (void)codec;
    json_object *endian = zarr_field(settings, "endian");
    bool is_big = zarr_text_is(endian, "big");
    if (!chain->size.is_exact || (endian && !is_big && !zarr_text_is(endian, "little")))
        return fail_setting(chain, "bytes", "endian");
    return add_swap(chain, (struct zarr_type){.dtype = chain->dtype, .is_big_endian = is_big});
}

static bool read_permutation(json_object *value, uint32_t rank, uint64_t *places) {
    uint64_t seen = 0;
    bool is_named = zarr_text_is(value, "C") || zarr_text_is(value, "F");
    for (uint32_t axis = 0; is_named && axis < rank; axis++)
        places[axis] = zarr_text_is(value, "C") ? axis : rank - 1 - axis;
    if (!is_named && !zarr_numbers(value, places, rank))
        return false;
    for (uint32_t axis = 0; axis < rank; seen |= (uint64_t)1 << places[axis++])
        if (places[axis] >= rank || seen >> places[axis] & 1)
            return false;
    return true;
}

static duct_status add_transpose(struct chain *chain, const struct codec *codec,
                                 json_object *settings) {
    uint32_t rank = chain->form.rank, before[LIMIT_RANK];
    uint64_t places[LIMIT_RANK], width = duct_dtype_size(chain->dtype);
    int64_t from_strides[LIMIT_RANK], to_strides[LIMIT_RANK];
    if (!read_permutation(zarr_field(settings, "order"), rank, places) || !chain->size.is_exact ||
        chain->size.nbytes / width != chain->coding->nbytes / chain->coding->item_bytes)
        return fail_setting(chain, codec->name, "order");
    find_strides(chain, to_strides);
    memcpy(before, chain->order, sizeof before);
    for (uint32_t place = 0; place < rank; place++)
        chain->order[place] = before[places[place]];
    settle_strides(chain);
    if (!chain->coding->stage_count)
        return DUCT_OK;
    struct box *box = arena_allocate(chain->form.arena, sizeof *box);
    if (!box)
        return fail_memory(chain->error);
    find_strides(chain, from_strides);
    box->rank = 0;
    for (const uint32_t *axis = before; axis < before + rank; axis++)
        box_add_axis(box, chain->form.shape[*axis], from_strides[*axis], to_strides[*axis]);
    return add_stage(chain, (struct stage){.codec = codec, .width = width, .transposition = box},
                     chain->size);
}

static duct_status add_shard(struct chain *chain, const struct codec *codec, json_object *settings);

static const struct known_codec {
    const char *name;
    const struct codec *codec;
    duct_status (*add)(struct chain *chain, const struct codec *codec, json_object *settings);
} known_codecs[] = {
    {"bytes", NULL, add_bytes},
    {"endian", NULL, add_bytes}, /* its name in drafts */
    {"transpose", &transpose_codec, add_transpose},
    {"sharding_indexed", &shard_codec, add_shard},
    {"blosc", &blosc_codec, add_compressor},
    {"bz2", &bzip2_codec, add_compressor},
    {"gzip", &gzip_codec, add_compressor},
    {"hdf5_lz4", &hdf5_lz4_codec, add_compressor},
    {"lz4", &lz4_codec, add_compressor},
    {"lzma", &lzma_codec, add_compressor},
    {"zlib", &zlib_codec, add_compressor},
    {"zstd", &zstd_codec, add_compressor},
    {"adler32", &adler32_codec, add_checksum},
    {"crc32", &crc32_codec, add_checksum},
    {"crc32c", &crc32c_codec, add_checksum},
    {"fletcher32", &fletcher32_codec, add_checksum},
    {"astype", &astype_codec, add_filter},
    {"quantize", &quantize_codec, add_filter},
    {"delta", &delta_codec, add_filter},
    {"fixedscaleoffset", &scale_offset_codec, add_filter},
    {"bitround", &bitround_codec, add_bitround},
    {"packbits", &packbits_codec, add_packbits},
    {"shuffle", &shuffle_codec, add_shuffle},
};

/* In version 3, codecs of arrays come first, then one that makes bytes, then codecs of bytes. */
static duct_status check_place(struct chain *chain, const struct known_codec *known) {
    bool makes_bytes = known->add == add_bytes || known->add == add_shard;
    bool takes_bytes =
        known->add == add_compressor || known->add == add_checksum || known->add == add_shuffle;
    if (chain->is_v3 && takes_bytes != chain->has_bytes)
        return fail_setting(chain, known->name, "place among the codecs");
    chain->has_bytes |= makes_bytes;
    return DUCT_OK;
}

static duct_status add_codec(struct chain *chain, const char *name, json_object *settings) {
    static const char prefix[] = "numcodecs.";
    if (!name)
        return FAIL(chain->error, DUCT_ERROR_FORMAT, "one of its codecs has no name");
    const char *bare = name + (strncmp(name, prefix, strlen(prefix)) == 0 ? strlen(prefix) : 0);
    /* Version 3's "packbits" is a different codec from numcodecs' of that name. */
    bool is_other_packbits = chain->is_v3 && strcmp(name, "packbits") == 0;
    for (const struct known_codec *known = known_codecs;
         known < known_codecs + COUNT_OF(known_codecs); known++)
        if (!is_other_packbits && strcmp(known->name, bare) == 0)
            return check_place(chain, known) ? DUCT_ERROR_FORMAT
                                             : known->add(chain, known->codec, settings);
    return FAIL(chain->error, DUCT_ERROR_UNSUPPORTED, "its codec '%.100s' is not supported", name);
}

static duct_status begin(struct chain *chain) {
    const struct chunk_form *form = &chain->form;
    uint64_t item_bytes = duct_dtype_size(form->type.dtype), nbytes = item_bytes;
    for (uint32_t axis = 0; axis < form->rank; axis++)
        if (!checked_multiply(nbytes, form->shape[axis], &nbytes) || nbytes > INT64_MAX / 16)
            return FAIL(chain->error, DUCT_ERROR_FORMAT, "the size of its chunks overflows");
    chain->coding =
        arena_allocate(form->arena, sizeof(struct coding) + form->rank * sizeof(int64_t));
    if (!chain->coding)
        return fail_memory(chain->error);
    *chain->coding = (struct coding){.rank = form->rank,
                                     .shape = form->shape,
                                     .strides = (int64_t *)(chain->coding + 1),
                                     .item_bytes = item_bytes,
                                     .nbytes = nbytes,
                                     .fill = form->fill};
    chain->dtype = form->type.dtype;
    chain->size = (struct coded_size){nbytes, true};
    settle_strides(chain);
    return DUCT_OK;
}

static duct_status end(struct chain *chain, const struct coding **coding) {
    size_t nbytes = chain->coding->stage_count * sizeof *chain->stages;
    struct stage *stages = arena_allocate(chain->form.arena, nbytes);
    if (!stages)
        return fail_memory(chain->error);
    chain->coding->stages = memcpy(stages, chain->stages, nbytes);
    chain->coding->stored = chain->size;
    chain->coding->roundings = chain->roundings;
    chain->coding->rounding_count = chain->rounding_count;
    *coding = chain->coding;
    return DUCT_OK;
}

static duct_status make_v3(struct chain *chain, json_object *codecs, const struct coding **coding) {
    if (!json_object_is_type(codecs, json_type_array))
        return FAIL(chain->error, DUCT_ERROR_FORMAT, "a list of its codecs is missing");
    duct_status status = begin(chain);
    chain->has_bytes = false;
    for (size_t index = 0; !status && index < json_object_array_length(codecs); index++) {
        json_object *codec = json_object_array_get_idx(codecs, index);
        if (!(status = zarr_validate_extension(codec, chain->error)))
            status =
                add_codec(chain, zarr_extension_name(codec), zarr_field(codec, "configuration"));
    }
    if (!status && !chain->has_bytes)
        return FAIL(chain->error, DUCT_ERROR_FORMAT,
                    "none of its codecs turns the array into bytes");
    return status ? status : end(chain, coding);
}

/* The inner chunks' shape is given in storage order. The index has one more axis, for each chunk's
 * offset and length. */
static bool read_inner_shape(const struct chain *chain, json_object *settings, uint64_t *shape,
                             uint64_t *counts) {
    uint64_t stated[LIMIT_RANK];
    if (!zarr_numbers(zarr_field(settings, "chunk_shape"), stated, chain->form.rank))
        return false;
    for (uint32_t place = 0; place < chain->form.rank; place++) {
        uint32_t axis = chain->order[place];
        shape[axis] = larger(stated[place], 1);
        counts[axis] = chain->form.shape[axis] / shape[axis];
        if (chain->form.shape[axis] % shape[axis])
            return false;
    }
    counts[chain->form.rank] = 2;
    return true;
}

static duct_status add_shard(struct chain *chain, const struct codec *codec,
                             json_object *settings) {
    uint32_t rank = chain->form.rank;
    if (chain->coding->stage_count)
        return FAIL(chain->error, DUCT_ERROR_UNSUPPORTED, "it has a filter outside its shards");
    json_object *place = zarr_field(settings, "index_location");
    if (place && !zarr_text_is(place, "start") && !zarr_text_is(place, "end"))
        return fail_setting(chain, "sharding_indexed", "index_location");
    if (chain->depth == LIMIT_SHARD_DEPTH || rank == LIMIT_RANK)
        return FAIL(chain->error, DUCT_ERROR_LIMIT,
                    "its shards are over the limit of %d levels, or of %d axes", LIMIT_SHARD_DEPTH,
                    LIMIT_RANK - 1);
    uint64_t *shape = arena_allocate(chain->form.arena, (2 * (size_t)rank + 1) * sizeof *shape);
    if (!shape)
        return fail_memory(chain->error);
    if (!read_inner_shape(chain, settings, shape, shape + rank))
        return fail_setting(chain, "sharding_indexed", "chunk_shape");
    struct stage stage = {
        .codec = codec, .outer = chain->coding, .is_at_start = zarr_text_is(place, "start")};
    struct chain part = *chain;
    part.depth++;
    part.form.shape = shape;
    duct_status status = make_v3(&part, zarr_field(settings, "codecs"), &stage.inner);
    chain->rounding_count = 0; /* the inner chunks have taken them over */
    part = *chain;
    part.depth = LIMIT_SHARD_DEPTH;
    part.form = (struct chunk_form){
        chain->form.arena, rank + 1, shape + rank, NULL, {.dtype = DUCT_UINT64}};
    part.order[rank] = rank;
    if (status || (status = make_v3(&part, zarr_field(settings, "index_codecs"), &stage.index)))
        return status;
    if (!stage.index->stored.is_exact)
        return fail_setting(chain, "sharding_indexed", "index_codecs");
    if (stage.index->nbytes > LIMIT_SHARD_INDEX_BYTES)
        return FAIL(chain->error, DUCT_ERROR_LIMIT,
                    "its shards' indexes are over the limit of %d bytes", LIMIT_SHARD_INDEX_BYTES);
    /* Allows twice the chunks' size, because replaced chunks may still be in the shard. */
    uint64_t most;
    if (!checked_multiply(stage.index->nbytes / sizeof(uint64_t), stage.inner->stored.nbytes,
                          &most))
        most = UINT64_MAX;
    return add_stage(
        chain, stage,
        (struct coded_size){smaller(most, INT64_MAX) + stage.index->stored.nbytes, false});
}

duct_status zarr_coding_v3(const struct chunk_form *form, json_object *fields,
                           const struct coding **coding, duct_error *error) {
    struct chain chain = {.form = *form, .is_v3 = true, .error = error};
    for (uint32_t axis = 0; axis < form->rank; axis++)
        chain.order[axis] = axis;
    return make_v3(&chain, zarr_field(fields, "codecs"), coding);
}

static duct_status add_v2_codec(struct chain *chain, json_object *codec) {
    return add_codec(chain, zarr_text(zarr_field(codec, "id")), codec);
}

duct_status zarr_coding_v2(const struct chunk_form *form, json_object *fields,
                           const struct coding **coding, duct_error *error) {
    struct chain chain = {.form = *form, .error = error};
    json_object *order = zarr_field(fields, "order"), *filters = zarr_field(fields, "filters"),
                *compressor = zarr_field(fields, "compressor");
    bool is_fortran = zarr_text_is(order, "F");
    if (order && !is_fortran && !zarr_text_is(order, "C"))
        return FAIL(error, DUCT_ERROR_FORMAT, "its order must be \"C\" or \"F\"");
    if (filters && !json_object_is_type(filters, json_type_array))
        return FAIL(error, DUCT_ERROR_FORMAT, "its filters must be a list");
    for (uint32_t axis = 0; axis < form->rank; axis++)
        chain.order[axis] = is_fortran ? form->rank - 1 - axis : axis;
    duct_status status = begin(&chain);
    if (!status)
        status = add_swap(&chain, form->type);
    for (size_t index = 0; !status && filters && index < json_object_array_length(filters); index++)
        status = add_v2_codec(&chain, json_object_array_get_idx(filters, index));
    if (!status && compressor)
        status = add_v2_codec(&chain, compressor);
    return status ? status : end(&chain, coding);
}
