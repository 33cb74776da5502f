/* The kernels are C that clang compiles as CUDA, and that the tests also compile for the host.
 *
 * A kernel is a series of steps with barriers between them. A step is the body of EACH_THREAD,
 * which the host runs for one thread after another. Code outside the steps must do the same in all
 * threads of a block, and write no memory. So what a thread keeps from step to step is in shared
 * memory, or in a PER_THREAD variable. Blocks never wait for each other. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#ifdef __CUDA_ARCH__

#define DEVICE __attribute__((device, always_inline)) static inline
#define DEVICE_TABLE __attribute__((device)) static const
/* Takes the threads of a block, and perhaps how many blocks must fit into the registers. */
#define KERNEL(...) extern "C" __attribute__((global, launch_bounds(__VA_ARGS__))) void
#define SHARED __attribute__((shared))
#define UNROLLED _Pragma("unroll")
#define UNROLLED_BY_4 _Pragma("unroll 4")
#define ROLLED _Pragma("nounroll")

#define BLOCK_INDEX ((uint32_t)__nvvm_read_ptx_sreg_ctaid_x())
#define BLOCK_COUNT ((uint32_t)__nvvm_read_ptx_sreg_nctaid_x())
#define EACH_THREAD(thread)                                                                        \
    for (uint32_t thread = __nvvm_read_ptx_sreg_tid_x(), is_due = 1; is_due; is_due = 0)
#define BARRIER() __syncthreads()
#define PER_THREAD(name, threads) name[1]
#define OWN(name, thread) name[0]

DEVICE uint32_t atomic_add(uint32_t *place, uint32_t value) {
    return (uint32_t)__nvvm_atom_add_gen_i((int *)place, (int)value);
}

DEVICE uint64_t atomic_add_64(uint64_t *place, uint64_t value) {
    return (uint64_t)__nvvm_atom_add_gen_ll((long long *)place, (long long)value);
}

DEVICE void atomic_max(uint32_t *place, uint32_t value) {
    __nvvm_atom_max_gen_ui(place, value);
}

DEVICE void atomic_xor(uint32_t *place, uint32_t value) {
    __nvvm_atom_xor_gen_i((int *)place, (int)value);
}

#else

/* Whoever calls a kernel sets this for each block. Thread `n` of a step is `n ^ order`, so that
 * tests can show that the order does not matter. Blocks have a power of two of threads. */
extern _Thread_local struct host_block {
    uint32_t index, count, threads, order;
} host_block;

/* GCC cannot know that a step's first thread has set what is shared. */
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif

#define DEVICE static inline
#define DEVICE_TABLE static const
#define KERNEL(...) void
#define SHARED /* on the stack, where the sanitizers see its bounds */
#define UNROLLED
#define UNROLLED_BY_4
#define ROLLED

#define BLOCK_INDEX (host_block.index)
#define BLOCK_COUNT (host_block.count)
/* NOLINTBEGIN(bugprone-macro-parentheses): these are declarators */
#define EACH_THREAD(thread)                                                                        \
    for (uint32_t turn = 0, turns = host_block.threads, order = host_block.order, thread = order;  \
         turn < turns; thread = ++turn ^ order)
/* NOLINTEND(bugprone-macro-parentheses) */
#define BARRIER() (void)0
#define PER_THREAD(name, threads) name[threads]
#define OWN(name, thread) name[thread]

DEVICE uint32_t atomic_add(uint32_t *place, uint32_t value) {
    return (*place += value) - value;
}

DEVICE uint64_t atomic_add_64(uint64_t *place, uint64_t value) {
    return (*place += value) - value;
}

DEVICE void atomic_max(uint32_t *place, uint32_t value) {
    *place = *place > value ? *place : value;
}

DEVICE void atomic_xor(uint32_t *place, uint32_t value) {
    *place ^= value;
}

#endif
