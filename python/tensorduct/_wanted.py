"""From the arguments of a load to a checked list of the new tensors that it makes."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from . import _native, _rules
from ._errors import Error
from ._selection import Shape, select

if TYPE_CHECKING:
    from ._checkpoint import Checkpoint

Names = Iterable[str] | None


class Wanted(NamedTuple):
    name: str
    dtype: str
    shape: Shape
    nbytes: int
    slices: bytes = b""
    device: Any = None


def narrowed(checkpoint: Checkpoint, name: str, index: Any, dtype: Any, device: Any) -> Wanted:
    """`tensor[index]` as `dtype`, which may be None."""
    _, stored, shape, _ = checkpoint._entry(name)
    try:
        selection = None if index is ... else select(shape, index)
        dtype = stored if dtype is None else _rules.dtype_name(dtype)
        _rules.check_cast(stored, dtype)
    except Error as error:
        raise checkpoint._about(name, error) from None
    shape, slices = (shape, b"") if selection is None else (selection.shape, selection.packed)
    return Wanted(name, dtype, shape, math.prod(shape) * _rules.ITEM_BYTES[dtype], slices, device)


def cast_rule(checkpoint: Checkpoint, dtype: Any) -> Callable[[str], Any]:
    """What cannot be cast is left alone, unless a mapping names that very tensor."""
    if dtype is not None and not _rules.is_rule(dtype):
        with checkpoint._naming_errors():
            dtype = _rules.dtype_name(dtype)
        _native.check_cast(checkpoint._open_handle(), dtype)
    rule, named = _rules.by_name(dtype), dtype if isinstance(dtype, Mapping) else ()
    return lambda name: (
        rule(name) if checkpoint._entry(name)[1] in _rules.CASTABLE or name in named else None
    )


def choose(
    checkpoint: Checkpoint, names: Names, device: Any, dtype: Any = None, slices: Any = None
) -> list[Wanted]:
    if names is None:
        checkpoint._warn_of_omitted()
        entries = list(checkpoint._entries.values())
    else:
        unique = [names] if isinstance(names, str) else dict.fromkeys(names)
        entries = [checkpoint._entry(name) for name in unique]
    device = checkpoint._device if device is None else device
    if dtype is None and slices is None and not _rules.is_rule(device):
        # Wanted's own constructor would add a tenth to a load of small tensors.
        rest = b"", device
        return [tuple.__new__(Wanted, entry + rest) for entry in entries]
    cast_of, device_of = cast_rule(checkpoint, dtype), _rules.by_name(device)
    index_of = index_rule(slices)
    return [
        narrowed(checkpoint, name, index_of(name), cast_of(name), device_of(name))
        for name, *_ in entries
    ]


def index_rule(slices: Any) -> Callable[[str], Any]:
    rule = _rules.by_name(slices)
    return lambda name: ... if (index := rule(name)) is None else index
