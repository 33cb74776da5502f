"""Every listing, renaming and removal in a run's folder.

A checkpoint is a file `step-N.pt`, or a folder `step-N` with dcp's `.metadata` in it. A rollback
puts `abandoned-` before the names of the later ones, or `abandoned-2-` and so on if that is in use.
"""

import fcntl
import gc
import itertools
import os
import re
import shutil
import struct
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from .._errors import ArgumentError, UnsupportedError
from .._saving.background import sync

_NAME = re.compile(r"(abandoned-(?:[1-9][0-9]*-)?)?step-(0|[1-9][0-9]*)(\.pt)?")
# pathlib keeps only one of the two slashes.
_URL = re.compile(r"([A-Za-z][A-Za-z0-9+]+):/")
_METADATA = ".metadata"
# The metadata's name during a removal. It shows that the data files beside it are to go.
_REMOVED_METADATA = ".metadata.removed"
_ANY_DATA_FILE = re.compile(r"__\d+_(?:[0-9a-f]{12}_)?\d+\.distcp")
_OUR_DATA_FILE = re.compile(r"__\d+_[0-9a-f]{12}_\d+\.distcp")
_WEIGHTS = re.compile(r"[^.].*\.(safetensors|bin|pt|pth|ckpt|gguf|np[yz]|zarr|index\.json)")
_LOCK_TRIES, _LOCK_PAUSE_SECONDS = 3, 0.05

_locks: set[int] = set()
"""The descriptors that hold this process's locks."""


def _release(descriptor: int, process: int) -> None:
    if process == os.getpid():
        _locks.discard(descriptor)
        os.close(descriptor)


def _close_inherited_locks() -> None:
    """Or a data loader's worker would keep the folder locked after its parent has ended."""
    while _locks:
        os.close(_locks.pop())


os.register_at_fork(after_in_child=_close_inherited_locks)


def _lock_call(descriptor: int, command: int, kind: int) -> object:
    request = struct.pack("hhqqi4x", kind, os.SEEK_SET, 0, 0, 0)
    return struct.unpack_from("h", fcntl.fcntl(descriptor, command, request))[0]


def _try_lock(descriptor: int) -> bool:
    """Not `flock`, which saves of shards take on their folder. Of the other kind, a folder can
    have only read locks, so this takes one and then looks for a second."""
    with suppress(OSError):  # this file system has no locks
        _lock_call(descriptor, fcntl.F_OFD_SETLK, fcntl.F_RDLCK)
        if _lock_call(descriptor, fcntl.F_OFD_GETLK, fcntl.F_WRLCK) != fcntl.F_UNLCK:
            _lock_call(descriptor, fcntl.F_OFD_SETLK, fcntl.F_UNLCK)
            return False
    return True


def exports_in(checkpoint: Path) -> list[str]:
    """The files of weights that someone has put into a sharded checkpoint's folder."""
    with suppress(OSError):
        return sorted(filter(_WEIGHTS.fullmatch, os.listdir(checkpoint)))
    return []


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
        self.unlock: Callable[[], object] = lambda: None

    def lock(self) -> None:
        """Until `unlock`, or the end of this object or of the process."""
        descriptor = os.open(self.path, os.O_RDONLY)
        _locks.add(descriptor)
        self.unlock = weakref.finalize(self, _release, descriptor, os.getpid())
        for _ in range(_LOCK_TRIES):
            if _try_lock(descriptor):
                return
            gc.collect()  # the holder may be a Checkpointer that was dropped without `close`
            time.sleep(_LOCK_PAUSE_SECONDS)
        self.unlock()
        raise ArgumentError(
            f"{self.path}: another Checkpointer saves into this folder; close that one, or use "
            "another folder. Ranks that save together need `group`"
        )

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
        prefixes = itertools.chain([""], (f"{number}-" for number in itertools.count(2)))
        targets = (self.path / f"abandoned-{each}{entry.path.name}" for each in prefixes)
        entry.path.rename(next(each for each in targets if not os.path.lexists(each)))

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
