#include "decode/stored_chunks.h"

#include "base/arithmetic.h"
#include "catalog/grid_lists.h"

#include <stdlib.h>

/* A gap is fetched and sent on with its neighbours. */
#define LONGEST_GAP (16 * KIB)

static void keep_used_part(struct stored_chunk *chunk, const struct coding *coding) {
    struct used_part used = chunk_used_part(chunk->uses, chunk->use_count, coding->strides);
    chunk->skipped = used.start;
    chunk->span = (struct stored_span){chunk->span.offset + used.start, used.length, 0};
}

static int compare_places(const void *left, const void *right) {
    return compare_numbers(((const struct stored_chunk *)left)->span.offset,
                           ((const struct stored_chunk *)right)->span.offset);
}

static void pack(struct stored_chunks *chunks) {
    qsort(chunks->each, chunks->count, sizeof *chunks->each, compare_places);
    chunks->run_count = chunks->nbytes = 0;
    struct stored_span *run = NULL;
    for (size_t index = 0; index < chunks->count; index++) {
        struct stored_span *span = &chunks->each[index].span;
        if (!run || span->offset > run->offset + run->length + LONGEST_GAP) {
            run = &chunks->runs[chunks->run_count++];
            *run = (struct stored_span){span->offset, 0, chunks->nbytes};
        }
        span->at = run->at + (span->offset - run->offset);
        run->length = larger(run->length, span->offset + span->length - run->offset);
        chunks->nbytes = round_up(run->at + run->length, STORED_RUN_GRAIN);
    }
}

duct_status stored_chunks_locate(struct stored_chunks *chunks, struct chunk_file *file,
                                 const struct chunk_use *uses, size_t use_count,
                                 duct_error *error) {
    const struct coding *coding = file->coding;
    size_t count = chunks->count = 0;
    duct_status status = chunk_file_enter(file, uses->number, error);
    for (const struct chunk_use *use = uses; !status && use < uses + use_count; count++) {
        struct shard_entry place = {0, coding->stored.nbytes};
        if (file->has_ranges)
            status = chunk_file_locate(file, use->number, &place, error);
        if (status || place.offset == SHARD_ABSENT)
            return status;
        struct stored_chunk *chunk = &chunks->each[count];
        *chunk = (struct stored_chunk){.uses = use, .span = {place.offset, place.length, 0}};
        for (; use < uses + use_count && use->number == chunk->uses->number; use++)
            chunk->use_count++;
        if (!coding->stage_count)
            keep_used_part(chunk, coding);
        else if (place.length <= CHECKSUM_BYTES)
            return DUCT_OK;
    }
    chunks->count = count;
    chunks->is_unsized = !file->has_ranges;
    pack(chunks);
    return status;
}

bool stored_chunks_confirm(struct stored_chunks *chunks, const struct chunk_file *file) {
    const struct coding *coding = file->coding;
    uint64_t size = file->version.size;
    if (file->is_absent || !chunks->is_unsized)
        return !file->is_absent;
    chunks->is_unsized = false;
    if (coding->stage_count) {
        chunks->each->span.length = size;
        pack(chunks);
    }
    return size > CHECKSUM_BYTES && !coding_check_size(coding, size, NULL);
}
