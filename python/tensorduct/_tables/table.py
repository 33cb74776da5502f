"""The library's table of chunks."""

from __future__ import annotations

import functools
import json
import os
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from .. import _native
from .._errors import Error, to_status

INLINE = 2**32 - 1
WHOLE_FILE = 2**64 - 1
_CHUNK = struct.Struct("=QQQII")  # a duct_chunk

Access = tuple[str | None, Callable[[], bytes | str] | None]
"""Storage options as JSON, and the function that renews them."""


class Chunks:
    """The stored chunks of one array. Each is numbered by its place in the grid, in C order."""

    def __init__(self) -> None:
        self.rows, self.data = bytearray(), bytearray()

    def add(self, index: int, offset: int, nbytes: int, file: int = 0, skipped: int = 0) -> None:
        self.rows += _CHUNK.pack(index, offset, nbytes, file, skipped)

    def add_inline(self, index: int, data: bytes) -> None:
        self.add(index, len(self.data), len(data), INLINE)
        self.data += data


Lister = Callable[[], Chunks]


def _set_chunks(handle: _native.TableHandle, node: int, chunks: Chunks) -> None:
    _native.table_set_chunks(handle, node, bytes(chunks.rows), bytes(chunks.data))


def _list_chunks(
    handle: _native.TableHandle, listers: dict[int, Lister], node: int
) -> tuple[int, int, bytes] | None:
    try:
        if lister := listers.get(node):  # or another thread has just listed them
            _set_chunks(handle, node, lister())
            listers.pop(node, None)
    except Error as error:
        return to_status(error)
    except Exception as error:
        return to_status(Error(f"its chunks cannot be listed: {type(error).__name__}: {error}"))
    return None


class Table:
    """Making one opens the file that it is made from, which is file 0, and fixes its version."""

    def __init__(self, path: str, part: str | None, access: Access) -> None:
        self.handle, self.path, self.size = _native.table_create(os.fsencode(path), part, *access)
        self._listers: dict[int, Lister] = {}
        self._node_count = 0

    def add_files(self, paths: Sequence[str], access: Access = (None, None)) -> None:
        _native.table_add_files(self.handle, tuple(map(os.fsencode, paths)), *access)

    def add(
        self,
        name: str,
        metadata: str | None,
        attributes: str | None = None,
        *,
        attribute_types: Mapping[str, str] | None = None,
        chunks: Chunks | Lister | None = None,
        problem: str | None = None,
        is_contiguous: bool = False,
    ) -> None:
        """A lister is called when the array is first read."""
        types = json.dumps(attribute_types) if attribute_types else None
        fields: Any = name, metadata, attributes, types, problem, is_contiguous
        _native.table_add_node(self.handle, *fields)
        if isinstance(chunks, Chunks):
            _set_chunks(self.handle, self._node_count, chunks)
        elif chunks:
            self._listers[self._node_count] = chunks
        self._node_count += 1

    def open(self, format: str) -> _native.CheckpointHandle:
        on_chunks = functools.partial(_list_chunks, self.handle, self._listers)
        return _native.open_table(self.handle, format, on_chunks)
