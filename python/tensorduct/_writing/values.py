"""From what a user assigns, and the index, to a source of the region's own shape."""

import datetime
import math
import struct
from typing import Any, NamedTuple

from .._errors import ArgumentError
from .._frameworks.base import Shape
from .._frameworks.view import Span, View
from .._loading import indexing


class Region(NamedTuple):
    """As duct_region, in the order that the extension reads it."""

    slices: bytes
    strides: bytes
    dtype: str
    source: Span


def as_tensor(value: Any) -> Any:
    """Numbers, lists, dates and the like become NumPy arrays."""
    if hasattr(value, "__dlpack__") or hasattr(value, "__cuda_array_interface__"):
        return value
    import numpy

    try:
        array = numpy.asarray(value)
    except (TypeError, ValueError) as error:
        raise ArgumentError(f"the value is no array: {error}") from error
    if array.dtype.hasobject and array.size:
        if isinstance(array.flat[0], datetime.date):
            return array.astype("datetime64[us]")
        if isinstance(array.flat[0], datetime.timedelta):
            return array.astype("timedelta64[us]")
    return array


def _forwards(shape: Shape, index: Any) -> tuple[tuple[Any, ...], set[int]]:
    """The index with positive steps, and the axes on which it went backwards."""
    parts, reversed_axes, axis = [], set(), 0
    for part in indexing.expanded(shape, index):
        if isinstance(part, slice) and part.step is not None and part.step < 0:
            span = range(*part.indices(shape[axis]))[::-1]
            part = slice(span.start, span[-1] + 1, span.step) if span else slice(0, 0)
            reversed_axes.add(axis)
        parts.append(part)
        axis += part is not None
    return tuple(parts), reversed_axes


def _broadcast_strides(source: View, shape: Shape) -> Shape:
    own = source.strides or tuple(
        source.item_bytes * math.prod(source.shape[axis + 1 :]) for axis in range(len(source.shape))
    )
    rank = max(len(shape), len(own))
    lengths, strides, wanted = (
        (1,) * (rank - len(each)) + tuple(each) for each in (source.shape, own, shape)
    )
    if any(length not in (1, other) for length, other in zip(lengths, wanted, strict=True)):
        raise ArgumentError(
            f"a value of shape {tuple(source.shape)} cannot be broadcast to the shape {shape}"
        )
    steps = [0 if length == 1 else stride for length, stride in zip(lengths, strides, strict=True)]
    return tuple(steps[rank - len(shape) :])


def region_of(shape: Shape, index: Any, source: View) -> Region:
    index, reversed_axes = _forwards(shape, index)
    selection = indexing.select(shape, index)
    strides = list(selection.stored_strides(_broadcast_strides(source, selection.shape)))
    nbytes, address = math.prod(selection.shape) * source.item_bytes, source.address
    for axis in reversed_axes if nbytes else ():
        address += (len(selection.spans[axis]) - 1) * strides[axis]
        strides[axis] = -strides[axis]
    span = source.span._replace(address=address, nbytes=nbytes)
    return Region(selection.packed, struct.pack(f"{len(strides)}q", *strides), source.dtype, span)
