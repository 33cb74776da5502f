"""A stored tensor as dask wants one: with a NumPy dtype, and NumPy arrays for its parts."""

import os
from collections.abc import Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from .._frameworks.base import Shape
from . import name_rules

if TYPE_CHECKING:
    from .stored_tensor import StoredTensor

_SLAB_BYTES = 16 << 20


def slab_shape(tensor: "StoredTensor") -> Shape:
    """The largest parts of at most `_SLAB_BYTES` that each lie together in C order."""
    room, lengths = _SLAB_BYTES // name_rules.ITEM_BYTES[tensor.dtype], list[int]()
    for length in reversed(tensor.shape):
        lengths.insert(0, max(min(length, room), 1))
        room //= lengths[0]
    return tuple(lengths)


def token_of(tensor: "StoredTensor") -> tuple[Any, ...]:
    """The same in every process, and another once a local file has been replaced."""
    catalog, version = tensor._catalog, None
    with suppress(OSError):
        status = os.stat(tensor.file)
        version = status.st_ino, status.st_mtime_ns
    options = catalog._storage_options  # they may name the server
    server = sorted(map(repr, options.items())) if isinstance(options, Mapping) else None
    place = catalog._paths, server, catalog.commits, catalog.part, tensor.name
    return "tensorduct", place, version, tensor.dtype, tensor.shape


class HostArray:
    def __init__(self, tensor: "StoredTensor") -> None:
        from .._frameworks.numpy_adapter import numpy_dtype

        self._tensor, self._token = tensor, token_of(tensor)
        self.shape, self.ndim, self.dtype = tensor.shape, tensor.ndim, numpy_dtype(tensor.dtype)
        self.chunks = tensor.chunk_shape or slab_shape(tensor)

    def __getitem__(self, index: Any) -> Any:
        return self._tensor.read(index, "cpu", framework="numpy")

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return self._tensor.__array__(dtype, copy)

    def __dask_tokenize__(self) -> tuple[Any, ...]:
        return self._token
