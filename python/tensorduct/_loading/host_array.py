"""A stored tensor as dask wants one: with a NumPy dtype, and NumPy arrays for its parts."""

import os
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from .._errors import ArgumentError
from .._frameworks.base import Shape
from . import batches, name_rules
from .catalog import Catalog
from .options import LoadOptions

_SLAB_BYTES = 16 << 20


def slab_shape(shape: Shape, dtype: str) -> Shape:
    """The largest parts of at most `_SLAB_BYTES` that each lie together in C order."""
    room, lengths = _SLAB_BYTES // name_rules.ITEM_BYTES[dtype], list[int]()
    for length in reversed(shape):
        lengths.insert(0, max(min(length, room), 1))
        room //= lengths[0]
    return tuple(lengths)


def token_of(catalog: Catalog, name: str, file: str) -> tuple[Any, ...]:
    """The same in every process, and another once a local file has been replaced."""
    version = None
    with suppress(OSError):
        status = os.stat(file)
        version = status.st_ino, status.st_mtime_ns
    options = catalog._storage_options  # they may name the server
    server = sorted(map(repr, options.items())) if isinstance(options, Mapping) else None
    place = catalog._paths, server, catalog.commits, catalog.part
    return "tensorduct", place, version, catalog.entry(name)


def read_on_host(catalog: Catalog, name: str, index: Any) -> Any:
    return batches.start_one(catalog, name, index, LoadOptions("cpu", framework="numpy")).wait()


def as_array(catalog: Catalog, name: str, dtype: Any, copy: bool | None) -> Any:
    if copy is False:
        error = ArgumentError("it is in storage, so it cannot be an array without a copy")
        raise catalog.with_tensor(name, error)
    array = read_on_host(catalog, name, ...)
    return array if dtype is None else array.astype(dtype, copy=False)


class HostArray:
    def __init__(self, catalog: Catalog, name: str, file: str, chunks: Shape | None) -> None:
        from .._frameworks.numpy_adapter import numpy_dtype

        self._catalog, self._name, self._token = catalog, name, token_of(catalog, name, file)
        _, dtype, self.shape, _ = catalog.entry(name)
        self.ndim, self.dtype = len(self.shape), numpy_dtype(dtype)
        self.chunks = chunks or slab_shape(self.shape, dtype)

    def __getitem__(self, index: Any) -> Any:
        return read_on_host(self._catalog, self._name, index)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return as_array(self._catalog, self._name, dtype, copy)

    def __dask_tokenize__(self) -> tuple[Any, ...]:
        return self._token
