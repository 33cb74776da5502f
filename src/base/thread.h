/* Starting threads, and noticing that a fork has left them behind. */
#pragma once

#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <tensorduct.h>

/* The thread blocks signals, which belong to the program's own threads. */
bool thread_start(pthread_t *thread, const char *name, void *(*run)(void *), void *argument);

/* For a lock that is held briefly and often: it spins a little before it sleeps. In a virtual
 * machine, waking a sleeper takes longer than a block takes to cross the link. */
void brief_mutex_init(pthread_mutex_t *mutex);

typedef duct_status thread_step(void *context, size_t index, duct_error *error);

/* Calls `run` for the indices below `count`, started in rising order, on up to `threads` threads
 * including the caller's. Starts no more after a failure, and returns that of the lowest index, so
 * that the message does not depend on timing. */
duct_status thread_for_each(size_t count, unsigned threads, thread_step *run, void *context,
                            duct_error *error);

/* Names the flag that asks the calling thread to give up its long waits; NULL for none. */
void thread_heed(const atomic_bool *stopping);
const atomic_bool *thread_heeded(void);
bool thread_should_stop(void);

/* Differs between a process and its forked child. */
unsigned process_generation(void);

/* Guards process-wide state, briefly. A forked child finds it unlocked. */
void process_lock(void);
void process_unlock(void);
