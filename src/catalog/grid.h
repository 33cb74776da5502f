/* The geometry of a tensor that is stored in chunks. Nothing here grows with their number. */
#pragma once

#include "transform/box.h"
#include "transform/cast.h"

enum { MOST_GRID_LEVELS = LIMIT_SHARD_DEPTH + 1 };

/* Cells of the first level are files, those of the last are chunks, and each level's divide those
 * of the one before. Chunks are numbered so that those of any one cell follow each other. */
struct grid {
    uint32_t rank, level_count;
    const uint64_t *shape;
    const uint64_t *cells[MOST_GRID_LEVELS];   /* each level's shape */
    uint64_t chunks_in_cell[MOST_GRID_LEVELS]; /* set by grid_count */
    size_t item_bytes;
    uint64_t chunk_bytes;
    struct chunk_table *table; /* or NULL. With one, there is one level */
};

/* False if the chunks cannot be numbered in 63 bits. */
bool grid_count(struct grid *grid);

/* Where the chunk's first element lies in the tensor. */
void grid_origin(const struct grid *grid, uint64_t number, uint64_t *origin);

/* The chunk that holds the element at `position`. */
uint64_t grid_number(const struct grid *grid, const uint64_t *position);

/* The strides of the whole tensor, were it stored in C order. */
void grid_plain_strides(const struct grid *grid, int64_t *strides);

/* A format's answer to where its chunks are. Within a shard, the shard's index has the rest. */
struct chunk_locator {
    /* Writes the key, of less than PATH_MAX bytes, of the object in the catalog's folder that holds
     * the element at `origin`. Returns how many candidates there are for it, to be tried in order.
     */
    unsigned (*write_key)(const struct chunk_locator *locator, const struct grid *grid,
                          const uint64_t *origin, unsigned candidate, char *key);
    /* Hears which of several candidates was there. */
    void (*confirm)(struct chunk_locator *locator, unsigned candidate);
};

/* Which elements of one axis are wanted, and how many bytes apart they go. */
struct grid_span {
    uint64_t start, step, count;
    int64_t stride;
};

/* How many of the span's elements lie before `position`. */
uint64_t grid_count_before(const struct grid_span *span, uint64_t position);

/* At least one element of a tensor, and where they go. */
struct grid_selection {
    const struct grid *grid;
    const struct grid_span *spans;
    unsigned char *data; /* the first element's place; NULL if the chunks are only checked */
    struct cast cast;
    const struct grid_list *lists; /* with any, use grid_lists.h in place of the functions below */
    size_t list_count;
};

/* A chunk, and who wants part of it. */
struct chunk_use {
    uint64_t number;
    const struct grid_selection *selection;
};

/* What a chunk holds of a selection. */
struct grid_overlap {
    struct box box;
    uint64_t from, reach; /* in bytes: its first element in the chunk, and from there to its end */
    int64_t to;           /* that element's place, from the selection's first */
    uint64_t nbytes;      /* as stored */
    bool is_all;          /* of the chunk, as far as that lies within the tensor */
    bool has_more;        /* further boxes of the same use follow at once */
};

/* `strides` are the decoded chunk's; NULL if all its elements are one fill value. */
void chunk_use_overlap(const struct chunk_use *use, const int64_t *strides,
                       struct grid_overlap *overlap);

uint64_t grid_touched_count(const struct grid_selection *selection);

/* Walks the chunks that a selection touches, in the order of their numbers. */
struct grid_cursor {
    uint64_t number;
    uint64_t nbytes;  /* selected in that chunk */
    uint64_t *places; /* yours, for rank * level_count numbers: the first selected in each cell */
};

void grid_cursor_begin(struct grid_cursor *cursor, const struct grid_selection *selection);

/* False after the last. */
bool grid_cursor_advance(struct grid_cursor *cursor, const struct grid_selection *selection);
