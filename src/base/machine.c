#include "base/machine.h"

#include "base/arithmetic.h"

#include <ctype.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define UNLIMITED UINT64_MAX

enum { TEXT_BYTES = 8192 };

/* The text is empty if the file cannot be read. */
static char *read_text(const char *folder, const char *name, char text[TEXT_BYTES]) {
    char path[PATH_MAX];
    int descriptor = -1;
    if (snprintf(path, sizeof path, "%s/%s", folder, name) < (int)sizeof path)
        descriptor = open(path, O_RDONLY | O_CLOEXEC);
    ssize_t length = descriptor < 0 ? 0 : read(descriptor, text, TEXT_BYTES - 1);
    text[length < 0 ? 0 : length] = '\0';
    if (descriptor >= 0)
        close(descriptor);
    return text;
}

/* "max" and "-1" are no numbers. */
static uint64_t number_or(const char *text, uint64_t fallback) {
    text += strspn(text, " \t");
    return isdigit((unsigned char)*text) ? strtoull(text, NULL, 10) : fallback;
}

static uint64_t read_number(const char *folder, const char *name, uint64_t fallback) {
    char text[TEXT_BYTES];
    return number_or(read_text(folder, name, text), fallback);
}

/* The number on the line that starts with `label`. */
static uint64_t labelled_number(const char *text, const char *label, uint64_t fallback) {
    for (const char *at = text; (at = strstr(at, label)); at++)
        if (at == text || at[-1] == '\n')
            return number_or(at + strlen(label), fallback);
    return fallback;
}

static uint64_t cpu_quota(const char *folder) {
    char text[TEXT_BYTES];
    const char *space = strchr(read_text(folder, "cpu.max", text), ' ');
    uint64_t quota =
        space ? number_or(text, UNLIMITED) : read_number(folder, "cpu.cfs_quota_us", UNLIMITED);
    if (quota == UNLIMITED)
        return UNLIMITED;
    uint64_t period = space ? number_or(space, 0) : read_number(folder, "cpu.cfs_period_us", 0);
    return period ? round_up(quota, period) / period : UNLIMITED;
}

static uint64_t memory_headroom(const char *folder) {
    uint64_t limit = smaller(read_number(folder, "memory.limit_in_bytes", UNLIMITED),
                             smaller(read_number(folder, "memory.max", UNLIMITED),
                                     read_number(folder, "memory.high", UNLIMITED)));
    if (limit == UNLIMITED)
        return UNLIMITED;
    uint64_t used =
        read_number(folder, "memory.current", read_number(folder, "memory.usage_in_bytes", 0));
    char stat[TEXT_BYTES];
    read_text(folder, "memory.stat", stat);
    /* Version 1 counts descendants only on its "total_" lines. */
    uint64_t cache =
        labelled_number(stat, "total_active_file ", labelled_number(stat, "active_file ", 0)) +
        labelled_number(stat, "total_inactive_file ", labelled_number(stat, "inactive_file ", 0));
    return limit - smaller(limit, used - smaller(used, cache));
}

static bool lists_controller(char *list, const char *controller) {
    for (char *name; (name = strsep(&list, ","));)
        if (strcmp(name, controller) == 0)
            return true;
    return false;
}

/* A container may see only its own cgroup, mounted at the top; the walk upwards reaches it. */
static uint64_t least_upwards(const char *root, const char *mount, const char *group,
                              uint64_t (*measure)(const char *folder)) {
    char folder[PATH_MAX];
    size_t top = (size_t)snprintf(folder, sizeof folder, "%s/sys/fs/cgroup/%s", root, mount);
    if (top >= sizeof folder)
        return UNLIMITED;
    snprintf(folder + top, sizeof folder - top, "%s", strcmp(group, "/") ? group : "");
    uint64_t least = measure(folder);
    for (char *slash; (slash = strrchr(folder + top, '/'));) {
        *slash = '\0';
        least = smaller(least, measure(folder));
    }
    return least;
}

static uint64_t least_over_cgroups(const char *root, const char *controller,
                                   uint64_t (*measure)(const char *folder)) {
    char text[TEXT_BYTES], *rest = read_text(root, "proc/self/cgroup", text);
    uint64_t least = UNLIMITED;
    for (char *line; (line = strsep(&rest, "\n"));) {
        strsep(&line, ":");
        char *controllers = strsep(&line, ":");
        if (!line)
            continue;
        if (!*controllers)
            least = smaller(least, least_upwards(root, "", line, measure));
        else if (lists_controller(controllers, controller))
            least = smaller(least, least_upwards(root, controller, line, measure));
    }
    return least;
}

unsigned machine_cpus(const char *root) {
    cpu_set_t allowed;
    long count = sched_getaffinity(0, sizeof allowed, &allowed) == 0
                     ? CPU_COUNT(&allowed)
                     : sysconf(_SC_NPROCESSORS_ONLN);
    return (unsigned)larger(1,
                            smaller((uint64_t)count, least_over_cgroups(root, "cpu", cpu_quota)));
}

uint64_t machine_free_memory(const char *root) {
    char text[TEXT_BYTES];
    uint64_t available =
        labelled_number(read_text(root, "proc/meminfo", text), "MemAvailable:", UNLIMITED / KIB);
    return smaller(available * KIB, least_over_cgroups(root, "memory", memory_headroom));
}

int machine_pci_node(const char *root, const char *bus_id) {
    char name[128];
    snprintf(name, sizeof name, "sys/bus/pci/devices/%s/numa_node", bus_id);
    for (char *at = name; *at; at++)
        *at = (char)tolower((unsigned char)*at);
    uint64_t node = read_number(root, name, UNLIMITED);
    return node <= INT_MAX ? (int)node : -1;
}

bool machine_node_cpus(const char *root, int node, cpu_set_t *cpus) {
    char name[64], text[TEXT_BYTES];
    snprintf(name, sizeof name, "sys/devices/system/node/node%d/cpulist", node);
    char *rest = read_text(root, name, text);
    CPU_ZERO(cpus);
    for (char *range; (range = strsep(&rest, ","));) {
        const char *dash = strchr(range, '-');
        uint64_t first = number_or(range, UNLIMITED), last = dash ? number_or(dash + 1, 0) : first;
        for (uint64_t cpu = first; cpu <= last && cpu < CPU_SETSIZE; cpu++)
            CPU_SET(cpu, cpus);
    }
    return CPU_COUNT(cpus) > 0;
}
