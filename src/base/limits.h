/* Limits on what a file may contain. docs/formats.md states the same numbers. */
#pragma once

enum {
    LIMIT_HEADER_BYTES = 100000000, /* safetensors' own limit; also used for an index and GGUF */
    LIMIT_MODEL_FILE_BYTES = 1000000000, /* a tokenizer, say, that a conversion copies */
    LIMIT_TENSORS = 1000000,
    LIMIT_SHARDS = 20000,
    LIMIT_RANK = 64, /* NumPy's limit */
    LIMIT_NAME_BYTES = 65536,
    LIMIT_METADATA_ENTRIES = 500000,
    LIMIT_ENTRY_FIELDS = 64,
    LIMIT_JSON_DEPTH = 32,
    /* Values handed to json-c at once: it spends up to 800 bytes on each. */
    LIMIT_JSON_VALUES = 4096,
    LIMIT_ZIP_DIRECTORY_BYTES = 200000000,
    LIMIT_PICKLE_BYTES = 2000000000, /* large, because NumPy arrays are stored inside the pickle */
    LIMIT_PICKLE_MEMORY = 400000000, /* for its values, and again for the tensors' names */
    LIMIT_PICKLE_DEPTH = 1000,
    LIMIT_PICKLE_SCALARS = 10000,    /* NumPy scalars; any more are omitted */
    LIMIT_PICKLE_VISITS = 100000000, /* a shared container counts each time */
    /* A distributed checkpoint's metadata grows with the ranks, so its values may also take: */
    LIMIT_DCP_MEMORY_PER_BYTE = 32,
    LIMIT_DCP_COVERAGE_STEPS = 20000000, /* beyond what a grid of shards needs */
    LIMIT_NPY_HEADER_BYTES = 65536,
    LIMIT_GGUF_VALUES = 10000000,   /* the largest vocabularies have 1,500,000 */
    LIMIT_CHUNK_BYTES = 2000000000, /* of one that has to be decoded */
    LIMIT_CODECS = 32,
    LIMIT_SHARD_DEPTH = 4,
    LIMIT_SHARD_INDEX_BYTES = 268435456,
    LIMIT_ZARR_PATH_BYTES = 2048,
    LIMIT_TABLE_FILES = 10000000,
    LIMIT_ATTRIBUTE_VALUES = 500000, /* of one node */
};
