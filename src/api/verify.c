#include "api/checkpoint.h"
#include "api/sized.h"
#include "base/arithmetic.h"
#include "base/array.h"
#include "base/error.h"
#include "base/settings.h"
#include "catalog/chunk_table.h"
#include "engine/batch_builder.h"
#include "engine/engine.h"
#include "format/dcp/archives.h"
#include "plan/chunk_plan.h"
#include "plan/verify_plan.h"
#include "transform/crc_check.h"
#include "transform/isal.h"

#include <inttypes.h>
#include <stdlib.h>

struct verification {
    duct_checkpoint *checkpoint;
    struct catalog_extent *extents; /* those to read */
    size_t count, capacity;
    struct checksum *found; /* for each of them */
};

/* One caller's part in checking some tensors. */
struct share {
    const char *const *names;
    size_t count;
    uint32_t number, total;
};

static size_t count_checksums(const struct catalog *catalog) {
    size_t count = 0;
    for (size_t index = 0; index < catalog->extent_count; index++)
        count += catalog->extents[index].check != NULL;
    for (size_t number = 0; number < catalog->sharding_count; number++)
        for (size_t index = 0; index < catalog->shardings[number]->count; index++) {
            const struct shard_contents *contents =
                catalog->shardings[number]->shards[index].contents;
            count += contents ? count_checksums(&contents->catalog) : 0;
        }
    return count;
}

size_t duct_checkpoint_checksum_count(const duct_checkpoint *checkpoint) {
    return count_checksums(&checkpoint->catalog);
}

static duct_status compare_checksums(void *context, duct_error *error) {
    const struct verification *verification = context;
    for (size_t index = 0; index < verification->count; index++) {
        const struct catalog_extent *extent = &verification->extents[index];
        uint32_t found = verification->found[index].value;
        if (extent->check && found != extent->check->stated)
            return FAIL(error, DUCT_ERROR_FORMAT,
                        "%s: '%s' has CRC-32 %08" PRIx32 ", but the archive states %08" PRIx32
                        ": it is damaged, or was filled in place after torch.save. Then it loads "
                        "with the setting `checksums` off",
                        extent->chunk.object->path, extent->check->name, found,
                        extent->check->stated);
    }
    return DUCT_OK;
}

static void end_verification(void *context) {
    struct verification *verification = context;
    duct_checkpoint_close(verification->checkpoint);
    free(verification->extents);
    free(verification->found);
    free(verification);
}

static int compare_addresses(const void *left, const void *right) {
    return compare_numbers(*(const uintptr_t *)left, *(const uintptr_t *)right);
}

static bool add_extents(struct verification *verification, const struct catalog *catalog) {
    if (!array_reserve(&verification->extents, &verification->capacity,
                       verification->count + catalog->extent_count, sizeof *catalog->extents))
        return false;
    for (size_t index = 0; index < catalog->extent_count; index++)
        verification->extents[verification->count++] = catalog->extents[index];
    return true;
}

/* The sorted addresses of the checks and shardings of some tensors. With NULL, it has all. */
struct address_set {
    uintptr_t *all;
    size_t count;
};

static bool has_address(struct address_set set, const void *address) {
    return !set.all || (address && bsearch(&(uintptr_t){(uintptr_t)address}, set.all, set.count,
                                           sizeof *set.all, compare_addresses));
}

static duct_status find_addresses(const struct catalog *catalog, const struct share *share,
                                  struct address_set *set, duct_error *error) {
    *set = (struct address_set){calloc(share->count + 1, sizeof *set->all), share->count};
    if (!set->all)
        return fail_memory(error);
    for (size_t index = 0; index < share->count; index++) {
        const char *name = share->names[index] ? share->names[index] : "";
        const struct catalog_tensor *tensor = catalog_find(catalog, name);
        if (!tensor)
            return FAIL(error, DUCT_ERROR_NO_TENSOR, "there is no tensor '%s'", name);
        set->all[index] = tensor->sharding ? (uintptr_t)tensor->sharding : (uintptr_t)tensor->check;
    }
    qsort(set->all, set->count, sizeof *set->all, compare_addresses);
    return DUCT_OK;
}

static void keep_extents_of(struct verification *verification, struct address_set wanted) {
    size_t kept = 0;
    for (size_t index = 0; index < verification->count; index++)
        if (has_address(wanted, verification->extents[index].check))
            verification->extents[kept++] = verification->extents[index];
    verification->count = kept;
}

static int compare_archives(const void *left, const void *right) {
    const struct tensor_shard *first = ((const struct shard_read *)left)->shard,
                              *second = ((const struct shard_read *)right)->shard;
    int order = compare_numbers(first->file_number, second->file_number);
    return order ? order : compare_numbers(first->archive.offset, second->archive.offset);
}

/* The shards are dealt out before their archives are opened, so that each caller opens only its
 * own. */
static duct_status add_shards(struct verification *verification, const struct share *share,
                              struct address_set wanted, duct_error *error) {
    struct shard_read *reads = NULL;
    size_t count = 0, capacity = 0, dealt = 0;
    duct_status status = DUCT_OK;
    const struct catalog *catalog = &verification->checkpoint->catalog;
    for (size_t number = 0; !status && number < catalog->sharding_count; number++) {
        const struct sharding *each = catalog->shardings[number];
        size_t shards = has_address(wanted, each) ? each->count : 0;
        if (!array_reserve(&reads, &capacity, count + shards + 1, sizeof *reads))
            status = fail_memory(error);
        for (size_t index = 0; !status && index < shards; index++)
            if (!share || dealt++ % share->total == share->number)
                reads[count++] = (struct shard_read){.shard = &each->shards[index]};
    }
    if (!status && count) {
        qsort(reads, count, sizeof *reads, compare_archives);
        status = dcp_open_archives(reads, count, error);
    }
    for (size_t index = 0; !status && index < count; index++) {
        const struct shard_contents *contents = reads[index].shard->contents;
        status = add_extents(verification, &contents->catalog) ? DUCT_OK : fail_memory(error);
    }
    free(reads);
    return status;
}

