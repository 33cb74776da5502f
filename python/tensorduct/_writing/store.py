"""`open`, and the `Store` that it returns for writing."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, overload

from .. import _frameworks, _native
from .._engine.paths import Path, Paths, path_text
from .._errors import ArgumentError, Error, UnsupportedError
from .._loading.catalog import Catalog
from .._loading.checkpoint import Checkpoint
from .._loading.name_rules import ITEM_BYTES
from .._loading.remote_options import StorageOptions
from . import times, values
from .array import WritableArray, lengths_of, packed
from .attributes import Attributes, text_of
from .catalog import StoreCatalog

Lengths = int | Iterable[int] | None


def _dtype_of(given: Any) -> tuple[str, Any]:
    """Its name, and NumPy's dtype if it is one of time."""
    if (name := str(given).removeprefix("torch.")) in ITEM_BYTES:
        return name, None
    import numpy

    try:
        dtype = numpy.dtype(given)
    except TypeError:
        raise ArgumentError(f"{given!r} is no dtype") from None
    if times.is_time(dtype):
        return "int64", dtype
    if dtype.name not in ITEM_BYTES:
        raise UnsupportedError(f"an array of {dtype} cannot be created; use zarr-python or xarray")
    return dtype.name, None


def _element(value: Any, dtype: str) -> bytes:
    import numpy

    from .._frameworks.numpy_adapter import numpy_dtype

    try:
        with numpy.errstate(all="ignore"):
            given = numpy.asarray(value).reshape(())
            element = given.astype(numpy_dtype(dtype))
            is_rounded = "float" in dtype or "complex" in dtype
            fits = given.dtype.kind not in "USO" and (
                numpy.isfinite(element) == numpy.isfinite(given)
                if is_rounded
                else element.item() == given.item()
            )
    except (TypeError, ValueError, OverflowError):
        fits = False
    if not fits:
        raise ArgumentError(f"the fill value {value!r} is no {dtype}")
    return element.tobytes()


def _dimension_names(name: str, given: Any, rank: int) -> tuple[str | None, ...]:
    """xarray opens no group in which an array lacks them."""
    if given is None:
        return tuple(f"{name.rpartition('/')[2]}_dim_{axis}" for axis in range(rank))
    names = (given,) if isinstance(given, str) else tuple(given)
    if len(names) != rank or not all(isinstance(each, str | None) for each in names):
        raise ArgumentError(f"dimension_names must be {rank} strings, not {given!r}")
    return names


