"""Describes NetCDF-4 groups by xarray's h5netcdf back end, from the library's open file."""

from __future__ import annotations

import posixpath
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import h5netcdf
import h5py
import xarray
from xarray.backends import BackendArray, FileManager, H5NetCDFStore
from xarray.core import indexing

from .._errors import MissingFileError, UnsupportedError
from .._tables.hdf5_strings import read_padded
from ._group import Group
from ._sources import Source, in_other_files


class _SharedFile(FileManager[Any]):
    def __init__(self, source: Source, phony_dims: str) -> None:
        self._source, self._phony_dims = source, phony_dims

    def acquire(self, needs_lock: bool = True) -> Any:
        with self.acquire_context() as file:
            return file

    @contextmanager
    def acquire_context(self, needs_lock: bool = True) -> Iterator[Any]:
        opened = self._source.acquire()
        if opened.netcdf is None:
            opened.netcdf = h5netcdf.File(
                opened.catalog.table.file, phony_dims=self._phony_dims, decode_vlen_strings=True
            )
        yield opened.netcdf

    def close(self, needs_lock: bool = True) -> None:
        self._source.close()


class _PaddedStrings(BackendArray):
    """Shorter than their unlimited dimension. h5netcdf pads only numbers reliably."""

    def __init__(self, variable: xarray.Variable, store: Any, name: str) -> None:
        self.shape, self.dtype = variable.shape, variable.dtype
        self._store, self._name = store, name

    def _read(self, key: tuple[Any, ...]) -> Any:
        return read_padded(self._store.ds.variables[self._name]._h5ds, self.shape)[(*key, ...)]

    def __getitem__(self, key: indexing.ExplicitIndexer) -> Any:
        support = indexing.IndexingSupport.BASIC
        return indexing.explicit_indexing_adapter(key, self.shape, support, self._read)


class Hierarchy:
    def __init__(self, source: Source, dropped: Collection[str], phony_dims: str | None) -> None:
        self._source, self._dropped = source, dropped
        self._catalog = source.acquire().catalog
        self._file = _SharedFile(source, phony_dims or "access")
        self._groups = [name for name, _, why in self._catalog.nodes if why is None]

    def paths_from(self, top: str) -> list[str]:
        return [
            top,
            *(each for each in self._groups if each and each.startswith(top and f"{top}/")),
        ]

    def group(self, path: str) -> Group:
        if path not in self._groups:
            raise MissingFileError(f"{self._catalog.path}: there is no group {path!r}")
        for whole, why in in_other_files(self._catalog).items():
            if posixpath.dirname(whole) == path and posixpath.basename(whole) not in self._dropped:
                raise UnsupportedError(
                    f"{self._catalog.path}: {whole!r} cannot be read behind a URL: {why}; pass it "
                    "over with drop_variables"
                )
        store: Any = H5NetCDFStore(self._file, group=posixpath.join("/", path), mode="r")
        group = Group(self._source, path, store.get_attrs(), store.get_encoding())
        for name in store.ds.variables:
            if name not in self._dropped:
                variable = store.open_store_variable(name, store.ds.variables[name])
                variable.encoding["source"] = self._catalog.path
                stored = store.ds.variables[name]._h5ds
                if stored.shape != variable.shape and h5py.check_string_dtype(stored.dtype):
                    padded = _PaddedStrings(variable, store, name)
                    variable.data = indexing.LazilyIndexedArray(padded)
                group.add(name, variable)
        return group
