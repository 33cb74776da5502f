"""One group's variables: described by xarray's own back end, and read by the library."""

from __future__ import annotations

import posixpath
from typing import Any

import numpy
import xarray
from xarray.backends import AbstractDataStore
from xarray.core import indexing

from .._frameworks.numpy_adapter import numpy_dtype
from .._loading.stored_tensor import StoredTensor
from ._arrays import StoredArray
from ._sources import Source


class Group(AbstractDataStore):
    def __init__(self, source: Source, path: str, attributes: Any, encoding: Any) -> None:
        self._source, self._catalog, self.path = source, source.acquire().catalog, path
        self.arrays: dict[str, StoredArray] = {}
        self._variables: dict[str, xarray.Variable] = {}
        self._attributes, self._encoding = attributes, encoding

    def tensor(self, name: str) -> StoredTensor | None:
        whole = posixpath.join(self.path, name)
        return StoredTensor(self._catalog, whole) if whole in self._catalog.entries else None

    def add(self, name: str, variable: xarray.Variable) -> None:
        """It keeps the other back end's data only if the library cannot give the same."""
        tensor, dtype = self.tensor(name), variable.dtype
        delivered = numpy.dtype("i8") if dtype.kind in "Mm" else dtype
        if (
            tensor is not None
            and tensor.shape == variable.shape
            and delivered.kind not in "OSUT"
            and numpy_dtype(tensor.dtype) == delivered.newbyteorder("=")
        ):
            self.arrays[name] = StoredArray(self._source, tensor, dtype)
            variable.data = indexing.LazilyIndexedArray(self.arrays[name])
        self._variables[name] = variable

    def get_variables(self) -> dict[str, xarray.Variable]:
        return self._variables

    def get_attrs(self) -> Any:
        return self._attributes

    def get_encoding(self) -> Any:
        return self._encoding
