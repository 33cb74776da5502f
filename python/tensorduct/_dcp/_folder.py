"""What the writer needs of a folder, be it local or in a bucket.

The data files of each save have names of their own, so the old checkpoint is whole until the
coordinator replaces the metadata.
"""

import abc
from typing import Any

from torch.distributed.checkpoint import filesystem

from .._loading.remote_options import StorageOptions
from .._saving.sources import Named


class Folder(filesystem.FileSystem, abc.ABC):
    """It is also the file system through which torch's own code reads and writes.

    `rank` is None unless each rank commits alone, and so manages only its own files.
    """

    path: Any
    """For messages, so without a URL's secrets."""

    @property
    def storage_options(self) -> StorageOptions:
        return None

    @abc.abstractmethod
    def path_of(self, name: str) -> str: ...

    @abc.abstractmethod
    def begin(self, rank: int | None, may_replace: bool) -> None:
        """On the coordinator, before any rank writes."""

    def begin_files(self, rank: int | None, prefix: str) -> None:
        """On each rank, before it writes the files whose names start with `prefix`."""

    @abc.abstractmethod
    def save_parts(self, name: str, named: Named, durable: bool) -> tuple[int, ...]:
        """As `sources.save_parts`."""

    def sync(self, name: str) -> None:
        """For a file that torch's own code has written."""

    @abc.abstractmethod
    def commit(self, rank: int | None, metadata: bytes, files: set[str], durable: bool) -> None:
        """Store the metadata, which names `files`, and remove the data files that it replaces."""
