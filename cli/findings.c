#include "findings.h"

#include "output.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { PAGE_COLUMNS = 100, LABEL_COLUMNS = 12 };

json_object *member(json_object *object, const char *key) {
    return json_object_object_get(object, key);
}

const char *text_at(json_object *object, const char *key) {
    const char *text = json_object_get_string(member(object, key));
    return text ? text : "";
}

double number_at(json_object *object, const char *key) {
    return json_object_get_double(member(object, key));
}

bool flag_at(json_object *object, const char *key) {
    return json_object_get_boolean(member(object, key));
}

size_t length_of(json_object *array) {
    return array ? json_object_array_length(array) : 0;
}

duct_status findings_parse(char *json, bool as_json, json_object **findings, duct_error *error) {
    *findings = json_tokener_parse(json);
    if (as_json) {
        print_json(json);
        putchar('\n');
    }
    free(json);
    return *findings ? DUCT_OK
                     : fail_for("the findings", DUCT_ERROR_MEMORY, "out of host memory", error);
}

void print_row(int label_width, const char *label, const char *format, ...) {
    char text[8192], *rest = text;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    size_t margin = (size_t)printf("%-*s", label_width, label), column = margin;
    for (const char *word; (word = strsep(&rest, " "));) {
        if (column > margin && column + 1 + strlen(word) > PAGE_COLUMNS)
            column = (size_t)printf("\n%*s", (int)margin, "") - 1;
        else if (column > margin)
            column += (size_t)printf(" ");
        column += print_text(word, SIZE_MAX);
    }
    putchar('\n');
}

static const char *or_else(const char *text, const char *fallback) {
    return *text ? text : fallback;
}

static void print_gpu(size_t number, json_object *gpu) {
    char label[32], link[96] = "unknown";
    snprintf(label, sizeof label, "GPU %zu", number);
    if (member(gpu, "pcie_lanes"))
        snprintf(link, sizeof link, "Gen%s x%s now, Gen%s x%s at most",
                 text_at(gpu, "pcie_generation"), text_at(gpu, "pcie_lanes"),
                 text_at(gpu, "pcie_max_generation"), text_at(gpu, "pcie_max_lanes"));
    struct amount_text bar1 = human_bytes(number_at(gpu, "bar1_bytes"));
    print_row(LABEL_COLUMNS, label, "%s, %s; BAR1 %s; PCIe %s; IOMMU %s", text_at(gpu, "name"),
              human_bytes(number_at(gpu, "memory_bytes")).text,
              member(gpu, "bar1_bytes") ? bar1.text : "unknown", link,
              or_else(text_at(gpu, "iommu"), "unknown"));
}

static void print_drivers(json_object *findings) {
    json_object *driver = member(findings, "driver"), *cufile = member(findings, "cufile"),
                *fgds = member(findings, "fgds");
    if (member(driver, "cuda"))
        print_row(LABEL_COLUMNS, "driver", "%s%s, CUDA %s",
                  or_else(text_at(driver, "version"), "unknown version"),
                  flag_at(driver, "open_modules") ? " (open modules)" : "",
                  text_at(driver, "cuda"));
    if (member(cufile, "library"))
        print_row(LABEL_COLUMNS, "libcufile", "%s, %s; configuration: %s",
                  or_else(text_at(cufile, "version"), "unknown version"),
                  text_at(cufile, "library"), or_else(text_at(cufile, "config"), "none"));
    else
        print_row(LABEL_COLUMNS, "libcufile", "not found");
    print_row(LABEL_COLUMNS, "kernel DMA", "nvidia-fs %s; P2PDMA %s",
              !flag_at(cufile, "nvidia_fs")     ? "not loaded"
              : flag_at(cufile, "device_nodes") ? "loaded"
                                                : "loaded, with no device nodes",
              flag_at(cufile, "p2pdma_turned_on") ? "turned on" : "not turned on");
    print_row(LABEL_COLUMNS, "FGDS", "library %s; %s",
              flag_at(fgds, "library") ? "found" : "not found",
              flag_at(fgds, "device_nodes") ? "device found" : "no device");
}

void print_machine(json_object *findings) {
    json_object *system = member(findings, "system"), *volume = member(findings, "volume"),
                *gpus = member(findings, "gpus");
    struct amount_text locked = human_bytes(number_at(system, "locked_memory_bytes"));
    print_row(LABEL_COLUMNS, "system",
              "Linux %s, %s, %s CPUs, %s free; io_uring %s; locked memory %s; %s",
              text_at(system, "kernel"), text_at(system, "architecture"), text_at(system, "cpus"),
              human_bytes(number_at(system, "free_memory_bytes")).text,
              flag_at(system, "io_uring") ? "works" : "is not available",
              flag_at(system, "locked_memory_is_limited") ? locked.text : "unlimited",
              flag_at(system, "iommu") ? "IOMMU present" : "no IOMMU");
    print_row(LABEL_COLUMNS, "build", "tensorduct %s, %s GPU kernels",
              text_at(system, "tensorduct"), flag_at(system, "gpu_kernels") ? "with" : "without");
    for (size_t index = 0; index < length_of(gpus); index++)
        print_gpu(index, json_object_array_get_idx(gpus, index));
    if (!length_of(gpus))
        print_row(LABEL_COLUMNS, "GPU", "none");
    print_drivers(findings);
    const char *system_name = or_else(text_at(volume, "file_system"), "unknown"),
               *mount = or_else(text_at(volume, "mount_point"), "unknown");
    if (strcmp(text_at(volume, "transport"), "none") == 0)
        print_row(LABEL_COLUMNS, "volume", "%s at %s, with no block device", system_name, mount);
    else
        print_row(LABEL_COLUMNS, "volume", "%s at %s, on %s (%s%s%s%s%s); udev record %s",
                  system_name, mount, or_else(text_at(volume, "device"), "a hidden device"),
                  flag_at(volume, "device_mapper") ? "device-mapper, " : "",
                  flag_at(volume, "raid") ? or_else(text_at(volume, "raid_level"), "RAID") : "",
                  flag_at(volume, "raid") ? ", " : "",
                  flag_at(volume, "nvme_multipath") ? "multipath, " : "",
                  text_at(volume, "transport"), flag_at(volume, "udev") ? "found" : "missing");
}
