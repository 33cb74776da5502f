"""Any NumPy index, as the slices, lists and strides of one request."""

import math
import operator
import struct
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from .._errors import ArgumentError, SliceError, UnsupportedError
from .._frameworks.base import Shape
from .indexing import pack_spans

if TYPE_CHECKING:
    import numpy


class Outer:
    """An index whose lists each select along their own axis."""

    def __init__(self, index: Any) -> None:
        self.index = index


class _KindError(SliceError, UnsupportedError):
    """A part that is no index."""


class Lists(NamedTuple):
    packed: bytes
    """As duct_index_lists."""
    arrays: list[Any]
    """What those point to."""


class Layout(NamedTuple):
    """Where the selected elements go in a contiguous result, counted in elements."""

    first: int
    strides: list[int]
    """For each stored axis."""
    lists: Lists | None


class _Points(NamedTuple):
    """An array of indices, and the axis that it indexes; None for a scalar boolean."""

    axis: int | None
    indices: "numpy.ndarray[Any, Any]"


def _as_array(part: Any) -> "numpy.ndarray[Any, Any]":
    import numpy  # not at the top: it is slow to import, and starts threads

    if hasattr(part, "cpu"):  # torch
        part = part.cpu()
    elif hasattr(part, "__cuda_array_interface__") and hasattr(part, "get"):  # CuPy
        part = part.get()
    try:
        array = numpy.asarray(part)
    except (ValueError, TypeError, RuntimeError) as error:
        raise _KindError(f"a list in the index is no array of integers: {error}") from None
    if not array.size and not hasattr(part, "dtype"):
        return array.astype(numpy.int64)
    if array.dtype.kind not in "biu":
        what = f"an array of {array.dtype}" if array.ndim else repr(part)
        raise _KindError(
            f"{what} is not an integer, a slice, None, Ellipsis, a mask or an array of integers"
        )
    return array


def _normal(part: Any) -> Any:
    """None, Ellipsis, a slice, an int, or an array that is boolean or has axes."""
    if part is None or part is Ellipsis or type(part) in (slice, int):
        return part
    if hasattr(part, "__index__") and not hasattr(part, "dtype") and not isinstance(part, bool):
        return operator.index(part)
    array = _as_array(part)
    return array if array.ndim or array.dtype.kind == "b" else int(array)


def _axes_taken(part: Any) -> int:
    if part is None or part is Ellipsis:
        return 0
    return 1 if isinstance(part, slice | int) or part.dtype.kind != "b" else int(part.ndim)


def _check_bounds(least: int, most: int, axis: int, length: int) -> None:
    if least < -length or most >= length:
        wrong = most if most >= length else least
        raise SliceError(f"index {wrong} is out of bounds for axis {axis}, of length {length}")


def _points_of(array: "numpy.ndarray[Any, Any]", axis: int, shape: Shape) -> list[_Points]:
    if array.dtype.kind != "b":
        return [_Points(axis, array)]
    if not array.ndim:
        return [_Points(None, array.reshape(1).nonzero()[0])]
    covered = shape[axis : axis + array.ndim]
    if any(own not in (0, length) for own, length in zip(array.shape, covered, strict=True)):
        raise SliceError(
            f"a mask of shape {array.shape} does not fit the lengths {covered}, from axis {axis} on"
        )
    return [_Points(axis + number, each) for number, each in enumerate(array.nonzero())]


class _Parsed:
    """The result's axes, before the arrays have been broadcast."""

    def __init__(self, shape: Shape, index: Any) -> None:
        given = index if isinstance(index, tuple) else (index,)
        parts = list(map(_normal, given))
        unindexed = len(shape) - sum(map(_axes_taken, parts))
        gaps = sum(part is Ellipsis for part in parts)
        if unindexed < 0 or gaps > 1:
            raise SliceError(f"the index {index!r} does not fit the shape {shape}")
        self.shape = shape
        self.spans: list[range] = []
        """For each stored axis. That of an array is empty."""
        self.axes: list[int | None] = []
        """For each axis that a slice or None gives, the stored one."""
        self.points: list[_Points] = []
        self.places: list[int] = []
        """For each of the points, how many of those axes come before."""
        advanced = []
        for number, part in enumerate(parts if gaps else [*parts, Ellipsis]):
            if part is Ellipsis:
                for _ in range(unindexed):
                    self._add_slice(slice(None))
            elif part is None:
                self.axes.append(None)
            elif isinstance(part, slice):
                self._add_slice(part)
            else:
                self._add_advanced(part)
                advanced.append(number)
        self.are_adjacent = not advanced or advanced[-1] - advanced[0] < len(advanced)

    def _add_slice(self, part: slice) -> None:
        if part.step is not None and part.step == 0:
            raise ArgumentError(f"the step of {part} is zero")
        self.axes.append(len(self.spans))
        span = range(*part.indices(self.shape[len(self.spans)]))
        self.spans.append(span if len(span) > 1 else range(span.start, span.start + len(span)))

    def _add_advanced(self, part: Any) -> None:
        axis = len(self.spans)
        if isinstance(part, int):
            _check_bounds(part, part, axis, self.shape[axis])
            self.spans.append(range(part % self.shape[axis], part % self.shape[axis] + 1))
            return
        for points in _points_of(part, axis, self.shape):
            self.points.append(points)
            self.places.append(len(self.axes))
        self.spans += [range(0)] * _axes_taken(part)


