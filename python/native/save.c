/* Starting saves, snapshots and conversions. */
#include "native.h"

static duct_switch switch_of(int is_on) {
    return is_on ? DUCT_ON : DUCT_OFF;
}

/* The pointers lead into `row`. Sets aside what only Zarr takes. */
static bool parse_options(PyObject *row, duct_save_options *options, PyObject **members,
                          PyObject **descriptions) {
    const char *route, *cache;
    int atomic, durable, follow_link, replace_set, snapshot, compress, overwrite, may_copy;
    unsigned long spare, spare_stream;
    PyObject *spare_owner, *renew;
    unsigned spare_memory;
    *options = (duct_save_options)DUCT_SAVE_OPTIONS_INIT;
    Py_ssize_t pickle_bytes = 0;
    if (!PyArg_ParseTuple(
            row, "zzzzkppppz#pk(kkIkO)pppz(zO)(zz#)zzO!O!", &route, &cache, &options->format,
            &options->metadata, &options->max_shard_bytes, &atomic, &durable, &follow_link,
            &replace_set, &options->pickle, &pickle_bytes, &snapshot, &options->budget_bytes,
            &spare, &options->spare_bytes, &spare_memory, &spare_stream, &spare_owner, &compress,
            &overwrite, &may_copy, &options->module_versions, &options->storage_options, &renew,
            &options->guard_name, &options->guard_version, &(Py_ssize_t){0}, &options->chunks,
            &options->shards, &PyTuple_Type, members, &PyTuple_Type, descriptions))
        return false;
    options->on_expired = renew == Py_None ? NULL : renew_credentials;
    options->user = renew;
    options->atomic = switch_of(atomic);
    options->durable = switch_of(durable);
    options->follow_link = switch_of(follow_link);
    options->replace_set = switch_of(replace_set);
    options->snapshot = switch_of(snapshot);
    options->compress = switch_of(compress);
    options->overwrite = switch_of(overwrite);
    options->copy_without_rename = switch_of(may_copy);
    options->pickle_bytes = (uint64_t)pickle_bytes;
    options->spare = (void *)spare;
    options->spare_stream = (void *)spare_stream;
    return parse_route_and_cache(route, cache, &options->route, &options->cache);
}

/* Free the options' members with PyMem_Free, also after a failure. */
static bool parse_members(PyObject *rows, duct_save_options *options) {
    options->member_count = (size_t)PyTuple_Size(rows);
    duct_member *members = PyMem_Calloc(options->member_count, sizeof *members);
    if (!(options->members = members))
        return PyErr_NoMemory();
    for (size_t index = 0; index < options->member_count; index++) {
        Py_ssize_t nbytes;
        if (!PyArg_ParseTuple(PyTuple_GetItem(rows, (Py_ssize_t)index), "sy#", &members[index].key,
                              &members[index].data, &nbytes))
            return false;
        members[index].nbytes = (uint64_t)nbytes;
    }
    return true;
}

/* A Description. Free the source's list of dimension names with PyMem_Free. */
static bool parse_description(PyObject *row, duct_source *source) {
    PyObject *names;
    Py_ssize_t nbytes;
    if (!row || !PyArg_ParseTuple(row, "O!zz#z#z#", &PyTuple_Type, &names, &source->attributes,
                                  &source->fill_value, &nbytes, &source->chunk_shape, &nbytes,
                                  &source->shard_shape, &nbytes))
        return false;
    const char **texts = (const char **)PyMem_Calloc(source->rank + 1, sizeof *texts);
    if (!(source->dimension_names = texts))
        return PyErr_NoMemory();
    for (uint32_t axis = 0; axis < source->rank; axis++) {
        PyObject *name = PyTuple_GetItem(names, axis);
        if (!name || !PyArg_Parse(name, "s", &texts[axis]))
            return false;
    }
    return true;
}

enum { ROW_ITEMS = 9 };

/* The rows lie end to end in one tuple. */
static size_t row_count(PyObject *rows) {
    return (size_t)PyTuple_Size(rows) / ROW_ITEMS;
}

static bool parse_source(PyObject *rows, Py_ssize_t index, duct_source *source) {
    const char *dtype;
    unsigned long data, stream;
    Py_ssize_t shape_bytes, stride_bytes;
    PyObject *owner;
    *source = (duct_source)DUCT_SOURCE_INIT;
    PyObject *row = PyTuple_GetSlice(rows, index * ROW_ITEMS, (index + 1) * ROW_ITEMS);
    bool parsed = row && PyArg_ParseTuple(row, "ssy#z#kIkOz", &source->name, &dtype, &source->shape,
                                          &shape_bytes, &source->strides, &stride_bytes, &data,
                                          &source->memory, &stream, &owner, &source->label);
    Py_XDECREF(row);
    if (!parsed)
        return false;
    source->rank = (uint32_t)((size_t)shape_bytes / sizeof *source->shape);
    source->defer = switch_of(source->label != NULL);
    source->data = (void *)data;
    source->stream = (void *)stream;
    return parse_dtype(dtype, &source->dtype);
}

