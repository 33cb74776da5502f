/* Checks a caller's list of an array's chunks, and keeps it. */
#pragma once

#include "format/table/table.h"

/* Threads may call this at the same time. An array keeps the first list that it is given. */
duct_status table_set_chunks(struct table *table, size_t node, const duct_chunk *chunks,
                             size_t count, const void *data, size_t data_bytes, duct_error *error);
