/* tensorduct: moves tensors between storage and GPU memory at the speed of the hardware.
 * SPDX-License-Identifier: Apache-2.0
 *
 * This header is the reference manual. Unless a declaration says otherwise:
 *
 *  - A function that can fail returns a duct_status. On failure it also fills `error`, which may
 *    be NULL, and has no other effect: a failed submission never completes later.
 *  - Any thread may call any function, and threads may share a handle. Only a handle's last call
 *    (close, destroy, finish, release) must not race with another call on it. Functions that
 *    return nothing accept a NULL handle.
 *  - Arguments are copied. Only the memory being moved, and callbacks, must outlive a call.
 *  - A struct that you fill starts with its own size, so initialise it with its _INIT macro. In any
 *    other field, 0 means the default. NULL options mean the defaults too.
 *  - Later versions may add functions, enum values, and fields at the end of structs. So do not
 *    copy the structs that the library returns, or rely on their size.
 *  - After fork(), the child may move host memory, also with checkpoints and files that the parent
 *    opened. The parent's unresolved futures fail in the child.
 */
#ifndef TENSORDUCT_H
#define TENSORDUCT_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#pragma GCC visibility push(default)

#define DUCT_VERSION "0.1.0"

#ifdef __cplusplus
#define DUCT_INIT(type)                                                                            \
    [] {                                                                                           \
        type sized = type();                                                                       \
        sized.size = sizeof sized;                                                                 \
        return sized;                                                                              \
    }()
#else
#define DUCT_INIT(type) {.size = sizeof(type)}
#endif

typedef enum duct_switch { DUCT_SWITCH_DEFAULT = 0, DUCT_OFF = 1, DUCT_ON = 2 } duct_switch;

/* The version of the library that is running, which may be newer than DUCT_VERSION. */
const char *duct_version(void);

/* ---- Errors ---------------------------------------------------------------------------------- */

typedef enum duct_status {
    DUCT_OK = 0,
    DUCT_ERROR_ARGUMENT = 1,     /* a wrong call or setting */
    DUCT_ERROR_NO_FILE = 2,      /* a file or shard is missing */
    DUCT_ERROR_NO_TENSOR = 3,    /* the checkpoint has no tensor of that name */
    DUCT_ERROR_PERMISSION = 4,   /* the file may not be read, or written */
    DUCT_ERROR_FORMAT = 5,       /* damaged, ambiguous, or not a checkpoint */
    DUCT_ERROR_LIMIT = 6,        /* beyond a limit in docs/formats.md */
    DUCT_ERROR_IO = 7,           /* storage failed, or a file changed while it was open */
    DUCT_ERROR_MEMORY = 8,       /* out of host or GPU memory, or of threads */
    DUCT_ERROR_DEVICE = 9,       /* no such GPU, or its driver failed */
    DUCT_ERROR_UNSUPPORTED = 10, /* a route, codec or dtype cannot work here */
    DUCT_ERROR_CANCELLED = 11,
    DUCT_ERROR_CHANGED = 12 /* a deferred source changed before it was copied */
} duct_status;

/* The caller allocates it. It is written only on failure. */
typedef struct duct_error {
    duct_status status;
    int system_error;   /* the errno behind it, or 0 */
    char message[1016]; /* names the file and the cause; one line, safe to print */
} duct_error;

/* ---- Element types --------------------------------------------------------------------------- */

typedef enum duct_dtype {
    DUCT_AS_STORED = 0, /* in a field that asks for a cast: no cast */
    DUCT_BOOL = 1,
    DUCT_UINT8 = 2,
    DUCT_INT8 = 3,
    DUCT_UINT16 = 4,
    DUCT_INT16 = 5,
    DUCT_UINT32 = 6,
    DUCT_INT32 = 7,
    DUCT_UINT64 = 8,
    DUCT_INT64 = 9,
    DUCT_FLOAT16 = 10,
    DUCT_BFLOAT16 = 11,
    DUCT_FLOAT32 = 12,
    DUCT_FLOAT64 = 13,
    DUCT_COMPLEX64 = 14,
    DUCT_FLOAT8_E4M3FN = 15,
    DUCT_FLOAT8_E4M3FNUZ = 16,
    DUCT_FLOAT8_E5M2 = 17,
    DUCT_FLOAT8_E5M2FNUZ = 18,
    DUCT_FLOAT8_E8M0FNU = 19,
    DUCT_FLOAT4_E2M1FN_X2 = 20, /* an element is a byte that holds two values */
    DUCT_COMPLEX32 = 21,
    DUCT_COMPLEX128 = 22
} duct_dtype;

/* PyTorch's name, such as "bfloat16". NULL for a value that is not a dtype. */
const char *duct_dtype_name(duct_dtype dtype);

/* Bytes in an element. 0 for a value that is not a dtype. */
size_t duct_dtype_size(duct_dtype dtype);

/* The dtype of that name. */
duct_status duct_dtype_parse(const char *name, duct_dtype *dtype, duct_error *error);

/* ---- Routes ---------------------------------------------------------------------------------- */

typedef enum duct_route {
    DUCT_ROUTE_DEFAULT = 0,
    DUCT_ROUTE_AUTO = 1,     /* chosen for each range, under the duct_cache rule */
    DUCT_ROUTE_CACHED = 2,   /* through the page cache */
    DUCT_ROUTE_UNCACHED = 3, /* O_DIRECT; fails where the file system has none */
    DUCT_ROUTE_CUFILE = 4,   /* NVIDIA GPUDirect Storage: DMA, or its compatibility mode */
    DUCT_ROUTE_FGDS = 5,
    DUCT_ROUTE_REMOTE = 6 /* URLs take this route; it fails for local and cached files */
} duct_route;

/* What DUCT_ROUTE_AUTO does with data that is not in the page cache. */
typedef enum duct_cache {
    DUCT_CACHE_DEFAULT = 0,
    DUCT_CACHE_AUTO = 1, /* keep it, unless memory is short or the CPUs are too slow */
    DUCT_CACHE_KEEP = 2,
    DUCT_CACHE_BYPASS = 3
} duct_cache;

/* The GPUDirect Storage driver that DUCT_ROUTE_AUTO may use, where it really does DMA. */
typedef enum duct_gds {
    DUCT_GDS_DEFAULT = 0,
    DUCT_GDS_AUTO = 1, /* the library's choice, which is cuFile */
    DUCT_GDS_CUFILE = 2,
    DUCT_GDS_FGDS = 3,
    DUCT_GDS_OFF = 4
} duct_gds;

/* Where data is decompressed, checked, gathered and cast. */
typedef enum duct_decode_on {
    DUCT_DECODE_DEFAULT = 0,
    DUCT_DECODE_AUTO = 1, /* on the side that is faster, or on both */
    DUCT_DECODE_HOST = 2,
    DUCT_DECODE_GPU = 3 /* wherever the tensor is on a GPU that has a kernel and room for it */
} duct_decode_on;

/* Whether storage reached GPU memory directly. */
typedef enum duct_dma { DUCT_DMA_NO = 0, DUCT_DMA_YES = 1, DUCT_DMA_UNKNOWN = 2 } duct_dma;

/* Names are in lower case: "auto", "cached", "bypass". NULL for DEFAULT and unknown values. */
const char *duct_route_name(duct_route route);
const char *duct_cache_name(duct_cache cache);
const char *duct_gds_name(duct_gds gds);
const char *duct_dma_name(duct_dma dma);
duct_status duct_route_parse(const char *name, duct_route *route, duct_error *error);
duct_status duct_cache_parse(const char *name, duct_cache *cache, duct_error *error);
duct_status duct_gds_parse(const char *name, duct_gds *gds, duct_error *error);

/* Parses a number with an optional unit: K, M, G or T, also written as KB or KiB. All units are
 * powers of 1024. With a unit, the number may have a fraction and a space: "1.5 GB". */
duct_status duct_size_parse(const char *text, uint64_t *nbytes, duct_error *error);

