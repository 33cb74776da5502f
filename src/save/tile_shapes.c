#include "save/tile_shapes.h"

#include "base/arithmetic.h"

#include <string.h>

/* Reads of each source chunk, on average. A second pass costs about as much as a second decoding,
 * and needs a disk. Tiles do not grow to save less than a tenth. */
#define MOST_READS 2.0
#define FEW_READS 1.1
/* Each has a descriptor, or in a bucket a part that is being filled. */
enum { MOST_OPEN_SHARDS = 16 };

static uint64_t elements_of(const struct tile_problem *problem, const uint64_t *tile) {
    uint64_t count = 1;
    for (uint32_t axis = 0; axis < problem->rank; axis++)
        count *= smaller(tile[axis], problem->shape[axis]);
    return count;
}

/* The next length that is whole chunks within a shard, or whole shards. */
static uint64_t fit(const struct tile_problem *problem, uint32_t axis, uint64_t length) {
    length = smaller(length, problem->shape[axis]);
    uint64_t shard = problem->shard[axis];
    return round_up(length, length > shard ? shard : problem->chunk[axis]);
}

/* Each cut between two tiles may split a layer of source chunks. */
static double reads_along(const struct tile_problem *problem, uint32_t axis, uint64_t tile) {
    uint64_t length = problem->shape[axis], source = problem->source_chunk[axis];
    uint64_t group = larger(tile, problem->shard[axis]);
    if (tile % source == 0 && (group % source == 0 || group >= length))
        return 1;
    uint64_t tiles = length / group * divide_up(group, tile) + divide_up(length % group, tile);
    return 1 + (double)(tiles - 1) / (double)divide_up(length, source);
}

/* A length of up to twice as much: one that splits no source chunk, if there is one. */
static uint64_t longer(const struct tile_problem *problem, uint32_t axis, uint64_t tile) {
    uint64_t common = problem->source_chunk[axis], rest = tile;
    while (rest) {
        uint64_t next = common % rest;
        common = rest, rest = next;
    }
    uint64_t factor = problem->source_chunk[axis] / common;
    return fit(problem, axis, tile * (factor == 3 ? 3 : 2));
}

/* Lengthens the axis that splits the most source chunks, as long as there is room. */
static double lessen_reads(const struct tile_problem *problem, uint64_t *tile, uint64_t most) {
    for (;;) {
        double reads = 1, worst_reads = 1;
        uint32_t worst = 0;
        for (uint32_t axis = 0; axis < problem->rank; axis++) {
            double along = reads_along(problem, axis, tile[axis]);
            reads *= along;
            if (along > worst_reads)
                worst_reads = along, worst = axis;
        }
        if (reads <= FEW_READS)
            return reads;
        uint64_t before = tile[worst];
        tile[worst] = longer(problem, worst, before);
        if (elements_of(problem, tile) > most) {
            tile[worst] = before;
            return reads;
        }
    }
}

/* Multiplies the axes, the last first, until they cover `wanted` or the tile has `most` elements.
 */
static void grow(const struct tile_problem *problem, uint64_t *tile, const uint64_t *wanted,
                 uint64_t most) {
    for (uint32_t axis = problem->rank; axis-- > 0;) {
        uint64_t enough = divide_up(smaller(wanted[axis], problem->shape[axis]), tile[axis]);
        tile[axis] *= larger(smaller(enough, most / elements_of(problem, tile)), 1);
    }
}

/* Within a shard, it never passes the shard's end. */
static void grow_in_shard(const struct tile_problem *problem, uint64_t *tile, uint64_t most) {
    uint64_t before[LIMIT_RANK];
    memcpy(before, tile, problem->rank * sizeof *tile);
    grow(problem, tile, problem->shard, most);
    for (uint32_t axis = 0; axis < problem->rank; axis++)
        tile[axis] = smaller(tile[axis], larger(before[axis], problem->shard[axis]));
}

/* Returns how many shards are open while a group is written. */
static uint64_t find_groups(const struct tile_problem *problem, const struct tile_shapes *shapes) {
    uint64_t shards = 1;
    for (uint32_t axis = 0; axis < problem->rank; axis++) {
        shapes->group[axis] = larger(shapes->tile[axis], problem->shard[axis]);
        shards *= shapes->group[axis] / problem->shard[axis];
    }
    return elements_of(problem, shapes->group) == elements_of(problem, shapes->tile) ? 1 : shards;
}

static bool try_one_pass(const struct tile_problem *problem, const struct tile_shapes *shapes) {
    uint64_t *tile = shapes->tile;
    uint64_t most =
        larger(problem->most_elements, larger(elements_of(problem, problem->chunk),
                                              elements_of(problem, problem->source_chunk)));
    for (uint32_t axis = 0; axis < problem->rank; axis++)
        tile[axis] = fit(problem, axis, problem->source_chunk[axis]);
    if (elements_of(problem, tile) > most || lessen_reads(problem, tile, most) > MOST_READS)
        return false;
    grow_in_shard(problem, tile, smaller(problem->fair_elements, most));
    if (find_groups(problem, shapes) <= MOST_OPEN_SHARDS)
        return true;
    memcpy(tile, shapes->group, problem->rank * sizeof *tile);
    return elements_of(problem, tile) <= most;
}

/* Each pass grows its tiles towards the other's, so that the pieces that they share are large. */
static void choose_two_passes(const struct tile_problem *problem,
                              const struct tile_shapes *shapes) {
    size_t shape_bytes = problem->rank * sizeof *shapes->tile;
    uint64_t wanted[LIMIT_RANK];
    for (uint32_t axis = 0; axis < problem->rank; axis++)
        wanted[axis] = smaller(problem->source_chunk[axis], problem->shard[axis]);
    memcpy(shapes->tile, problem->chunk, shape_bytes);
    grow(problem, shapes->tile, wanted, problem->most_elements);
    grow_in_shard(problem, shapes->tile, smaller(problem->fair_elements, problem->most_elements));
    find_groups(problem, shapes);
    if (elements_of(problem, shapes->group) <= problem->most_elements) {
        memcpy(shapes->tile, shapes->group, shape_bytes);
        grow(problem, shapes->tile, problem->source_chunk, problem->most_elements);
        find_groups(problem, shapes);
    }
    memcpy(shapes->source_tile, problem->source_chunk, shape_bytes);
    if (!problem->is_sparse)
        grow(problem, shapes->source_tile, shapes->tile, problem->most_elements);
}

bool tile_shapes_choose(const struct tile_problem *problem, const struct tile_shapes *shapes) {
    if (try_one_pass(problem, shapes))
        return true;
    choose_two_passes(problem, shapes);
    return false;
}
