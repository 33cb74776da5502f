/* What the framework adapters cannot do in Python. */
#include "native.h"

#include "dlpack.h"

#include <sys/mman.h>
#include <unistd.h>

/* The capsule is not consumed: it stays the owner, and frees the tensor when it goes. */
static PyObject *dlpack_view(PyObject *Py_UNUSED(module), PyObject *capsule) {
    const struct dlpack_tensor *tensor;
    bool writable = true;
    if (PyCapsule_IsValid(capsule, "dltensor_versioned")) {
        const struct dlpack_versioned *managed =
            PyCapsule_GetPointer(capsule, "dltensor_versioned");
        if (managed->major != 1)
            return PyErr_Format(PyExc_BufferError, "DLPack %u is not supported", managed->major);
        tensor = &managed->tensor;
        writable = !(managed->flags & (DLPACK_READ_ONLY | DLPACK_IS_COPY));
    } else if (!(tensor = PyCapsule_GetPointer(capsule, "dltensor"))) {
        return NULL;
    }
    size_t rank = (size_t)tensor->rank;
    return Py_BuildValue("k(iii)NNN", (uintptr_t)tensor->data + tensor->byte_offset,
                         tensor->type_code, tensor->bits, tensor->lanes,
                         tuple_of_numbers((const uint64_t *)tensor->shape, rank),
                         tensor->strides ? tuple_of_numbers((const uint64_t *)tensor->strides, rank)
                                         : Py_BuildValue(""),
                         PyBool_FromLong(writable));
}

static PyObject *advise_huge_pages(PyObject *Py_UNUSED(module), PyObject *arguments) {
    unsigned long address, length, page = (unsigned long)sysconf(_SC_PAGESIZE);
    if (!PyArg_ParseTuple(arguments, "kk", &address, &length))
        return NULL;
    unsigned long start = (address + page - 1) / page * page,
                  end = (address + length) / page * page;
    if (start < end)
        madvise((void *)start, end - start, MADV_HUGEPAGE);
    Py_RETURN_NONE;
}

PyMethodDef memory_functions[] = {
    {"dlpack_view", dlpack_view, METH_O, NULL},
    {"advise_huge_pages", advise_huge_pages, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};