/* The same for `max_shard_bytes`, where KB, MB, GB and TB are powers of 1000, as in Hugging Face's
 * libraries. */
duct_status duct_shard_size_parse(const char *text, uint64_t *nbytes, duct_error *error);

/* ---- Engines --------------------------------------------------------------------------------- */

/* Holds the threads and the staging memory, which are created when first needed. Wherever a
 * function takes an engine, NULL means the process's default engine. */
typedef struct duct_engine duct_engine;

typedef enum duct_log_level {
    DUCT_LOG_DEFAULT = 0,
    DUCT_LOG_OFF = 1,
    DUCT_LOG_WARNING = 2, /* something made a transfer slower than it should be */
    DUCT_LOG_INFO = 3     /* also one line for each load, save, read or write */
} duct_log_level;

/* Runs on the engine's threads, perhaps on several at once. Must not wait for the engine. */
typedef void duct_log_callback(void *user, duct_log_level level, const char *message);

/* A field left at 0 is read from its environment variable, such as TENSORDUCT_THREADS. If that is
 * not set, it gets the default in docs/settings.md. */
typedef struct duct_engine_options {
    size_t size;
    duct_route route;
    duct_cache cache;
    duct_gds gds;
    duct_switch io_uring;         /* threads are used if it is off or blocked */
    uint64_t gds_threshold_bytes; /* AUTO opens the driver once transfers add up to this */
    uint64_t staging_bytes;       /* the most pinned memory that the engine may hold */
    uint64_t block_bytes;         /* the size of one request: a power of two, 128 KiB to 1 GiB */
    uint64_t chunk_cache_bytes;   /* for the decoded chunks of this engine's checkpoints */
    uint32_t queue_depth;         /* blocks requested from the disk at once */
    uint32_t threads;             /* workers that copy; other threads only wait for the disk */
    uint32_t local_ranks;         /* processes that share the CPUs, for the default `threads` */
    duct_log_level log;
    duct_log_callback *on_log; /* NULL: standard error */
    void *user;
    duct_switch checksums; /* OFF: do not compare the CRCs of torch.save and npz files in loads */
    uint64_t gpu_scratch_bytes; /* the most memory of one GPU that transfers hold for decoding */
    duct_decode_on decode_on;
    uint64_t upload_bytes; /* the most that saves to buckets hold in parts not yet sent */
} duct_engine_options;

#define DUCT_ENGINE_OPTIONS_INIT DUCT_INIT(duct_engine_options)

duct_status duct_engine_create(const duct_engine_options *options, duct_engine **engine,
                               duct_error *error);

/* Replaces all the settings for later transfers, then does duct_engine_trim(). */
duct_status duct_engine_configure(duct_engine *engine, const duct_engine_options *options,
                                  duct_error *error);

/* Fills `settings` with the values in force. Initialise it with DUCT_ENGINE_OPTIONS_INIT first. */
duct_status duct_engine_settings(duct_engine *engine, duct_engine_options *settings,
                                 duct_error *error);

/* Waits for the transfers in progress, so finish your loaders first. Then stops the threads, frees
 * the staging and snapshot memory and the chunk cache, and releases cuFile. It also closes the
 * process's idle connections. The next transfer creates them all again. */
void duct_engine_trim(duct_engine *engine);

/* Trims the engine and releases your handle. Checkpoints and files that are still open move to the
 * default engine. The process's idle connections stay, because other engines use them. */
void duct_engine_destroy(duct_engine *engine);

/* ---- Memory ---------------------------------------------------------------------------------- */

/* Any host or CUDA memory can be read into and written from. Buffers are for programs with no
 * allocator or CUDA code of their own. */

typedef enum duct_memory {
    DUCT_MEMORY_AUTO = 0, /* ask the CUDA driver, if the process has it loaded */
    DUCT_MEMORY_HOST = 1,
    DUCT_MEMORY_PINNED = 2, /* host memory that is, or may be, page-locked */
    DUCT_MEMORY_CUDA = 3
} duct_memory;

typedef struct duct_buffer duct_buffer;

/* Starts the CUDA driver and writes the name of GPU `gpu`. Fails, saying why, if there is none. */
duct_status duct_gpu_name(int gpu, char *name, size_t capacity, duct_error *error);

/* The GPU of the calling thread's current context, or else the first. */
#define DUCT_GPU_CURRENT (-1)

/* Pinned and CUDA memory come from the primary context of GPU `gpu`; host memory ignores it. */
duct_status duct_buffer_create(duct_memory memory, int gpu, uint64_t nbytes, duct_buffer **buffer,
                               duct_error *error);

/* Host and pinned memory are aligned to 4096 bytes, for O_DIRECT. CUDA memory is aligned to 256. */
void *duct_buffer_data(const duct_buffer *buffer);

/* Copy between a buffer and host memory, and return once the bytes have arrived. */
duct_status duct_buffer_read(const duct_buffer *buffer, uint64_t offset, void *host,
                             uint64_t nbytes, duct_error *error);
duct_status duct_buffer_write(duct_buffer *buffer, uint64_t offset, const void *host,
                              uint64_t nbytes, duct_error *error);

void duct_buffer_destroy(duct_buffer *buffer);

/* Declares that this GPU memory will be transferred repeatedly, so that a GPUDirect Storage route
 * may map it and avoid a copy. It is mapped when such a route first uses it, so registering costs
 * nothing on other routes. If the driver refuses it, transfers still work. Registrations apply to
 * the whole process, and are counted for each `data`. Host memory is ignored. */
duct_status duct_memory_register(void *data, uint64_t nbytes, duct_error *error);

/* Undoes one registration. Undoing the last one waits for the blocks that are being moved. Do that
 * before you free the memory. */
duct_status duct_memory_unregister(void *data, duct_error *error);

/* ---- Checkpoints ----------------------------------------------------------------------------- */

typedef struct duct_checkpoint duct_checkpoint;

/* Owned by its checkpoint, as is everything that it points to. */
typedef struct duct_tensor {
    const char *name; /* UTF-8 */
    duct_dtype dtype;
    uint32_t rank;
    const uint64_t *shape;
    uint64_t nbytes;
    /* The type and shape in the format's own terms. They matter for values narrower than a byte:
     * "F6_E2M3" of shape [2, 8] is delivered packed, as DUCT_UINT8 of shape [2, 6].
     * GGUF's quantised blocks come in the same way. */
    const char *stored_dtype;
    uint32_t stored_rank;
    const uint64_t *stored_shape;
    const char *stored_device; /* what it was saved from, such as "cuda:0"; or NULL */
    const char *file;          /* the file that holds it, or that lists its shards */
    uint64_t offset;           /* where in that file its bytes start */
    bool is_plain; /* stored exactly as delivered: not strided, sharded, compressed or byte-swapped
                    */

    /* The next four describe a Zarr array, and are NULL if absent. An array's `file` is its
     * folder. */
    const uint64_t *chunk_shape;        /* the unit of decoding: in a shard, the inner chunk */
    const void *fill_value;             /* one element */
    const char *const *dimension_names; /* each may be NULL */
    const char *attributes;             /* the text of a JSON object */

    /* Why a cast of all tensors must skip this one, for example because it belongs to a quantised
     * weight. NULL if such a cast may change it, or if its dtype cannot be cast anyway. */
    const char *no_cast_reason;

    /* The dtypes of the attributes that were stored with one, as in HDF5, or NULL. It is the text
     * of a JSON object, such as {"scale_factor":"float32"}. */
    const char *attribute_types;
} duct_tensor;

/* What a checkpoint holds besides tensors: Zarr's groups, and any arrays that cannot be read. */
typedef struct duct_node {
    const char *name;       /* "" for the root */
    const char *attributes; /* as a tensor's */
    const char *problem;    /* why the array cannot be read; NULL for a group */
    bool is_damaged;        /* the problem is in its metadata, so it may also have been a group */
    const char *attribute_types; /* as a tensor's */
} duct_node;

