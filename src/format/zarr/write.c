/* The documents of a save, in version 3. */
#include "format/zarr/write.h"

#include "format/zarr/types.h"
#include "transform/chunk/packing.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#define LITTLE_ENDIAN_BYTES "{\"name\":\"bytes\",\"configuration\":{\"endian\":\"little\"}}"
#define CRC32C "{\"name\":\"crc32c\"}"

void zarr_print_numbers(struct bytes *text, const uint64_t *numbers, uint32_t count) {
    bytes_add_text(text, "[");
    for (uint32_t index = 0; index < count; index++)
        bytes_print(text, "%s%" PRIu64, index ? "," : "", numbers[index]);
    bytes_add_text(text, "]");
}

void zarr_print_codecs(struct bytes *text, duct_dtype dtype, uint32_t rank,
                       const uint64_t *inner_shape, bool is_compressed) {
    size_t width = duct_dtype_size(dtype);
    if (inner_shape) {
        bytes_add_text(text, "[{\"name\":\"sharding_indexed\",\"configuration\":{\"chunk_shape\":");
        zarr_print_numbers(text, inner_shape, rank);
        bytes_add_text(text, ",\"index_location\":\"end\",\"index_codecs\":[" LITTLE_ENDIAN_BYTES
                             "," CRC32C "],\"codecs\":");
    }
    bytes_add_text(text, "[" LITTLE_ENDIAN_BYTES);
    if (is_compressed)
        bytes_print(text,
                    ",{\"name\":\"blosc\",\"configuration\":{\"cname\":\"zstd\",\"clevel\":%d,"
                    "\"shuffle\":\"shuffle\",\"typesize\":%zu,\"blocksize\":%zu}}," CRC32C,
                    PACKING_LEVEL, width, PACKING_PLANE_BYTES * width);
    bytes_add_text(text, inner_shape ? "]}}]" : "]");
}

struct copying {
    struct bytes *text;
    size_t count;
};

static bool is_own_attribute(const struct json_member *member) {
    struct json_span name = {0}, dtype = {0};
    return json_text_is(member->key, ZARR_OWN_ATTRIBUTE) && *member->value.start == '{' &&
           !zarr_find_member(member->value, "name", &name, NULL) &&
           !zarr_find_member(member->value, "dtype", &dtype, NULL) && (name.start || dtype.start);
}

/* If `text` is NULL, it only counts the attributes. */
static duct_status copy_attribute(void *context, const struct json_member *member,
                                  duct_error *error) {
    (void)error;
    struct copying *copying = context;
    if (is_own_attribute(member))
        return DUCT_OK;
    copying->count++;
    if (!copying->text)
        return DUCT_OK;
    bytes_add_text(copying->text, copying->count > 1 ? "," : "");
    bytes_add_json_text(copying->text, member->key.bytes, member->key.length);
    bytes_add_text(copying->text, ":");
    bytes_add(copying->text, member->value.start,
              (size_t)(member->value.end - member->value.start));
    return DUCT_OK;
}

static duct_status copy_attributes(const char *given, struct copying *copying) {
    return given ? zarr_each_member((struct json_span){given, given + strlen(given)},
                                    copy_attribute, copying, NULL)
                 : DUCT_OK;
}

bool zarr_has_attributes(const char *attributes) {
    struct copying counting = {0};
    return copy_attributes(attributes, &counting) || counting.count;
}

/* If the root is an array, the save's metadata takes the place of its attributes. */
static void print_attributes(const struct zarr_tree *tree, const struct zarr_array *array,
                             struct bytes *text) {
    const duct_tensor *info = array->info;
    const char *given = tree->group_count || !tree->metadata ? info->attributes : tree->metadata;
    struct copying copying = {text, 0};
    bytes_add_text(text, ",\"attributes\":{");
    if (copy_attributes(given, &copying))
        text->has_failed = true;
    if (strcmp(array->path, info->name) != 0 || zarr_storage_dtype(info->dtype) != info->dtype) {
        bytes_print(text, "%s\"" ZARR_OWN_ATTRIBUTE "\":{\"dtype\":\"%s\",\"name\":",
                    copying.count ? "," : "", duct_dtype_name(info->dtype));
        bytes_add_json_string(text, info->name);
        bytes_add_text(text, "}");
    }
    bytes_add_text(text, "}");
}

