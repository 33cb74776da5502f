"""The `chunks` and `shards` of a save, as the text that the library reads."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from .._errors import ArgumentError
from .sources import Options

Lengths = str | int | Sequence[int] | Mapping[str, int] | Literal[False] | None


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
