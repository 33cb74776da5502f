#include "gds/cufile_outlook.h"

#include "base/arithmetic.h"
#include "base/system_file.h"
#include "gds/cufile_config.h"

#include <string.h>
#include <unistd.h>

bool nvidia_fs_is_loaded(void) {
    return system_has("/proc/driver/nvidia-fs/devcount");
}

/* Version 1.17 spins for ever without /proc/modules. With the module but not its nodes, libcufile
 * closes descriptor 0. */
bool cufile_is_safe_to_open(struct refusal *refusal) {
    if (access("/proc/modules", R_OK) != 0)
        return REFUSE(refusal, OBSTACLE_NO_MODULE_LIST, NULL);
    if (nvidia_fs_is_loaded() && access("/dev/nvidia-fs0", R_OK | W_OK) != 0)
        return REFUSE(refusal, OBSTACLE_NO_DEVICE_NODES, NULL);
    return true;
}

bool cufile_foresee(struct refusal *refusal) {
    struct cufile_config config;
    cufile_config_read(&config);
    if (config.forces_compatibility)
        return REFUSE(refusal, OBSTACLE_COMPATIBILITY_FORCED, NULL);
    if (!config.uses_p2pdma && !nvidia_fs_is_loaded())
        return REFUSE(refusal, OBSTACLE_NO_KERNEL_SUPPORT, NULL);
    return cufile_is_safe_to_open(refusal);
}

#define BIT(number) (1U << (number))

/* The storage flags, any of which lets cuFile reach a volume that has no block device. */
static unsigned flags_for_file_system(const struct volume *volume) {
    static const struct {
        const char *name;
        unsigned bit;
    } known[] = {
        {"lustre", CUFILE_HAS_LUSTRE},   {"wekafs", CUFILE_HAS_WEKA},
        {"gpfs", CUFILE_HAS_GPFS},       {"beegfs", CUFILE_HAS_BEEGFS},
        {"scatefs", CUFILE_HAS_SCATEFS}, {"virtiofs", CUFILE_HAS_VIRTIOFS},
    };
    for (size_t index = 0; index < COUNT_OF(known); index++)
        if (!strcmp(volume->file_system, known[index].name))
            return BIT(known[index].bit);
    bool is_nfs = list_has("nfs,nfs4", volume->file_system);
    return is_nfs && strstr(volume->options, "proto=rdma") ? BIT(CUFILE_HAS_NFS) : 0;
}

static unsigned flags_for_drive(const struct volume *volume) {
    if (volume->is_mapped)
        return 0;
    if (volume->transport == TRANSPORT_NVME) /* P2PDMA does not pass through RAID */
        return BIT(CUFILE_HAS_NVME) | (volume->is_raid ? 0 : BIT(CUFILE_HAS_NVME_P2PDMA));
    if (volume->transport == TRANSPORT_NVME_FABRIC)
        return BIT(CUFILE_HAS_NVME_FABRIC);
    return volume->transport == TRANSPORT_SCSI ? BIT(CUFILE_HAS_SCSI) : 0;
}

static bool reaches_with(unsigned flags, const struct volume *volume, struct refusal *refusal) {
    if (!volume_is_ext4_or_xfs(volume))
        return flags & flags_for_file_system(volume) ||
               REFUSE(refusal, OBSTACLE_FILE_SYSTEM, "%s is %s", volume->mount_point,
                      *volume->file_system ? volume->file_system : "of an unknown kind");
    if (!(flags & flags_for_drive(volume)))
        return REFUSE(refusal, OBSTACLE_DRIVE, "%s is %s%s",
                      *volume->device ? volume->device : "it",
                      volume->is_mapped ? "device-mapper over "
                      : volume->is_raid ? "RAID over "
                                        : "",
                      transport_name(volume->transport));
    if (!strcmp(volume->file_system, "ext4") && !list_has(volume->options, "data=ordered"))
        return REFUSE(refusal, OBSTACLE_EXT4_DATA_MODE, "%s", volume->mount_point);
    return true;
}

bool cufile_foresee_volume(const struct volume *volume, struct refusal *refusal) {
    if (!reaches_with(~0U, volume, refusal))
        return false;
    return !volume_lacks_udev_record(volume) || REFUSE(refusal, OBSTACLE_NO_UDEV, NULL);
}

bool cufile_reaches(const struct cufile_properties *properties, const struct volume *volume,
                    struct refusal *refusal) {
    return reaches_with(properties->storage_flags, volume, refusal);
}
