"""The file that a table is made from, as a file object for h5py."""

from __future__ import annotations

import io
import os
from collections import OrderedDict
from typing import Any

from .. import _native
from .table import Table

_LOCAL_BLOCK_BYTES = 16 << 10
_REMOTE_BLOCK_BYTES = 64 << 10  # the first has come with the file's size
_MOST_BLOCKS_AHEAD = 32
_CACHE_BYTES = 32 << 20


class SourceFile(io.RawIOBase):
    """All its reads are of the table's version of the file, or fail.

    HDF5 reads its metadata in many small pieces, so blocks are cached. Behind a URL, each miss that
    lies close behind the last one fetches twice as much.
    """

    def __init__(self, table: Table) -> None:
        self._handle, self.size, self.name = table.handle, table.size, table.path
        self._is_remote = "://" in table.path
        self._block_bytes = _REMOTE_BLOCK_BYTES if self._is_remote else _LOCAL_BLOCK_BYTES
        self._blocks: OrderedDict[int, bytes] = OrderedDict()
        self._position = self._fetched_end = 0
        self._ahead = 2
        self.last_offset = 0
        """Where the latest read began."""

    def readable(self) -> bool:
        return True

    seekable = readable

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self.size)[whence]
        return self._position

    def _fetch(self, first: int, needed: int) -> None:
        count, size = needed, self._block_bytes
        if self._is_remote and first:
            is_close = 0 <= first - self._fetched_end <= self._ahead
            self._ahead = min(2 * self._ahead, _MOST_BLOCKS_AHEAD) if is_close else 1
            count = max(needed, self._ahead)
        nbytes = min(count * size, self.size - first * size)
        data = _native.table_read(self._handle, first * size, nbytes)
        for start in range(0, nbytes, size):
            self._blocks[first + start // size] = data[start : start + size]
        self._fetched_end = first + count

    def read_range(self, offset: int, nbytes: int) -> bytes:
        """As much of it as there is."""
        size, end = self._block_bytes, min(offset + nbytes, self.size)
        if end <= offset:
            return b""
        if end - offset > size:
            return _native.table_read(self._handle, offset, end - offset)
        numbers = range(offset // size, (end - 1) // size + 1)
        parts = []
        for number in numbers:
            if number not in self._blocks:
                self._fetch(number, numbers.stop - number)
            self._blocks.move_to_end(number)
            parts.append(self._blocks[number][max(offset - number * size, 0) : end - number * size])
        while len(self._blocks) * size > _CACHE_BYTES:
            self._blocks.popitem(last=False)
        return b"".join(parts)

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")
        self.last_offset = self._position
        data = self.read_range(self._position, len(view))
        view[: len(data)] = data
        self._position += len(data)
        return len(data)
