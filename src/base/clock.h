#pragma once

#include <pthread.h>
#include <stdbool.h>

/* Seconds on the monotonic clock. */
double clock_now(void);

/* Seconds of CPU time that the calling thread has used. */
double clock_thread_cpu(void);

/* For less than a second. */
void clock_sleep(double seconds);

/* A condition for clock_wait_until. */
void clock_condition_init(pthread_cond_t *condition);

/* Returns false once clock_now() has reached `deadline`. */
bool clock_wait_until(pthread_cond_t *condition, pthread_mutex_t *mutex, double deadline);
