"""An open store as zarr-python reads one, so that strings need no second set of credentials."""

from __future__ import annotations

import asyncio
from collections.abc import Iterable
from typing import Any, NoReturn

import numpy
from zarr.abc.store import ByteRequest, OffsetByteRequest, RangeByteRequest, Store
from zarr.core.buffer import Buffer, BufferPrototype, default_buffer_prototype

from .. import _native
from .._errors import MissingFileError, UnsupportedError
from ._sources import Source

# Most chunks of strings are smaller, and take one request.
_FIRST_BYTES = 4 << 20


def read_key(source: Source, key: str, start: int = 0, stop: int | None = None) -> bytes | None:
    """A negative start counts from the end. The bytes are of one fetch, and so of one version."""
    catalog = source.acquire().catalog
    if references := catalog.table:
        whole: bytes | None = references.read(key)
        return whole and whole[start:stop]
    handle, size = catalog.handle(), None
    while True:
        offset = start if start >= 0 else max((size or 0) + start, 0)
        end = stop if stop is not None else offset + _FIRST_BYTES if size is None else size
        room = numpy.empty(1 if start < 0 and size is None else max(end - offset, 1), "u1")
        try:
            found = _native.read_key(handle, key, offset, room.ctypes.data, room.size)
        except MissingFileError:
            return None
        if found == size or stop is not None or (start >= 0 and found <= end):
            return room[: max(min(found, end) - offset, 0)].tobytes()
        size = found


class LibraryStore(Store):
    supports_writes = supports_deletes = supports_listing = supports_partial_writes = False

    def __init__(self, source: Source) -> None:
        super().__init__(read_only=True)
        self._source = source

    def __eq__(self, other: object) -> bool:
        return self is other

    __hash__ = object.__hash__

    async def get(
        self,
        key: str,
        prototype: BufferPrototype | None = None,
        byte_range: ByteRequest | None = None,
    ) -> Buffer | None:
        bounds: tuple[int, ...] = ()
        if isinstance(byte_range, RangeByteRequest):
            bounds = byte_range.start, byte_range.end
        elif isinstance(byte_range, OffsetByteRequest):
            bounds = (byte_range.offset,)
        elif byte_range:
            bounds = (-byte_range.suffix,)
        data = await asyncio.to_thread(read_key, self._source, key, *bounds)
        buffer = (prototype or default_buffer_prototype()).buffer
        return None if data is None else buffer.from_bytes(data)

    async def get_partial_values(
        self, prototype: BufferPrototype, key_ranges: Iterable[tuple[str, ByteRequest | None]]
    ) -> list[Buffer | None]:
        return await asyncio.gather(*(self.get(key, prototype, part) for key, part in key_ranges))

    async def exists(self, key: str) -> bool:
        return await self.get(key, None, RangeByteRequest(0, 1)) is not None

    def _refuse(self, *_: Any) -> NoReturn:
        raise UnsupportedError("this store only reads chunks")

    set = delete = list = list_prefix = list_dir = _refuse  # type: ignore[assignment]
