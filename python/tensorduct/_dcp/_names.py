"""The names of the files in a distributed checkpoint's folder. This does not import torch."""

import re
from collections.abc import Iterable

METADATA = ".metadata"
# The metadata's name during a removal. It shows that the data files beside it are to go.
REMOVED_METADATA = ".metadata.removed"
# The rank, our token if the file is ours, and a number.
DATA_FILE = re.compile(r"__(\d+)_(?:([0-9a-f]{12})_)?\d+\.distcp")


def metadata_name(rank: int | None) -> str:
    return METADATA if rank is None else f"__{rank}{METADATA}"


def files_named_in(pickles: Iterable[bytes]) -> set[str]:
    """The data files that metadata names. Searched for as text, since unpickling runs code."""
    return {match[0] for each in pickles for match in DATA_FILE.finditer(each.decode("latin-1"))}


def is_ours(name: str) -> bool:
    match = DATA_FILE.fullmatch(name)
    return bool(match and match[2])


def is_managed_by(rank: int | None, name: str) -> bool:
    """Whether it is a data file, and of this rank if there is one."""
    match = DATA_FILE.fullmatch(name)
    return match is not None and rank in (None, int(match[1]))
