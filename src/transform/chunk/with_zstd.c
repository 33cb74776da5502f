#include "transform/chunk/coding.h"
#include "transform/chunk/packing.h"

#define ZSTD_STATIC_LINKING_ONLY /* for ZSTD_compressSequences, which shared builds export too */
#include <pthread.h>
#include <stdlib.h>
#include <zstd.h>
#include <zstd_errors.h>

/* A block is no larger than the window. A GPU thread decodes a quarter of one, so it wants them
 * small, but below 16 KiB the CPU decodes them much more slowly. */
enum { LITERALS_WINDOW_LOG = 14 };

/* A thread keeps its contexts: making one takes longer than a small chunk does. */
struct contexts {
    ZSTD_DCtx *decoder;
    ZSTD_CCtx *encoder;
};

static pthread_key_t contexts_key;
static pthread_once_t key_once = PTHREAD_ONCE_INIT;
static bool has_key;

static void free_contexts(void *argument) {
    struct contexts *contexts = argument;
    ZSTD_freeDCtx(contexts->decoder);
    ZSTD_freeCCtx(contexts->encoder);
    free(contexts);
}

static void make_key(void) {
    has_key = pthread_key_create(&contexts_key, free_contexts) == 0;
}

static struct contexts *own_contexts(void) {
    pthread_once(&key_once, make_key);
    struct contexts *contexts = has_key ? pthread_getspecific(contexts_key) : NULL;
    if (contexts || !has_key || !(contexts = calloc(1, sizeof *contexts)) ||
        pthread_setspecific(contexts_key, contexts) == 0)
        return contexts;
    free(contexts);
    return NULL;
}

/* In one call, which takes any number of frames, needs no stated size and allocates no window. */
static codec_problem decode(const struct stage *stage, struct decoding *decoding) {
    (void)stage;
    struct contexts *own = own_contexts();
    if (!own || (!own->decoder && !(own->decoder = ZSTD_createDCtx())))
        return codec_lacks_memory;
    size_t result = ZSTD_decompressDCtx(own->decoder, decoding->output, decoding->output_bytes,
                                        decoding->input, decoding->input_bytes);
    decoding->output_bytes = result;
    if (!ZSTD_isError(result))
        return NULL;
    return ZSTD_getErrorCode(result) == ZSTD_error_dstSize_tooSmall ? CODEC_TOO_LONG
                                                                    : CODEC_DAMAGED;
}

/* NULL when out of memory. */
static ZSTD_CCtx *own_encoder(void) {
    struct contexts *own = own_contexts();
    if (own && !own->encoder)
        own->encoder = ZSTD_createCCtx();
    return own ? own->encoder : NULL;
}

static bool encode(const struct stage *stage, struct decoding *work) {
    ZSTD_CCtx *encoder = own_encoder();
    if (!encoder)
        return false;
    ZSTD_CCtx_reset(encoder, ZSTD_reset_session_and_parameters);
    ZSTD_CCtx_setParameter(encoder, ZSTD_c_compressionLevel, stage->level);
    ZSTD_CCtx_setParameter(encoder, ZSTD_c_checksumFlag, stage->variant);
    work->output_bytes =
        ZSTD_compress2(encoder, work->output, work->output_bytes, work->input, work->input_bytes);
    return !ZSTD_isError(work->output_bytes);
}

const struct codec zstd_codec = {.name = "zstd", .decode = decode, .encode = encode};

size_t zstd_compress(void *to, const void *from, size_t nbytes, enum zstd_style style) {
    ZSTD_CCtx *encoder = own_encoder();
    if (!encoder)
        return 0;
    size_t room = zstd_room(nbytes), length;
    if (style == ZSTD_WITH_MATCHES) {
        length = ZSTD_compressCCtx(encoder, to, room, from, nbytes, PACKING_LEVEL);
    } else {
        /* No setting of the stable interface turns matches off. An empty list of them does. */
        ZSTD_CCtx_reset(encoder, ZSTD_reset_session_and_parameters);
        ZSTD_CCtx_setParameter(encoder, ZSTD_c_compressionLevel, PACKING_LEVEL);
        ZSTD_CCtx_setParameter(encoder, ZSTD_c_windowLog, LITERALS_WINDOW_LOG);
        length = ZSTD_compressSequences(encoder, to, room, &(ZSTD_Sequence){0}, 0, from, nbytes);
    }
    return ZSTD_isError(length) ? 0 : length;
}
