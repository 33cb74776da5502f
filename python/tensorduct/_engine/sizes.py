"""Amounts of memory, as callers write them."""

import operator

from .. import _native
from .._errors import ArgumentError

Size = int | str | None
"""Bytes, or text such as "5GB", in powers of 1024. Only in `max_shard_size` is "GB" decimal."""


def size_in_bytes(subject: str, size: int | str, least: int, is_of_shard: bool = False) -> int:
    try:
        nbytes = (
            _native.parse_size(size, is_of_shard) if isinstance(size, str) else operator.index(size)
        )
    except (ArgumentError, TypeError):
        nbytes = -1
    if not least <= nbytes < 1 << 63:
        kind = "the float " if isinstance(size, float) else ""
        raise ArgumentError(
            f'{subject} is {kind}{size!r}, but must be {least} bytes or more, or such as "5GB"'
            + ("; pass an int" if kind else "")
        )
    return nbytes