/* A Zarr node's metadata, as it was when the store was opened. */
typedef struct duct_document {
    const char *key;  /* such as "t2m/zarr.json" or "t2m/.zattrs", even if it was consolidated */
    const char *text; /* JSON, unless the node is damaged */
} duct_document;

/* Runs when a server refuses the credentials, and shortly before the time in their option
 * "expires", on a thread that makes a request, one call at a time. It writes a complete new set of
 * storage options. Or it returns false, and may write the reason, as plain text for the error
 * message. Must not wait for the engine. */
typedef bool duct_credentials_callback(void *user, char *storage_options, size_t capacity);

/* Runs on the calling thread, every few milliseconds while the call is waiting. Returning true
 * makes the call fail with DUCT_ERROR_CANCELLED. */
typedef bool duct_stop_callback(void *user);

typedef struct duct_open_options {
    size_t size;
    duct_engine *engine; /* runs the transfers of what is opened */
    /* For URLs: the text of a JSON object, whose keys docs/cloud.md and docs/credentials.md list.
     * NULL takes it from TENSORDUCT_STORAGE_OPTIONS. */
    const char *storage_options;
    /* May run until the checkpoint is closed and its loads have ended. */
    duct_credentials_callback *on_expired;
    duct_stop_callback *should_stop; /* while a checkpoint is being opened */
    void *user;
    /* Opens only the tensors of a checkpoint whose names start with this and a dot or a slash, and
     * takes that prefix off. If there is none, opening fails with DUCT_ERROR_NO_TENSOR. NULL or ""
     * opens all. */
    const char *part;
} duct_open_options;

#define DUCT_OPEN_OPTIONS_INIT DUCT_INIT(duct_open_options)

/* Opens a file, an index file, a model folder, a torch.distributed.checkpoint folder, or a Zarr
 * array or group, by its path or its URL, and checks all its metadata. Only the headers of a
 * distributed checkpoint's shards are left to the first call that submits a read of them. The
 * format is recognised by the content, not by the name. Nothing in a pickle is run. If a file such
 * as "model.safetensors" is missing, its index "model.safetensors.index.json" is opened instead. */
duct_status duct_checkpoint_open(const char *path, const duct_open_options *options,
                                 duct_checkpoint **checkpoint, duct_error *error);

/* Opens one or more files as one checkpoint, in this order. No tensor name may be in two of
 * them. */
duct_status duct_checkpoint_open_files(const char *const *paths, size_t count,
                                       const duct_open_options *options,
                                       duct_checkpoint **checkpoint, duct_error *error);

/* A torch.save archive that is a whole file, or a range of a file as in
 * torch.distributed.checkpoint. */
typedef struct duct_part {
    size_t size;
    const char *path;
    uint64_t offset;
    uint64_t nbytes;  /* 0: to the end of the file */
    const char *name; /* the prefix of its tensors' names, or the name of a lone tensor */
    /* ON: lists its storages in place of its tensors, as bytes named by their keys, for a caller
     * that reads the pickle itself. */
    duct_switch storages;
} duct_part;

#define DUCT_PART_INIT DUCT_INIT(duct_part)

/* Opens one or more parts as one checkpoint. Their paths may be URLs. List the parts of one file
 * next to each other. */
duct_status duct_checkpoint_open_parts(const duct_part *parts, size_t count,
                                       const duct_open_options *options,
                                       duct_checkpoint **checkpoint, duct_error *error);

/* Loads in progress go on; they keep what they need. */
void duct_checkpoint_close(duct_checkpoint *checkpoint);

/* The path as messages show it: a URL has no password or query. If several were opened, the
 * first. */
const char *duct_checkpoint_path(const duct_checkpoint *checkpoint);

/* Path number `index` of those that were opened, if it is an hf:// URL, with the commit in place of
 * its revision; otherwise NULL. Another process that opens this gets the same bytes. */
const char *duct_checkpoint_pinned_path(const duct_checkpoint *checkpoint, size_t index);

/* "safetensors", "torch", "dcp", "zarr", "gguf", "npy" or "npz"; or the name given to a table. */
const char *duct_checkpoint_format(const duct_checkpoint *checkpoint);

/* The text of a JSON object, or NULL if none is stored. */
const char *duct_checkpoint_metadata(const duct_checkpoint *checkpoint);

/* Fails, with ESTALE as the system error, if one of the checkpoint's files or its local Zarr folder
 * is known to have been removed or replaced. Processes that share a load should each open the
 * checkpoint, wait for each other, and then call this. If it passes, their `as_opened` loads all
 * get the same version. */
duct_status duct_checkpoint_check_in_place(const duct_checkpoint *checkpoint, duct_error *error);

/* A torch state_dict's `_metadata`, or NULL. It is the text of a JSON object with an object for
 * each module's path, such as {"":{"version":1}}. The paths have the same prefix as the tensors'
 * names. */
const char *duct_checkpoint_module_versions(const duct_checkpoint *checkpoint);

/* Describes what a conversion would drop, such as a training state's step, in a phrase that can
 * follow the word "holds". NULL if it would drop nothing. */
const char *duct_checkpoint_extras(const duct_checkpoint *checkpoint);

size_t duct_checkpoint_count(const duct_checkpoint *checkpoint);

/* Tensors are numbered in storage order. NULL past the last. */
const duct_tensor *duct_checkpoint_tensor(const duct_checkpoint *checkpoint, size_t index);

/* NULL past the last. */
const duct_node *duct_checkpoint_node(const duct_checkpoint *checkpoint, size_t index);

/* Fails with DUCT_ERROR_FORMAT, and the cause, if a node is damaged. Opening succeeds without such
 * a node, so call this before you take the listed tensors for all that there are. */
duct_status duct_checkpoint_check_complete(const duct_checkpoint *checkpoint, duct_error *error);

/* These two let another Zarr reader take the arrays that cannot be read, from the same store and
 * with the same credentials. Keys are paths within the store, whatever part was opened. The first
 * returns NULL past the last document. The second reads as much as there is of a range of an object
 * into host memory, and gives the object's size, or fails with DUCT_ERROR_NO_FILE. */
const duct_document *duct_checkpoint_document(const duct_checkpoint *checkpoint, size_t index);
duct_status duct_checkpoint_read_key(const duct_checkpoint *checkpoint, const char *key,
                                     uint64_t offset, void *data, size_t nbytes,
                                     uint64_t *object_bytes, duct_error *error);

/* Fails with DUCT_ERROR_NO_TENSOR if there is no tensor of that name, with DUCT_ERROR_UNSUPPORTED
 * if it names an array that cannot be read, or with DUCT_ERROR_FORMAT if that is damaged. */
duct_status duct_checkpoint_find(const duct_checkpoint *checkpoint, const char *name,
                                 const duct_tensor **tensor, duct_error *error);

/* Checks that all floating-point tensors may be cast to `dtype`. It fails if a tensor of another
 * dtype has a `no_cast_reason`. */
duct_status duct_checkpoint_check_cast(const duct_checkpoint *checkpoint, duct_dtype dtype,
                                       duct_error *error);

/* ---- Chunk tables ---------------------------------------------------------------------------- */

/* A table says in which file, and where in it, each chunk of some arrays lies. It opens as a
 * checkpoint that is read as a Zarr store is. Python reads HDF5, NetCDF-4 and kerchunk's references
 * in this way. Create it, add its files and nodes on one thread, and then open it.
 *
 * Offsets belong to one version of a file. A read that finds another fails, with ESTALE as the
 * system error. The version of file 0, and of any local file, is the one at the call that names it.
 * That of another URL is the one at its first read. */
typedef struct duct_table duct_table;

/* Opens the file that the table is made from, by its path or URL. It becomes file 0. */
duct_status duct_table_create(const char *path, const duct_open_options *options,
                              duct_table **table, duct_error *error);

/* A checkpoint that was opened from the table stays open. */
void duct_table_close(duct_table *table);

/* Of file 0. The path is as duct_checkpoint_path() gives it. */
const char *duct_table_path(const duct_table *table);
uint64_t duct_table_size(const duct_table *table);