void zarr_print_dimension_names(struct bytes *text, uint32_t rank,
                                const char *const *dimension_names) {
    if (!dimension_names)
        return;
    bytes_add_text(text, ",\"dimension_names\":[");
    for (uint32_t axis = 0; axis < rank; axis++) {
        bytes_add_text(text, axis ? "," : "");
        if (dimension_names[axis])
            bytes_add_json_string(text, dimension_names[axis]);
        else
            bytes_add_text(text, "null");
    }
    bytes_add_text(text, "]");
}

/* Keys with dots need no folders, each of which would have to be synced. */
void zarr_print_array_start(struct bytes *text, uint32_t rank, const uint64_t *shape,
                            const uint64_t *chunk_shape, const char *const *dimension_names) {
    bytes_add_text(text, "{\"zarr_format\":3,\"node_type\":\"array\",\"shape\":");
    zarr_print_numbers(text, shape, rank);
    bytes_add_text(text,
                   ",\"chunk_grid\":{\"name\":\"regular\",\"configuration\":{\"chunk_shape\":");
    zarr_print_numbers(text, chunk_shape, rank);
    bytes_add_text(text, "}},\"chunk_key_encoding\":{\"name\":\"default\",\"configuration\":{"
                         "\"separator\":\".\"}}");
    zarr_print_dimension_names(text, rank, dimension_names);
}

/* `name` is such as "<M8[ns]" or "timedelta64[10s]". */
static void print_time_type(struct bytes *text, const char *name) {
    const char *bracket = strchr(name, '[');
    char *unit = "generic";
    unsigned long scale = bracket ? strtoul(bracket + 1, &unit, 10) : 1;
    bool is_date = *name == 'd' || strstr(name, "M8") == name + 1;
    bytes_print(text, "{\"name\":\"numpy.%s64\",\"configuration\":{\"unit\":",
                is_date ? "datetime" : "timedelta");
    bytes_add_json_text(text, unit, strcspn(unit, "]"));
    bytes_print(text, ",\"scale_factor\":%lu}}", scale ? scale : 1);
}

const unsigned char *zarr_array_fill(const struct zarr_array *array) {
    static const unsigned char zeros[MOST_ELEMENT_BYTES];
    return array->info->fill_value ? array->info->fill_value : zeros;
}

static void print_array(const struct zarr_tree *tree, const struct zarr_array *array,
                        struct bytes *text) {
    const duct_tensor *info = array->info;
    duct_dtype dtype = zarr_storage_dtype(info->dtype);
    zarr_print_array_start(text, info->rank, info->shape, array->shard_shape,
                           info->dimension_names);
    bytes_add_text(text, ",\"data_type\":");
    if (info->stored_dtype)
        print_time_type(text, info->stored_dtype);
    else
        bytes_add_json_string(text, duct_dtype_name(dtype));
    bytes_add_text(text, ",\"fill_value\":");
    zarr_fill_print(text, dtype, info->fill_value);
    bytes_add_text(text, ",\"codecs\":");
    zarr_print_codecs(text, info->dtype, info->rank, array->is_sharded ? array->chunk_shape : NULL,
                      tree->is_compressed);
    print_attributes(tree, array, text);
    bytes_add_text(text, "}");
}

static int compare_nodes(const void *left, const void *right, void *tree) {
    return strcmp(zarr_tree_path(tree, *(const size_t *)left),
                  zarr_tree_path(tree, *(const size_t *)right));
}

/* zarr-python loses members unless those of each group are listed together. */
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
    if (tree->groups[node].document) {
        bytes_add_text(text, tree->groups[node].document);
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
