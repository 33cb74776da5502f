#include "save/save.h"
#include "api/checkpoint.h"
#include "api/sized.h"
#include "base/error.h"
#include "format/torch/torch.h"
#include "save/conversion.h"
#include "save/layout.h"
#include "save/sources.h"
#include "transform/cast.h"

#include <stdlib.h>
#include <string.h>

const char *duct_format_of_path(const char *path) {
    const struct writer *writer = path ? destination_writer(path) : NULL;
    return writer ? writer->name : NULL;
}

static duct_status import_save_options(const char *path, const duct_save_options *theirs,
                                       duct_save_options *ours, duct_error *error) {
    *ours = (duct_save_options)DUCT_SAVE_OPTIONS_INIT;
    if (!path || !*path)
        return FAIL(error, DUCT_ERROR_ARGUMENT, "the path is empty");
    if (store_is_hub(path))
        return store_refuse_url(path, HUB_IS_READ_ONLY, error);
    return sized_import(ours, theirs, "duct_save_options", error);
}

static duct_status add_sources(struct save *save, const duct_source *sources, size_t count,
                               duct_error *error) {
    if (count && !sources)
        return FAIL(error, DUCT_ERROR_ARGUMENT, "the sources are NULL");
    duct_status status = DUCT_OK;
    /* The caller's header, not ours, decides how far apart the sources lie. */
    for (size_t index = 0; !status && index < count; index++) {
        duct_source source = DUCT_SOURCE_INIT;
        status = sized_import(&source, (const char *)sources + index * sources->size, "duct_source",
                              error);
        if (!status)
            status = save_add_source(save, &source, error);
    }
    return status ? status : save_lay_out(save, error);
}

/* With `ends`, each source is a part. */
static duct_status start(const char *path, const duct_source *sources, size_t count,
                         const duct_save_options *options, uint64_t *ends, duct_future **future,
                         duct_error *error) {
    struct save *save;
    duct_error failure;
    if (options->dtype)
        return store_refuse_url(path, "only a conversion can cast", error);
    if (save_begin(path, options, ends ? &torch_parts_writer : NULL, NULL, count, &save, &failure))
        return fail_with(error, &failure);
    duct_status status = add_sources(save, sources, count, &failure);
    for (size_t index = 0; !status && ends && index < count; index++)
        ends[index] = save->tensors[index].part_end;
    return save_submit(save, status, &failure, future) ? fail_with(error, &failure) : DUCT_OK;
}

duct_status duct_save_async(const char *path, const duct_source *sources, size_t count,
                            const duct_save_options *options, duct_future **future,
                            duct_error *error) {
    duct_save_options ours;
    duct_status status = import_save_options(path, options, &ours, error);
    return status ? status : start(path, sources, count, &ours, NULL, future, error);
}

duct_status duct_save(const char *path, const duct_source *sources, size_t count,
                      const duct_save_options *options, duct_error *error) {
    duct_save_options ours;
    duct_future *future = NULL;
    duct_status status = import_save_options(path, options, &ours, error);
    ours.snapshot = DUCT_OFF;
    ours.copied = NULL;
    if (!status)
        status = start(path, sources, count, &ours, NULL, &future, error);
    return await_and_release(status, future, error);
}

duct_status duct_save_parts_async(const char *path, const duct_source *sources, size_t count,
                                  const duct_save_options *options, uint64_t *ends,
                                  duct_future **future, duct_error *error) {
    duct_save_options ours;
    duct_status status = import_save_options(path, options, &ours, error);
    if (!status && !ends)
        return FAIL(error, DUCT_ERROR_ARGUMENT, "there is no room for the parts' ends");
    ours.replace_set = DUCT_OFF;
    return status ? status : start(path, sources, count, &ours, ends, future, error);
}

static void release_checkpoint(void *checkpoint) {
    duct_checkpoint_close(checkpoint);
}

static duct_status add_checkpoint(struct save *save, duct_checkpoint *checkpoint,
                                  duct_error *error) {
    checkpoint->references++;
    save->source_owner = checkpoint;
    save->release_source = release_checkpoint;
    if (!save->module_versions)
        save->module_versions = duct_checkpoint_module_versions(checkpoint);
    return conversion_add(save, &checkpoint->catalog, checkpoint->path, error);
}

duct_status duct_convert_async(duct_checkpoint *checkpoint, const char *path,
                               const duct_save_options *options, duct_future **future,
                               duct_error *error) {
    duct_save_options ours;
    duct_status status = import_save_options(path, options, &ours, error);
    if (!status && (status = cast_make(DUCT_FLOAT32, ours.dtype, &(struct cast){0}, error)))
        error_prefix(error, "%s", checkpoint->path);
    if (status || (status = duct_checkpoint_check_complete(checkpoint, error)))
        return status;
    ours.snapshot = DUCT_OFF;
    ours.pickle = NULL;
    ours.engine = ours.engine ? ours.engine : checkpoint->engine;
    struct save *save;
    duct_error failure;
    if (save_begin(path, &ours, NULL, &checkpoint->catalog, checkpoint->catalog.count, &save,
                   &failure) ||
        save_submit(save, add_checkpoint(save, checkpoint, &failure), &failure, future))
        return fail_with(error, &failure);
    return DUCT_OK;
}
