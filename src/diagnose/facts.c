#include "diagnose/facts.h"

#include "base/arithmetic.h"
#include "base/machine.h"
#include "base/system_file.h"
#include "gds/cufile_checks.h"
#include "gds/cufile_config.h"
#include "gds/fgds_device.h"
#include "memory/cuda/scratch.h"
#include "store/local/uring.h"

#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/utsname.h>

/* The PCIe generations run at 2.5, 5, 8, 16, 32 and 64 GT/s. */
static unsigned generation_of(uint64_t gigatransfers) {
    static const uint64_t least[] = {2, 5, 8, 16, 32, 64, 128};
    unsigned generation = 0;
    while (generation < COUNT_OF(least) && gigatransfers >= least[generation])
        generation++;
    return generation;
}

struct pcie_link facts_link(const struct surveyed_gpu *gpu) {
    enum { MOST_LANES = 32 }; /* a virtual machine may show 63 or 255 */
    struct pci_folder folder = machine_pci_folder(gpu->bus_id);
    struct pcie_link link = {
        system_number(0, "%s/current_link_width", folder.path),
        system_number(0, "%s/max_link_width", folder.path),
        generation_of(system_number(0, "%s/current_link_speed", folder.path)),
        generation_of(system_number(0, "%s/max_link_speed", folder.path)),
    };
    return larger(link.lanes, link.most_lanes) <= MOST_LANES ? link : (struct pcie_link){0};
}

static const char *iommu_of(const struct surveyed_gpu *gpu) {
    char type[SYSTEM_TEXT_BYTES];
    struct pci_folder folder = machine_pci_folder(gpu->bus_id);
    if (*system_line(type, "%s/iommu_group/type", folder.path))
        return strcmp(type, "identity") ? "translating" : "pass-through";
    return system_has("%s/vendor", folder.path) && !system_has("%s/iommu_group", folder.path)
               ? "off"
               : "";
}

bool facts_iommu_translates(const struct surveyed_gpu *gpu) {
    return !strcmp(iommu_of(gpu), "translating");
}

bool facts_io_uring_works(void) {
    struct uring *uring = uring_create(1, 1);
    bool works = uring != NULL;
    uring_destroy(uring);
    return works;
}

/* Each line of `resource` is a window: first address, last address, flags. NVIDIA's BAR1 is the
 * second in use. */
static uint64_t bar1_bytes(const struct surveyed_gpu *gpu) {
    char text[SYSTEM_TEXT_BYTES];
    char *rest = system_text(text, "%s/resource", machine_pci_folder(gpu->bus_id).path);
    int used = 0;
    for (char *line; (line = strsep(&rest, "\n"));) {
        uint64_t first = strtoull(line, &line, 16), last = strtoull(line, NULL, 16);
        if (last > first && ++used == 2)
            return last - first + 1;
    }
    return 0;
}

static void put_gpu(json_object *facts, const struct surveyed_gpu *gpu) {
    struct pcie_link link = facts_link(gpu);
    put_text(facts, "name", gpu->name);
    put_text(facts, "bus_id", gpu->bus_id);
    put_format(facts, "capability", "%d.%d", gpu->major, gpu->minor);
    put_number(facts, "memory_bytes", gpu->memory_bytes);
    put_flag(facts, "shares_host_memory", gpu->shares_host_memory);
    put_flag(facts, "gpudirect_rdma", gpu->has_peer_dma);
    put_number(facts, "bar1_bytes", bar1_bytes(gpu));
    put_number(facts, "pcie_generation", link.generation);
    put_number(facts, "pcie_max_generation", link.most_generation);
    put_number(facts, "pcie_lanes", link.lanes);
    put_number(facts, "pcie_max_lanes", link.most_lanes);
    put_text(facts, "iommu", iommu_of(gpu));
}

static void put_system(json_object *facts) {
    struct utsname names = {0};
    struct rlimit locked = {0};
    uname(&names);
    getrlimit(RLIMIT_MEMLOCK, &locked);
    put_text(facts, "tensorduct", DUCT_VERSION);
    put_text(facts, "kernel", names.release);
    put_text(facts, "architecture", names.machine);
    put_number(facts, "cpus", machine_cpus(""));
    put_number(facts, "free_memory_bytes", machine_free_memory(""));
    put_flag(facts, "locked_memory_is_limited", locked.rlim_cur != RLIM_INFINITY);
    put_number(facts, "locked_memory_bytes",
               locked.rlim_cur == RLIM_INFINITY ? 0 : locked.rlim_cur);
    put_flag(facts, "io_uring", facts_io_uring_works());
    put_flag(facts, "gpu_kernels", gpu_has_kernels());
    put_flag(facts, "iommu", system_list(NULL, NULL, "/sys/class/iommu"));
}

/* NVIDIA writes 12.8 as 12080. */
static void put_version(json_object *facts, const char *key, int version) {
    if (version)
        put_format(facts, key, "%d.%d", version / 1000, version % 1000 / 10);
    else
        put_text(facts, key, NULL);
}

static void put_driver(json_object *facts, int cuda_version) {
    char text[SYSTEM_TEXT_BYTES];
    put_text(facts, "version", system_line(text, "/sys/module/nvidia/version"));
    put_flag(facts, "open_modules",
             strstr(system_line(text, "/proc/driver/nvidia/version"), "Open Kernel"));
    put_version(facts, "cuda", cuda_version);
}

static void put_cufile(json_object *facts, const struct library_survey *library) {
    struct cufile_config config;
    cufile_config_read(&config);
    put_text(facts, "library", library->path);
    put_version(facts, "version", library->version);
    put_text(facts, "config", config.path);
    put_flag(facts, "config_is_malformed", config.is_malformed);
    put_flag(facts, "compatibility_forced", config.forces_compatibility);
    put_flag(facts, "p2pdma_turned_on", config.uses_p2pdma);
    put_text(facts, "p2pdma_drives", config.p2pdma_drives);
    put_flag(facts, "nvidia_fs", nvidia_fs_is_loaded());
    put_flag(facts, "device_nodes", system_has("/dev/nvidia-fs0"));
}

static void put_volume(json_object *facts, const struct volume *volume) {
    put_text(facts, "mount_point", volume->mount_point);
    put_text(facts, "file_system", volume->file_system);
    put_text(facts, "options", volume->options);
    put_text(facts, "device", volume->device);
    put_text(facts, "transport", transport_name(volume->transport));
    put_flag(facts, "raid", volume->is_raid);
    put_text(facts, "raid_level", volume->raid_level);
    put_flag(facts, "nvme_multipath", volume->is_multipath);
    put_flag(facts, "device_mapper", volume->is_mapped);
    put_flag(facts, "udev", volume->has_udev_record);
}

json_object *facts_put(json_object *document, const struct survey *survey,
                       const struct volume *volume) {
    put_system(put_object(document, "system"));
    put_driver(put_object(document, "driver"), survey->cuda.cuda_version);
    put_cufile(put_object(document, "cufile"), survey_library(survey, &cufile_driver));
    json_object *fgds = put_object(document, "fgds");
    put_flag(fgds, "library", !survey_library(survey, &fgds_driver)->absence.code);
    put_flag(fgds, "device_nodes", fgds_usable_nodes());
    put_volume(put_object(document, "volume"), volume);
    json_object *gpus = put_array(document, "gpus");
    for (int gpu = 0; gpu < survey->cuda.count; gpu++)
        put_gpu(put_object(gpus, NULL), &survey->cuda.gpus[gpu]);
    return gpus;
}
