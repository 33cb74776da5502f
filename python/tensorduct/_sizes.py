"""Amounts of memory, as callers write them."""

import operator

from . import _native
from ._errors import ArgumentError

Size = int | str | None
"""Bytes, or text such as "5GB", in powers of 1024."""


def size_in_bytes(subject: str, size: int | str, least: int) -> int:
    try:
        nbytes = _native.parse_size(size) if isinstance(size, str) else operator.index(size)
    except (ArgumentError, TypeError):
        nbytes = -1
    if not least <= nbytes < 1 << 63:
        raise ArgumentError(
            f'{subject} is {size!r}, but must be {least} bytes or more, or such as "5GB"'
        )
    return nbytes
