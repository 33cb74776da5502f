/* A load, save, read or write in progress. Its capsule holds the memory's owners, and does not let
 * them go while a transfer might still touch it, whatever exception interrupts the Python above. */
#include "native.h"

#include <string.h>

static const char capsule_name[] = "tensorduct.job";

struct job {
    duct_loader *loader; /* until the first call that needs the future */
    duct_future *future;
    PyObject *owners;
};

static duct_future *future_of_job(struct job *job) {
    if (job->loader)
        job->future = duct_loader_finish(job->loader);
    job->loader = NULL;
    return job->future;
}

duct_future *future_of(PyObject *capsule) {
    struct job *job = PyCapsule_GetPointer(capsule, capsule_name);
    return job ? future_of_job(job) : NULL;
}

static void stop_job(struct job *job) {
    duct_future *future = future_of_job(job);
    duct_future_cancel(future);
    if (!duct_future_poll(future, 0)) {
        PyThreadState *thread = PyEval_SaveThread();
        duct_future_abandon(future);
        PyEval_RestoreThread(thread);
    }
    Py_CLEAR(job->owners);
}

static void free_job(struct job *job) {
    stop_job(job);
    duct_future_release(job->future);
    PyMem_Free(job);
}

static void destroy_capsule(PyObject *capsule) {
    free_job(PyCapsule_GetPointer(capsule, capsule_name));
}

PyObject *job_of_future(duct_future *future, PyObject *owners) {
    struct job *job = PyMem_Calloc(1, sizeof *job);
    if (!job) {
        stop_job(&(struct job){.future = future});
        duct_future_release(future);
        return PyErr_NoMemory();
    }
    *job = (struct job){.future = future, .owners = Py_NewRef(owners)};
    PyObject *capsule = PyCapsule_New(job, capsule_name, destroy_capsule);
    if (!capsule)
        free_job(job);
    return capsule;
}

static PyObject *verify_share(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *checkpoint, *given;
    const char *route, *cache;
    unsigned rank, ranks;
    duct_load_options options = DUCT_LOAD_OPTIONS_INIT;
    if (!PyArg_ParseTuple(arguments, "OO!IIzz", &checkpoint, &PyTuple_Type, &given, &rank, &ranks,
                          &route, &cache) ||
        !checkpoint_of(checkpoint) ||
        !parse_route_and_cache(route, cache, &options.route, &options.cache))
        return NULL;
    size_t count = (size_t)PyTuple_Size(given);
    const char **names = PyMem_Calloc(count, sizeof *names);
    if (!names)
        return PyErr_NoMemory();
    for (size_t index = 0; index < count && !PyErr_Occurred(); index++)
        names[index] = PyUnicode_AsUTF8AndSize(PyTuple_GetItem(given, (Py_ssize_t)index), NULL);
    duct_future *future = NULL;
    duct_error error;
    if (!PyErr_Occurred() && duct_verify_share_async(checkpoint_of(checkpoint), names, count, rank,
                                                     ranks, &options, &future, &error))
        raise_error(&error);
    PyMem_Free(names);
    return future ? job_of_future(future, checkpoint) : NULL;
}

static PyObject *job_begin(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *checkpoint;
    const char *route, *cache, *gds;
    int is_as_opened;
    duct_load_options options = DUCT_LOAD_OPTIONS_INIT;
    if (!PyArg_ParseTuple(arguments, "Ozzzp", &checkpoint, &route, &cache, &gds, &is_as_opened) ||
        !checkpoint_of(checkpoint) ||
        !parse_route_and_cache(route, cache, &options.route, &options.cache) ||
        !parse_gds(gds, &options.gds))
        return NULL;
    options.as_opened = is_as_opened ? DUCT_ON : DUCT_OFF;
    struct job *job = PyMem_Calloc(1, sizeof *job);
    if (!job)
        return PyErr_NoMemory();
    duct_error error;
    if (duct_loader_create(checkpoint_of(checkpoint), &options, &job->loader, &error)) {
        PyMem_Free(job);
        return raise_error(&error);
    }
    job->owners = Py_BuildValue("[O]", checkpoint);
    PyObject *capsule = job->owners ? PyCapsule_New(job, capsule_name, destroy_capsule) : NULL;
    if (!capsule)
        free_job(job);
    return capsule;
}

/* Only the owner is kept: many rows that lived as long as the job would cause garbage collections.
 */
bool parse_request(PyObject *row, PyObject *owners, duct_request *request) {
    unsigned long data, stream;
    int on_gpu, decodes = false;
    const char *slices, *dtype;
    Py_ssize_t slice_bytes, stride_bytes;
    PyObject *owner, *lists = Py_None, *arrays;
    *request = (duct_request)DUCT_REQUEST_INIT;
    if (!PyArg_ParseTuple(row, "skkpky#sz#O|Op", &request->name, &data, &request->nbytes, &on_gpu,
                          &stream, &slices, &slice_bytes, &dtype, &request->strides, &stride_bytes,
                          &owner, &lists, &decodes))
        return false;
    Py_ssize_t list_bytes = 0;
    if (lists != Py_None && !PyArg_ParseTuple(lists, "y#O", &request->lists, &list_bytes, &arrays))
        return false;
    request->list_count = (size_t)list_bytes / sizeof(duct_index_list);
    request->decode = decodes ? DUCT_ON : DUCT_OFF;
    request->data = (void *)data;
    request->memory = on_gpu ? DUCT_MEMORY_CUDA : stream ? DUCT_MEMORY_PINNED : DUCT_MEMORY_HOST;
    request->stream = (void *)stream;
    request->slices = (const void *)slices;
    request->slice_count = (size_t)slice_bytes / sizeof(duct_slice);
    return parse_dtype(dtype, &request->dtype) && PyList_Append(owners, owner) == 0;
}

