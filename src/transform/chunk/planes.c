#include "transform/chunk/planes.h"

#include <stdint.h>
#include <string.h>

/* A fixed number of elements lets the compiler use vectors. */
enum { VECTOR_ITEMS = 64 };

static void join_2(unsigned char *restrict to, const unsigned char *restrict first,
                   const unsigned char *restrict second) {
    for (size_t index = 0; index < VECTOR_ITEMS; index++) {
        to[2 * index] = first[index];
        to[2 * index + 1] = second[index];
    }
}

static void join_4(unsigned char *restrict to, const unsigned char *restrict first,
                   const unsigned char *restrict second, const unsigned char *restrict third,
                   const unsigned char *restrict fourth) {
    for (size_t index = 0; index < VECTOR_ITEMS; index++) {
        to[4 * index] = first[index];
        to[4 * index + 1] = second[index];
        to[4 * index + 2] = third[index];
        to[4 * index + 3] = fourth[index];
    }
}

static void join_8(unsigned char *to, const unsigned char *const *planes, size_t at) {
    uint32_t halves[2][VECTOR_ITEMS], joined[2 * VECTOR_ITEMS];
    for (size_t half = 0; half < 2; half++, planes += 4)
        join_4((unsigned char *)halves[half], planes[0] + at, planes[1] + at, planes[2] + at,
               planes[3] + at);
    for (size_t index = 0; index < VECTOR_ITEMS; index++) {
        joined[2 * index] = halves[0][index];
        joined[2 * index + 1] = halves[1][index];
    }
    memcpy(to, joined, sizeof joined);
}

void planes_join(unsigned char *to, const unsigned char *const *planes, size_t count,
                 size_t width) {
    size_t at = 0;
    for (; (width == 2 || width == 4 || width == 8) && at + VECTOR_ITEMS <= count;
         at += VECTOR_ITEMS) {
        if (width == 2)
            join_2(to + 2 * at, planes[0] + at, planes[1] + at);
        else if (width == 4)
            join_4(to + 4 * at, planes[0] + at, planes[1] + at, planes[2] + at, planes[3] + at);
        else
            join_8(to + 8 * at, planes, at);
    }
    for (; at < count; at++)
        for (size_t byte = 0; byte < width; byte++)
            to[at * width + byte] = planes[byte][at];
}