class _Group(NamedTuple):
    """Arrays that are taken together, and the axes of the result that they span."""

    start: int
    stop: int
    members: list[_Points]


def _groups(points: Sequence[_Points], block: Shape, start: int) -> list[_Group]:
    """Arrays that vary along different axes, as those of `numpy.ix_`, are not expanded."""
    import numpy

    spanned = []
    for each in points:
        lengths = (1,) * (len(block) - each.indices.ndim) + each.indices.shape
        varying = [start + axis for axis, length in enumerate(lengths) if length > 1] or [start]
        spanned.append(_Group(varying[0], varying[-1] + 1, [each]))
    groups: list[_Group] = []
    for group in sorted(spanned, key=lambda each: each.start):
        if groups and group.start < groups[-1].stop:
            last = groups.pop()
            group = _Group(last.start, max(last.stop, group.stop), last.members + group.members)
        groups.append(group)
    for group in groups:
        own = [
            length if group.start <= start + axis < group.stop else 1
            for axis, length in enumerate(block)
        ]
        group.members[:] = [
            _Points(axis, numpy.broadcast_to(indices, own)) for axis, indices in group.members
        ]
    return groups


def _broadcast(parsed: _Parsed) -> tuple[list[int | None], dict[int, int], list[_Group]]:
    """Inserts the arrays' axes as NumPy does. Gives all the axes, and those axes' lengths."""
    import numpy

    shapes = [each.indices.shape for each in parsed.points]
    try:
        block = numpy.broadcast_shapes(*shapes)
    except ValueError:
        raise SliceError(f"index arrays of shapes {shapes} cannot be broadcast together") from None
    start = parsed.places[0] if parsed.points and parsed.are_adjacent else 0
    axes = [*parsed.axes[:start], *[None] * len(block), *parsed.axes[start:]]
    indexing = [each for each in parsed.points if each.axis is not None]
    groups = _groups(indexing, block, start) if all(block) else []
    return axes, dict(enumerate(block, start)), groups


def _outer(parsed: _Parsed) -> tuple[list[int | None], dict[int, int], list[_Group]]:
    axes, lengths, groups = list(parsed.axes), {}, []
    for number, (points, place) in enumerate(zip(parsed.points, parsed.places, strict=True)):
        axes.insert(place + number, None)
        lengths[place + number] = points.indices.size
        groups.append(_Group(place + number, place + number + 1, [points]))
    return axes, lengths, groups


def _check_outer(index: Any) -> tuple[Any, ...]:
    parts = tuple(map(_normal, index if isinstance(index, tuple) else (index,)))
    for part in parts:
        if getattr(part, "ndim", 1) != 1:
            raise SliceError(f"an outer index takes arrays of one axis, not of shape {part.shape}")
    return parts


def _lists_of(groups: list[_Group], shape: Shape) -> Lists | None:
    import numpy

    rows = []
    for number, group in enumerate(groups):
        for axis, indices in group.members:
            assert axis is not None
            if indices.size:
                _check_bounds(int(indices.min()), int(indices.max()), axis, shape[axis])
            rows.append((axis, number, numpy.require(indices, numpy.int64, ["C", "A"])))
    rows.sort(key=lambda row: row[0])
    packed = [struct.pack("PQII", each.ctypes.data, each.size, *where) for *where, each in rows]
    return Lists(b"".join(packed), [row[2] for row in rows]) if rows else None


def resolve(shape: Shape, index: Any) -> tuple[Shape, bytes, Layout | None]:
    """The shape of `tensor[index]`, and its packed slices. Without a layout, those say it all."""
    is_outer = isinstance(index, Outer)
    parsed = _Parsed(shape, _check_outer(index.index) if is_outer else index)
    axes, lengths, groups = (_outer if is_outer or not parsed.points else _broadcast)(parsed)
    spans = parsed.spans
    result = tuple(
        lengths.get(place, 1) if axis is None else len(spans[axis])
        for place, axis in enumerate(axes)
    )
    lists = _lists_of(groups, shape) if groups else None
    if not all(result):
        return result, pack_spans([range(0)] * len(shape)), None
    if not lists and all(span.step > 0 for span in spans):
        return result, pack_spans(spans), None
    steps = [math.prod(result[place + 1 :]) for place in range(len(result))]
    first, strides = 0, [0] * len(shape)
    for axis, step in zip(axes, steps, strict=True):
        if axis is not None and spans[axis].step < 0:
            spans[axis], strides[axis] = spans[axis][::-1], -step
            first += (len(spans[axis]) - 1) * step
        elif axis is not None:
            strides[axis] = step
    for group in groups:
        for axis, _ in group.members:
            strides[axis or 0] = steps[group.stop - 1]
    return result, pack_spans(spans), Layout(first, strides, lists)