/* Lets Ctrl-C through while the call waits for a stream or the disk. */
static PyObject *submit(const char *path, PyObject *rows, PyObject *settings, bool as_parts,
                        duct_save_options options, const duct_source *sources, uint64_t *ends) {
    size_t count = row_count(rows);
    /* After a snapshot only the lent memory and the renewal are needed, which the settings own. */
    PyObject *owners = PyTuple_Pack(2, settings, options.snapshot == DUCT_ON ? Py_None : rows);
    if (!owners)
        return NULL;
    duct_future *future = NULL, *copied = NULL;
    duct_error error;
    options.should_stop = has_signal_raised;
    options.copied = &copied;
    duct_status status = WITHOUT_GIL(
        as_parts ? duct_save_parts_async(path, sources, count, &options, ends, &future, &error)
                 : duct_save_async(path, sources, count, &options, &future, &error));
    PyObject *job = !status            ? job_of_future(future, owners)
                    : PyErr_Occurred() ? NULL
                                       : raise_error(&error);
    Py_DECREF(owners);
    PyObject *copies = copied ? job_of_future(copied, rows) : Py_NewRef(Py_None);
    if (job && copies)
        return Py_BuildValue("NNN", job, tuple_of_numbers(ends, as_parts ? count : 0), copies);
    Py_XDECREF(job);
    Py_XDECREF(copies);
    return NULL;
}

static PyObject *save_begin(PyObject *Py_UNUSED(module), PyObject *arguments) {
    const char *path;
    PyObject *rows, *settings;
    int as_parts;
    if (!PyArg_ParseTuple(arguments, "yO!O!p", &path, &PyTuple_Type, &rows, &PyTuple_Type,
                          &settings, &as_parts))
        return NULL;
    duct_source *sources = PyMem_Calloc(row_count(rows), sizeof *sources);
    uint64_t *ends = PyMem_Calloc(row_count(rows), sizeof *ends);
    duct_save_options options = {0};
    PyObject *members, *descriptions;
    if (!sources || !ends)
        PyErr_NoMemory();
    bool is_parsed = sources && ends &&
                     parse_options(settings, &options, &members, &descriptions) &&
                     parse_members(members, &options);
    for (Py_ssize_t index = 0; is_parsed && index < (Py_ssize_t)row_count(rows); index++)
        is_parsed = parse_source(rows, index, &sources[index]) &&
                    (!PyTuple_Size(descriptions) ||
                     parse_description(PyTuple_GetItem(descriptions, index), &sources[index]));
    PyObject *result =
        is_parsed ? submit(path, rows, settings, as_parts, options, sources, ends) : NULL;
    for (size_t index = 0; sources && index < row_count(rows); index++)
        PyMem_Free((void *)sources[index].dimension_names);
    PyMem_Free((void *)options.members);
    PyMem_Free(sources);
    PyMem_Free(ends);
    return result;
}

static const char snapshot_name[] = "tensorduct.snapshot";

static void destroy_snapshot(PyObject *capsule) {
    duct_snapshot *snapshot = PyCapsule_GetPointer(capsule, snapshot_name);
    PyThreadState *thread = PyEval_SaveThread(); /* after a trim, this unpins the memory */
    duct_snapshot_release(snapshot);
    PyEval_RestoreThread(thread);
}

static PyObject *submit_snapshot(PyObject *rows, duct_source *sources, void **copies) {
    size_t count = row_count(rows);
    for (size_t index = 0; index < count; index++)
        if (!parse_source(rows, (Py_ssize_t)index, &sources[index]))
            return NULL;
    duct_snapshot *snapshot = NULL;
    duct_future *future = NULL;
    duct_error error;
    duct_status status =
        WITHOUT_GIL(duct_snapshot_async(NULL, sources, count, copies, &snapshot, &future, &error));
    PyObject *job = status ? raise_error(&error) : job_of_future(future, rows);
    PyObject *capsule = job ? PyCapsule_New(snapshot, snapshot_name, destroy_snapshot) : NULL;
    if (capsule)
        return Py_BuildValue("NNy#", job, capsule, copies, (Py_ssize_t)(count * sizeof *copies));
    Py_XDECREF(job);
    duct_snapshot_release(snapshot);
    return NULL;
}