/* Reads from file 0. Find its chunks by this call, so that their offsets are of the table's
 * version. The options' `should_stop` runs here too. */
duct_status duct_table_read(duct_table *table, uint64_t offset, void *data, uint64_t nbytes,
                            duct_error *error);

/* Adds more files, which take the next numbers. They hold no descriptors, and a missing one fails
 * only the reads that need it. A relative path starts in the folder of file 0, and is reached as
 * that file is. A URL gets only the `storage_options`, `on_expired` and `user` of these options,
 * and never those of file 0 or of TENSORDUCT_STORAGE_OPTIONS. If file 0 is a URL, a path that is
 * absolute or has a ".." fails with DUCT_ERROR_PERMISSION. */
duct_status duct_table_add_files(duct_table *table, const char *const *paths, size_t count,
                                 const duct_open_options *options, duct_error *error);

/* An array or a group. */
typedef struct duct_table_node {
    size_t size;
    const char *name; /* its path, such as "surface/t2m"; "" for the root */
    /* The text of its zarr.json, .zarray or .zgroup. The codec "hdf5_lz4" is HDF5's filter 32004.
     * An array with an unsupported dtype or codec is omitted, as in a Zarr store. */
    const char *metadata;
    const char *attributes;      /* the text of its .zattrs; or NULL, as for a zarr.json */
    const char *attribute_types; /* as in duct_tensor */
    const char *problem;         /* in place of `metadata`: why this array is omitted */
    bool is_contiguous;          /* its chunks are only a means of reading it, so report none */
} duct_table_node;

#define DUCT_TABLE_NODE_INIT DUCT_INIT(duct_table_node)

/* Nodes are numbered from 0, in the order of these calls. After a failure here or in
 * duct_table_add_files(), the table cannot be opened. */
duct_status duct_table_add_node(duct_table *table, const duct_table_node *node, duct_error *error);

#define DUCT_INLINE UINT32_MAX
#define DUCT_WHOLE_FILE UINT64_MAX

/* This struct cannot grow. */
typedef struct duct_chunk {
    uint64_t index; /* its place in the array's grid of chunks, in C order */
    uint64_t offset;
    uint64_t nbytes;  /* not 0; with an offset of 0, it may be DUCT_WHOLE_FILE */
    uint32_t file;    /* a file's number, or DUCT_INLINE if the offset is within `data` */
    uint32_t skipped; /* bit N: entry N of a zarr.json's "codecs" was not applied to this chunk */
} duct_chunk;

/* Lists an array's stored chunks, in any order. The rest read as the fill value. An array keeps the
 * first list that it gets, and an omitted one takes none. If an array is one chunk without codecs,
 * and that is listed before the table is opened, it is read as a plain range, as safetensors is. */
duct_status duct_table_set_chunks(duct_table *table, size_t node, const duct_chunk *chunks,
                                  size_t count, const void *data, size_t data_bytes,
                                  duct_error *error);

/* Runs when a call first needs an array whose chunks have not been listed, perhaps on several
 * threads at once. It calls duct_table_set_chunks(), or fills `error` and returns false. `table` is
 * valid even if you have closed it. Must not wait for the engine. */
typedef bool duct_chunks_callback(void *user, duct_table *table, size_t node, duct_error *error);

/* A table opens once. `format` is for duct_checkpoint_format(); NULL means "table". `on_chunks` may
 * be NULL, and may run until the checkpoint is closed and its loads have ended. */
duct_status duct_checkpoint_open_table(duct_table *table, const char *format,
                                       duct_chunks_callback *on_chunks, void *user,
                                       duct_checkpoint **checkpoint, duct_error *error);

/* ---- Futures --------------------------------------------------------------------------------- */

/* A future resolves only when nothing is in flight. After success the data is ready on every
 * stream. After a failure or a cancel the destinations, in memory or in a file, hold unspecified
 * bytes, and nothing will touch them again. */
typedef struct duct_future duct_future;

/* The bytes that took one route for one reason. */
typedef struct duct_reason {
    duct_route route;
    duct_dma dma;
    uint64_t bytes;
    const char *code; /* stable, for scripts: see docs/settings.md */
    const char *text; /* for people */
    const char *via;  /* how storage was accessed: "worker", "io_uring", "threads" or "gpu_ring" */
} duct_reason;

/* The bytes that were decoded on one side for one reason. */
typedef struct duct_decoding {
    const char *side; /* "host" or "gpu" */
    uint64_t bytes;
    const char *code; /* stable, for scripts: see docs/settings.md */
    const char *text; /* for people */
} duct_decoding;

typedef struct duct_report {
    uint64_t bytes; /* delivered; a load's are counted as stored, before any cast */
    double seconds;
    uint64_t pinned_bytes;   /* staging memory that the engine held pinned at the end */
    uint64_t snapshot_bytes; /* of a save; the rest was written from the caller's memory */
    size_t reason_count;
    const duct_reason *const *reasons;
    /* Bytes of whole tensors whose stored checksum was not compared, because they are only a small
     * part of what it covers, or the build lacks ISA-L. */
    uint64_t unchecked_bytes;
    /* The bytes of `reasons` again, by where they were decoded. Plain copies are left out. */
    size_t decoding_count;
    const duct_decoding *const *decodings;
    /* Of a save: the bytes that were read after the call had returned, and those of them for which
     * the snapshot had no room, so that waiting for them meant waiting for the disk. */
    uint64_t deferred_bytes, deferred_direct_bytes;
} duct_report;

/* Waits until the future resolves, and returns the outcome. May be called again. */
duct_status duct_future_wait(duct_future *future, duct_error *error);

/* Waits at most `seconds`, which may be 0. Returns whether the future has resolved. */
bool duct_future_poll(duct_future *future, double seconds);

/* Asks the transfer to stop, and returns at once. It resolves with DUCT_ERROR_CANCELLED, unless it
 * completes or fails first. A signal handler may call this. */
void duct_future_cancel(duct_future *future);

/* Cancels, and returns once your memory will not be touched again. For a load or a read, that may
 * be long before the future resolves, because it does not wait for reads into the engine's own
 * memory. Until the future resolves, `on_tensor` may still run, and the CUDA context must stay
 * alive. */
void duct_future_abandon(duct_future *future);

/* The bytes delivered so far, and the total, counted as in the report. Either pointer may be
 * NULL. */
void duct_future_progress(const duct_future *future, uint64_t *done, uint64_t *total);

/* Owned by the future. NULL until it resolves. */
const duct_report *duct_future_report(const duct_future *future);

/* What to tell the user even if the job succeeds, or NULL. A conversion between model folders names
 * the weights and subfolders that it leaves out. Owned by the future, and known from its start. */
const char *duct_future_warning(const duct_future *future);

/* Runs once, on one of the engine's threads, just after the future has resolved. If it has already
 * resolved, it runs at once on your thread. It may release the future. Must not wait for the
 * engine. */
typedef void duct_future_callback(void *user, duct_future *future);

/* A future takes one callback; a second is an error. */
duct_status duct_future_notify(duct_future *future, duct_future_callback *on_resolved, void *user,
                               duct_error *error);

/* Does not cancel: the transfer goes on, and its memory must stay valid until it ends. */
void duct_future_release(duct_future *future);

/* ---- Loading --------------------------------------------------------------------------------- */

/* Indices start, start + step, ... below stop, with start <= stop <= extent and step >= 1. */
typedef struct duct_slice {
    uint64_t start, stop, step;
} duct_slice;

/* Indices along one axis, in any order and with repeats. A negative one counts from the end.
 * Lists of one group are equally long, and are taken together, as points. Each point of a group is
 * combined with each point of the other groups, and with the slices. In the destination, a group's
 * points lie along its first axis, and its other axes have length 1. */
typedef struct duct_index_list {
    const int64_t *indices;
    uint64_t count;
    uint32_t axis;
    uint32_t group; /* any number */
} duct_index_list;

