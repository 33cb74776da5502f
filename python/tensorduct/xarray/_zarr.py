"""Describes Zarr groups by xarray's zarr back end, from the metadata that the library has read."""

from __future__ import annotations

import json
import posixpath
import re
from collections.abc import Collection
from typing import Any

import numpy
import xarray
import zarr
from xarray.backends.zarr import FillValueCoder, ZarrStore
from zarr.storage import StorePath

from .. import _native
from .._errors import ArgumentError, FormatError, MissingFileError
from .._frameworks.numpy_adapter import numpy_dtype
from .._loading.stored_tensor import StoredTensor
from ._group import Group
from ._sources import Source
from ._zarr_store import LibraryStore, read_key

_SAYS_GROUP = re.compile(rb'"node_type"\s*:\s*"group"')


class _Description(ZarrStore):
    """It has only the array that it is given, and reads no metadata."""

    def __init__(self, group: zarr.Group, arrays: dict[str, Any], fill_is_mask: bool) -> None:
        super().__init__(group, "r", use_zarr_fill_value_as_mask=fill_is_mask, cache_members=False)
        self._arrays = arrays

    @property
    def members(self) -> dict[str, Any]:
        return self._arrays


def _plain_variable(tensor: StoredTensor, fill_is_mask: bool) -> xarray.Variable:
    """For an array that only the library reads, such as one of bfloat16. It has no data yet."""
    attributes, chunks = tensor.attributes, tensor.chunk_shape or ()
    attributes.pop("_ARRAY_DIMENSIONS", None)
    if fill_is_mask and tensor.fill_value is not None:
        attributes["_FillValue"] = tensor.fill_value
    elif isinstance(attributes.get("_FillValue"), str):
        attributes["_FillValue"] = FillValueCoder.decode(attributes["_FillValue"], "f8")
    dimensions = tensor.dimension_names or ()
    encoding = {"chunks": chunks, "preferred_chunks": dict(zip(dimensions, chunks, strict=True))}
    zeros = numpy.broadcast_to(numpy.zeros((), numpy_dtype(tensor.dtype)), tensor.shape)
    return xarray.Variable(dimensions, zeros, attributes, encoding)


class Hierarchy:
    def __init__(self, source: Source, dropped: Collection[str], fill_is_mask: bool | None) -> None:
        self._source, self._dropped, self._fill_is_mask = source, dropped, fill_is_mask
        self._catalog = source.acquire().catalog
        self._store = LibraryStore(source)
        references = self._catalog.table
        self._documents: dict[str, bytes] = (
            references.documents if references else _native.documents(self._catalog.handle())
        )
        self._omitted = self._catalog.omitted
        self._groups = {name: text for name, text, why in self._catalog.nodes if why is None}
        if "" not in self._groups:
            raise FormatError(f"{self._catalog.path}: xarray needs a Zarr group, not an array")
        self._members: dict[str, dict[str, None]] = {}
        for whole in (*map(posixpath.dirname, self._documents), *self._omitted):
            parent, name = posixpath.split(whole)
            if whole not in self._groups:
                self._members.setdefault(parent, {})[name] = None

    def _document(self, path: str, name: str) -> bytes | None:
        return self._documents.get(posixpath.join(path, name))

    def _version(self, path: str) -> int:
        return 2 if self._document(path, "zarr.json") is None else 3

    def check(self, consolidated: bool | None, zarr_format: int | None) -> None:
        path, version = self._catalog.path, self._version("")
        if zarr_format not in (None, 2, 3):
            raise ArgumentError(f"zarr_format is {zarr_format!r}, but must be 2 or 3")
        if zarr_format not in (None, version):
            raise FormatError(
                f"{path}: it is read as Zarr version {version}, but zarr_format is {zarr_format}"
            )
        if not consolidated or "://" in path or self._catalog.format != "zarr":
            return
        # A local group is always walked, but a writer consolidates last, to say that it is done.
        if not (
            json.loads(self._documents["zarr.json"]).get("consolidated_metadata")
            if version == 3
            else read_key(self._source, ".zmetadata", 0, 1)
        ):
            raise FormatError(
                f"{path}: the group has no consolidated metadata, though 'consolidated' is true"
            )

    def _raise_if_damaged(self, path: str, advice: str = "") -> None:
        try:
            self._catalog.entry(path)
        except FormatError as error:
            raise FormatError(f"{error}{advice}") from None
        except (KeyError, NotImplementedError):
            pass

    def _is_omitted_group(self, path: str) -> bool:
        document = self._document(path, "zarr.json") or b""
        return self._document(path, ".zgroup") is not None or bool(_SAYS_GROUP.search(document))

    def paths_from(self, top: str) -> list[str]:
        """`top` and the groups under it, including those that cannot be read."""
        paths = [*self._groups, *filter(self._is_omitted_group, self._omitted)]
        return [top, *(each for each in paths if each and each.startswith(top and f"{top}/"))]

    def _array(self, path: str) -> Any:
        if self._version(path) == 3:
            metadata = json.loads(self._document(path, "zarr.json") or "")
        else:
            metadata = json.loads(self._document(path, ".zarray") or "")
            metadata["attributes"] = json.loads(self._document(path, ".zattrs") or "{}") or {}
        return zarr.Array.from_dict(StorePath(self._store, path), metadata)

    def _describe(
        self, path: str, version: int, arrays: dict[str, Any], fill_is_mask: bool = False
    ) -> Any:
        attributes = {} if arrays else json.loads(self._groups[path] or "{}")
        metadata = {"zarr_format": version, "attributes": attributes}
        group = zarr.Group(zarr.AsyncGroup.from_dict(StorePath(self._store, path), metadata))
        return _Description(group, arrays, fill_is_mask)

    def _variable(self, group: Group, name: str, fill_is_mask: bool) -> xarray.Variable:
        path, tensor = posixpath.join(group.path, name), group.tensor(name)
        advice = "; pass it over with drop_variables"
        if tensor is None:
            self._raise_if_damaged(path, advice)
        elif tensor.shape and None in (tensor.dimension_names or [None]):
            raise FormatError(
                f"{tensor.file}: the array does not name its dimensions, as xarray needs{advice}"
            )
        try:
            arrays = {name: self._array(path)}
            described = self._describe(group.path, self._version(path), arrays, fill_is_mask)
            variable: xarray.Variable = described.open_store_variable(name)
        except (ValueError, TypeError, KeyError) as error:
            if tensor is not None:
                return _plain_variable(tensor, fill_is_mask)
            raise FormatError(
                f"{self._catalog.path}: the array {path!r} cannot be read: "
                f"{self._omitted.get(path)}, and zarr-python says: {error}{advice}"
            ) from error
        return variable

    def group(self, path: str) -> Group:
        if path not in self._groups:
            self._raise_if_damaged(path)
            why = f": {self._omitted[path]}" if path in self._omitted else ""
            raise MissingFileError(f"{self._catalog.path}: there is no group {path!r}{why}")
        attributes = self._describe(path, self._version(path), {}).get_attrs()
        group = Group(self._source, path, attributes, {})
        for name in self._members.get(path, ()):
            whole = posixpath.join(path, name)
            if name in self._dropped or (whole in self._omitted and self._is_omitted_group(whole)):
                continue
            is_usually_mask = self._version(whole) == 2
            is_mask = is_usually_mask if self._fill_is_mask is None else self._fill_is_mask
            group.add(name, self._variable(group, name, is_mask))
            if name in group.arrays:
                group.arrays[name].can_decode &= is_mask == is_usually_mask
        return group
