/* GGUF, versions 2 and 3, in either byte order, and the sets that llama.cpp splits it into. */
#pragma once

#include "format/format.h"
#include "format/shard_name.h"

extern const struct format gguf_format;

/* For "model-00003-of-00004.gguf", the name of its set's first part. Any other stays as it is. */
struct file_name gguf_first_part(const char *name);

/* Whether it is GGML's name for a type that comes in blocks. */
bool gguf_type_is_quantised(const char *name);
