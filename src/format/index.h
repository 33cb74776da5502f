/* An index file: JSON whose "weight_map" says which file beside it holds each tensor. */
#pragma once

#include "format/format.h"

extern const struct format index_format;
