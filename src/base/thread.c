#include "base/thread.h"

#include "base/arithmetic.h"
#include "base/error.h"

#include <fenv.h>
#include <signal.h>
#include <stdatomic.h>

bool thread_start(pthread_t *thread, const char *name, void *(*run)(void *), void *argument) {
    sigset_t blocked, previous;
    sigfillset(&blocked);
    /* A crash must still reach the program's handler, such as Python's faulthandler. */
    sigdelset(&blocked, SIGSEGV);
    sigdelset(&blocked, SIGBUS);
    pthread_sigmask(SIG_SETMASK, &blocked, &previous);
    /* A thread inherits flushing to zero and the rounding mode, which would change casts. */
    fenv_t callers;
    fegetenv(&callers);
    fesetenv(FE_DFL_ENV);
    bool started = pthread_create(thread, NULL, run, argument) == 0;
    fesetenv(&callers);
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
    if (started)
        pthread_setname_np(*thread, name);
    return started;
}

void brief_mutex_init(pthread_mutex_t *mutex) {
    pthread_mutexattr_t attributes;
    pthread_mutexattr_init(&attributes);
#ifdef __GLIBC__
    pthread_mutexattr_settype(&attributes, PTHREAD_MUTEX_ADAPTIVE_NP);
#endif
    pthread_mutex_init(mutex, &attributes);
    pthread_mutexattr_destroy(&attributes);
}

struct loop {
    atomic_size_t next;
    size_t count;
    thread_step *run;
    void *context;
    pthread_mutex_t mutex;
    size_t first_failed;
    duct_error failure;
};

static void *run_loop(void *argument) {
    struct loop *loop = argument;
    duct_error error;
    for (size_t index; (index = atomic_fetch_add(&loop->next, 1)) < loop->count;) {
        if (!loop->run(loop->context, index, &error))
            continue;
        atomic_store(&loop->next, loop->count);
        pthread_mutex_lock(&loop->mutex);
        if (index < loop->first_failed) {
            loop->first_failed = index;
            loop->failure = error;
        }
        pthread_mutex_unlock(&loop->mutex);
    }
    return NULL;
}

duct_status thread_for_each(size_t count, unsigned threads, thread_step *run, void *context,
                            duct_error *error) {
    struct loop loop = {.count = count,
                        .run = run,
                        .context = context,
                        .mutex = PTHREAD_MUTEX_INITIALIZER,
                        .first_failed = count};
    pthread_t helpers[15];
    size_t wanted = smaller(smaller(count, threads), COUNT_OF(helpers) + 1), started = 0;
    while (started + 1 < wanted && thread_start(&helpers[started], "duct-helper", run_loop, &loop))
        started++;
    run_loop(&loop);
    while (started)
        pthread_join(helpers[--started], NULL);
    return loop.first_failed < count ? fail_with(error, &loop.failure) : DUCT_OK;
}

static _Thread_local const atomic_bool *heeded;

void thread_heed(const atomic_bool *stopping) {
    heeded = stopping;
}

const atomic_bool *thread_heeded(void) {
    return heeded;
}

bool thread_should_stop(void) {
    return heeded && *heeded;
}

static pthread_mutex_t process_mutex = PTHREAD_MUTEX_INITIALIZER;
static atomic_uint generation;

unsigned process_generation(void) {
    return generation;
}

void process_lock(void) {
    pthread_mutex_lock(&process_mutex);
}

void process_unlock(void) {
    pthread_mutex_unlock(&process_mutex);
}

static void enter_child(void) {
    generation++;
    process_unlock();
}

__attribute__((constructor)) static void watch_forks(void) {
    pthread_atfork(process_lock, process_unlock, enter_child);
}
