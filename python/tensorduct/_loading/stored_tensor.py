"""A tensor of an open checkpoint, before it is read."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Iterator
from typing import Any

from .. import _native
from .._engine.future import Future
from .._engine.job import Progress
from .._frameworks.base import Shape
from . import batches
from .advanced_index import Outer
from .catalog import Catalog
from .host_array import HostArray, as_array, slab_shape, token_of
from .options import LoadOptions


class StoredTensor:
    """A tensor in an open checkpoint. Nothing is read until `read` or indexing."""

    name: str
    dtype: str
    """PyTorch's name for it, such as "bfloat16"."""
    shape: Shape
    nbytes: int
    stored_dtype: str
    """With `stored_shape`, the format's own terms, which count values narrower than a byte."""
    stored_shape: Shape
    file: str
    offset: int
    """Where in `file` its bytes start."""
    is_plain: bool
    """Whether they lie there as delivered: not strided, sharded, compressed or byte-swapped."""
    stored_device: str | None
    """What it was saved from, if the format stores that."""
    chunk_shape: Shape | None
    """Of what Zarr decodes at once, within any shards."""
    dimension_names: tuple[str | None, ...] | None

    def __init__(self, catalog: Catalog, name: str) -> None:
        self._catalog = catalog
        self.name, self.dtype, self.shape, self.nbytes = catalog.entry(name)
        stored = _native.storage(catalog.handle(), name)
        self.stored_dtype, self.stored_shape, self.file, self.offset = stored[:4]
        self.is_plain, self.stored_device = stored[4:6]
        self.chunk_shape, self.dimension_names, self._fill, self._attributes = stored[6:]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of its elements."""
        return math.prod(self.shape)

    @property
    def attributes(self) -> dict[str, Any]:
        """A Zarr array's. Empty if it has none."""
        stored: dict[str, Any] = json.loads(self._attributes or "{}")
        return stored

    @property
    def fill_value(self) -> Any:
        """What a Zarr array holds where no chunk is stored, as a NumPy scalar; or None."""
        import numpy

        from .._frameworks.numpy_adapter import numpy_dtype

        return self._fill and numpy.frombuffer(self._fill, numpy_dtype(self.dtype))[0]

    @property
    def oindex(self) -> _OuterIndexer:
        """`tensor.oindex[rows, columns]` reads each of those columns of each of those rows."""
        return _OuterIndexer(self)

    def read(
        self,
        index: Any = ...,
        device: Any = None,
        dtype: Any = None,
        *,
        decode: bool = False,
        framework: str | None = None,
        stream: Any = None,
        route: str | None = None,
        cache: str | None = None,
        progress: Progress = None,
    ) -> Any:
        """Read `tensor[index]` into a new contiguous tensor.

        The index means what it does in NumPy. `device` and `framework` default to those given to
        `open`. `dtype` casts it on the way. `decode` masks and scales it by its attributes as
        xarray does, to float32 unless `dtype` says otherwise.
        """
        options = LoadOptions(
            device, dtype, framework, stream, route, cache, progress, decode=decode
        )
        return batches.start_one(self._catalog, self.name, index, options).wait()

    def read_batch(
        self,
        indices: Iterable[Any],
        device: Any = None,
        dtype: Any = None,
        *,
        decode: bool = False,
        framework: str | None = None,
        stream: Any = None,
        route: str | None = None,
        cache: str | None = None,
        progress: Progress = None,
    ) -> Any:
        """Read `tensor[index]` for each index, stacked along a new first axis, as `read` does."""
        options = LoadOptions(
            device, dtype, framework, stream, route, cache, progress, decode=decode
        )
        return batches.start_stacked(self._catalog, self.name, indices, options).wait()

    def read_batch_async(
        self,
        indices: Iterable[Any],
        device: Any = None,
        dtype: Any = None,
        *,
        decode: bool = False,
        framework: str | None = None,
        stream: Any = None,
        route: str | None = None,
        cache: str | None = None,
        progress: Progress = None,
    ) -> Future[Any]:
        """Like `read_batch`, but return once the batch is allocated."""
        options = LoadOptions(
            device, dtype, framework, stream, route, cache, progress, decode=decode
        )
        return Future(batches.start_stacked(self._catalog, self.name, indices, options))

    def copy(self) -> HostArray:
        """Another handle, whose indexing gives NumPy arrays. `dask.array.from_array` takes it."""
        return HostArray(self._catalog, self.name, self.file, self.chunk_shape)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return as_array(self._catalog, self.name, dtype, copy)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **keywords: Any) -> Any:
        """dask calls `copy` only on what has this."""
        if any(isinstance(each, StoredTensor) for each in keywords.get("out", ())):
            return NotImplemented
        if method == "at" and isinstance(inputs[0], StoredTensor):
            return NotImplemented
        if isinstance(keywords.get("where"), StoredTensor):
            keywords["where"] = keywords["where"].__array__()
        arrays = [each.__array__() if isinstance(each, StoredTensor) else each for each in inputs]
        return getattr(ufunc, method)(*arrays, **keywords)

    def __dask_tokenize__(self) -> tuple[Any, ...]:
        return token_of(self._catalog, self.name, self.file)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError(f"{self!r} has no axes, and so no length")
        return self.shape[0]

    def __bool__(self) -> bool:
        """Whatever its length, so that `checkpoint.get(name) or ...` tells whether it is there."""
        return True

    def __iter__(self) -> Iterator[Any]:
        """Reads many short rows at a time, and whole chunks if it can."""
        length, step = len(self), slab_shape(self.shape, self.dtype)[0]
        if self.chunk_shape and step > self.chunk_shape[0]:
            step -= step % self.chunk_shape[0]
        return (row for start in range(0, length, step) for row in self[start : start + step])

    def __reduce__(self) -> tuple[Any, ...]:
        return StoredTensor, (self._catalog, self.name)

    def __getitem__(self, index: Any) -> Any:
        return self.read(index)

    def __repr__(self) -> str:
        return f"<StoredTensor {self.name!r} {self.dtype} {list(self.shape)}>"


class _OuterIndexer:
    def __init__(self, tensor: StoredTensor) -> None:
        self._tensor = tensor

    def __getitem__(self, index: Any) -> Any:
        return self.read(index)

    def read(self, index: Any, device: Any = None, dtype: Any = None, **options: Any) -> Any:
        """Takes the arguments of `StoredTensor.read`, such as `decode`."""
        return self._tensor.read(Outer(index), device, dtype, **options)


def catalog_with(tensor: StoredTensor) -> Catalog:
    return tensor._catalog
