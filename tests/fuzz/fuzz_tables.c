/* An input is a byte that picks the codecs, a byte that counts the chunks, those duct_chunks, and
 * then the bytes that serve as their file and as their inline data. seeds.py has the same codecs.
 */
#include "exercise.h"

#include "base/arithmetic.h"

#include <string.h>

static const char *const codecs[] = {
    "",
    ",\"numcodecs.shuffle\",\"numcodecs.zlib\",\"numcodecs.fletcher32\"",
    ",\"hdf5_lz4\"",
};

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    duct_chunk chunks[8];
    size_t count = size < 2 ? 0 : data[1] % COUNT_OF(chunks), start = 2 + count * sizeof *chunks;
    if (size < start)
        return 0;
    memcpy(chunks, data + 2, count * sizeof *chunks);
    char text[512];
    snprintf(text, sizeof text,
             "{\"zarr_format\":3,\"node_type\":\"array\",\"shape\":[7,8],\"data_type\":\"uint16\","
             "\"chunk_grid\":{\"name\":\"regular\",\"configuration\":{\"chunk_shape\":[%d,8]}},"
             "\"chunk_key_encoding\":\"v2\",\"fill_value\":7,\"codecs\":[\"bytes\"%s]}",
             *data < 128 ? 2 : 7, codecs[*data % COUNT_OF(codecs)]);
    write_input("data", data + start, size - start);
    duct_table *table = NULL;
    duct_checkpoint *checkpoint = NULL;
    duct_error error;
    DEMAND(!duct_table_create(input_path("data"), NULL, &table, NULL));
    DEMAND(!duct_table_add_node(
        table, &(duct_table_node){sizeof(duct_table_node), "x", .metadata = text}, NULL));
    if (duct_table_set_chunks(table, 0, chunks, count, data + start, size - start, &error)) {
        demand_printable(&error);
    } else {
        DEMAND(!duct_checkpoint_open_table(table, NULL, NULL, NULL, &checkpoint, NULL));
        exercise_checkpoint(checkpoint);
    }
    duct_checkpoint_close(checkpoint);
    duct_table_close(table);
    return 0;
}