/* One tensor, or part of one, and where it goes, at any alignment. */
typedef struct duct_request {
    size_t size;
    const char *name;
    void *data;
    uint64_t nbytes; /* the destination's size without gaps; it must match what is requested */
    duct_memory memory;
    /* A CUstream or cudaStream_t; NULL is the legacy default stream. GPU and pinned memory are
     * touched only after the work queued on this stream at submission. Later work on the stream
     * does not wait for the transfer, so wait for the future before you use the data. The stream is
     * ignored for other host memory. */
    void *stream;
    const duct_slice *slices; /* for the first `slice_count` axes; the others are whole */
    size_t slice_count;
    /* Casts among float64, float32, float16 and bfloat16. It rounds once, to the nearest, ties to
     * even. Integers may be cast to those too, to the narrower two by way of float32. */
    duct_dtype dtype;
    /* In bytes, for each of the tensor's axes; `data` is the first element. NULL for C order. On a
     * GPU, short runs along the last axis are slow: load those densely, and permute them there.
     * A negative stride reverses its axis, and is not slow. */
    const int64_t *strides;
    /* By ascending axis. Each takes the place of its axis's slice. Where a point brings less than
     * 16 KiB, a destination on a GPU is filled by way of host memory of its own size. */
    const duct_index_list *lists;
    size_t list_count;
    /* ON: masks and scales the values by the array's attributes, as xarray does; see docs/zarr.md.
     * They arrive as `dtype`, which is then float32 by default. */
    duct_switch decode;
} duct_request;

#define DUCT_REQUEST_INIT DUCT_INIT(duct_request)

/* Says that the load's request number `index` has arrived and is ready on every stream. Runs on the
 * engine's threads, perhaps on several at once, before the future resolves. For an empty tensor it
 * runs on the submitting thread. Must not wait for the engine. A file that is overwritten during
 * the load is noticed only at the end, so always check the future too. */
typedef void duct_tensor_callback(void *user, size_t index, const duct_tensor *tensor);

typedef struct duct_load_options {
    size_t size;
    duct_route route; /* DEFAULT: the engine's setting. The same for `cache` and `gds` */
    duct_cache cache;
    duct_gds gds;
    duct_tensor_callback *on_tensor;
    void *user;
    /* ON: fails, with ESTALE as the system error, if a Zarr array has been replaced since it was
     * opened. Several loads then see one version. Files always load as they were opened. */
    duct_switch as_opened;
} duct_load_options;

#define DUCT_LOAD_OPTIONS_INIT DUCT_INIT(duct_load_options)

/* Loads a batch, in any order, to any mix of host memory and GPUs. Every request is checked before
 * a byte is written. Destinations must not overlap. GPU memory is written in the context that owns
 * it. Memory without a context (cudaMallocAsync, cuMemMap) is written in its stream's context, or
 * else in its GPU's primary context. The calling thread's current context does not change. */
duct_status duct_load(duct_checkpoint *checkpoint, const duct_request *requests, size_t count,
                      const duct_load_options *options, duct_error *error);

duct_status duct_load_async(duct_checkpoint *checkpoint, const duct_request *requests, size_t count,
                            const duct_load_options *options, duct_future **future,
                            duct_error *error);

/* One load whose requests come in several batches, so that you can allocate the next destinations
 * while the first are being filled. Only one thread at a time may use it. */
typedef struct duct_loader duct_loader;

duct_status duct_loader_create(duct_checkpoint *checkpoint, const duct_load_options *options,
                               duct_loader **loader, duct_error *error);

/* Starts a batch. The numbering of requests continues from the earlier batches. On failure, no
 * request of this batch starts, and the earlier batches go on. If the load has already failed,
 * returns that failure. */
duct_status duct_loader_add(duct_loader *loader, const duct_request *requests, size_t count,
                            duct_error *error);

/* Ends the loader, and returns the future of all its batches. Every loader must be finished. */
duct_future *duct_loader_finish(duct_loader *loader);

/* Reads all stored data, in bounded memory, and fails with DUCT_ERROR_FORMAT at a checksum that
 * does not match. Only `route` and `cache` are used from the options. */
duct_status duct_verify_async(duct_checkpoint *checkpoint, const duct_load_options *options,
                              duct_future **future, duct_error *error);

/* Checks the CRCs of the named tensors, for `ranks` processes that each load only a part of them
 * and so cannot check them while loading. Each process passes the same arguments except `rank`, and
 * each CRC is compared by one process. If there are no CRCs, nothing is read. */
duct_status duct_verify_share_async(duct_checkpoint *checkpoint, const char *const *names,
                                    size_t count, uint32_t rank, uint32_t ranks,
                                    const duct_load_options *options, duct_future **future,
                                    duct_error *error);

/* How many checksums duct_verify_async() compares. Those of Zarr, which every read checks, are not
 * counted. Of a distributed checkpoint, all are counted only after that call. */
size_t duct_checkpoint_checksum_count(const duct_checkpoint *checkpoint);

/* ---- Bounded streams ------------------------------------------------------------------------- */

/* Delivers tensors one by one while the next are being read, in bounded memory. All come from the
 * version of the checkpoint that was opened. For one thread at a time. The callbacks run on that
 * thread, within duct_stream_next() and duct_stream_destroy(). */
typedef struct duct_stream duct_stream;

/* Sets `*data` to memory for request number `index`, of the kind that the request names. After
 * DUCT_ERROR_MEMORY the stream reads less far ahead, and fails only if the next tensor alone finds
 * no memory. Any other failure ends the stream with that status. */
typedef duct_status duct_allocate_callback(void *user, size_t index, uint64_t nbytes, void **data);

/* Takes back memory that will not be delivered. Nothing touches it any more. */
typedef void duct_release_callback(void *user, size_t index, void *data);

typedef struct duct_stream_options {
    size_t size;
    duct_route route; /* DEFAULT: the engine's, as for the next two */
    duct_cache cache;
    duct_gds gds;
    /* Limits the bytes of the tensors that are read ahead, plus the last one delivered. It allows
     * for an allocator's rounding. 0: 2 GiB. A tensor that does not fit still arrives. */
    uint64_t budget_bytes;
    duct_allocate_callback *allocate; /* required, as is the next */
    duct_release_callback *release;
    duct_stop_callback *should_stop;
    void *user;
} duct_stream_options;

#define DUCT_STREAM_OPTIONS_INIT DUCT_INIT(duct_stream_options)

/* Checks the names, and reads nothing yet. The requests' `data` is ignored. They are copied, but
 * their names, slices, strides and lists must outlive the stream. The checkpoint may be closed. */
duct_status duct_stream_create(duct_checkpoint *checkpoint, const duct_request *requests,
                               size_t count, const duct_stream_options *options,
                               duct_stream **stream, duct_error *error);

/* Waits for the next tensor in the order of the requests. `*request` is the stream's copy, or NULL
 * after the last. Its `data` is ready on every CUDA stream, and is now yours to free. After a
 * failure, later calls return the same error. */
duct_status duct_stream_next(duct_stream *stream, const duct_request **request, duct_error *error);

/* Reports on the bytes read so far. Owned by the stream, and valid until its next call. */
const duct_report *duct_stream_report(const duct_stream *stream);

/* Cancels the reading as duct_future_abandon() does, and releases what was not delivered. */
void duct_stream_destroy(duct_stream *stream);

/* ---- Saving ---------------------------------------------------------------------------------- */

/* After a kill, a cancel or any failure, the path holds the whole old checkpoint or the whole new
 * one. If one process has two saves to the same path, the later call wins. docs/saving.md has
 * the rules for paths, shards and the files that a crash leaves.
 *
 * The path may be a URL of S3, Google Cloud Storage or Azure; see docs/buckets.md. Such a save
 * fails with DUCT_ERROR_IO and ESTALE if another process has replaced the checkpoint since it
 * began. */

