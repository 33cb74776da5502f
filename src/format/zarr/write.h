/* The hierarchy that a save writes: where each tensor goes, in what chunks, and the documents. */
#pragma once

#include "base/arena.h"
#include "catalog/catalog.h"
#include "catalog/grid.h"
#include "format/writer.h"

/* How an array's values reach its chunks. */
enum zarr_way {
    ZARR_IN_RUNS,  /* in C order, through the chunk sink */
    ZARR_IN_TILES, /* see save/rechunk.h */
    ZARR_STAGED,   /* in C order to a scratch file, and from there in tiles */
};

struct zarr_array {
    const duct_tensor *info; /* `stored_dtype` is set only for NumPy's dates and durations */
    const char *path;        /* empty for the root */
    uint64_t *chunk_shape, *shard_shape; /* equal if it has no shards */
    uint64_t chunk_bytes, chunks_in_shard;
    bool is_sharded;
    bool omits_fill; /* chunks that hold only the fill value */
    /* Each chunk and shard is a contiguous run of the tensor. A chunk then has one index on each
     * axis before `cut`, a range on axis `cut`, and all of the later axes. */
    bool has_runs;
    uint32_t cut;
    enum zarr_way way;
    uint64_t staged_at;
};

/* One element. */
const unsigned char *zarr_array_fill(const struct zarr_array *array);

/* A node that holds no tensor. */
struct zarr_group {
    const char *path, *attributes;
    const char *document; /* set only for an array that is copied as stored */
};

struct zarr_tree {
    /* The caller sets these. */
    bool is_compressed;
    const char *metadata;
    const struct catalog *source; /* a Zarr store, whose other nodes are kept; or NULL */
    bool is_dataset;              /* that store names its dimensions */
    struct zarr_group *given;     /* the caller's own nodes, which replace those of the source */
    size_t given_count;

    struct zarr_array *arrays; /* in the order of the tensors */
    size_t array_count;
    struct zarr_group *groups; /* each after its parent; none if the root is an array */
    size_t group_count, group_capacity;
    struct arena arena;
};

/* Leaves the arrays to be cut. Free the tree also after a failure. False when out of memory. */
bool zarr_tree_make(struct zarr_tree *tree, const struct outgoing_file *file);
void zarr_tree_free(struct zarr_tree *tree);

/* Nodes are numbered groups first. The root's document holds all the others too. */
const char *zarr_tree_path(const struct zarr_tree *tree, size_t node);
bool zarr_tree_is_group(const struct zarr_tree *tree, size_t node);
void zarr_tree_document(const struct zarr_tree *tree, size_t node, struct bytes *text);

/* Whether a node of a Zarr source keeps its path in the target. */
bool zarr_keeps_path(const char *path);

/* These print parts of an array's document. The first opens it. `dimension_names` may be NULL. */
void zarr_print_array_start(struct bytes *text, uint32_t rank, const uint64_t *shape,
                            const uint64_t *chunk_shape, const char *const *dimension_names);
void zarr_print_dimension_names(struct bytes *text, uint32_t rank,
                                const char *const *dimension_names);
void zarr_print_numbers(struct bytes *text, const uint64_t *numbers, uint32_t count);

/* The list of codecs. `inner_shape` is that of a shard's chunks, or NULL for no shards. */
void zarr_print_codecs(struct bytes *text, duct_dtype dtype, uint32_t rank,
                       const uint64_t *inner_shape, bool is_compressed);

/* Whether there are any attributes besides ZARR_OWN_ATTRIBUTE. Accepts NULL. */
bool zarr_has_attributes(const char *attributes);
