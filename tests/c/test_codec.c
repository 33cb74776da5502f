#include "support.h"
#include "transform/arrangement.h"
#include "transform/cast.h"
#include "transform/cast_kernels.h"
#include "transform/checksum.h"
#include "transform/isal.h"

#include <stdlib.h>
#include <string.h>

static void a_checksum_adds_up_in_any_order(void **state) {
    (void)state;
    need_isal();
    assert_int_equal(crc32_of("123456789", 9), 0xcbf43926); /* the standard's check value */
    enum { NBYTES = 70000, PARTS = 9 };
    unsigned char *data = random_bytes(NBYTES);
    for (int round = 0; round < 50; round++) {
        size_t cuts[PARTS + 1] = {[PARTS] = NBYTES}, first = random_below(PARTS);
        for (size_t part = 1; part < PARTS; part++)
            cuts[part] = cuts[part - 1] + random_below(NBYTES / PARTS);
        struct checksum sum = {0};
        for (size_t turn = 0; turn < PARTS; turn++) {
            size_t part = (first + 4 * turn) % PARTS;
            checksum_add(&sum, crc32_of(data + cuts[part], cuts[part + 1] - cuts[part]),
                         NBYTES - cuts[part + 1]);
        }
        assert_int_equal(sum.value, crc32_of(data, NBYTES));
    }
    free(data);
}

static unsigned char byte_at(const struct arrangement *arrangement, const unsigned char *first,
                             uint64_t at) {
    size_t item_bytes = duct_dtype_size(arrangement->dtype), within = at % item_bytes;
    uint64_t element = at / item_bytes;
    for (uint32_t axis = arrangement->rank; axis-- > 0; element /= arrangement->shape[axis])
        first += (int64_t)(element % arrangement->shape[axis]) * arrangement->strides[axis];
    return first[arrangement->fixes ? item_bytes - 1 - within : within];
}

static void any_range_of_any_arrangement_is_read(void **state) {
    (void)state;
    static const duct_dtype dtypes[] = {DUCT_UINT8, DUCT_INT16, DUCT_FLOAT32, DUCT_INT64};
    for (int round = 0; round < 1500; round++) {
        uint64_t shape[3], nbytes = 0;
        int64_t strides[3];
        struct arrangement arrangement = {dtypes[random_below(4)], (unsigned)random_below(2),
                                          (uint32_t)random_below(4), shape, strides};
        int64_t item_bytes = (int64_t)duct_dtype_size(arrangement.dtype), dense = item_bytes;
        for (uint32_t axis = arrangement.rank; axis-- > 0; dense *= (int64_t)shape[axis]) {
            shape[axis] = 1 + random_below(axis ? 70 : 3);
            strides[axis] = random_below(2) ? dense : ((int64_t)random_below(40) - 10) * item_bytes;
        }
        struct reach reach = {0};
        assert_true(arrangement_bytes(&arrangement, &nbytes) &&
                    arrangement_reach(&arrangement, &reach));
        size_t offset = random_below(2) * random_below(nbytes),
               length = 1 + random_below(nbytes - offset);
        unsigned char *stored = random_bytes(reach.nbytes), *found = random_bytes(length);
        arrangement_read(&arrangement, stored + reach.before, offset, found, length);
        for (size_t at = 0; at < length; at++)
            if (found[at] != byte_at(&arrangement, stored + reach.before, offset + at))
                fail_msg("round %d, byte %zu", round, at);
        free(stored);
        free(found);
    }
}

static const duct_dtype floats[] = {DUCT_FLOAT16, DUCT_BFLOAT16, DUCT_FLOAT32, DUCT_FLOAT64};

/* Every value of the top 16 bits, and each again with random low bits that are often at or next to
 * a rounding tie. */
UNWATCHED static unsigned char *awkward_floats(size_t width, size_t count) {
    unsigned char *floats_bytes = malloc(width * count);
    for (uint64_t index = 0; index < count; index++) {
        uint64_t low = random_below(UINT64_MAX) << random_below(48) >> (64 - 8 * width);
        uint64_t bits = index << (8 * width - 16);
        if (index >> 16 && width > 2)
            bits += (low + random_below(3) - 1) % ((uint64_t)1 << (8 * width - 16));
        memcpy(floats_bytes + index * width, &bits, width);
    }
    return floats_bytes;
}

/* The Python tests compare this processor's kernel with PyTorch. */
static void vectorised_and_portable_casts_agree(void **state) {
    (void)state;
    enum { COUNT = 5 * 65536 + 3 };
    if (!avx2_cast_kernels())
        skip();
    for (size_t pair = 0; pair < 16; pair++) {
        struct cast cast = {floats[pair / 4], floats[pair % 4], NULL};
        if (cast.from == cast.to)
            continue;
        size_t nbytes = COUNT * duct_dtype_size(cast.from);
        unsigned char *from = awkward_floats(duct_dtype_size(cast.from), COUNT);
        unsigned char *plain = calloc(COUNT, 8), *in_place = calloc(COUNT + 1, 8);
        cast_elements_by(&portable_cast_kernels, cast, plain, from, COUNT);
        cast_elements_by(avx2_cast_kernels(), cast, in_place + 1,
                         memcpy(in_place + 1, from, nbytes), COUNT);
        if (memcmp(plain, in_place + 1, cast_bytes(cast, nbytes)) != 0)
            fail_msg("%s to %s", duct_dtype_name(cast.from), duct_dtype_name(cast.to));
        free(from);
        free(plain);
        free(in_place);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_checksum_adds_up_in_any_order),
        cmocka_unit_test(vectorised_and_portable_casts_agree),
        cmocka_unit_test(any_range_of_any_arrangement_is_read),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
