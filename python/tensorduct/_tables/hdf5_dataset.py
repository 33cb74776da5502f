"""An HDF5 dataset as Zarr metadata and a list of chunks."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

import h5py
import numpy
from h5py import h5d, h5t
from h5py._objects import phil

from . import hdf5_index
from .source_file import SourceFile
from .table import Chunks

_CODECS = {
    1: "numcodecs.zlib",
    2: "numcodecs.shuffle",
    3: "numcodecs.fletcher32",
    307: "numcodecs.bz2",
    32001: "blosc",
    32004: "hdf5_lz4",
    32015: "zstd",
}
_SHUFFLE = 2
_OTHER_FILTERS = {
    4: "szip",
    5: "n-bit",
    6: "scale-offset",
    32000: "lzf",
    32008: "bitshuffle",
    32013: "zfp",
    32026: "blosc2",
}
_OTHER_CLASSES = {
    h5t.STRING: "strings",
    h5t.COMPOUND: "compounds",
    h5t.VLEN: "sequences of varying length",
    h5t.ARRAY: "arrays",
    h5t.REFERENCE: "references",
    h5t.OPAQUE: "opaque",
}
_PIECE_BYTES = 1 << 20


class UnreadableError(Exception):
    """Says why the dataset is omitted."""


def _is_standard(stored: Any, dtype: numpy.dtype[Any]) -> bool:
    """HDF5 would convert any other layout of the bits, such as 12-bit integers, as it reads."""
    kind = stored.get_class()
    if kind == h5t.ENUM:
        return _is_standard(stored.get_super(), stored.get_super().dtype)
    if kind == h5t.BITFIELD:
        orders = ("LE", "BE")
        return any(stored == getattr(h5t, f"STD_B{8 * dtype.itemsize}{each}") for each in orders)
    if kind == h5t.INTEGER:  # a single byte has either order
        return bool(stored.get_precision() == 8 * stored.get_size() == 8 * dtype.itemsize)
    if dtype.kind == "c" and kind != h5t.COMPOUND:  # HDF5 2.0's own complex type
        part = numpy.dtype(f"{dtype.byteorder}f{dtype.itemsize // 2}")
        return bool(stored.get_super() == h5t.py_create(part))
    return bool(stored == h5t.py_create(dtype))


def _dtype_of(dataset: Any) -> numpy.dtype[Any]:
    stored = dataset.id.get_type()
    try:
        dtype: numpy.dtype[Any] = dataset.dtype
    except (TypeError, ValueError):
        dtype = numpy.dtype("V")
    if dtype.kind not in "biufc":
        kind = _OTHER_CLASSES.get(stored.get_class(), "of a type that NumPy lacks")
        raise UnreadableError(f"its elements are {kind}, not numbers")
    if dtype.itemsize > (16 if dtype.kind == "c" else 8) or not _is_standard(stored, dtype):
        raise UnreadableError(f"its numbers of {stored.get_size()} bytes have an unusual layout")
    return dtype


def _codec_of(number: int, settings: Sequence[int], itemsize: int) -> dict[str, Any]:
    if number not in _CODECS:
        name = _OTHER_FILTERS.get(number, f"number {number}")
        raise UnreadableError(f"its HDF5 filter {name} is not supported")
    if number == _SHUFFLE:
        width = settings[0] if settings else itemsize
        return {"name": _CODECS[number], "configuration": {"elementsize": width}}
    return {"name": _CODECS[number]}


def _fill_text(value: Any) -> Any:
    """Floats are given by their bits, which keeps a NaN as it is."""
    if value.dtype.kind == "c":
        return [_fill_text(value.real), _fill_text(value.imag)]
    if value.dtype.kind == "f":
        return "0x" + numpy.array(value, value.dtype.newbyteorder(">")).tobytes().hex()
    return value.item()


def _piece_shape(shape: Sequence[int], itemsize: int) -> list[int]:
    """Of the runs into which a contiguous dataset is cut, so that they are decoded in parallel."""
    piece, room = [], _PIECE_BYTES // itemsize
    for length in reversed(shape):
        count = -(-max(length, 1) // max(room, 1))
        piece.append(-(-max(length, 1) // count))
        room = room // piece[-1] if count == 1 else 0
    return piece[::-1]


class Dataset:
    """Raises UnreadableError. `shape` may exceed the dataset's own, for an unlimited dimension."""

    def __init__(self, dataset: Any, source: SourceFile, shape: Sequence[int] | None) -> None:
        self._dataset, self._source = dataset, source
        self._settings = settings = dataset.id.get_create_plist()
        self._layout = settings.get_layout()
        if self._layout == h5d.VIRTUAL:
            raise UnreadableError("it is a virtual dataset, made of others")
        if settings.get_external_count():
            raise UnreadableError("it has external storage, in other files")
        if shape is None:
            raise UnreadableError("it has a null dataspace, and so no shape")
        self._dtype, self._shape = _dtype_of(dataset), tuple(shape)
        self.is_chunked = self._layout == h5d.CHUNKED
        count = settings.get_nfilters() if self.is_chunked else 0
        filters = map(settings.get_filter, range(count))
        self._codecs = [_codec_of(each[0], each[2], self._dtype.itemsize) for each in filters]
        self._is_swapped = not self._dtype.isnative
        self._chunk_shape = (
            settings.get_chunk()
            if self.is_chunked
            else _piece_shape(shape, self._dtype.itemsize)
            if self._is_swapped and self._layout == h5d.CONTIGUOUS
            else [max(length, 1) for length in shape]
        )

    def _fill_value(self) -> Any:
        """Where HDF5 is told not to fill, h5py reads zeros."""
        fill = numpy.zeros(1, self._dtype)
        if self._settings.fill_value_defined() == h5d.FILL_VALUE_USER_DEFINED:
            self._settings.get_fill_value(fill)
        if self._settings.get_fill_time() != h5d.FILL_TIME_NEVER:
            return fill[0]
        if fill.any() and self._shape != self._dataset.shape:
            raise UnreadableError("it is shorter than its dimension, and was never filled")
        return self._dtype.type(0)

    def metadata(self, dimension_names: Sequence[str | None] | None) -> dict[str, Any]:
        endian = "big" if self._is_swapped else "little"
        fields = {
            "zarr_format": 3,
            "node_type": "array",
            "shape": self._shape,
            "data_type": self._dtype.name,
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": self._chunk_shape}},
            "chunk_key_encoding": {"name": "default"},
            "fill_value": _fill_text(self._fill_value()),
            "codecs": [{"name": "bytes", "configuration": {"endian": endian}}, *self._codecs],
        }
        return fields | ({"dimension_names": dimension_names} if dimension_names else {})

    def chunks(self) -> Chunks:
        chunks = Chunks()
        if not math.prod(self._dataset.shape):
            return chunks
        with phil:
            if self.is_chunked:
                self._list_chunked(chunks)
            elif self._layout == h5d.COMPACT:
                data = numpy.empty(self._shape, self._dtype)
                self._dataset.id.read(h5py.h5s.ALL, h5py.h5s.ALL, data, self._dataset.id.get_type())
                chunks.add_inline(0, data.tobytes())
            elif self._dataset.id.get_storage_size():
                self._list_contiguous(chunks)
        return chunks

    def _list_contiguous(self, chunks: Chunks) -> None:
        """A piece at an edge reaches into the bytes that follow, which no read uses."""
        start, itemsize = self._dataset.id.get_offset(), self._dtype.itemsize
        shape, nbytes = self._shape, math.prod(self._chunk_shape) * itemsize
        end = start + math.prod(shape) * itemsize
        strides = [math.prod(shape[axis + 1 :]) * itemsize for axis in range(len(shape))]
        origins = itertools.product(*map(range, itertools.repeat(0), shape, self._chunk_shape))
        for index, origin in enumerate(origins):
            offset = start + sum(map(operator.mul, origin, strides))
            if end <= self._source.size < offset + nbytes:
                data = self._source.read_range(offset, nbytes)
                chunks.add_inline(index, data.ljust(nbytes, b"\0"))
            else:
                chunks.add(index, offset, nbytes)

    def _list_chunked(self, chunks: Chunks) -> None:
        own_shape, chunk_shape = self._dataset.shape, self._chunk_shape
        base = hdf5_index.base_offset(self._dataset)
        counts = [-(-length // each) for length, each in zip(self._shape, chunk_shape, strict=True)]
        steps = [math.prod(counts[axis + 1 :]) for axis in range(len(counts))]
        last_whole = [length - each for length, each in zip(own_shape, chunk_shape, strict=True)]
        all_filters = (1 << len(self._codecs)) - 1
        has_raw_edges = all_filters and hdf5_index.leaves_edges_unfiltered(self._settings)

        def add(chunk: hdf5_index.Listed) -> None:
            origin, mask, offset, nbytes = chunk
            if any(map(operator.ge, origin, own_shape)):
                return
            if has_raw_edges and any(map(operator.gt, origin, last_whole)):
                mask = all_filters
            index = sum(map(operator.mul, map(operator.floordiv, origin, chunk_shape), steps))
            # The first codec is `bytes`, which is no filter.
            chunks.add(index, base + offset, nbytes, 0, (mask & all_filters) << 1)

        hdf5_index.each_chunk(self._dataset, self._source, add)