/* End to end, they are cut into equal parts. An extent goes to the part that has its middle. */
static void keep_own_part(struct verification *verification, const struct share *share) {
    uint64_t total = 0, start = 0;
    for (size_t index = 0; index < verification->count; index++)
        total += verification->extents[index].chunk.length;
    size_t kept = 0;
    for (size_t index = 0; index < verification->count; index++) {
        struct catalog_extent extent = verification->extents[index];
        if ((start + extent.chunk.length / 2) / (total / share->total + 1) == share->number)
            verification->extents[kept++] = extent;
        start += extent.chunk.length;
    }
    verification->count = kept;
}

/* `share` is NULL for everything. */
static duct_status choose_extents(struct verification *verification, const struct share *share,
                                  duct_error *error) {
    const struct catalog *catalog = &verification->checkpoint->catalog;
    struct address_set wanted = {0};
    duct_status status = add_extents(verification, catalog) ? DUCT_OK : fail_memory(error);
    if (!status && share && !(status = find_addresses(catalog, share, &wanted, error))) {
        keep_extents_of(verification, wanted);
        keep_own_part(verification, share);
    }
    if (!status)
        status = add_shards(verification, share, wanted, error);
    free(wanted.all);
    if (share && !crc_check_is_possible())
        verification->count = 0;
    if (!status && !share && duct_checkpoint_checksum_count(verification->checkpoint))
        status = isal_check("checking CRCs", error);
    if (!status &&
        !(verification->found = calloc(verification->count + 1, sizeof(struct checksum))))
        status = fail_memory(error);
    return status;
}

static duct_status start_job(duct_checkpoint *checkpoint, const struct share *share,
                             const duct_load_options *theirs, struct job **job, duct_error *error) {
    duct_load_options ours = DUCT_LOAD_OPTIONS_INIT;
    duct_status status = sized_import(&ours, theirs, "duct_load_options", error);
    if (!status)
        status = settings_check_route(ours.route, ours.cache, error);
    if (status)
        return status;
    struct verification *verification = calloc(1, sizeof *verification);
    if (!verification)
        return fail_memory(error);
    verification->checkpoint = checkpoint;
    checkpoint->references++;
    struct job_options options = {.kind = JOB_VERIFY,
                                  .path = checkpoint->path,
                                  .route = ours.route,
                                  .cache = ours.cache,
                                  .stored_bytes = checkpoint->catalog.nbytes,
                                  .after = compare_checksums,
                                  .on_end = end_verification,
                                  .context = verification};
    status = choose_extents(verification, share, error);
    if (!status)
        status = engine_start_job(checkpoint->engine, &options, job, error);
    if (status)
        end_verification(verification);
    return status;
}

/* Decoding a chunk checks it, and any checksum that it has. */
static duct_status plan_chunks(struct batch_builder *builder, const struct catalog *catalog,
                               struct channel *host, duct_error *error) {
    struct read_plan *plan = chunk_plan_create(catalog->count);
    duct_status status = batch_begin(builder, builder->job, (struct plan *)plan, error);
    for (size_t index = 0; !status && index < catalog->count; index++) {
        const struct catalog_tensor *tensor = &catalog->tensors[index];
        if (!(status = chunk_table_fill(tensor->grid->table, error)))
            status = plan->add(plan, tensor, &(duct_request){.nbytes = tensor->info.nbytes},
                               (struct cast){0}, index, host, error);
    }
    if (!status)
        plan->seal(plan);
    return status;
}

static duct_status submit(struct job *job, bool reads_chunks, duct_error *error) {
    struct verification *verification = job->options.context;
    struct batch_builder builder = {.job = job};
    struct channel *host;
    duct_status status = batch_add_host(&builder, &host, error);
    const struct catalog *catalog = &verification->checkpoint->catalog;
    if (!status)
        status = catalog->folder && reads_chunks
                     ? plan_chunks(&builder, catalog, host, error)
                     : batch_begin(&builder, job,
                                   verify_plan_create(verification->extents, verification->count,
                                                      verification->found, host),
                                   error);
    batch_submit(&builder, status);
    return status;
}

static duct_status verify(duct_checkpoint *checkpoint, const struct share *share,
                          const duct_load_options *options, duct_future **future,
                          duct_error *error) {
    struct job *job = NULL;
    duct_error failure;
    if (!start_job(checkpoint, share, options, &job, &failure) && !submit(job, !share, &failure)) {
        *future = job->future;
        scheduler_close_job(job);
        return DUCT_OK;
    }
    error_prefix(&failure, "%s", checkpoint->path);
    if (job)
        abandon_job(job, &failure);
    return fail_with(error, &failure);
}

duct_status duct_verify_async(duct_checkpoint *checkpoint, const duct_load_options *options,
                              duct_future **future, duct_error *error) {
    duct_status status = duct_checkpoint_check_complete(checkpoint, error);
    return status ? status : verify(checkpoint, NULL, options, future, error);
}

duct_status duct_verify_share_async(duct_checkpoint *checkpoint, const char *const *names,
                                    size_t count, uint32_t rank, uint32_t ranks,
                                    const duct_load_options *options, duct_future **future,
                                    duct_error *error) {
    if (rank >= ranks || (count && !names))
        return FAIL(error, DUCT_ERROR_ARGUMENT, "%s: the names are NULL, or there is no such rank",
                    checkpoint->path);
    return verify(checkpoint, &(struct share){names, count, rank, ranks}, options, future, error);
}
