/* safetensors: an 8-byte length, a JSON header of that length, then the tensors back to back. */
#pragma once

#include "format/format.h"

extern const struct format safetensors_format;
