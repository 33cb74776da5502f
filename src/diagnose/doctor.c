#include "diagnose/doctor.h"

#include "diagnose/facts.h"
#include "gds/cufile_checks.h"
#include "gds/cufile_config.h"
#include "gds/fgds_device.h"
#include "gds/p2pdma.h"
#include "memory/cuda/scratch.h"

static int score(const struct verdict *verdict) {
    return verdict->is_available + (verdict->dma != DUCT_DMA_NO) + (verdict->dma == DUCT_DMA_YES);
}

/* Each route gets the verdict of the GPU on which it does worst. */
static void try_routes(const struct diagnosis *diagnosis, json_object *gpus,
                       struct verdict worst[ROUTE_LIMIT]) {
    int count = diagnosis->survey.cuda.count;
    for (int gpu = count ? 0 : TRIAL_ON_HOST; gpu < count; gpu++) {
        json_object *routes =
            count && gpus ? put_object(json_object_array_get_idx(gpus, (size_t)gpu), "routes")
                          : NULL;
        for (duct_route route = DUCT_ROUTE_CACHED; route <= DUCT_ROUTE_FGDS; route++) {
            struct verdict verdict;
            trial_run(diagnosis, route, gpu, &verdict);
            verdict_put(routes, route, &verdict);
            if (gpu <= 0 || score(&verdict) < score(&worst[route]))
                worst[route] = verdict;
        }
    }
}

struct steps {
    json_object *list;
    bool is_listed[REFUSAL_COUNT];
};

static void add_step(struct steps *steps, const char *code, const char *problem,
                     const char *advice) {
    json_object *step = put_object(steps->list, NULL);
    put_text(step, "code", code);
    put_text(step, "problem", problem);
    put_text(step, "advice", advice);
}

static void add_refusal(struct steps *steps, const struct refusal *refusal) {
    if (refusal->code && !steps->is_listed[refusal->code])
        add_step(steps, refusal_code_name(refusal->code), refusal->text,
                 refusal_advice(refusal->code));
    steps->is_listed[refusal->code] = true;
}

/* Lists all the missing steps at once, because some of them need a reboot. */
static void advise_on_p2pdma(struct steps *steps, const struct cufile_config *config, int version,
                             const struct volume *volume) {
    struct refusal seen[4] = {0};
    p2pdma_is_turned_on(config, version, volume, &seen[0]);
    p2pdma_has_static_bar1(&seen[1]);
    p2pdma_passes_multipath(volume, &seen[2]);
    p2pdma_passes_raid(volume, &seen[3]);
    for (size_t index = 0; index < COUNT_OF(seen); index++)
        add_refusal(steps, &seen[index]);
}

/* A trial stops at the first obstacle, so this also reports the others that can be detected. */
static void advise_on_cufile(struct steps *steps, const struct diagnosis *diagnosis,
                             const struct verdict *verdict) {
    const struct volume *volume = &diagnosis->probe.volume;
    const struct library_survey *library = survey_library(&diagnosis->survey, &cufile_driver);
    struct cufile_config config;
    cufile_config_read(&config);
    struct refusal seen[5] = {library->absence};
    if (verdict->refusal.code != REFUSAL_COMPATIBILITY_MODE)
        add_refusal(steps, &verdict->refusal);
    cufile_check_machine(&seen[1]);
    cufile_is_safe_to_open(&seen[2]);
    cufile_supports_volume(library->version, volume, &seen[3]);
    if (volume_lacks_udev_record(volume))
        refusal_set(&seen[4], REFUSAL_NO_UDEV, NULL);
    for (size_t index = 0; index < COUNT_OF(seen); index++)
        add_refusal(steps, &seen[index]);
    bool may_want_p2pdma = config.uses_p2pdma || !nvidia_fs_is_loaded() ||
                           verdict->no_dma_reason.code == REFUSAL_NO_STORAGE_DRIVER;
    if (may_want_p2pdma && volume_is_nvme(volume) && seen[3].code != REFUSAL_DRIVE)
        advise_on_p2pdma(steps, &config, library->version, volume);
    add_refusal(steps, verdict->no_dma_reason.code ? &verdict->no_dma_reason : &verdict->refusal);
    if (config.is_malformed)
        add_step(steps, "bad_config", "cuFile's configuration cannot be read as JSON",
                 "Mend cufile.json, or remove it.");
}