/* A tensor to save. `memory` and `stream` are as in duct_request. Sources may overlap. */
typedef struct duct_source {
    size_t size;
    const char *name; /* UTF-8 */
    duct_dtype dtype;
    uint32_t rank;
    const uint64_t *shape;
    const int64_t *strides; /* in bytes; NULL for C order */
    const void *data;       /* the first element */
    duct_memory memory;
    void *stream;
    /* ON: you will leave it unchanged for a while, so a save in the background may copy it after
     * the call has returned. The call takes its CRC on the GPU instead. If it changes too early all
     * the same, the save fails with DUCT_ERROR_CHANGED, and replaces nothing. It is copied at once
     * unless it is dense in GPU memory, the kernels can run, and the save is atomic. */
    duct_switch defer;
    const char *label; /* names it in that error; NULL for `name` */

    /* The rest describe a Zarr array, and each may be NULL. Other formats refuse them. */
    const char *const *dimension_names; /* `rank` of them, in UTF-8; each may be NULL */
    const char *attributes; /* the text of a JSON object. At the root, `metadata` replaces it */
    const void *fill_value; /* one element, on the host. Chunks that hold only it are not stored */
    const uint64_t *chunk_shape; /* NULL: a checkpoint's chunks and shards */
    const uint64_t *shard_shape; /* whole chunks; NULL: each chunk is a file */
} duct_source;

#define DUCT_SOURCE_INIT DUCT_INIT(duct_source)

/* An object of a Zarr store that you have encoded yourself. It cannot grow. */
typedef struct duct_member {
    const char *key; /* below the root, such as "surface/zarr.json" or "names/c.0" */
    const void *data;
    uint64_t nbytes;
} duct_member;

typedef struct duct_save_options {
    size_t size;
    duct_engine *engine;
    duct_route route;         /* DEFAULT: the engine's */
    duct_cache cache;         /* DEFAULT: the engine's */
    const char *format;       /* "safetensors", "torch" or "zarr"; NULL: by the path's ending */
    const char *metadata;     /* a JSON object's text, or NULL. Only Zarr allows non-strings */
    uint64_t max_shard_bytes; /* tensor bytes in a file, unless one tensor is larger; 0: no limit */
    duct_switch atomic;       /* OFF: remove the old checkpoint first, to save disk space */
    duct_switch durable;      /* OFF: do not sync; a power cut may lose the old and the new */
    duct_switch follow_link;  /* ON: replace what a symbolic link leads to, and not the link */
    duct_switch replace_set;  /* OFF: write one file, and leave shards of that name alone */
    duct_switch compress;     /* ON, for Zarr: lossless. A model folder gets model.zarr */
    duct_dtype dtype;         /* for duct_convert_async(): casts the floating-point tensors */

    /* For "torch": your own data.pkl. The sources are then its storages, named by their keys. */
    const void *pickle;
    uint64_t pickle_bytes;

    /* The fields from here to `user` are for duct_save_async(). */
    duct_switch snapshot; /* OFF: return at once, and read the sources until the future resolves */
    /* The most host memory that the snapshots of the engine's pending saves hold together. 0 means
     * no limit, and 1 means no host snapshot. A snapshot never takes more than half of the free
     * memory. In a conversion to Zarr it bounds the memory for rechunking instead, and 0 means
     * 4 GiB or a quarter of the free memory. */
    uint64_t budget_bytes;
    /* GPU memory that you lend until the future resolves. Sources on the same GPU are snapshotted
     * there, as far as they fit. It is written only after the work queued on `spare_stream`. */
    void *spare;
    uint64_t spare_bytes;
    void *spare_stream;
    duct_stop_callback *should_stop;
    void *user;

    /* ON: save even if a Zarr dataset would lose arrays with dimension names, or if a model
     * folder's library would find no weights under these tensor names. */
    duct_switch overwrite;
    /* ON: if the file system cannot rename, copy over the old checkpoint, which is not atomic. */
    duct_switch copy_without_rename;
    /* In the form of duct_checkpoint_module_versions(), without JSON lists. Only "torch" stores
     * them, and not together with `pickle`. NULL means none, or in a conversion the source's. */
    const char *module_versions;
    /* Needed for deferred sources, which are otherwise copied at once. On success it gets a future
     * of yours to release. Once that has resolved, which it does without an error, the sources may
     * change. It gets NULL if they may change at once. */
    duct_future **copied;

    /* For a URL, as in duct_open_options. A conversion's source keeps its own. `on_expired` gets
     * `user`, and may run until the future resolves. */
    const char *storage_options;
    duct_credentials_callback *on_expired;
    /* For files in a bucket, or NULL. Just before its commit, the save fails with ESTALE unless the
     * object of this name in its folder has this version, as duct_bucket_version() gives it. */
    const char *guard_name, *guard_version;

    /* For Zarr, or NULL to keep a source's. Lengths by position, such as "1,180,-1", are for the
     * arrays of that rank. Those by dimension name, such as "time=1,lat=180", are for all arrays.
     * -1 is a whole axis. Shards are rounded up to whole chunks, or may be "none". */
    const char *chunks, *shards;
    /* For Zarr: what is no tensor. These are the zarr.json of groups with attributes, and the
     * zarr.json and the chunks of arrays such as strings, with keys that "." separates. The call
     * copies them. In a conversion they replace the source's groups and omitted arrays. One
     * that has a tensor's name gives it only its dimension_names, attributes and any chunk_grid. */
    const duct_member *members;
    size_t member_count;
} duct_save_options;

#define DUCT_SAVE_OPTIONS_INIT DUCT_INIT(duct_save_options)

/* The format that a save to this path would use, from its ending or from a Zarr folder there. NULL
 * if the path does not say. */
const char *duct_format_of_path(const char *path);

duct_status duct_save(const char *path, const duct_source *sources, size_t count,
                      const duct_save_options *options, duct_error *error);

/* Returns once the sources may be changed or freed. It copies them into a snapshot, whose memory
 * the engine keeps for the next save, and waits for the disk only to write what does not fit. A
 * wrong argument fails this call, and a storage failure fails the future. It waits for the engine's
 * threads, so do not call it from a future's callback. */
duct_status duct_save_async(const char *path, const duct_source *sources, size_t count,
                            const duct_save_options *options, duct_future **future,
                            duct_error *error);

/* The same, but writes one file in which each source is a duct_part. Part `i` ends at `ends[i]`,
 * where the next one starts. The sources' names are used only in messages. */
duct_status duct_save_parts_async(const char *path, const duct_source *sources, size_t count,
                                  const duct_save_options *options, uint64_t *ends,
                                  duct_future **future, duct_error *error);

/* Saves a checkpoint's tensors, from file to file through the staging memory. If the options have
 * no metadata, it keeps the checkpoint's. The path may be the checkpoint's own, if the save is
 * atomic and drops nothing. A cast skips the tensors that have a `no_cast_reason`, and the
 * coordinates of a Zarr dataset. From a local model folder to a folder, the configuration, the
 * tokenizer, the licence and the model card are copied too; see duct_future_warning(). */
duct_status duct_convert_async(duct_checkpoint *checkpoint, const char *path,
                               const duct_save_options *options, duct_future **future,
                               duct_error *error);

/* Copies of tensors in the engine's snapshot memory, for a program that saves them by other means.
 */
typedef struct duct_snapshot duct_snapshot;

/* Starts copying each source to the host, in C order, and sets `copies[i]` to where source `i`
 * goes, or to NULL if it is empty. Once the future has resolved, the sources are free, and after
 * success the copies are complete. The memory is aligned to 4096 bytes and counts towards no
 * budget. If the machine has a GPU it is pinned, which starts CUDA, and a forked child does not
 * have it. Names are used only in messages. If any source is deferred, the call first waits for the
 * others. */
duct_status duct_snapshot_async(duct_engine *engine, const duct_source *sources, size_t count,
                                void **copies, duct_snapshot **snapshot, duct_future **future,
                                duct_error *error);

/* Fails with DUCT_ERROR_CHANGED if the copy of a deferred source is not what that held at the call.
 * Call it once the future has resolved with success. It reads those copies, on several threads. */
duct_status duct_snapshot_check(duct_snapshot *snapshot, duct_error *error);

