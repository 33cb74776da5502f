"""A distributed checkpoint on a file system, which commits by renaming its metadata."""

import os
import shutil
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from .._saving import sources
from .._saving.background import sync
from ._folder import Folder
from ._names import METADATA, files_named_in, is_managed_by, is_ours, metadata_name

_saving: "weakref.WeakSet[LocalFolder]" = weakref.WeakSet()
"""Those of this process's coordinators, between their plan and their commit."""


def _create_like(path: Path, old: Path | None) -> None:
    """Make an empty file with the permissions of the one that it supersedes, if any."""
    if old is None:
        return
    path.touch(0o600)
    with suppress(OSError):  # it then stays private
        about = old.stat()
        os.chown(path, -1, about.st_gid)
        shutil.copystat(old, path)
        os.chown(path, about.st_uid, -1)


class LocalFolder(Folder):
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        self._old: Path | None = None
        """The file whose permissions the new data files get."""

    def path_of(self, name: str) -> str:
        return str(self.path / name)

    def _named_files(self) -> set[str]:
        return files_named_in(map(Path.read_bytes, self.path.glob(f"*{METADATA}")))

    def _remove_unnamed(self, rank: int | None, old: set[str]) -> None:
        """What failed saves of ours left, and the `old` files, unless metadata names them."""
        names = os.listdir(self.path)  # first, so that no save can start or commit unseen
        is_alone = not any(each is not self and each.path == self.path for each in list(_saving))
        for name in sorted(set(names) - self._named_files()):
            if is_managed_by(rank, name) and (name in old or (is_ours(name) and is_alone)):
                (self.path / name).unlink(missing_ok=True)

    def begin(self, rank: int | None, may_replace: bool) -> None:
        _saving.add(self)
        self._remove_unnamed(rank, set())

    def begin_files(self, rank: int | None, prefix: str) -> None:
        metadata = self.path / metadata_name(rank)
        own = self.path.glob(f"{prefix}*.distcp")
        self._old = next(own, metadata) if metadata.exists() else None

    @contextmanager
    def create_stream(self, path: str | os.PathLike[str], mode: str) -> Iterator[Any]:
        if "w" in mode:
            _create_like(Path(path), self._old)
        with super().create_stream(path, mode) as stream:
            yield stream

    def save_parts(self, name: str, named: sources.Named, durable: bool) -> tuple[int, ...]:
        _create_like(self.path / name, self._old)  # a save keeps those of what it replaces
        return sources.save_parts(self.path_of(name), named, sources.Options(durable=durable))

    def sync(self, name: str) -> None:
        sync(self.path / name)

    def commit(self, rank: int | None, metadata: bytes, files: set[str], durable: bool) -> None:
        """Unlike the stock writer, this does not remove the old metadata before the rename."""
        old = self._named_files()
        path = self.path / metadata_name(rank)
        temporary = path.with_name(f"{path.name}.tmp")
        temporary.unlink(missing_ok=True)
        _create_like(temporary, path if path.exists() else None)
        with temporary.open("wb") as file:
            file.write(metadata)
            if durable:
                file.flush()
                os.fsync(file.fileno())
                sync(self.path)  # for the names of the data files
        temporary.replace(path)
        if durable:
            sync(self.path)
        _saving.discard(self)
        self._remove_unnamed(rank, old)
