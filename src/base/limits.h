/* What a file may ask of us. docs/formats.md states the same numbers. */
#pragma once

enum {
    LIMIT_HEADER_BYTES = 100000000, /* the safetensors format's own; also for an index */
    LIMIT_TENSORS = 1000000,
    LIMIT_SHARDS = 20000,
    LIMIT_RANK = 64, /* NumPy's */
    LIMIT_NAME_BYTES = 65536,
    LIMIT_METADATA_ENTRIES = 500000,
    LIMIT_ENTRY_FIELDS = 64,
    LIMIT_JSON_DEPTH = 32,
    /* Values handed to json-c at once: it spends up to 800 bytes on each. */
    LIMIT_JSON_VALUES = 4096,
};
