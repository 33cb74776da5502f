"""Every listing, renaming and removal in a run's folder.

A checkpoint is a file `step-N.pt`, or a folder `step-N` with dcp's `.metadata` in it. A rollback
puts `abandoned-` before the names of the later ones.
"""

import os
import re
import shutil
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from .._errors import UnsupportedError
from .._saving.background import sync

_NAME = re.compile(r"(abandoned-)?step-(0|[1-9][0-9]*)(\.pt)?")
# pathlib keeps only one of the two slashes.
_URL = re.compile(r"([A-Za-z][A-Za-z0-9+]+):/")
_METADATA = ".metadata"
# The metadata's name during a removal. It shows that the data files beside it are to go.
_REMOVED_METADATA = ".metadata.removed"
_ANY_DATA_FILE = re.compile(r"__\d+_(?:[0-9a-f]{12}_)?\d+\.distcp")
_OUR_DATA_FILE = re.compile(r"__\d+_[0-9a-f]{12}_\d+\.distcp")


class Entry(NamedTuple):
    step: int
    is_sharded: bool
    is_abandoned: bool
    path: Path

    def is_complete(self) -> bool:
        return (self.path / _METADATA if self.is_sharded else self.path).is_file()


def _clear_unfinished(folder: Path) -> None:
    """Remove what a save or a removal left in a folder that has no metadata, and nothing else."""
    if folder.is_symlink() or not folder.is_dir() or any(folder.glob(f"*{_METADATA}")):
        return
    data_file = _ANY_DATA_FILE if (folder / _REMOVED_METADATA).exists() else _OUR_DATA_FILE
    for path in folder.iterdir():
        if data_file.fullmatch(path.name) or path.name == f"{_METADATA}.tmp":
            path.unlink(missing_ok=True)
        elif path.match(".tensorduct-*.tmp"):
            shutil.rmtree(path, ignore_errors=True)
    (folder / _REMOVED_METADATA).unlink(missing_ok=True)
    with suppress(OSError):  # it holds the user's files
        folder.rmdir()


def _remove(entry: Entry) -> None:
    if entry.path.is_symlink() or not entry.is_sharded:
        entry.path.unlink(missing_ok=True)
        return
    (entry.path / _METADATA).replace(entry.path / _REMOVED_METADATA)
    sync(entry.path)  # or a power cut could leave metadata without its data
    _clear_unfinished(entry.path)


class Folder:
    def __init__(self, path: str) -> None:
        if url := _URL.match(path):
            raise UnsupportedError(f"{url[1]}://: a Checkpointer needs a local folder, not a URL")
        self.path = Path(path).absolute()
        missing = [each for each in (self.path, *self.path.parents) if not each.exists()]
        self.path.mkdir(parents=True, exist_ok=True)
        for created in missing:
            sync(created.parent)

    def path_of(self, step: int, is_sharded: bool) -> Path:
        return self.path / (f"step-{step}" if is_sharded else f"step-{step}.pt")

    def _entries(self) -> list[Entry]:
        """Ascending, and unfinished ones too."""
        matches = filter(None, map(_NAME.fullmatch, os.listdir(self.path)))
        return sorted(
            Entry(int(match[2]), not match[3], bool(match[1]), self.path / match[0])
            for match in matches
        )

    def _complete(self) -> list[Entry]:
        return [each for each in self._entries() if each.is_complete()]

    def checkpoints(self) -> dict[int, Entry]:
        return {each.step: each for each in self._complete() if not each.is_abandoned}

    def clear_leftovers(self, in_progress: Path) -> None:
        """Of sharded checkpoints; the engine clears those of files. An error stops no save."""
        with suppress(OSError):
            for entry in self._entries():
                if entry.is_sharded and entry.path != in_progress:
                    with suppress(OSError):
                        _clear_unfinished(entry.path)

    def _abandon(self, entry: Entry) -> None:
        target = entry._replace(path=self.path / f"abandoned-{entry.path.name}")
        if target.is_complete():
            _remove(target)
        if os.path.lexists(target.path):  # the user's files keep that name in use
            target.path.rename(f"{target.path}-{os.urandom(4).hex()}")
        entry.path.rename(target.path)

    def make_latest(self, step: int, is_sharded: bool, keep: int | None) -> None:
        """For a checkpoint that has just been committed, and that this never removes."""
        saved = self.path_of(step, is_sharded)
        sync(self.path)  # for the name of a new folder
        # Ascending, so that the latest step changes only with the last rename.
        superseded = [
            each
            for each in self._complete()
            if each.step >= step and each.path != saved and not each.is_abandoned
        ]
        for entry in superseded:
            self._abandon(entry)
        if superseded:
            sync(self.path)
        others = [each for each in self._complete() if each.path != saved]
        others.sort(key=lambda each: not each.is_abandoned)
        for entry in others[: 0 if keep is None else max(len(others) + 1 - keep, 0)]:
            _remove(entry)