class Store(Checkpoint):
    """A Zarr array or group that is open for writing. It can be read as any checkpoint.

    Threads and forked children may share one. A pickle waits for the pending writes, and opens the
    store again with mode "r+".
    """

    _catalog: StoreCatalog

    def __init__(
        self,
        path: Path,
        device: Any = None,
        *,
        mode: str = "r+",
        durable: bool = True,
        framework: str = "torch",
        storage_options: StorageOptions = None,
    ) -> None:
        if mode not in ("r+", "a"):
            raise ArgumentError(f'mode is {mode!r}, but must be "r", "r+" or "a"')
        if not isinstance(path, str | bytes | os.PathLike):
            raise ArgumentError(f"writing needs one path, not a {type(path).__name__}")
        self._catalog = StoreCatalog(
            path_text(path), device, framework, storage_options, mode == "a", durable
        )
        self.path, self.format = self._catalog.path, self._catalog.format

    def _place_of(self, name: str) -> str:
        if not isinstance(name, str) or not name.isprintable():
            raise ArgumentError(f"{self.path}: {name!r} is no name for a node")
        return f"{self.path.rstrip('/')}/{name}"

    def create(
        self,
        name: str,
        shape: Lengths = None,
        dtype: Any = None,
        *,
        chunks: Lengths = None,
        shards: Lengths = None,
        dimension_names: Sequence[str | None] | None = None,
        fill_value: Any = None,
        attributes: Mapping[str, Any] | None = None,
        compress: bool = True,
        data: Any = None,
    ) -> WritableArray:
        """Create an array, and the groups that its name has before slashes.

        Args:
            dtype: Of any framework, or its name. Dates and durations become int64 with CF's units.
            chunks: The shape of what is encoded at once; by default about 2 MiB.
            shards: The shape of a file of several chunks. Each length is a multiple of theirs.
            dimension_names: By default `name_dim_0` and so on.
            fill_value: What the array holds until it is written; by default its _FillValue, or 0.
            compress: Losslessly, in a form that a GPU decodes quickly.
            data: Values to write at once, such as a coordinate's. They give the default shape and
                dtype.
        """
        place, described = self._place_of(name), dict(attributes or {})
        is_v2 = self._catalog.is_v2
        try:
            if data is not None:
                data = values.as_tensor(data)
                found = data
                if not hasattr(getattr(data, "dtype", None), "kind"):  # as NumPy's dtypes have
                    found = _frameworks.checked_view("source", data, None, False)
                shape = found.shape if shape is None else shape
                dtype = found.dtype if dtype is None else dtype
            if shape is None or dtype is None:
                raise ArgumentError("it needs a shape and a dtype, or data")
            dtype, time = _dtype_of(dtype)
            if time is not None:
                described = {**times.attributes_for(time), **described}
                fill_value = times.NOT_A_TIME if fill_value is None else fill_value
            if fill_value is None and not isinstance(described.get("_FillValue"), str | list):
                fill_value = described.get("_FillValue")
            fill = None if fill_value is None else _element(fill_value, dtype)
        except Error as error:
            raise type(error)(f"{place}: {error}") from None
        lengths = lengths_of(place, "the shape", shape)
        cells = []
        for role, given in ("chunks", chunks), ("shards", shards):
            cell = None if given is None else lengths_of(place, role, given)
            if cell is not None and len(cell) != len(lengths):
                raise ArgumentError(f"{place}: {role} {cell} do not fit the shape {lengths}")
            cells.append(None if cell is None else packed(cell))
        try:
            names = _dimension_names(name, dimension_names, len(lengths))
        except Error as error:
            raise type(error)(f"{place}: {error}") from None
        text = text_of(place, described, dtype, is_v2)
        layout = packed(lengths), *cells, names, fill, text, compress
        self._catalog.change(_native.store_create_array, name, dtype, *layout)
        array = WritableArray(self._catalog, name)
        if data is not None:
            array[...] = data
        return array

    def create_group(self, name: str, attributes: Mapping[str, Any] | None = None) -> None:
        """Create a group, and those that its name has before slashes."""
        text = text_of(self._place_of(name), attributes or {}, "", False)
        self._catalog.change(_native.store_create_group, name)
        if attributes:
            self._catalog.change(_native.store_set_attributes, name, text, ())

    def _store_attributes(
        self, name: str, changed: dict[str, Any], removed: tuple[str, ...]
    ) -> None:
        text = text_of(self._place_of(name), changed, "", False)
        self._catalog.change(_native.store_set_attributes, name, text, removed)

    @property
    def groups(self) -> dict[str, dict[str, Any]]:
        """The attributes of each group. Changing those dictionaries changes the store."""
        return {
            name: Attributes(stored, functools.partial(self._store_attributes, name))
            for name, stored in super().groups.items()
        }

    @property
    def metadata(self) -> Attributes:
        """The root's attributes. Changing this dictionary, or assigning another, stores them."""
        if "" in self:
            return self[""].attributes
        return Attributes(super().metadata, functools.partial(self._store_attributes, ""))

    @metadata.setter
    def metadata(self, attributes: Mapping[str, Any]) -> None:
        self.metadata.replace_with(attributes)

    attributes = metadata

    def flush(self) -> None:
        """Wait for the pending writes, and raise the first failure that nobody has seen."""
        self._catalog.flush()

    def close(self) -> None:
        """Flush, and close the store."""
        self._catalog.close()

    def _for_loading(self) -> Catalog:
        self._catalog.await_writes()
        return self._catalog

    def __getitem__(self, name: str) -> WritableArray:
        self._catalog.store()
        return WritableArray(self._catalog, self._catalog.entry(name)[0])

    def __enter__(self) -> Store:
        return self

    def __repr__(self) -> str:
        return f"<Store {self.path!r}: {len(self)} arrays>"


@overload
def open(
    path: Path,
    device: Any = None,
    *,
    mode: Literal["r+", "a"],
    durable: bool = True,
    framework: str = "torch",
    storage_options: StorageOptions = None,
) -> Store: ...


@overload
def open(
    path: Paths,
    device: Any = None,
    *,
    mode: str = "r",
    part: str | None = None,
    framework: str = "torch",
    storage_options: StorageOptions = None,
) -> Checkpoint: ...


def open(
    path: Any,
    device: Any = None,
    *,
    mode: str = "r",
    durable: bool = True,
    part: str | None = None,
    framework: str = "torch",
    storage_options: StorageOptions = None,
) -> Checkpoint:
    """Open a checkpoint or a Zarr array or group, by paths or URLs, reading only its metadata.

    `device` and `framework` are the defaults for reading its tensors. `storage_options` is for
    URLs: a mapping, or a function that gives one, and is called again when a server refuses it.
    With `part`, such as "model", it has only the tensors under that prefix, without the prefix.

    `mode="r+"` opens Zarr in a folder or a bucket for writing too, and "a" also creates it if it is
    missing. Both return a `Store`. With `durable=False` its writes are not synced to the disk.
    """
    common: dict[str, Any] = {"framework": framework, "storage_options": storage_options}
    if mode == "r":
        return Checkpoint(path, device, part=part, **common)
    if part is not None:
        raise ArgumentError("a part cannot be opened for writing; open its group's path")
    return Store(path, device, mode=mode, durable=durable, **common)
