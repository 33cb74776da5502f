/* The table of tensors that ends a header. */
#pragma once

#include "catalog/catalog.h"
#include "format/gguf/cursor.h"

/* Adds them in storage order. Those of a type that we do not know become nodes with a problem. */
void gguf_tensors_read(struct gguf_cursor *cursor, uint64_t count, uint64_t alignment,
                       struct catalog *catalog);
