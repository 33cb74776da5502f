"""From an index of integers and forward slices to the slices that the engine takes."""

import math
import operator
import struct
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from .. import _native
from .._errors import SliceError, UnsupportedError
from .._frameworks.base import Shape


def pack_spans(spans: Iterable[range]) -> bytes:
    """As duct_slices. Python's ranges may end past the axis, or before they start."""
    numbers: list[int] = []
    for span in spans:
        numbers += (span.start, span[-1] + 1, span.step) if span else (0, 0, 1)
    return struct.pack(f"{len(numbers)}Q", *numbers)


class Selection(NamedTuple):
    spans: tuple[range, ...]
    """For each stored axis."""
    shape: Shape
    axes: tuple[int | None, ...]
    """For each axis of the result, the stored one that it is; None for a new one."""

    @property
    def packed(self) -> bytes:
        return pack_spans(self.spans)

    def within(self, box: Sequence[range]) -> "Selection":
        """Only these indices of the result, of which there is at least one on each axis."""
        spans = list(self.spans)
        for axis, run in zip(self.axes, box, strict=True):
            if axis is not None:
                spans[axis] = spans[axis][run.start : run.stop]
        return Selection(tuple(spans), tuple(map(len, box)), self.axes)

    def stored_strides(self, strides: Shape) -> Shape:
        """The result's strides, as those of the stored axes."""
        known = dict(zip(self.axes, strides, strict=True))
        return tuple(known.get(axis, 0) for axis in range(len(self.spans)))


def _is_position(part: Any) -> bool:
    # True, a boolean tensor and a one-element list of indices all mean something else.
    if isinstance(part, bool) or not hasattr(part, "__index__") or getattr(part, "ndim", 0) > 0:
        return False
    dtype = getattr(part, "dtype", "")
    return getattr(dtype, "kind", None) in ("i", "u") or "bool" not in str(dtype)


def _position(part: Any, length: int, axis: int) -> int:
    if type(part) is not int and not _is_position(part):
        raise UnsupportedError(f"{part!r} is not an integer, a slice, None or Ellipsis")
    position = operator.index(part)
    if not -length <= position < length:
        raise SliceError(f"index {position} is out of bounds for axis {axis}, of length {length}")
    return position % length


def _span(part: slice, length: int) -> range:
    if part.step is not None and part.step <= 0:
        raise UnsupportedError(f"the step of {part} must be positive")
    span = range(*part.indices(length))
    return span if len(span) > 1 else range(span.start, span.start + len(span))


def expanded(shape: Shape, index: Any) -> Sequence[Any]:
    """The index, with Ellipsis and omitted axes written as whole slices."""
    parts = index if isinstance(index, tuple) else (index,)
    unindexed, gaps = len(shape), []
    for place, part in enumerate(parts):
        if part is Ellipsis:
            gaps.append(place)
        elif part is not None:
            unindexed -= 1
    if unindexed < 0 or len(gaps) > 1:
        raise SliceError(f"the index {index!r} does not fit the shape {shape}")
    gap = gaps[0] if gaps else len(parts)
    return (
        (*parts[:gap], *[slice(None)] * unindexed, *parts[gap + 1 :])
        if gaps or unindexed
        else parts
    )


def select(shape: Shape, index: Any) -> Selection:
    spans: list[range] = []
    lengths: list[int] = []
    axes: list[int | None] = []
    for part in expanded(shape, index):
        axis = len(spans)
        if part is None:
            lengths.append(1)
            axes.append(None)
        elif isinstance(part, slice):
            spans.append(_span(part, shape[axis]))
            lengths.append(len(spans[-1]))
            axes.append(axis)
        else:
            position = _position(part, shape[axis], axis)
            spans.append(range(position, position + 1))
    return Selection(tuple(spans), tuple(lengths), tuple(axes))


def pack_quickly(shape: Shape, index: Any) -> tuple[Shape, bytes] | None:
    """`select_packed`, if the index is only integers within bounds and forward slices."""
    return _native.pack_index(shape, index, getattr(sys.modules.get("numpy"), "integer", int))


def select_packed(shape: Shape, index: Any) -> tuple[Shape, bytes]:
    """The shape and the packed slices of `select`."""
    if quick := pack_quickly(shape, index):
        return quick
    selection = select(shape, index)
    return selection.shape, selection.packed


def select_flat(shape: Shape, start: int, stop: int) -> Iterator[tuple[bytes, int]]:
    """Elements `start` to `stop` in C order, as a few packed slices and the elements in each."""
    if stop - start == math.prod(shape):
        yield b"", stop - start
        return
    steps = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    while start < stop:
        axis = next(
            axis for axis, step in enumerate(steps) if start % step == 0 and start + step <= stop
        )
        *outer, first = (start // steps[each] % shape[each] for each in range(axis + 1))
        count = min(shape[axis] - first, (stop - start) // steps[axis])
        spans = [*(range(each, each + 1) for each in outer), range(first, first + count)]
        yield pack_spans(spans), count * steps[axis]
        start += count * steps[axis]
