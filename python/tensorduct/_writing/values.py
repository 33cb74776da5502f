"""From what a user assigns, and the index, to a source of the region's own shape."""

import math
import struct
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from .._errors import ArgumentError, SliceError
from .._frameworks.base import Shape
from .._frameworks.view import Span, View
from .._loading import indexing
from . import labels, times
from .description import Description, are_same, is_inexact

_LAST_EXACT_FLOAT = 1 << 53


class Region(NamedTuple):
    """As duct_region, in the order that the extension reads it."""

    slices: bytes
    strides: bytes
    dtype: str
    source: Span


def has_masked(value: Any) -> bool:
    masks = sys.modules.get("numpy.ma")
    return masks is not None and isinstance(value, masks.MaskedArray) and masks.is_masked(value)


def _with_masks(value: Any) -> Any:
    """NumPy drops the masks of a list's items, and of dask's chunks."""
    import numpy

    if not isinstance(value, list | tuple):
        return numpy.asanyarray(value.compute() if hasattr(value, "__dask_graph__") else value)
    if set(map(type, value)) <= {int, float, bool}:
        return numpy.asarray(value)
    parts = [_with_masks(each) for each in value]
    if not any(map(has_masked, parts)):
        return numpy.asarray(parts if any(each.ndim for each in parts) else value)
    other = next((each for each in parts if each is not numpy.ma.masked), parts[0])
    blank = numpy.ma.MaskedArray(numpy.zeros((), other.dtype), mask=True)
    return numpy.ma.stack([blank if each is numpy.ma.masked else each for each in parts])


def _with_exact_integers(listed: Any, array: Any) -> Any:
    """NumPy makes floats of a list that also has a float, or both small and very large integers."""
    import numpy

    if array.dtype != "float64" or not (abs(array) >= _LAST_EXACT_FLOAT).any():
        return array
    exact = [n.item() if hasattr(n, "item") else n for n in numpy.array(listed, object).flat]
    if all(n == float(n) for n in exact if isinstance(n, int)):
        return array
    if not has_masked(array) and all(isinstance(n, int) or n.is_integer() for n in exact):
        for dtype in "int64", "uint64":
            if numpy.iinfo(dtype).min <= min(exact) and max(exact) <= numpy.iinfo(dtype).max:
                return numpy.array([int(n) for n in exact], dtype).reshape(array.shape)
    raise ArgumentError("no one dtype holds all of these numbers exactly")


def as_tensor(value: Any) -> Any:
    """Numbers, lists, dates and the like become NumPy arrays, masked if any element is."""
    imported = sys.modules.get("numpy")
    if not (imported and isinstance(value, imported.ndarray)) and (
        hasattr(value, "__dlpack__") or hasattr(value, "__cuda_array_interface__")
    ):
        return value
    import numpy

    try:
        array = _with_masks(value)
    except (TypeError, ValueError) as error:
        raise ArgumentError(f"the value is no array: {error}") from error
    if isinstance(value, list | tuple):
        array = _with_exact_integers(value, array)
    if has_masked(array):
        return array
    array = numpy.asarray(array)
    return times.from_objects(array) if array.dtype.hasobject else array


def aligned(value: Any, shape: Shape, index: Any, names: Sequence[str | None] | None) -> Any:
    """Labelled values, on the region's axes. Names that were made up do not count."""
    if not isinstance(value, labels.Labelled):
        return value
    if not names or labels.are_made_up(names) or labels.are_made_up(value.names):
        return value.data
    axes = indexing.select(shape, _forwards(shape, index)[0]).axes
    return labels.aligned(value, names, tuple(None if at is None else names[at] for at in axes))


def _filled(masked: Any, array: Description, encode: bool | None) -> Any:
    """With what the array takes for a missing value in place of the masked elements."""
    import numpy

    if masked.dtype.kind in "Mm":
        return masked.filled(numpy.array("NaT", masked.dtype))
    if masked.dtype.kind in "OSU":
        raise ArgumentError(f"masked values of {masked.dtype} cannot be written")
    missing = [] if encode else array.missing_values()
    if not (missing or encode or is_inexact(array.dtype)):
        raise ArgumentError("some values are masked, and it has no _FillValue to stand for them")
    given, marker = masked.filled(0), missing[0] if missing else math.nan
    if (masked.compressed() == marker).any():
        raise ArgumentError(f"{marker} is not masked here, but would be read as missing")
    for dtype in given.dtype, "int64", "uint64", "float64", "complex128":
        with numpy.errstate(all="ignore"):
            if numpy.dtype(dtype).kind != "c" and complex in (type(marker), type(given.item(0))):
                continue
            held, cast = numpy.array(marker).astype(dtype), given.astype(dtype)
            is_same = numpy.array_equal(cast.astype(given.dtype), given, equal_nan=True)
            if is_same and are_same(held.item(), marker) and ((cast < 0) == (given < 0)).all():
                return numpy.where(masked.mask, held, cast)
    raise ArgumentError(f"no one dtype holds both these values and {marker} for the masked ones")


def prepared(
    value: Any, shape: Shape, index: Any, encode: bool | None, describe: Callable[[], Description]
) -> tuple[Any, bool | None]:
    """A tensor of numbers, and whether to encode it. `describe` may have to read metadata."""
    if isinstance(value := labels.labelled(value), labels.Labelled):
        labels.check_encoding(value, array := describe(), encode)
        value = aligned(value, shape, index, array.dimension_names)
    tensor = as_tensor(value)
    if has_masked(tensor):
        tensor = _filled(tensor, describe(), encode)
    if times.are_times(tensor):
        return times.as_numbers(tensor, describe()), None
    return tensor, encode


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


def check_within(shape: Shape, index: Any, region: Shape, value: Shape) -> None:
    """NumPy drops what is assigned past the end. Here that is an append without a resize."""
    if 0 not in region or 0 in value:
        return
    parts = [each for each in indexing.expanded(shape, index) if each is not None]
    for axis, (part, length) in enumerate(zip(parts, shape, strict=True)):
        if not isinstance(part, slice) or part.start is None or (part.step or 1) < 0:
            continue
        is_meant = len(value) >= len(region) if part.stop is None else part.stop > part.start
        if part.start >= length and is_meant:
            raise SliceError(
                f"the slice starts at {part.start}, but axis {axis} has the length {length}. "
                "Resize the array first"
            )


def region_of(shape: Shape, index: Any, source: View) -> Region:
    forwards, reversed_axes = _forwards(shape, index)
    selection = indexing.select(shape, forwards)
    check_within(shape, index, selection.shape, source.shape)
    strides = list(selection.stored_strides(_broadcast_strides(source, selection.shape)))
    nbytes, address = math.prod(selection.shape) * source.item_bytes, source.address
    for axis in reversed_axes if nbytes else ():
        address += (len(selection.spans[axis]) - 1) * strides[axis]
        strides[axis] = -strides[axis]
    span = source.span._replace(address=address, nbytes=nbytes)
    return Region(selection.packed, struct.pack(f"{len(strides)}q", *strides), source.dtype, span)
