"""Opening the lists of files that servers hand to their loaders."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from ._checkpoint import Checkpoint, Path
from ._errors import FormatError
from ._ranks import Ranks


def together(ranks: Ranks | None) -> AbstractContextManager[Any]:
    return nullcontext() if ranks is None else ranks.together()


def open_files(paths: Sequence[Path], gds: str | None = None) -> list[Checkpoint]:
    """As one checkpoint, whose whole size the page cache is judged by, unless names repeat."""
    try:
        checkpoints = [Checkpoint(paths)] if paths else []
    except FormatError:
        checkpoints = [Checkpoint(path) for path in paths]
    for checkpoint in checkpoints:
        checkpoint._gds = gds
    return checkpoints
