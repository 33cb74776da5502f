"""`open`, and the `Store` that it returns for writing."""

from __future__ import annotations

import contextlib
import functools
import os
import pathlib
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, cast, overload

from .. import _native
from .._engine.paths import Path, Paths, path_text
from .._errors import ArgumentError, Error
from .._loading.catalog import Catalog
from .._loading.checkpoint import Checkpoint
from .._loading.remote_options import StorageOptions
from . import labels, new_array, values
from .array import WritableArray, lengths_of, packed, source_of
from .attributes import Attributes, FixedDict, text_of
from .catalog import StoreCatalog
from .description import element, is_inexact, is_packed
from .new_array import Lengths
from .strings import StringArray, holds_strings


@contextlib.contextmanager
def _naming(place: str) -> Iterator[None]:
    try:
        yield
    except Error as error:
        raise type(error)(f"{place}: {error}") from None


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
        shape: int | Iterable[int] | None = None,
        dtype: Any = None,
        *,
        chunks: Lengths = None,
        shards: Lengths = None,
        dimension_names: Sequence[str | None] | None = None,
        fill_value: Any = None,
        attributes: Mapping[str, Any] | None = None,
        compress: bool = True,
        data: Any = None,
        encode: bool | None = None,
        overwrite: bool = False,
    ) -> WritableArray:
        """Create an array, and the groups that its name has before slashes.

        Args:
            dtype: Of any framework, or its name. Dates and durations become int64 with CF's units.
            chunks: The shape of what is encoded at once; by default about 2 MiB. It may be given
                by dimension name, and -1 is a whole axis.
            shards: The shape of a file of several chunks. Each length is a multiple of theirs.
            dimension_names: By default `name_dim_0` and so on.
            fill_value: What the array holds until it is written; by default its _FillValue, or 0.
            compress: Losslessly, in a form that a GPU decodes quickly.
            data: Values to write at once, such as a coordinate's. They give the default shape and
                dtype, and a DataArray or a stored tensor its dimension names and attributes.
            encode: As for `write`. By default, integers of the array's dtype are not packed again.
            overwrite: Whether to remove an array that has the name.
        """
        place, described, is_v2 = self._place_of(name), dict(attributes or {}), self._catalog.is_v2
        with _naming(place):
            labelled = None
            if isinstance(data := labels.labelled(data), labels.Labelled):
                described = {**data.attributes, **described}
                dimension_names = data.names if dimension_names is None else dimension_names
                given = () if isinstance(dimension_names, str) else tuple(dimension_names or ())
                if given != data.names and sorted(given, key=str) == sorted(
                    data.names or (), key=str
                ):
                    data = data.transposed(given)
                labelled = data if shape is not None else data._replace(names=None)
                data = data.data
            if data is not None:
                data = values.as_tensor(data)
                own_shape, own_dtype = new_array.shape_and_dtype(data)
                shape = own_shape if shape is None else shape
                dtype = own_dtype if dtype is None else dtype
            if shape is None or dtype is None:
                raise ArgumentError("it needs a shape and a dtype, or data")
        lengths = lengths_of(place, "the shape", shape)
        with _naming(place):
            names = new_array.names_of(name, dimension_names, len(lengths))
            about = new_array.describe(
                dtype, fill_value, described, names, is_v2, data, labelled is not None
            )
            is_raw = False
            if data is not None:
                data = data if labelled is None else labelled._replace(data=data)
                data, encode = values.prepared(data, lengths, ..., encode, lambda: about)
                source = source_of(data, encode, None)
                values.region_of(lengths, ..., source)
                is_encoded = labelled is not None and is_packed(labelled.attributes)
                if (
                    encode is None
                    and str(own_dtype) == about.dtype
                    and (is_encoded or not is_inexact(about.dtype))
                ):
                    encode = False
                is_raw = source.dtype == about.dtype and (
                    encode is False or not (encode or is_packed(about.attributes))
                )
        cells: list[Any] = []
        for role, stated in ("chunks", chunks), ("shards", shards):
            with _naming(place):
                cell = new_array.cell_of(role, stated, lengths, names, *cells)
            cells.append(None if cell is None else lengths_of(place, role, cell))
        fill = (
            None if about.fill_value is None else element(about.fill_value, about.dtype).tobytes()
        )
        text = text_of(place, about.attributes, about.dtype, is_v2)
        shapes = (None if each is None else packed(each) for each in (lengths, *cells))
        layout = about.dtype, *shapes, names, fill, text, compress, overwrite
        if overwrite and data is not None and not is_raw and name in self:
            self._try_out(place, layout, data, encode)
        return self._create(name, layout, data, encode)

    def _create(
        self, name: str, layout: tuple[Any, ...], data: Any, encode: bool | None
    ) -> WritableArray:
        self._catalog.change(_native.store_create_array, name, *layout)
        self._catalog.vetted.add(name)
        array = WritableArray(self._catalog, name)
        try:
            if data is not None:
                array.write(..., data, encode=encode)
        except BaseException:
            with contextlib.suppress(Error):
                del self[name]
            raise
        return array

    def _try_out(self, place: str, layout: tuple[Any, ...], data: Any, encode: bool | None) -> None:
        """Only a write finds a value that cannot be stored, and by then the old array is gone."""
        with tempfile.TemporaryDirectory() as temporary:
            folder = os.path.realpath(temporary)
            if self._catalog.is_v2:
                pathlib.Path(folder, ".zgroup").write_text('{"zarr_format": 2}')
            try:
                with Store(folder, mode="a", durable=False, framework="numpy") as trial:
                    trial._create("new", layout, data, encode)
            except ArgumentError as error:
                raise ArgumentError(str(error).replace(f"{folder}/new", place)) from None

    def __delitem__(self, name: str) -> None:
        """Remove an array, after its pending writes."""
        self._place_of(name)
        self._catalog.change(_native.store_remove_array, name)

    def resize(self, lengths: Mapping[str, int], group: str = "") -> None:
        """Give dimensions new lengths, by name, in all the arrays that are directly in a group."""
        place = self._place_of(group)
        wanted = dict(zip(lengths, lengths_of(place, "lengths", lengths.values()), strict=True))
        arrays, seen = self._arrays_in(group, set()), set()
        if unknown := wanted.keys() - {name for _, axes in arrays for name, _ in axes}:
            raise ArgumentError(f"{place}: none of its arrays has the dimension {min(unknown)!r}")
        while arrays:
            for array, axes in arrays:
                seen.add(array.name)
                if any(name in wanted for name, _ in axes):
                    array.resize([wanted.get(name, length) for name, length in axes])
            arrays = self._arrays_in(group, seen)  # those that others have created since the open

    def _arrays_in(self, group: str, seen: set[str]) -> list[tuple[WritableArray, list[Any]]]:
        """Each with the names and lengths of its dimensions."""
        self._catalog.check_complete()
        names = (name for name in (*self, *self.omitted) if name not in seen)
        arrays = [self[name] for name in names if name.rpartition("/")[0] == group]
        return [
            (each, [*zip(each.dimension_names or (), each.shape, strict=False)]) for each in arrays
        ]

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
        return FixedDict(
            (name, Attributes(stored, functools.partial(self._store_attributes, name)))
            for name, stored in super().groups.items()
        )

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
        """An array of strings is a `StringArray`, which can be indexed, assigned and resized."""
        self._catalog.store()
        version = self._catalog.version_with(name)
        if name not in version.entries and name in version.omitted:
            known = self._catalog.layouts_of_omitted(name)
            with contextlib.suppress(TypeError, AttributeError):  # it is damaged
                if known and holds_strings(known[-1]):
                    return cast(WritableArray, StringArray(self._catalog, name))
        return WritableArray(self._catalog, version.entry(name)[0])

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
