/* What a checkpoint holds, and where. Formats fill it; plans read it. It does no I/O. */
#pragma once

#include "base/arena.h"
#include "base/bytes.h"

#include <tensorduct.h>

struct caches;
struct crc_check;
struct grid;
struct remote;
struct sharding;
struct store_folder;
struct store_object;
struct table;
struct zarr_verbatim;

/* Stored elements: a byte range of a file, or of a view that decodes one. */
struct chunk {
    struct store_object *object;
    uint64_t offset, length;
};

struct catalog_tensor {
    duct_tensor info;        /* first, so that a public pointer leads back here */
    struct chunk chunk;      /* all of its elements, raw, in C order */
    const struct grid *grid; /* if it is stored in chunks, as all of its catalog then are */
    const struct catalog_tensor *as_range; /* for loads, if its one chunk is a plain range */
    const struct sharding *sharding;       /* if it is stored in shards, which `chunk` then joins */
    /* If its stored bytes are under a CRC: that, and `chunk.object` with reads that check it. */
    struct crc_check *check;
    struct store_object *checked_object;
    bool is_disguised; /* delivered as integers, which it is not */
    bool is_zarr_v2;   /* where xarray gives the fill value another meaning */
    uint32_t position; /* only while they are being sorted */
};

/* A range that verifying reads. Together they hold all the stored data, once. */
struct catalog_extent {
    struct chunk chunk;
    struct crc_check *check; /* in the arena; NULL if there is no checksum */
};

/* A zeroed catalog is empty. */
struct catalog {
    /* These three are not its own, and are kept when it is emptied. Each may be NULL. */
    struct remote *remote; /* for URLs */
    struct caches *caches; /* its engine's */
    const char *part; /* while it is being opened: a format may skip the data of other tensors */
    const char *format;
    const char *model_folder;       /* if one was opened: absolute, or a URL; in the arena */
    char *metadata;                 /* a JSON object's text, or NULL; owned */
    struct bytes module_versions;   /* as in format/torch/versions.h; terminated, or empty */
    struct catalog_tensor *tensors; /* in storage order */
    size_t count, capacity;
    const struct catalog_tensor **by_name; /* made by catalog_index */
    uint64_t nbytes;                       /* summed by catalog_index */
    struct store_object **objects;         /* closed by whoever opened them */
    size_t object_count, object_capacity;
    struct catalog_extent *extents;
    size_t extent_count, extent_capacity;
    struct sharding **shardings; /* in the arena; their shards have extents of their own */
    size_t sharding_count, sharding_capacity;
    struct store_folder *folder; /* of the chunks; closed with the objects */
    struct table *table;         /* if one lists the chunks; then the folder has no objects */
    duct_node *nodes;
    size_t node_count, node_capacity;
    duct_document *documents; /* of Zarr's nodes; their strings are in the arena */
    size_t document_count, document_capacity;
    struct zarr_verbatim *verbatim; /* the last node with a problem that can be copied */
    /* What the source holds beyond flat named tensors and string metadata, which a conversion
     * would drop: a phrase that can follow "holds", or NULL. Static, or in the arena. */
    const char *not_carried;
    bool has_other_parts; /* one part was opened, and the source holds more */
    struct arena arena;   /* names and shapes */
};

/* These return false when out of memory. */
bool catalog_add(struct catalog *catalog, const struct catalog_tensor *tensor);
bool catalog_add_object(struct catalog *catalog, struct store_object *object);
bool catalog_add_extent(struct catalog *catalog, const struct catalog_extent *extent);
bool catalog_add_node(struct catalog *catalog, const duct_node *node);
bool catalog_add_document(struct catalog *catalog, const duct_document *document);
bool catalog_add_sharding(struct catalog *catalog, struct sharding *sharding);

/* Moves the tensors, objects, extents, shardings and nodes of `shard` to the end of `catalog`. */
bool catalog_adopt(struct catalog *catalog, struct catalog *shard);

/* Puts the tensors of one file in storage order. A tie keeps its order. */
void catalog_sort_by_offset(struct catalog *catalog);

/* Call once the tensors are final. Tensors of one name end up side by side in `by_name`. */
bool catalog_index(struct catalog *catalog);

/* Two neighbours in `by_name` that share a name, or NULL. */
const struct catalog_tensor *const *catalog_find_duplicates(const struct catalog *catalog);

const struct catalog_tensor *catalog_find(const struct catalog *catalog, const char *name);

/* Fails if a damaged node has this name or lies above it. With NULL, any damaged node counts. */
duct_status catalog_check_damage(const struct catalog *catalog, const char *name,
                                 duct_error *error);

/* Fails if what has been read so far, as in opening, did not match its CRC. */
duct_status catalog_check_crcs(const struct catalog *catalog, duct_error *error);

void catalog_free(struct catalog *catalog);