/* Pins snapshot memory and loads the kernels in the background, so that the first save from this
 * GPU need not. It stops at `nbytes`, or at half of the free memory. For duct_snapshot_async(),
 * which needs each source in one piece, `largest_bytes` is the largest; otherwise pass 0. */
duct_status duct_snapshot_prepare_async(duct_engine *engine, int gpu, uint64_t nbytes,
                                        uint64_t largest_bytes, duct_future **future,
                                        duct_error *error);

/* Gives the memory back for the engine's next snapshot or save. Until then the copies stay valid,
 * also after the engine is trimmed or destroyed. Takes NULL. */
void duct_snapshot_release(duct_snapshot *snapshot);

/* ---- Writing arrays -------------------------------------------------------------------------- */

/* A Zarr array or group, in a folder or a bucket, whose arrays are changed in place. Each chunk or
 * shard is replaced atomically. docs/writing-arrays.md has the rules. A change to an array that
 * someone else has removed, replaced or reshaped since it was opened fails with the system error
 * ESTALE. A call that fails may have made part of its change. The calls may wait for the engine's
 * threads, so do not make them from a future's callback. */
typedef struct duct_store duct_store;

enum {
    DUCT_STORE_CREATE = 1, /* an empty group, if the path is missing or empty */
    DUCT_STORE_NO_SYNC = 2 /* a power cut may then damage what was written shortly before */
};

/* The options' callbacks may run in any later call, and `on_expired` until the writes have ended.
 */
duct_status duct_store_open(const char *path, unsigned flags, const duct_open_options *options,
                            duct_store **store, duct_error *error);

/* Writes in progress go on; they keep what they need. Wait for their futures before you exit. */
void duct_store_close(duct_store *store);

/* The store as it is after its changes so far, for listing and loading. Close it when done. A load
 * sees the writes whose futures have resolved. */
duct_status duct_store_checkpoint(duct_store *store, duct_checkpoint **checkpoint,
                                  duct_error *error);

/* Each list has `rank` members. */
typedef struct duct_array_options {
    size_t size;
    duct_dtype dtype;
    uint32_t rank;
    const uint64_t *shape;
    const uint64_t *chunk_shape;        /* NULL: about 2 MiB */
    const uint64_t *shard_shape;        /* multiples of `chunk_shape`; NULL for no shards */
    const char *const *dimension_names; /* or NULL, and then xarray cannot open its group */
    const void *fill_value;             /* one element, as a rule the _FillValue; NULL for 0 */
    const char *attributes;             /* the text of a JSON object, or NULL */
    duct_switch compress;               /* losslessly, unless it is OFF */
    uint64_t overwrite;                 /* not 0: first removes an array that has the name */
} duct_array_options;

#define DUCT_ARRAY_OPTIONS_INIT DUCT_INIT(duct_array_options)

/* Both create the groups that the name has before its slashes, in the root's version of Zarr. If
 * the name is taken, they fail with the system error EEXIST. */
duct_status duct_store_create_array(duct_store *store, const char *name,
                                    const duct_array_options *options, duct_error *error);
duct_status duct_store_create_group(duct_store *store, const char *name, duct_error *error);

/* First waits for the process's writes to it. After a kill it is whole, or gone. If another writer
 * has replaced or resized it, this fails with the system error ESTALE. */
duct_status duct_store_remove_array(duct_store *store, const char *name, duct_error *error);

/* For an array that the caller encodes, such as one of strings. Replaces a chunk or the document,
 * by its key within the array, if it still holds `old`, which is empty for a missing one. Otherwise
 * it fails with the system error ESTALE. A new document is also consolidated. */
duct_status duct_store_replace_key(duct_store *store, const char *name, const char *key,
                                   const void *old, size_t old_bytes, const void *data,
                                   size_t nbytes, duct_error *error);

/* Sets the members of a JSON object, which may be NULL, as attributes of an array or a group, and
 * removes those that are named. The others stay. The root's name is "". */
duct_status duct_store_set_attributes(duct_store *store, const char *name, const char *attributes,
                                      const char *const *removed, size_t removed_count,
                                      duct_error *error);

#define DUCT_MOST_AXES 64

/* The shape that writes to this array go by. */
duct_status duct_store_shape(duct_store *store, const char *name, uint64_t shape[DUCT_MOST_AXES],
                             uint32_t *rank, duct_error *error);

/* First waits for the process's writes to the array. New elements are missing if it has a
 * _FillValue or a missing_value, or holds times that can be NaT. Otherwise they have the fill
 * value. */
duct_status duct_store_resize(duct_store *store, const char *name, const uint64_t *shape,
                              uint32_t rank, duct_error *error);

/* Part of an array, and the values for it. The fields are as in duct_request. */
typedef struct duct_region {
    size_t size;
    const char *name;
    const void *data;
    uint64_t nbytes; /* the region's elements times the size of `dtype` */
    duct_memory memory;
    void *stream;
    const duct_slice *slices;
    size_t slice_count;
    /* Of the values; by default the array's. Floats are rounded to the array's. Any other cast that
     * would change a value, and an overflow, fail the write with DUCT_ERROR_ARGUMENT. */
    duct_dtype dtype;
    const int64_t *strides; /* they may be negative, or 0 to repeat the values along an axis */
} duct_region;

#define DUCT_REGION_INIT DUCT_INIT(duct_region)

typedef struct duct_write_options {
    size_t size;
    /* ON: subtracts the array's add_offset, divides by its scale_factor, rounds for an array of
     * integers, and stores NaN as its _FillValue. OFF: stores the values as they are. So does the
     * default, but it refuses an array that is scaled. */
    duct_switch encode;
    duct_switch snapshot; /* OFF: return at once, and read the values until the future resolves */
} duct_write_options;

#define DUCT_WRITE_OPTIONS_INIT DUCT_INIT(duct_write_options)

/* A process's writes to one chunk or shard take effect in the order of their calls, also through
 * different handles. After a failure or a cancel, each chunk or shard is wholly old or new. */
duct_status duct_store_write(duct_store *store, const duct_region *region,
                             const duct_write_options *options, duct_error *error);

/* Returns once the values have been copied, and may be changed or freed. The process's writes hold
 * about 1 GiB of such copies; beyond that, the call waits for storage. */
duct_status duct_store_write_async(duct_store *store, const duct_region *region,
                                   const duct_write_options *options, duct_future **future,
                                   duct_error *error);

/* ---- Buckets --------------------------------------------------------------------------------- */

/* The objects under a URL of S3, Google Cloud Storage or Azure, for a program that keeps several
 * checkpoints there, or commits one of several files. Names are relative to that URL. Each call
 * waits for the server, and threads may make calls at the same time. */
typedef struct duct_bucket duct_bucket;

/* Makes no request. The options' callbacks may run in any later call. Of a web server's URL,
 * objects can only be read. */
duct_status duct_bucket_open(const char *url, const duct_open_options *options,
                             duct_bucket **bucket, duct_error *error);

/* No call may be in progress. Takes NULL. */
void duct_bucket_close(duct_bucket *bucket);

/* `upload` is the id of an unfinished upload, or else NULL. The age is by the server's clock, and 0
 * if that is not known. The strings last for the call. */
typedef void duct_bucket_callback(void *user, const char *name, const char *upload,
                                  double age_seconds);

/* Lists the objects at any depth in `folder`, which is "" or ends with a slash, by their names
 * within it. With `lists_uploads` it lists the unfinished uploads instead; MinIO and Azure report
 * none. */
duct_status duct_bucket_list(duct_bucket *bucket, const char *folder, bool lists_uploads,
                             duct_bucket_callback *visit, void *user, duct_error *error);

#define DUCT_BUCKET_VERSION_BYTES 256

/* A text that changes when the object does. It is "" if there is no such object. */
duct_status duct_bucket_version(duct_bucket *bucket, const char *name,
                                char version[DUCT_BUCKET_VERSION_BYTES], duct_error *error);

