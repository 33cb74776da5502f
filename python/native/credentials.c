/* The one call from the engine's threads into Python. */
#include "native.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <time.h>

/* A thread that asks for the GIL while Python shuts down is ended, and its load with it. So each
 * call holds a read lock, for which the exit waits. */
static atomic_bool is_exiting;
static pthread_rwlock_t calling = PTHREAD_RWLOCK_INITIALIZER;

/* `renew` returns the options as bytes, or why it failed as a string. */
bool renew_credentials(void *renew, char *storage_options, size_t capacity) {
    if (pthread_rwlock_tryrdlock(&calling) != 0)
        return false;
    bool is_renewed = false;
    if (!is_exiting) {
        PyGILState_STATE state = PyGILState_Ensure();
        PyObject *result = PyObject_CallNoArgs(renew);
        bool has_failed = result && PyUnicode_Check(result);
        const char *text = has_failed ? PyUnicode_AsUTF8AndSize(result, NULL)
                           : result   ? PyBytes_AsString(result)
                                      : NULL;
        is_renewed = text && !has_failed && strlen(text) < capacity;
        if (text)
            snprintf(storage_options, capacity, "%s",
                     is_renewed || has_failed ? text : "the new options are too long");
        if (!text)
            PyErr_WriteUnraisable(renew);
        Py_XDECREF(result);
        PyGILState_Release(state);
    }
    pthread_rwlock_unlock(&calling);
    return is_renewed;
}

/* The wait is limited: a call may hang, or belong to a thread that a forked child lacks. */
static PyObject *stop_renewing(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(arguments)) {
    enum { MOST_SECONDS = 10 };
    is_exiting = true;
    struct timespec deadline = {.tv_sec = time(NULL) + MOST_SECONDS};
    PyThreadState *thread = PyEval_SaveThread();
    if (pthread_rwlock_timedwrlock(&calling, &deadline) == 0)
        pthread_rwlock_unlock(&calling);
    PyEval_RestoreThread(thread);
    Py_RETURN_NONE;
}

PyMethodDef credentials_functions[] = {
    {"stop_renewing", stop_renewing, METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};
