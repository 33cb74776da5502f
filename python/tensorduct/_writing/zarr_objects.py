"""One array's objects as a store of zarr-python, which so needs no credentials of its own."""

from __future__ import annotations

import asyncio
import errno
import json
from collections.abc import Iterable
from typing import Any, NoReturn

import numpy
import zarr
from zarr.abc.store import ByteRequest, OffsetByteRequest, RangeByteRequest, Store
from zarr.core.buffer import Buffer, BufferPrototype, default_buffer_prototype
from zarr.storage import StorePath

from .. import _native
from .._errors import MissingFileError, MissingTensorError, StorageError, UnsupportedError
from .._frameworks.base import Shape
from .catalog import StoreCatalog

_FIRST_BYTES = 1 << 20


class Objects(Store):
    """For one call. It replaces an object only if that is still as it was read."""

    supports_writes = True
    supports_deletes = supports_listing = supports_partial_writes = False
    must_keep_shape = False
    """Whether chunks are stored only while the document is unchanged."""

    def __init__(self, catalog: StoreCatalog, name: str) -> None:
        super().__init__()
        self._catalog, self._name, self._handle = catalog, name, catalog.handle()
        self._has_failed = False
        self._seen: dict[str, bytes] = {}
        self._key = "zarr.json" if self._recall("zarr.json") else ".zarray"
        if not (document := self._recall(self._key)):
            raise MissingTensorError(f"{catalog.path}: there is no array {name!r}")
        self.metadata = json.loads(document)
        self.attributes = self.metadata.get("attributes") or {}
        if self._key == ".zarray":
            self.attributes = json.loads(self._read(".zattrs") or "{}") or {}
        names = self.attributes.get("_ARRAY_DIMENSIONS")
        self.dimension_names = self.metadata.get("dimension_names", names)

    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def _read(self, key: str) -> bytes:
        """Empty if it is missing."""
        path, size = f"{self._name}/{key}", _FIRST_BYTES
        while True:
            room = numpy.empty(size, "u1")
            try:
                size = _native.read_key(self._handle, path, 0, room.ctypes.data, room.size)
            except MissingFileError:
                return b""
            if size <= room.size:
                return room[:size].tobytes()

    def _recall(self, key: str) -> bytes:
        if key not in self._seen:
            self._seen[key] = self._read(key)
        return self._seen[key]

    def _replace(self, key: str, data: bytes) -> None:
        old = self._recall(key)
        if self.must_keep_shape and self._read(self._key) != self._seen[self._key]:
            raise StorageError(errno.ESTALE, f"{self._catalog.path}: another writer is resizing it")
        _native.store_replace_key(self._catalog.store(), self._name, key, old, data)
        del self._seen[key]

    def set_document(self, document: bytes) -> None:
        old = self._seen[self._key]
        self._catalog.change(_native.store_replace_key, self._name, self._key, old, document)
        self._seen[self._key] = self._read(self._key)
        if json.loads(self._seen[self._key] or "{}").get("shape") != json.loads(document)["shape"]:
            raise StorageError(errno.ESTALE, f"{self._catalog.path}: another writer is resizing it")

    def array(self, shape: Shape | None = None) -> Any:
        metadata = {**self.metadata, "shape": shape or self.metadata["shape"]}
        plain: Any = zarr.Array.from_dict(StorePath(self), metadata).metadata
        # Every chunk is stored, since a removal could not be conditional.
        return zarr.Array(zarr.AsyncArray(plain, StorePath(self), {"write_empty_chunks": True}))

    @property
    def holds_bytes(self) -> bool:
        return "Bytes" in type(self.array().metadata.dtype).__name__

    async def get(
        self,
        key: str,
        prototype: BufferPrototype | None = None,
        byte_range: ByteRequest | None = None,
    ) -> Buffer | None:
        if not (data := await asyncio.to_thread(self._recall, key)):
            return None
        if isinstance(byte_range, RangeByteRequest):
            data = data[byte_range.start : byte_range.end]
        elif isinstance(byte_range, OffsetByteRequest):
            data = data[byte_range.offset :]
        elif byte_range:
            data = data[-byte_range.suffix :]
        return (prototype or default_buffer_prototype()).buffer.from_bytes(data)

    async def set(self, key: str, value: Buffer) -> None:
        """Not on a thread, so that none is still writing when a failure has been raised."""
        if not self._has_failed:
            self._has_failed = True
            self._replace(key, value.to_bytes())
            self._has_failed = False

    async def get_partial_values(
        self, prototype: BufferPrototype, key_ranges: Iterable[tuple[str, ByteRequest | None]]
    ) -> list[Buffer | None]:
        return [await self.get(key, prototype, part) for key, part in key_ranges]

    async def exists(self, key: str) -> bool:
        return await self.get(key) is not None

    def _refuse(self, *_: Any) -> NoReturn:
        raise UnsupportedError("this store only reads and replaces chunks")

    delete = list = list_prefix = list_dir = _refuse  # type: ignore[assignment]