/* Reads as much as there is of a range into host memory, and gives the object's size. */
duct_status duct_bucket_read(duct_bucket *bucket, const char *name, uint64_t offset, void *data,
                             size_t nbytes, uint64_t *object_bytes, duct_error *error);

/* Stores host memory as an object, whole or not at all. Unless `version` is NULL, the object must
 * still have that version, or the call fails with the system error ESTALE. Some S3 servers ignore
 * that condition. After any other failure, the server may yet carry out the write. */
duct_status duct_bucket_write(duct_bucket *bucket, const char *name, const void *data,
                              size_t nbytes, const char *version, duct_error *error);

/* Replaces `to` with a copy of `from`. The bytes pass through this process, in parts. */
duct_status duct_bucket_copy(duct_bucket *bucket, const char *from, const char *to,
                             duct_error *error);

/* Removes objects, several at a time. Where `uploads` is given and `uploads[i]` is not NULL, it
 * aborts that upload instead. What is missing already is no failure. */
duct_status duct_bucket_remove(duct_bucket *bucket, const char *const *names,
                               const char *const *uploads, size_t count, duct_error *error);

/* ---- Files ----------------------------------------------------------------------------------- */

/* Raw ranges of a local file, to and from any memory, at any alignment and size. Transfers that run
 * at the same time are not ordered. Threads and processes may write ranges that do not overlap,
 * even within one disk block: nothing is ever padded, or read and written back. */
typedef struct duct_file duct_file;

/* These mean the same as in open(2). A file is created with mode 0666, less the umask. */
enum {
    DUCT_FILE_READ = 1,
    DUCT_FILE_WRITE = 2,
    DUCT_FILE_CREATE = 4, /* this and the next need WRITE */
    DUCT_FILE_TRUNCATE = 8,
    DUCT_FILE_EXCLUSIVE = 16 /* needs CREATE */
};

duct_status duct_file_open(const char *path, unsigned flags, const duct_open_options *options,
                           duct_file **file, duct_error *error);

/* Reopens the descriptor's file with the same access, so the descriptor stays yours and unchanged.
 * Messages call the file `name`, or use its path if `name` is NULL. */
duct_status duct_file_open_descriptor(int descriptor, const char *name,
                                      const duct_open_options *options, duct_file **file,
                                      duct_error *error);

/* Transfers in progress go on. Does not sync. */
void duct_file_close(duct_file *file);

duct_status duct_file_size(duct_file *file, uint64_t *nbytes, duct_error *error);

/* Shortens the file, or extends it with zeros. */
duct_status duct_file_truncate(duct_file *file, uint64_t nbytes, duct_error *error);

/* Reports what close(2) would: NFS and FUSE may accept a write, and only then find the disk full.
 * Call this or duct_file_sync() before you close a file that you wrote. */
duct_status duct_file_flush(duct_file *file, duct_error *error);

/* Returns once the writes that have resolved, and a new file's name, would survive a power cut. */
duct_status duct_file_sync(duct_file *file, duct_error *error);

/* Bytes of the file and their place in memory. `memory` and `stream` are as in duct_request. */
typedef struct duct_range {
    size_t size;
    uint64_t offset;
    void *data;
    uint64_t nbytes;
    duct_memory memory;
    void *stream;
} duct_range;

#define DUCT_RANGE_INIT DUCT_INIT(duct_range)

typedef struct duct_transfer_options {
    size_t size;
    duct_route route;    /* DEFAULT: the engine's */
    duct_cache cache;    /* DEFAULT: the engine's */
    duct_switch durable; /* ON: a write ends with duct_file_sync() */
} duct_transfer_options;

#define DUCT_TRANSFER_OPTIONS_INIT DUCT_INIT(duct_transfer_options)

/* Reads a batch, in any order, to any mix of memories. Destinations must not overlap. If `lengths`
 * is NULL, a range that passes the end of the file is an error. Otherwise the range is shortened,
 * and when the call returns, `lengths[i]` holds the number of bytes that range `i` gets. */
duct_status duct_file_read(duct_file *file, const duct_range *ranges, size_t count,
                           const duct_transfer_options *options, uint64_t *lengths,
                           duct_error *error);

duct_status duct_file_read_async(duct_file *file, const duct_range *ranges, size_t count,
                                 const duct_transfer_options *options, uint64_t *lengths,
                                 duct_future **future, duct_error *error);

/* Writes all of a batch or fails, extending the file as needed. Ranges that overlap in the file are
 * refused. Leave the memory unchanged until the write has ended. A large write extends the file
 * first, so after a failure the file's size does not show how much was written. */
duct_status duct_file_write(duct_file *file, const duct_range *ranges, size_t count,
                            const duct_transfer_options *options, duct_error *error);

duct_status duct_file_write_async(duct_file *file, const duct_range *ranges, size_t count,
                                  const duct_transfer_options *options, duct_future **future,
                                  duct_error *error);

/* ---- Queues ---------------------------------------------------------------------------------- */

/* Transfers that name their file by path, for swapping. Submitting does not wait for the file
 * system: the files are opened in the background, a few dozen at a time. Transfers run
 * concurrently, but the result is as if they ran in order: a transfer waits for earlier ones that
 * touch the same bytes of a file or of memory, if either of them writes those bytes. A failure or a
 * cancel ends only that transfer. A write creates a missing file with mode 0600. */
typedef struct duct_queue duct_queue;

duct_status duct_queue_create(const duct_open_options *options, duct_queue **queue,
                              duct_error *error);

/* Waits until none of the queue's transfers is in flight. You still own their futures. */
void duct_queue_destroy(duct_queue *queue);

/* Reads all of one range. If the file is missing or too short, the future fails. */
duct_status duct_queue_read(duct_queue *queue, const char *path, const duct_range *range,
                            const duct_transfer_options *options, duct_future **future,
                            duct_error *error);

/* Writes all of one range. The file is created or extended as needed, and never truncated. */
duct_status duct_queue_write(duct_queue *queue, const char *path, const duct_range *range,
                             const duct_transfer_options *options, duct_future **future,
                             duct_error *error);

/* The same for a descriptor, which you keep open until the future resolves. If the descriptor is
 * reused for another file before the write starts, the write fails and leaves that file alone. */
duct_status duct_queue_write_descriptor(duct_queue *queue, int descriptor, const duct_range *range,
                                        const duct_transfer_options *options, duct_future **future,
                                        duct_error *error);

/* ---- Diagnosis ------------------------------------------------------------------------------- */

/* Both calls return the JSON that docs/command-line.md describes. Release it with free(). They try
 * each route in a forked child, so call them before the process has started CUDA, or they find no
 * GPU. They leave no file behind, even if the process is killed. */

typedef struct duct_doctor_options {
    size_t size;
    double timeout_seconds; /* for each trial; 0 means 30 */
} duct_doctor_options;

#define DUCT_DOCTOR_OPTIONS_INIT DUCT_INIT(duct_doctor_options)

/* Says which routes work at `path`, and what to change. `path` is a folder, or a file that is only
 * read. A route that does not work is reported in the JSON, and does not fail the call. */
duct_status duct_doctor(const char *path, const duct_doctor_options *options, char **json,
                        duct_error *error);

/* Names the measurement that is starting. Runs on the calling thread. */
typedef void duct_step_callback(void *user, const char *step);

typedef struct duct_bench_options {
    size_t size;
    double timeout_seconds;
    uint64_t nbytes;    /* the test file's size; 0: 1 GiB, or less on a nearly full disk */
    duct_memory memory; /* HOST, CUDA, or AUTO for the GPU if there is one */
    int gpu;
    duct_switch tune; /* ON: also search for the best block size, queue depth and threads */
    duct_step_callback *on_step;
    void *user;
} duct_bench_options;

#define DUCT_BENCH_OPTIONS_INIT DUCT_INIT(duct_bench_options)

/* Measures the disk under `folder` and the GPU's link, and compares every working route with
 * them. */
duct_status duct_bench(const char *folder, const duct_bench_options *options, char **json,
                       duct_error *error);

#pragma GCC visibility pop

#ifdef __cplusplus
}
#endif

#endif
