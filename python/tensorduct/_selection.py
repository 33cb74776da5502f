"""From a NumPy-style index to the slices that the engine takes."""

import operator
import struct
from typing import Any

from ._errors import SliceError, UnsupportedError

Shape = tuple[int, ...]


def _position(part: Any, length: int, axis: int) -> int:
    # True, a boolean tensor and a one-element list of indices all mean something else.
    is_boolean = "bool" in str(getattr(part, "dtype", type(part)))
    has_axes = getattr(part, "ndim", 0) > 0
    if is_boolean or has_axes or not hasattr(part, "__index__"):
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


def select(shape: Shape, index: Any) -> tuple[bytes, Shape]:
    """The packed duct_slices for `index`, and the shape of the result."""
    parts = list(index) if isinstance(index, tuple) else [index]
    gaps = [place for place, part in enumerate(parts) if part is Ellipsis]
    unindexed = len(shape) - sum(part is not None and part is not Ellipsis for part in parts)
    if unindexed < 0 or len(gaps) > 1:
        raise SliceError(f"the index {index!r} does not fit the shape {shape}")
    gap = gaps[0] if gaps else len(parts)
    parts[gap : gap + 1] = [slice(None)] * unindexed

    slices: list[bytes] = []
    result: list[int] = []
    for part in parts:
        if part is None:
            result.append(1)
            continue
        axis = len(slices)
        if isinstance(part, slice):
            span = _span(part, shape[axis])
            result.append(len(span))
        else:
            position = _position(part, shape[axis], axis)
            span = range(position, position + 1)
        slices.append(struct.pack("3Q", span.start, span.stop, span.step))
    return b"".join(slices), tuple(result)
