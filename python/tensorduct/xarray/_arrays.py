"""The lazy arrays behind xarray's variables."""

from __future__ import annotations

import asyncio
import errno
import importlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy
import xarray
from xarray.backends import BackendArray
from xarray.core import indexing

from .._errors import StorageError
from .._frameworks import allocator_for
from .._loading.advanced_index import Outer
from .._loading.stored_tensor import StoredTensor
from ._sources import Source

_PACKING = "scale_factor", "add_offset", "_FillValue", "missing_value", "_Unsigned"
_MOST_MISSING_VALUES = 7  # that the library takes beside the fill value


class Place(NamedTuple):
    """Where values are delivered."""

    framework: str = "numpy"
    device: Any = None


def _from_start(part: Any, length: int) -> Any:
    """The same elements, even if the array has grown since it had this length."""
    if not isinstance(part, slice):
        return part + length * (part < 0)
    span = range(*part.indices(length))
    return slice(span.start, None if span.stop < 0 else span.stop, span.step) if span else slice(0)


def _without_repeats(indices: Any) -> Any:
    for axis in range(indices.ndim):
        rows = indices.swapaxes(0, axis)
        if len(rows) > 1 and (rows[1] == rows[0]).all() and (rows == rows[:1]).all():
            indices = rows[:1].swapaxes(0, axis)
    return indices


def _unbroadcast(arrays: tuple[Any, ...]) -> list[Any]:
    """xarray gives an index for each element, even along an axis that it takes whole."""
    shape = numpy.broadcast_shapes(*(each.shape for each in arrays))
    first, *rest = small = list(map(_without_repeats, arrays))
    spanned = numpy.broadcast_shapes(*(each.shape for each in small))
    lengths = zip(first.shape, spanned, shape, strict=True)
    return [numpy.broadcast_to(first, [own if a == b else b for own, a, b in lengths]), *rest]


class _Array(BackendArray):
    async def async_getitem(self, key: indexing.ExplicitIndexer) -> Any:
        return await asyncio.to_thread(self.__getitem__, key)

    def __getitem__(self, key: indexing.ExplicitIndexer) -> Any:
        raise NotImplementedError


class StoredArray(_Array):
    """`dtype` is the tensor's own, a date for its integers, or either in the other byte order."""

    def __init__(self, source: Source, tensor: StoredTensor, dtype: numpy.dtype[Any]) -> None:
        self.shape, self.dtype = tensor.shape, dtype
        self._source, self._name, self._delivered = source, tensor.name, tensor.dtype
        self.can_decode = dtype.kind in "iuf"
        """Whether the library masks it by the same attributes as xarray was given."""

    def _tensor(self) -> StoredTensor:
        tensor = StoredTensor(self._source.acquire().catalog, self._name)
        if (tensor.dtype, len(tensor.shape)) != (self._delivered, self.ndim) or any(
            now < before for now, before in zip(tensor.shape, self.shape, strict=True)
        ):
            message = f"{tensor.file}: {self._name!r} was replaced since the dataset was opened"
            raise StorageError(errno.ESTALE, message)
        return tensor

    def read(self, key: indexing.ExplicitIndexer, place: Place, **conversion: Any) -> Any:
        is_pointwise = isinstance(key, indexing.VectorizedIndexer)
        parts = _unbroadcast(key.tuple) if is_pointwise else key.tuple
        index = tuple(map(_from_start, parts, self.shape))
        is_outer = isinstance(key, indexing.OuterIndexer)
        return self._tensor().read(
            Outer(index) if is_outer else index,
            place.device,
            framework=place.framework,
            **conversion,
        )

    def __getitem__(self, key: indexing.ExplicitIndexer) -> Any:
        array = self.read(key, Place())
        return array.view(self.dtype.newbyteorder("=")).astype(self.dtype, copy=False)


class _DeviceArray(_Array):
    """Masked and scaled on its way, since xarray's own code would take it to the host."""

    def __init__(
        self, stored: StoredArray, dtype: numpy.dtype[Any], place: Place, is_packed: bool
    ) -> None:
        self.shape, self.dtype, self._stored, self._place = stored.shape, dtype, stored, place
        self._conversion = {"decode": True, "dtype": dtype.name} if is_packed else {}

    def __getitem__(self, key: indexing.ExplicitIndexer) -> Any:
        with allocator_for(*self._place, None).active():
            array = self._stored.read(key, self._place, **self._conversion)
            return array.astype(self.dtype, copy=False)


class _MovedArray(_Array):
    """Decoded by xarray on the host, and then copied."""

    def __init__(self, variable: xarray.Variable, place: Place) -> None:
        self.shape, self.dtype = variable.shape, variable.dtype
        self._variable, self._place = variable, place

    def __getitem__(self, key: indexing.ExplicitIndexer) -> Any:
        parts = key.tuple
        if isinstance(key, indexing.VectorizedIndexer):
            axes = [f"axis_{axis}" for axis in range(parts[0].ndim)]
            parts = tuple(xarray.Variable(axes, each) for each in numpy.broadcast_arrays(*parts))
        values = self._variable[parts].values
        with allocator_for(*self._place, None).active():
            return importlib.import_module(self._place.framework).asarray(values)


def _array_on(place: Place, variable: xarray.Variable, stored: StoredArray | None) -> BackendArray:
    is_packed = any(variable.encoding.get(key) is not None for key in _PACKING)
    has_few_marks = numpy.size(variable.encoding.get("missing_value", ())) <= _MOST_MISSING_VALUES
    can_decode = variable.dtype.kind == "f" and has_few_marks
    if stored is None or (is_packed and not (can_decode and stored.can_decode)):
        return _MovedArray(variable, place)
    return _DeviceArray(stored, variable.dtype, place, is_packed)


def deliver_to(
    place: Place | None, dataset: xarray.Dataset, arrays: Mapping[Any, StoredArray]
) -> None:
    """Makes the numeric data variables load there. Coordinates and times stay on the host."""
    for name in list(dataset.data_vars):
        variable = dataset.variables[name]
        if place and variable.dtype.kind in "biufc":
            host = variable.copy(deep=False)
            variable.data = indexing.LazilyIndexedArray(_array_on(place, host, arrays.get(name)))
