/* The documents of a save, in version 3. */
#include "format/zarr/write.h"

#include "codec/chunk/packing.h"
#include "format/zarr/types.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#define LITTLE_ENDIAN_BYTES "{\"name\":\"bytes\",\"configuration\":{\"endian\":\"little\"}}"
#define CRC32C "{\"name\":\"crc32c\"}"

static void print_numbers(struct bytes *text, const uint64_t *numbers, uint32_t count) {
    bytes_add_text(text, "[");
    for (uint32_t index = 0; index < count; index++)
        bytes_print(text, "%s%" PRIu64, index ? "," : "", numbers[index]);
    bytes_add_text(text, "]");
}

static void print_codecs(const struct zarr_tree *tree, const struct zarr_array *array,
                         struct bytes *text) {
    if (array->chunks_in_shard > 1) {
        bytes_add_text(text, "[{\"name\":\"sharding_indexed\",\"configuration\":{\"chunk_shape\":");
        print_numbers(text, array->chunk_shape, array->info->rank);
        bytes_add_text(text, ",\"index_location\":\"end\",\"index_codecs\":[" LITTLE_ENDIAN_BYTES
                             "," CRC32C "],\"codecs\":");
    }
    bytes_add_text(text, "[" LITTLE_ENDIAN_BYTES);
    if (tree->is_compressed)
        bytes_print(text,
                    ",{\"name\":\"blosc\",\"configuration\":{\"cname\":\"zstd\",\"clevel\":%d,"
                    "\"shuffle\":\"shuffle\",\"typesize\":%zu,\"blocksize\":%d}}," CRC32C,
                    PACKING_LEVEL, duct_dtype_size(array->info->dtype), PACKING_BLOCK_BYTES);
    bytes_add_text(text, array->chunks_in_shard > 1 ? "]}}]" : "]");
}

struct copying {
    struct bytes *text;
    size_t count;
};

static duct_status copy_attribute(void *context, const struct json_member *member,
                                  duct_error *error) {
    (void)error;
    struct copying *copying = context;
    struct bytes key = {0};
    if (json_text_is(member->key, ZARR_OWN_ATTRIBUTE) && *member->value.start == '{')
        return DUCT_OK;
    bytes_add(&key, member->key.bytes, member->key.length);
    bytes_add_text(copying->text, copying->count++ ? "," : "");
    if (bytes_text(&key))
        bytes_add_json_string(copying->text, key.data);
    copying->text->has_failed |= key.has_failed;
    bytes_add_text(copying->text, ":");
    bytes_add(copying->text, member->value.start,
              (size_t)(member->value.end - member->value.start));
    bytes_free(&key);
    return DUCT_OK;
}

/* A lone array's are the save's metadata. */
static void print_attributes(const struct zarr_tree *tree, const struct zarr_array *array,
                             struct bytes *text) {
    const duct_tensor *info = array->info;
    const char *given = tree->group_count ? info->attributes : tree->metadata;
    struct copying copying = {text, 0};
    bytes_add_text(text, ",\"attributes\":{");
    if (given && zarr_each_member((struct json_span){given, given + strlen(given)}, copy_attribute,
                                  &copying, NULL))
        text->has_failed = true;
    if (strcmp(array->path, info->name) != 0 || zarr_carrier(info->dtype) != info->dtype) {
        bytes_print(text, "%s\"" ZARR_OWN_ATTRIBUTE "\":{\"dtype\":\"%s\",\"name\":",
                    copying.count ? "," : "", duct_dtype_name(info->dtype));
        bytes_add_json_string(text, info->name);
        bytes_add_text(text, "}");
    }
    bytes_add_text(text, "}");
}

static void print_dimension_names(const duct_tensor *info, struct bytes *text) {
    bytes_add_text(text, ",\"dimension_names\":[");
    for (uint32_t axis = 0; axis < info->rank; axis++) {
        bytes_add_text(text, axis ? "," : "");
        if (info->dimension_names[axis])
            bytes_add_json_string(text, info->dimension_names[axis]);
        else
            bytes_add_text(text, "null");
    }
    bytes_add_text(text, "]");
}

/* Keys with dots need no folders, each of which would have to be synced. */
static void print_array(const struct zarr_tree *tree, const struct zarr_array *array,
                        struct bytes *text) {
    const duct_tensor *info = array->info;
    duct_dtype dtype = zarr_carrier(info->dtype);
    bytes_print(text, "{\"zarr_format\":3,\"node_type\":\"array\",\"data_type\":\"%s\",\"shape\":",
                duct_dtype_name(dtype));
    print_numbers(text, info->shape, info->rank);
    bytes_add_text(text,
                   ",\"chunk_grid\":{\"name\":\"regular\",\"configuration\":{\"chunk_shape\":");
    print_numbers(text, array->shard_shape, info->rank);
    bytes_add_text(text, "}},\"chunk_key_encoding\":{\"name\":\"default\",\"configuration\":{"
                         "\"separator\":\".\"}},\"fill_value\":");
    zarr_fill_print(text, dtype, info->fill_value);
    bytes_add_text(text, ",\"codecs\":");
    print_codecs(tree, array, text);
    if (info->dimension_names)
        print_dimension_names(info, text);
    print_attributes(tree, array, text);
    bytes_add_text(text, "}");
}

static int compare_nodes(const void *left, const void *right, void *tree) {
    return strcmp(zarr_tree_path(tree, *(const size_t *)left),
                  zarr_tree_path(tree, *(const size_t *)right));
}

/* zarr-python loses members unless those of one group lie side by side. */
static void print_consolidated(const struct zarr_tree *tree, struct bytes *text) {
    size_t count = tree->group_count + tree->array_count;
    size_t *nodes = calloc(count, sizeof *nodes);
    if (!nodes) {
        text->has_failed = true;
        return;
    }
    for (size_t index = 0; index < count; index++)
        nodes[index] = index;
    qsort_r(nodes, count, sizeof *nodes, compare_nodes, (void *)tree);
    bytes_add_text(text, "{\"kind\":\"inline\",\"must_understand\":false,\"metadata\":{");
    for (size_t index = 1; index < count; index++) {
        bytes_add_text(text, index > 1 ? ",\n" : "\n");
        bytes_add_json_string(text, zarr_tree_path(tree, nodes[index]));
        bytes_add_text(text, ":");
        zarr_tree_document(tree, nodes[index], text);
    }
    bytes_add_text(text, "\n}}");
    free(nodes);
}

void zarr_tree_document(const struct zarr_tree *tree, size_t node, struct bytes *text) {
    if (node >= tree->group_count) {
        print_array(tree, &tree->arrays[node - tree->group_count], text);
        return;
    }
    const char *attributes = tree->groups[node].attributes;
    bytes_print(text, "{\"zarr_format\":3,\"node_type\":\"group\",\"attributes\":%s",
                attributes ? attributes : "{}");
    if (!node) {
        bytes_add_text(text, ",\n\"consolidated_metadata\":");
        print_consolidated(tree, text);
    }
    bytes_add_text(text, "}");
}
