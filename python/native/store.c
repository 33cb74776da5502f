/* duct_store. A store closes when its capsule goes. */
#include "native.h"

static const char capsule_name[] = "tensorduct.store";

/* Its context is the function that renews its credentials. Jobs hold the capsule for that. */
static void close_store(PyObject *capsule) {
    duct_store_close(PyCapsule_GetPointer(capsule, capsule_name));
    Py_XDECREF((PyObject *)PyCapsule_GetContext(capsule));
}

static int parse_store(PyObject *capsule, void *store) {
    return (*(duct_store **)store = PyCapsule_GetPointer(capsule, capsule_name)) != NULL;
}

/* A signal's handler may have raised meanwhile. */
static bool has_succeeded(duct_status status, const duct_error *error) {
    return !PyErr_Occurred() && (!status || raise_error(error));
}

static PyObject *none_if_done(duct_status status, const duct_error *error) {
    return has_succeeded(status, error) ? Py_BuildValue("") : NULL;
}

static PyObject *open_store(PyObject *Py_UNUSED(module), PyObject *arguments) {
    const char *path;
    int may_create, is_durable;
    PyObject *renew;
    duct_open_options options = {sizeof options, .should_stop = has_signal_raised};
    if (!PyArg_ParseTuple(arguments, "yppzO", &path, &may_create, &is_durable,
                          &options.storage_options, &renew))
        return NULL;
    options.on_expired = renew == Py_None ? NULL : renew_credentials;
    options.user = renew;
    unsigned flags = (may_create ? DUCT_STORE_CREATE : 0U) | (is_durable ? 0U : DUCT_STORE_NO_SYNC);
    duct_store *store = NULL;
    duct_error error;
    duct_status status = WITHOUT_GIL(duct_store_open(path, flags, &options, &store, &error));
    PyObject *capsule =
        has_succeeded(status, &error) ? PyCapsule_New(store, capsule_name, close_store) : NULL;
    if (capsule)
        PyCapsule_SetContext(capsule, Py_NewRef(renew));
    else
        duct_store_close(store);
    return capsule;
}

static PyObject *checkpoint_of_store(PyObject *Py_UNUSED(module), PyObject *capsule) {
    duct_store *store;
    if (!parse_store(capsule, &store))
        return NULL;
    duct_checkpoint *checkpoint = NULL;
    duct_error error;
    duct_status status = WITHOUT_GIL(duct_store_checkpoint(store, &checkpoint, &error));
    return wrap_checkpoint(status, checkpoint, PyCapsule_GetContext(capsule), &error);
}

/* The strings of a tuple, with NULL for None, for PyMem_Free. */
static const char **texts_of(PyObject *tuple) {
    Py_ssize_t count = PyTuple_Size(tuple);
    const char **texts = count < 0 ? NULL : PyMem_Calloc((size_t)count + 1, sizeof *texts);
    if (!texts && count >= 0)
        PyErr_NoMemory();
    for (Py_ssize_t index = 0; texts && index < count; index++) {
        if (!PyArg_Parse(PyTuple_GetItem(tuple, index), "z", &texts[index])) {
            PyMem_Free(texts);
            return NULL;
        }
    }
    return texts;
}

/* The caller has made all the shapes and the names equally long. */
static PyObject *create_array(PyObject *Py_UNUSED(module), PyObject *arguments) {
    duct_store *store;
    const char *name, *dtype;
    duct_array_options options = DUCT_ARRAY_OPTIONS_INIT;
    Py_ssize_t shape_bytes, ignored;
    PyObject *names;
    int compress, overwrite;
    if (!PyArg_ParseTuple(arguments, "O&ssy#z#z#O!z#zpp", parse_store, &store, &name, &dtype,
                          &options.shape, &shape_bytes, &options.chunk_shape, &ignored,
                          &options.shard_shape, &ignored, &PyTuple_Type, &names,
                          &options.fill_value, &ignored, &options.attributes, &compress,
                          &overwrite) ||
        !parse_dtype(dtype, &options.dtype))
        return NULL;
    const char **texts = texts_of(names);
    if (!texts)
        return NULL;
    options.rank = (uint32_t)((size_t)shape_bytes / sizeof *options.shape);
    options.dimension_names = texts;
    options.overwrite = overwrite != 0;
    options.compress = compress ? DUCT_ON : DUCT_OFF;
    duct_error error;
    duct_status status = WITHOUT_GIL(duct_store_create_array(store, name, &options, &error));
    PyMem_Free(texts);
    return none_if_done(status, &error);
}

static PyObject *create_group(PyObject *Py_UNUSED(module), PyObject *arguments) {
    duct_store *store;
    const char *name;
    duct_error error;
    if (!PyArg_ParseTuple(arguments, "O&s", parse_store, &store, &name))
        return NULL;
    return none_if_done(WITHOUT_GIL(duct_store_create_group(store, name, &error)), &error);
}

