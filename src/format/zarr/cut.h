/* The chunks and shards of the arrays that a save writes. Messages name no file. */
#pragma once

#include "format/zarr/write.h"

/* Lengths along axes: all of them by position, or some by the names of their dimensions. */
struct axis_lengths {
    const char *option; /* for messages */
    bool is_given, is_none;
    uint32_t count;
    struct axis_length {
        const char *dimension; /* NULL by position */
        uint64_t length;       /* WHOLE_AXIS, or positive */
        bool is_used;
    } *each;
};

#define WHOLE_AXIS UINT64_MAX

/* What the caller asks of all arrays. */
struct zarr_cutting {
    struct axis_lengths chunks, shards;
    uint64_t most_file_bytes; /* or 0 */
};

/* Both texts are as in duct_save_options, and may be NULL. */
duct_status zarr_cutting_parse(struct zarr_cutting *cutting, const char *chunks, const char *shards,
                               struct arena *arena, duct_error *error);

/* Starts from the shapes that the array has so far. Either may be NULL: without chunks it gets a
 * checkpoint's layout. */
duct_status zarr_cut(struct zarr_array *array, const uint64_t *chunk_shape,
                     const uint64_t *shard_shape, struct zarr_cutting *cutting, struct arena *arena,
                     duct_error *error);

/* After the last array: fails if some of the lengths fitted none. */
duct_status zarr_cutting_check_used(const struct zarr_cutting *cutting, duct_error *error);

/* Equal runs in C order of at most `most_bytes`, or of one element. */
void zarr_cut_runs(uint32_t rank, const uint64_t *shape, uint64_t item_bytes, uint64_t most_bytes,
                   uint64_t *run);

/* Whether a checkpoint would give the tensor these chunks. */
bool zarr_are_default_chunks(const duct_tensor *info, const uint64_t *chunk_shape);