static PyObject *snapshot_begin(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *rows;
    if (!PyArg_ParseTuple(arguments, "O!", &PyTuple_Type, &rows))
        return NULL;
    duct_source *sources = PyMem_Calloc(row_count(rows), sizeof *sources);
    void **copies = PyMem_Calloc(row_count(rows), sizeof *copies);
    PyObject *result =
        sources && copies ? submit_snapshot(rows, sources, copies) : PyErr_NoMemory();
    PyMem_Free(sources);
    PyMem_Free((void *)copies);
    return result;
}

static PyObject *snapshot_check(PyObject *Py_UNUSED(module), PyObject *capsule) {
    duct_snapshot *snapshot = PyCapsule_GetPointer(capsule, snapshot_name);
    duct_error error;
    if (!snapshot)
        return NULL;
    return WITHOUT_GIL(duct_snapshot_check(snapshot, &error)) ? raise_error(&error)
                                                              : Py_BuildValue("");
}

static PyObject *snapshot_prepare(PyObject *Py_UNUSED(module), PyObject *arguments) {
    int gpu;
    unsigned long nbytes, largest_bytes;
    if (!PyArg_ParseTuple(arguments, "ikk", &gpu, &nbytes, &largest_bytes))
        return NULL;
    duct_future *future = NULL;
    duct_error error;
    duct_status status =
        WITHOUT_GIL(duct_snapshot_prepare_async(NULL, gpu, nbytes, largest_bytes, &future, &error));
    return status ? raise_error(&error) : job_of_future(future, Py_None);
}

static PyObject *convert_begin(PyObject *Py_UNUSED(module), PyObject *arguments) {
    const char *path, *dtype;
    PyObject *capsule, *settings, *members, *descriptions;
    duct_checkpoint *checkpoint;
    duct_save_options options;
    if (!PyArg_ParseTuple(arguments, "OyO!z", &capsule, &path, &PyTuple_Type, &settings, &dtype) ||
        !(checkpoint = checkpoint_of(capsule)) ||
        !parse_options(settings, &options, &members, &descriptions) ||
        !parse_dtype(dtype, &options.dtype))
        return NULL;
    PyObject *owners = parse_members(members, &options) ? PyTuple_Pack(2, capsule, settings) : NULL;
    if (!owners) {
        PyMem_Free((void *)options.members);
        return NULL;
    }
    duct_future *future = NULL;
    duct_error error;
    duct_status status =
        WITHOUT_GIL(duct_convert_async(checkpoint, path, &options, &future, &error));
    PyMem_Free((void *)options.members);
    PyObject *job = status ? raise_error(&error) : job_of_future(future, owners);
    Py_DECREF(owners);
    return job;
}

static PyObject *extras(PyObject *Py_UNUSED(module), PyObject *capsule) {
    duct_checkpoint *checkpoint = checkpoint_of(capsule);
    return checkpoint ? Py_BuildValue("z", duct_checkpoint_extras(checkpoint)) : NULL;
}

static PyObject *format_of_path(PyObject *Py_UNUSED(module), PyObject *arguments) {
    const char *path;
    return PyArg_ParseTuple(arguments, "y", &path) ? Py_BuildValue("z", duct_format_of_path(path))
                                                   : NULL;
}

static PyObject *parse_size(PyObject *Py_UNUSED(module), PyObject *arguments) {
    const char *text;
    uint64_t nbytes;
    duct_error error;
    int is_of_shard;
    if (!PyArg_ParseTuple(arguments, "sp", &text, &is_of_shard))
        return NULL;
    duct_status status =
        (is_of_shard ? duct_shard_size_parse : duct_size_parse)(text, &nbytes, &error);
    return status ? raise_error(&error) : PyLong_FromUnsignedLong(nbytes);
}

static PyObject *dtype_sizes(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(arguments)) {
    PyObject *sizes = PyDict_New();
    for (duct_dtype dtype = DUCT_BOOL; sizes && duct_dtype_name(dtype); dtype++) {
        PyObject *size = PyLong_FromSize_t(duct_dtype_size(dtype));
        if (!size || PyDict_SetItemString(sizes, duct_dtype_name(dtype), size) != 0)
            Py_CLEAR(sizes);
        Py_XDECREF(size);
    }
    return sizes;
}

PyMethodDef save_functions[] = {
    {"save_begin", save_begin, METH_VARARGS, NULL},
    {"snapshot_begin", snapshot_begin, METH_VARARGS, NULL},
    {"snapshot_check", snapshot_check, METH_O, NULL},
    {"snapshot_prepare", snapshot_prepare, METH_VARARGS, NULL},
    {"convert_begin", convert_begin, METH_VARARGS, NULL},
    {"extras", extras, METH_O, NULL},
    {"format_of_path", format_of_path, METH_VARARGS, NULL},
    {"parse_size", parse_size, METH_VARARGS, NULL},
    {"dtype_sizes", dtype_sizes, METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};
