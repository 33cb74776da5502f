"""From the arguments of `create` to an array's metadata."""

from collections.abc import Iterable, Mapping
from typing import Any

from .. import _frameworks
from .._errors import ArgumentError, UnsupportedError
from .._frameworks.base import Shape
from .._loading.name_rules import ITEM_BYTES
from . import times, values
from .attributes import with_held_masks
from .description import Description, agree_on_fill_value, element, is_inexact

Lengths = int | Iterable[int] | Mapping[str, int] | None


def shape_and_dtype(data: Any) -> tuple[Shape, Any]:
    if not hasattr(getattr(data, "dtype", None), "kind"):  # as NumPy's dtypes have
        data = _frameworks.checked_view("source", data, None, False)
    return tuple(data.shape), data.dtype


def _dtype_of(given: Any, data: Any) -> tuple[str, Any]:
    """Its name, and NumPy's dtype if it is one of time."""
    if (name := str(given).removeprefix("torch.")) in ITEM_BYTES:
        return name, None
    import numpy

    try:
        dtype = numpy.dtype(given)
    except TypeError:
        raise ArgumentError(f"{given!r} is no dtype") from None
    if dtype.kind in "Mm" or (times.are_times(data) and dtype == data.dtype):
        return "int64", dtype
    if dtype.name not in ITEM_BYTES:
        raise UnsupportedError(f"an array of {dtype} cannot be created; use zarr-python or xarray")
    return dtype.name, None


def names_of(name: str, given: Any, rank: int) -> tuple[str | None, ...]:
    """xarray opens no group in which an array lacks them."""
    if given is None:
        return tuple(f"{name.rpartition('/')[2]}_dim_{axis}" for axis in range(rank))
    names = (given,) if isinstance(given, str) else tuple(given)
    if len(names) != rank or not all(isinstance(each, str | None) for each in names):
        raise ArgumentError(f"dimension_names must be {rank} strings, not {given!r}")
    return names


def cell_of(
    role: str, given: Any, shape: Shape, names: tuple[str | None, ...], chunks: Any = None
) -> Any:
    """Spells out -1 and lengths by name. Such shards are rounded up to whole `chunks`."""
    if given is None or given is False:
        return None
    is_named = isinstance(given, Mapping)
    if is_named:
        if unknown := [each for each in given if each not in names]:
            raise ArgumentError(f"{role} name {unknown[0]!r}, but its dimensions are {names}")
        given = [given.get(each, -1) for each in names]
    elif not isinstance(given, Iterable):
        given = [given] * (len(shape) if given == -1 else 1)
    cell = list(given)
    if len(cell) != len(shape):
        raise ArgumentError(f"{role} {tuple(cell)} do not fit the shape {shape}")
    for axis, length in enumerate(cell):
        cell[axis] = max(shape[axis], 1) if length == -1 else length
        if chunks and chunks[axis] and (is_named or length == -1) and hasattr(length, "__index__"):
            cell[axis] += -cell[axis] % chunks[axis]
    return cell


def describe(
    dtype: Any,
    fill_value: Any,
    attributes: dict[str, Any],
    names: tuple[str | None, ...],
    is_v2: bool,
    data: Any,
    is_labelled: bool,
) -> Description:
    dtype, time = _dtype_of(dtype, data)
    if time is not None:
        attributes = {**times.attributes_for(time, data), **attributes}
    attributes = with_held_masks(attributes, dtype)
    fill = agree_on_fill_value(fill_value, attributes, dtype, is_v2)
    if fill is None and time is not None:
        fill = None if time.hasobject else times.NOT_A_TIME  # cftime has no NaT
    elif fill is None and (is_labelled or values.has_masked(data)) and is_inexact(dtype):
        fill = float("nan")
    elif fill is not None and values.has_masked(data) and not is_inexact(dtype) and time is None:
        attributes.setdefault("_FillValue", fill)
    fill = None if fill is None else element(fill, dtype).item()
    return Description(dtype, dtype, attributes, fill, names, is_v2)
