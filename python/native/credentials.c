/* The one call from the engine's threads into Python. */
#include "native.h"

#include <stdatomic.h>
#include <string.h>
#include <unistd.h>

/* A thread that asks for the GIL while Python shuts down is ended, and its load with it. */
static atomic_bool is_exiting;
static atomic_int callers;

bool renew_credentials(void *renew, char *storage_options, size_t capacity) {
    bool is_renewed = false;
    callers++;
    if (!is_exiting) {
        PyGILState_STATE state = PyGILState_Ensure();
        PyObject *result = PyObject_CallNoArgs(renew);
        const char *text = result ? PyBytes_AsString(result) : NULL;
        is_renewed = text && strlen(text) < capacity;
        if (is_renewed)
            memcpy(storage_options, text, strlen(text) + 1);
        if (!text)
            PyErr_WriteUnraisable(renew);
        Py_XDECREF(result);
        PyGILState_Release(state);
    }
    callers--;
    return is_renewed;
}

/* Not for ever: a forked child may count a caller that it does not have. */
static PyObject *stop_renewing(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(arguments)) {
    enum { POLL_MICROSECONDS = 1000, MOST_POLLS = 10000 };
    is_exiting = true;
    PyThreadState *thread = PyEval_SaveThread();
    for (int polls = 0; callers && polls < MOST_POLLS; polls++)
        usleep(POLL_MICROSECONDS);
    PyEval_RestoreThread(thread);
    Py_RETURN_NONE;
}

PyMethodDef credentials_functions[] = {
    {"stop_renewing", stop_renewing, METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};