static PyObject *remove_array(PyObject *Py_UNUSED(module), PyObject *arguments) {
    duct_store *store;
    const char *name;
    duct_error error;
    if (!PyArg_ParseTuple(arguments, "O&s", parse_store, &store, &name))
        return NULL;
    return none_if_done(WITHOUT_GIL(duct_store_remove_array(store, name, &error)), &error);
}

static PyObject *replace_key(PyObject *Py_UNUSED(module), PyObject *arguments) {
    duct_store *store;
    const char *name, *key, *old, *data;
    Py_ssize_t old_bytes, nbytes;
    duct_error error;
    if (!PyArg_ParseTuple(arguments, "O&ssy#y#", parse_store, &store, &name, &key, &old, &old_bytes,
                          &data, &nbytes))
        return NULL;
    duct_status status = WITHOUT_GIL(duct_store_replace_key(
        store, name, key, old, (size_t)old_bytes, data, (size_t)nbytes, &error));
    return none_if_done(status, &error);
}

static PyObject *shape_of(PyObject *Py_UNUSED(module), PyObject *arguments) {
    duct_store *store;
    const char *name;
    if (!PyArg_ParseTuple(arguments, "O&s", parse_store, &store, &name))
        return NULL;
    uint64_t shape[DUCT_MOST_AXES];
    uint32_t rank = 0;
    duct_error error;
    duct_status status = WITHOUT_GIL(duct_store_shape(store, name, shape, &rank, &error));
    return has_succeeded(status, &error) ? tuple_of_numbers(shape, rank) : NULL;
}

static PyObject *resize(PyObject *Py_UNUSED(module), PyObject *arguments) {
    duct_store *store;
    const char *name;
    const uint64_t *shape;
    Py_ssize_t nbytes;
    duct_error error;
    if (!PyArg_ParseTuple(arguments, "O&sy#", parse_store, &store, &name, &shape, &nbytes))
        return NULL;
    uint32_t rank = (uint32_t)((size_t)nbytes / sizeof *shape);
    return none_if_done(WITHOUT_GIL(duct_store_resize(store, name, shape, rank, &error)), &error);
}

static PyObject *set_attributes(PyObject *Py_UNUSED(module), PyObject *arguments) {
    duct_store *store;
    const char *name, *attributes, **texts;
    PyObject *removed;
    if (!PyArg_ParseTuple(arguments, "O&szO!", parse_store, &store, &name, &attributes,
                          &PyTuple_Type, &removed) ||
        !(texts = texts_of(removed)))
        return NULL;
    size_t count = (size_t)PyTuple_Size(removed);
    duct_error error;
    duct_status status =
        WITHOUT_GIL(duct_store_set_attributes(store, name, attributes, texts, count, &error));
    PyMem_Free(texts);
    return none_if_done(status, &error);
}

static PyObject *write_region(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *capsule, *owner;
    duct_store *store;
    duct_region region = DUCT_REGION_INIT;
    duct_write_options options = DUCT_WRITE_OPTIONS_INIT;
    const char *dtype;
    unsigned long data, stream;
    Py_ssize_t slice_bytes, stride_bytes;
    if (!PyArg_ParseTuple(arguments, "Osy#y#s(kkIkO)II", &capsule, &region.name, &region.slices,
                          &slice_bytes, &region.strides, &stride_bytes, &dtype, &data,
                          &region.nbytes, &region.memory, &stream, &owner, &options.encode,
                          &options.snapshot) ||
        !parse_store(capsule, &store) || !parse_dtype(dtype, &region.dtype))
        return NULL;
    region.data = (void *)data;
    region.stream = (void *)stream;
    region.slice_count = (size_t)slice_bytes / sizeof(duct_slice);
    PyObject *owners = PyTuple_Pack(2, capsule, options.snapshot == DUCT_OFF ? owner : Py_None);
    if (!owners)
        return NULL;
    duct_future *future = NULL;
    duct_error error;
    duct_status status =
        WITHOUT_GIL(duct_store_write_async(store, &region, &options, &future, &error));
    PyObject *job = status ? none_if_done(status, &error) : job_of_future(future, owners);
    if (PyErr_Occurred())
        Py_CLEAR(job);
    Py_DECREF(owners);
    return job;
}

PyMethodDef store_functions[] = {
    {"store_open", open_store, METH_VARARGS, NULL},
    {"store_checkpoint", checkpoint_of_store, METH_O, NULL},
    {"store_create_array", create_array, METH_VARARGS, NULL},
    {"store_create_group", create_group, METH_VARARGS, NULL},
    {"store_remove_array", remove_array, METH_VARARGS, NULL},
    {"store_replace_key", replace_key, METH_VARARGS, NULL},
    {"store_shape", shape_of, METH_VARARGS, NULL},
    {"store_resize", resize, METH_VARARGS, NULL},
    {"store_set_attributes", set_attributes, METH_VARARGS, NULL},
    {"store_write", write_region, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};
