"""Lists a chunked dataset's chunks, and corrects what HDF5 is known to list wrongly."""

from __future__ import annotations

import ctypes
import functools
import io
from collections.abc import Callable, Sequence
from typing import Any

import h5py

from .._errors import Error
from .source_file import SourceFile

_DONT_FILTER_PARTIAL_CHUNKS = 2

Listed = tuple[Sequence[int], int, int, int]
"""A chunk's first element, filter mask, offset and length."""


@functools.cache
def _counts_user_block() -> bool:
    """Older versions of HDF5 count a chunk's offset from the end of the user block."""
    with h5py.File(io.BytesIO(), "w", userblock_size=1 << 16) as file:
        offset: int = file.create_dataset("x", data=[1], chunks=(1,)).id.get_chunk_info(0)[2]
    return offset >= 1 << 16


def base_offset(dataset: Any) -> int:
    """What the listed offsets lack."""
    user_bytes: int = dataset.file.userblock_size
    return 0 if not user_bytes or _counts_user_block() else user_bytes


def leaves_edges_unfiltered(settings: Any) -> bool:
    """The filter mask does not show this option, and h5py has no call for it."""
    flags, library = ctypes.c_uint(), ctypes.PyDLL(h5py.h5p.__file__)
    if library.H5Pget_chunk_opts(ctypes.c_int64(settings.id), ctypes.byref(flags)) < 0:
        raise OSError("H5Pget_chunk_opts failed")
    return bool(flags.value & _DONT_FILTER_PARTIAL_CHUNKS)


def _is_read_from(dataset: Any, source: SourceFile, chunk: Listed) -> bool:
    try:
        dataset.id.read_direct_chunk(tuple(chunk[0]))
    except Error:
        raise
    except (OSError, RuntimeError, ValueError):  # there is no such chunk
        return False
    return source.last_offset == base_offset(dataset) + chunk[2]


def _unfolded(chunk: Listed, chunk_shape: Sequence[int], most: Sequence[int]) -> Listed:
    """`most` has the greatest lengths of the axes before the unlimited one."""
    origin, unlimited = list(chunk[0]), len(most)
    number = origin[unlimited] // chunk_shape[unlimited]
    for axis in reversed(range(unlimited)):
        number, place = divmod(number, -(-most[axis] // chunk_shape[axis]))
        origin[axis] = place * chunk_shape[axis]
    origin[unlimited] = number * chunk_shape[unlimited]
    return origin, *chunk[1:]


def each_chunk(dataset: Any, source: SourceFile, visit: Callable[[Listed], None]) -> None:
    """If the one unlimited axis is not the first, the newer file format indexes the chunks as if
    it were. HDF5 2.0 then lists them with the earlier axes folded into that one. Its reads are
    right, so reading the last chunk shows whether that has happened."""
    most = dataset.maxshape
    if most.count(None) != 1 or most[0] is None:
        dataset.id.chunk_iter(visit)
        return
    chunks: list[Listed] = []
    dataset.id.chunk_iter(chunks.append)
    if chunks and not _is_read_from(dataset, source, chunks[-1]):
        chunk_shape, earlier = dataset.chunks, most[: most.index(None)]
        chunks = [_unfolded(each, chunk_shape, earlier) for each in chunks]
        if not _is_read_from(dataset, source, chunks[-1]):
            raise OSError("it reads a chunk from another place than it lists")
    for chunk in chunks:
        visit(chunk)
