/* Codecs that add a checksum. */
#pragma once

#include "transform/chunk/coding.h"

typedef uint32_t checksum_function(const void *data, size_t length);

/* The `decode` of such a codec. */
codec_problem checked_strip(const struct stage *stage, struct decoding *decoding,
                            checksum_function *sum);

/* Its `encode`. The output may be the input, if the checksum goes at the end. */
bool checked_add_sum(const struct stage *stage, struct decoding *work, checksum_function *sum);
