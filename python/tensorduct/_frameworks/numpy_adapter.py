from collections.abc import Callable
from typing import Any

import numpy

from .._errors import ArgumentError, UnsupportedError
from .._selection import Shape
from . import base


def numpy_dtype(dtype: str) -> "numpy.dtype[Any]":
    name = base.storage_dtype(dtype)
    if name in numpy.sctypeDict:
        return numpy.dtype(name)
    import ml_dtypes  # only now, since that can take a second

    if name == "complex32" and not hasattr(ml_dtypes, name):
        raise UnsupportedError("only torch has the dtype complex32")
    return numpy.dtype(getattr(ml_dtypes, name, name))


class Allocator(base.Allocator):
    device = "cpu"

    def __init__(self, device: Any, stream: Any) -> None:
        if device is not None and base.gpu_number(device) is not None:
            raise ArgumentError(f"NumPy arrays live in host memory, not on {device!r}")

    def empty(self, shape: Shape, dtype: str, nbytes: int) -> tuple[Any, int]:
        array = numpy.empty(shape, numpy_dtype(dtype))
        return array, array.ctypes.data


def describe(array: "numpy.ndarray[Any, Any]", stream: Any) -> base.Destination:
    if not array.flags.writeable:
        raise ArgumentError("the destination is read-only")

    def stand_in() -> tuple[base.Destination, Callable[[], None]]:
        dense = numpy.empty(array.shape, array.dtype.newbyteorder("="))
        return describe(dense, stream), lambda: numpy.copyto(array, dense)

    return base.Destination(
        array.ctypes.data,
        array.dtype.name,
        array.itemsize,
        array.shape,
        array.strides,
        array,
        is_plain=array.dtype.isnative,
        stand_in=stand_in,
    )


def span(array: "numpy.ndarray[Any, Any]", stream: Any, is_filled: bool) -> base.Span:
    base.check_buffer(array.flags.c_contiguous, not array.flags.writeable, is_filled)
    if array.dtype.hasobject:
        raise ArgumentError("the buffer holds Python objects")
    return base.host_span(array.ctypes.data, array.nbytes, stream, array)


def source(array: "numpy.ndarray[Any, Any]", stream: Any) -> base.Source:
    if isinstance(array, numpy.ma.MaskedArray):
        raise UnsupportedError("the source is a masked array, whose mask would be lost")
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    found = base.host_span(array.ctypes.data, array.nbytes, stream, array)
    return base.Source(array.dtype.name, array.shape, array.strides, found)