static PyObject *job_add(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *capsule, *rows;
    struct job *job;
    if (!PyArg_ParseTuple(arguments, "OO!", &capsule, &PyTuple_Type, &rows) ||
        !(job = PyCapsule_GetPointer(capsule, capsule_name)))
        return NULL;
    if (!job->loader)
        return PyErr_Format(PyExc_RuntimeError, "the job takes no more requests");
    Py_ssize_t count = PyTuple_Size(rows);
    duct_request *requests = PyMem_Calloc((size_t)count, sizeof *requests);
    if (!requests)
        return PyErr_NoMemory();
    bool parsed = true;
    for (Py_ssize_t index = 0; parsed && index < count; index++)
        parsed = parse_request(PyTuple_GetItem(rows, index), job->owners, &requests[index]);
    duct_error error;
    bool failed =
        parsed && WITHOUT_GIL(duct_loader_add(job->loader, requests, (size_t)count, &error));
    PyMem_Free(requests);
    if (failed)
        return raise_error(&error);
    return parsed ? Py_BuildValue("") : NULL;
}

static PyObject *job_poll(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *capsule;
    double seconds;
    duct_future *future;
    if (!PyArg_ParseTuple(arguments, "Od", &capsule, &seconds) || !(future = future_of(capsule)))
        return NULL;
    PyThreadState *thread = PyEval_SaveThread();
    bool resolved = duct_future_poll(future, seconds);
    PyEval_RestoreThread(thread);
    uint64_t done, total;
    duct_future_progress(future, &done, &total);
    return Py_BuildValue("Nkk", PyBool_FromLong(resolved), done, total);
}

static PyObject *job_stop(PyObject *Py_UNUSED(module), PyObject *capsule) {
    struct job *job = PyCapsule_GetPointer(capsule, capsule_name);
    if (!job)
        return NULL;
    stop_job(job);
    Py_RETURN_NONE;
}

static PyObject *job_check(PyObject *Py_UNUSED(module), PyObject *capsule) {
    duct_future *future = future_of(capsule);
    duct_error error;
    if (!future)
        return NULL;
    return duct_future_poll(future, 0) && duct_future_wait(future, &error) ? raise_error(&error)
                                                                           : Py_BuildValue("");
}

/* A text may name a file, whose name need not be UTF-8. */
static PyObject *text_of(const char *text) {
    return PyUnicode_DecodeUTF8(text, (Py_ssize_t)strlen(text), "backslashreplace");
}

static PyObject *decodings_of(const duct_report *report) {
    PyObject *decodings = PyList_New(0);
    for (size_t index = 0; decodings && index < report->decoding_count; index++) {
        const duct_decoding *decoding = report->decodings[index];
        PyObject *row = Py_BuildValue("sksN", decoding->side, decoding->bytes, decoding->code,
                                      text_of(decoding->text));
        if (!row || PyList_Append(decodings, row) != 0)
            Py_CLEAR(decodings);
        Py_XDECREF(row);
    }
    return decodings;
}

PyObject *fields_of_report(const duct_report *report) {
    if (!report)
        Py_RETURN_NONE;
    PyObject *reasons = PyList_New(0);
    for (size_t index = 0; reasons && index < report->reason_count; index++) {
        const duct_reason *reason = report->reasons[index];
        PyObject *row = Py_BuildValue("sksssN", duct_route_name(reason->route), reason->bytes,
                                      duct_dma_name(reason->dma), reason->via, reason->code,
                                      text_of(reason->text));
        if (!row || PyList_Append(reasons, row) != 0)
            Py_CLEAR(reasons);
        Py_XDECREF(row);
    }
    return Py_BuildValue("kdkNkkNkk", report->bytes, report->seconds, report->pinned_bytes, reasons,
                         report->snapshot_bytes, report->unchecked_bytes,
                         reasons ? decodings_of(report) : NULL, report->deferred_bytes,
                         report->deferred_direct_bytes);
}

static PyObject *job_report(PyObject *Py_UNUSED(module), PyObject *capsule) {
    duct_future *future = future_of(capsule);
    return future ? fields_of_report(duct_future_report(future)) : NULL;
}

static PyObject *job_warning(PyObject *Py_UNUSED(module), PyObject *capsule) {
    duct_future *future = future_of(capsule);
    return future ? Py_BuildValue("y", duct_future_warning(future)) : NULL;
}

PyMethodDef job_functions[] = {
    {"verify_share", verify_share, METH_VARARGS, NULL},
    {"job_begin", job_begin, METH_VARARGS, NULL},
    {"job_add", job_add, METH_VARARGS, NULL},
    {"job_poll", job_poll, METH_VARARGS, NULL},
    {"job_stop", job_stop, METH_O, NULL},
    {"job_check", job_check, METH_O, NULL},
    {"job_report", job_report, METH_O, NULL},
    {"job_warning", job_warning, METH_O, NULL},
    {NULL, NULL, 0, NULL},
};
