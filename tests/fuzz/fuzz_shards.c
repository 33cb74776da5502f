/* An input is a shard, after a byte that picks how its array is laid out. seeds.py has the same
 * layouts. The indexes have no checksums, which would turn every change away. */
#include "exercise.h"

#include "base/arithmetic.h"

#include <string.h>

#define BYTES "{\"name\":\"bytes\",\"configuration\":{\"endian\":\"little\"}}"
#define SHARDS(shape, location, codecs)                                                            \
    "{\"name\":\"sharding_indexed\",\"configuration\":{\"chunk_shape\":" shape                     \
    ",\"index_location\":\"" location "\",\"index_codecs\":[" BYTES "],\"codecs\":[" codecs "]}}"

static const char *const layouts[] = {
    SHARDS("[2,4]", "end", BYTES),
    SHARDS("[4,4]", "start", BYTES ",{\"name\":\"zstd\"}"),
    SHARDS("[4,4]", "end", BYTES ",{\"name\":\"gzip\"}"),
    SHARDS("[4,8]", "end", BYTES ",{\"name\":\"blosc\"}"),
    SHARDS("[4,8]", "start", SHARDS("[2,4]", "end", BYTES)),
};

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    if (!size)
        return 0;
    char document[2048];
    snprintf(document, sizeof document,
             "{\"zarr_format\":3,\"node_type\":\"array\",\"shape\":[7,8],\"data_type\":\"uint16\","
             "\"chunk_grid\":{\"name\":\"regular\",\"configuration\":{\"chunk_shape\":[8,8]}},"
             "\"chunk_key_encoding\":{\"name\":\"v2\"},\"fill_value\":7,\"codecs\":[%s]}",
             layouts[*data % COUNT_OF(layouts)]);
    write_input("zarr.json", document, strlen(document));
    write_input("0.0", data + 1, size - 1);
    exercise("");
    return 0;
}
