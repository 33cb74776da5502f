/* safetensors: an 8-byte length, a JSON header of that length, then the tensors back to back. */
#pragma once

#include "format/format.h"
#include "format/writer.h"

extern const struct format safetensors_format;
extern const struct writer safetensors_writer;
