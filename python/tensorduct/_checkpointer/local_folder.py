"""A run's folder on a file system."""

import fcntl
import gc
import os
import shutil
import struct
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from .._dcp._names import DATA_FILE, METADATA, REMOVED_METADATA, is_ours
from .._errors import ArgumentError
from .._saving.background import sync
from .folder import Entry, Folder, abandoned_names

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


def _clear_unfinished(folder: Path) -> None:
    """Remove what a save or a removal left in a folder that has no metadata, and nothing else."""
    if folder.is_symlink() or not folder.is_dir() or any(folder.glob(f"*{METADATA}")):
        return
    is_to_go = DATA_FILE.fullmatch if (folder / REMOVED_METADATA).exists() else is_ours
    for path in folder.iterdir():
        if is_to_go(path.name) or path.name == f"{METADATA}.tmp":
            path.unlink(missing_ok=True)
        elif path.match(".tensorduct-*.tmp"):
            shutil.rmtree(path, ignore_errors=True)
    (folder / REMOVED_METADATA).unlink(missing_ok=True)
    with suppress(OSError):  # it holds the user's files
        folder.rmdir()


class LocalFolder(Folder):
    def __init__(self, path: str) -> None:
        self.path = Path(path).absolute()
        missing = [each for each in (self.path, *self.path.parents) if not each.exists()]
        self.path.mkdir(parents=True, exist_ok=True)
        for created in missing:
            sync(created.parent)
        self._release: Callable[[], object] = lambda: None

    def lock(self) -> None:
        """Until `unlock`, or the end of this object or of the process."""
        descriptor = os.open(self.path, os.O_RDONLY)
        _locks.add(descriptor)
        self._release = weakref.finalize(self, _release, descriptor, os.getpid())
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

    def unlock(self) -> None:
        self._release()

    def place_of(self, entry: Entry) -> Any:
        return self.path / entry.name

    def load_file(self, entry: Entry, map_location: Any, weights_only: bool | None) -> Any:
        from .._integration.torch_load import load

        return load(self.place_of(entry), map_location, weights_only=weights_only)

    def _entries(self) -> list[Entry]:
        """Ascending, and unfinished ones too."""
        return sorted(filter(None, map(Entry.named, os.listdir(self.path))))

    def _complete(self) -> list[Entry]:
        return [
            each
            for each in self._entries()
            if (self.place_of(each) / (METADATA if each.is_sharded else "")).is_file()
        ]

    def _names_in(self, entry: Entry) -> list[str]:
        with suppress(OSError):
            return os.listdir(self.place_of(entry))
        return []

    def clear_leftovers(self, in_progress: Entry) -> None:
        """The engine clears those of files."""
        with suppress(OSError):
            for entry in self._entries():
                if entry.is_sharded and entry != in_progress:
                    with suppress(OSError):
                        _clear_unfinished(self.place_of(entry))

    def _abandon(self, entry: Entry, is_surplus: bool) -> None:
        targets = (self.path / each for each in abandoned_names(entry.name))
        self.place_of(entry).rename(next(each for each in targets if not os.path.lexists(each)))

    def _remove(self, entry: Entry) -> None:
        path = self.place_of(entry)
        if path.is_symlink() or not entry.is_sharded:
            path.unlink(missing_ok=True)
            return
        (path / METADATA).replace(path / REMOVED_METADATA)
        sync(path)  # or a power cut could leave metadata without its data
        _clear_unfinished(path)

    def _sync(self) -> None:
        sync(self.path)