static void advise_on_gpus(struct steps *steps, const struct gpu_survey *survey, bool has_dma) {
    bool is_translated = false, is_narrow = false, lacks_rdma = false;
    for (const struct surveyed_gpu *gpu = survey->gpus; gpu < survey->gpus + survey->count; gpu++) {
        struct pcie_link link = facts_link(gpu);
        is_translated |= facts_iommu_translates(gpu);
        is_narrow |= link.lanes && link.lanes < link.most_lanes;
        lacks_rdma |= !gpu->has_peer_dma;
    }
    if (lacks_rdma && !has_dma)
        add_step(steps, "no_gpudirect_rdma", "a GPU has no GPUDirect RDMA",
                 "Use a data-centre or workstation GPU: GeForce cards do no DMA from storage.");
    if (is_translated && !has_dma)
        add_step(steps, "iommu",
                 "the IOMMU translates a GPU's addresses, which can stop DMA between devices",
                 "Boot with iommu=pt, or with the IOMMU off.");
    if (is_narrow)
        add_step(steps, "narrow_link",
                 "a GPU uses fewer PCIe lanes than it has, which slows every route",
                 "Move it to a slot with all its lanes.");
}

static void advise(json_object *list, const struct diagnosis *diagnosis,
                   const struct verdict verdicts[ROUTE_LIMIT]) {
    struct steps steps = {.list = list};
    const struct verdict *by_cufile = &verdicts[DUCT_ROUTE_CUFILE],
                         *by_fgds = &verdicts[DUCT_ROUTE_FGDS];
    bool has_dma = by_cufile->dma == DUCT_DMA_YES || by_fgds->dma == DUCT_DMA_YES;
    add_refusal(&steps, &verdicts[DUCT_ROUTE_CACHED].refusal);
    add_refusal(&steps, &verdicts[DUCT_ROUTE_UNCACHED].refusal);
    if (!has_dma)
        advise_on_cufile(&steps, diagnosis, by_cufile);
    /* FGDS is rare, so it is mentioned only if its library or its device is present. */
    if (fgds_usable_nodes() || !survey_library(&diagnosis->survey, &fgds_driver)->absence.code)
        add_refusal(&steps, &by_fgds->refusal);
    if (by_cufile->dma == DUCT_DMA_YES && by_cufile->no_dma_reason.code)
        add_step(&steps, "force_cufile", "cuFile does DMA here, which route auto does not foresee",
                 "Set TENSORDUCT_ROUTE=cufile to use it.");
    if (by_cufile->dma != DUCT_DMA_YES && by_fgds->dma == DUCT_DMA_YES)
        add_step(&steps, "prefer_fgds", "route auto takes FGDS only when told to",
                 "Set TENSORDUCT_GDS=fgds to use it.");
    advise_on_gpus(&steps, &diagnosis->survey.cuda, has_dma);
    if (!facts_io_uring_works())
        add_step(&steps, "no_io_uring",
                 "io_uring is blocked or not built in, so threads wait for the disk, which slows "
                 "small reads",
                 "Allow io_uring in the container's seccomp profile, and build with liburing.");
    if (!gpu_has_kernels())
        add_step(&steps, "no_gpu_kernels",
                 "this build has no GPU kernels, so all data is decoded on the host",
                 "Install clang, and build tensorduct again.");
}

static const char *conclusion(const struct verdict verdicts[ROUTE_LIMIT]) {
    const struct verdict *by_cufile = &verdicts[DUCT_ROUTE_CUFILE];
    if (by_cufile->dma == DUCT_DMA_YES)
        return "GPUDirect Storage works here: cuFile moves data by DMA.";
    if (verdicts[DUCT_ROUTE_FGDS].dma == DUCT_DMA_YES)
        return "GPUDirect Storage works here: FGDS moves data by DMA.";
    if (by_cufile->dma == DUCT_DMA_UNKNOWN || verdicts[DUCT_ROUTE_FGDS].dma == DUCT_DMA_UNKNOWN)
        return "GPUDirect Storage may work here: transfers succeed, but nothing shows that they "
               "are DMA.";
    if (by_cufile->is_available)
        return "GPUDirect Storage does nothing here: cuFile only copies through host memory. "
               "tensorduct uses its own routes.";
    if (verdicts[DUCT_ROUTE_CACHED].is_available)
        return "GPUDirect Storage does not work here. tensorduct works without it.";
    return "No route could be proved here.";
}

void doctor_examine(const struct diagnosis *diagnosis, json_object *document) {
    const struct probe_file *probe = &diagnosis->probe;
    struct verdict verdicts[ROUTE_LIMIT] = {0};
    json_object *routes = put_object(document, "routes");
    try_routes(diagnosis, facts_put(document, &diagnosis->survey, &probe->volume), verdicts);
    for (duct_route route = DUCT_ROUTE_CACHED; route <= DUCT_ROUTE_FGDS; route++)
        verdict_put(routes, route, &verdicts[route]);
    json_object *tried = put_object(document, "probe");
    put_text(tried, "path", probe->descriptor < 0 ? NULL : probe->path);
    put_flag(tried, "written", probe->is_ours);
    put_text(document, "verdict", conclusion(verdicts));
    advise(put_array(document, "next_steps"), diagnosis, verdicts);
}
