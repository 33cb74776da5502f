"""The `chunks` and `shards` of a save, as the text that the library reads, and their defaults."""

import math
import operator
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

from .._errors import ArgumentError
from .sources import Options

Lengths = str | int | Sequence[int] | Mapping[str, int] | Literal[False] | None

# Below this, a chunk's file or request costs more than its bytes.
_TINY_BYTES = 64 << 10
_MERGED_BYTES = 1 << 20
_FEW_CHUNKS = 64
# Merging stores the fill values between a sparse array's chunks. Each of those took a disk block.
_MOST_GROWTH, _BLOCK_BYTES = 16, 4096
_NAMED_LENGTH = re.compile(r" *(.*?)= *(-1|[1-9]\d{0,17}) *(?:,(?=.)|$)")


def _text(subject: str, lengths: Any) -> str | None:
    if lengths is None or isinstance(lengths, str):
        return lengths
    try:
        if isinstance(lengths, Mapping):
            return ",".join(f"{k}={operator.index(v)}" for k, v in lengths.items()) or None
        if not isinstance(lengths, bool):
            each = lengths if hasattr(lengths, "__len__") else [lengths]
            return ",".join(str(operator.index(length)) for length in each)
    except TypeError:
        pass
    raise ArgumentError(
        f"{subject} is {lengths!r}, but must be whole numbers, in a sequence or by dimension name"
    )


def with_lengths(path: str, options: Options, chunks: Lengths, shards: Lengths) -> Options:
    return options._replace(
        chunks=_text(f"{path}: chunks", chunks),
        shards="none" if shards is False else _text(f"{path}: shards", shards),
    )


def merged(
    shape: Sequence[int], chunks: Sequence[int], item_bytes: int, stored_count: int | None = None
) -> tuple[int, ...]:
    """Joins many tiny chunks, along the first axes first. netCDF makes one for each time step."""
    counts = [-(-length // chunk) for length, chunk in zip(shape, chunks, strict=True)]
    nbytes = math.prod(chunks) * max(item_bytes, 1)
    count = math.prod(counts) if stored_count is None else stored_count
    is_sparse = math.prod(counts) * nbytes > _MOST_GROWTH * count * max(nbytes, _BLOCK_BYTES)
    if nbytes >= _TINY_BYTES or count <= _FEW_CHUNKS or is_sparse:
        return tuple(chunks)
    room, joined = _MERGED_BYTES // nbytes, []
    for length, chunk, along in zip(shape, chunks, counts, strict=True):
        factor = math.ceil(along / math.ceil(along / room))  # equal parts need the least padding
        joined.append(min(chunk * factor, length))
        room //= factor
    return tuple(joined)


class StringChunks:
    """Applies the lengths by dimension name to strings, which the library does not cut."""

    def __init__(self, text: str | None) -> None:
        self._text, self._used = text, set[str]()
        pairs = _NAMED_LENGTH.findall(text) if text and not _NAMED_LENGTH.sub("", text) else []
        self._lengths = {k: int(v) for k, v in pairs}

    def cut(
        self, dimensions: Sequence[str], shape: Sequence[int], chunks: Sequence[int] | None
    ) -> Sequence[int] | None:
        if self._lengths.keys().isdisjoint(dimensions):
            return chunks
        self._used.update(dimensions)
        asked = map(self._lengths.get, dimensions, chunks or shape)
        return [max(min(n, end) if n > 0 else end, 1) for n, end in zip(asked, shape, strict=True)]

    def left_for(self, dimensions_of_tensors: Iterable[Sequence[str]]) -> str | None:
        """The text without the names that only strings have, which the library would refuse."""
        if not (done := self._used.difference(*dimensions_of_tensors)):
            return self._text
        return _text("chunks", {k: v for k, v in self._lengths.items() if k not in done})
