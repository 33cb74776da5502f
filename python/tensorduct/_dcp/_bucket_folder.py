"""A distributed checkpoint in a bucket, which commits by a conditional write of its metadata.

The condition is the version that the metadata had before any data was written. So once one save has
committed, no save whose files were listed before that can commit, and those files may go.
"""

import errno
import io
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from .._errors import Error, MissingFileError, StorageError
from .._loading.bucket import Bucket, Listed
from .._saving import sources
from ._bucket_files import metadata_among, named_by, unfinished_uploads, withdraw_if_broken
from ._folder import Folder
from ._names import is_managed_by, is_ours, metadata_name


class _Buffer(io.BytesIO):
    def close(self) -> None:
        """torch closes the stream before its bytes are sent."""


class BucketFolder(Folder):
    def __init__(self, bucket: Bucket) -> None:
        self.bucket, self.path = bucket, str(bucket)
        self._version = b""

    @property
    def storage_options(self) -> Any:
        return self.bucket.storage_options

    def path_of(self, name: str) -> str:
        return self.bucket.url_of(name)

    def concat_path(self, path: str | os.PathLike[str], suffix: str) -> str:
        return f"{path}/{suffix}"

    def _name_of(self, path: str | os.PathLike[str]) -> str:
        return os.fspath(path).removeprefix(f"{self.path}/")

    def mkdir(self, path: str | os.PathLike[str]) -> None:
        """A bucket has no folders."""

    def exists(self, path: str | os.PathLike[str]) -> bool:
        return bool(self.bucket.version(self._name_of(path)))

    @contextmanager
    def create_stream(self, path: str | os.PathLike[str], mode: str) -> Iterator[Any]:
        name = self._name_of(path)
        if "w" in mode:
            yield (buffer := _Buffer())
            self.bucket.write(name, buffer.getvalue())
        elif name.endswith(metadata_name(None)):  # in one piece, since a save may replace it
            yield io.BytesIO(self.bucket.read(name))
        else:
            with self.bucket.open(name) as stream:
                yield stream

    def begin(self, rank: int | None, may_replace: bool) -> None:
        self._version = self.bucket.version(metadata_name(rank)) if may_replace else b""

    def save_parts(self, name: str, named: sources.Named, durable: bool) -> tuple[int, ...]:
        url = sources.target(self.path_of(name))
        return sources.save_parts(
            url, named, sources.with_access(url, sources.Options(), self.storage_options)
        )

    def _lost(self, files: set[str]) -> StorageError:
        """For a save that is known not to be the folder's checkpoint."""
        with suppress(Error):
            self.bucket.remove(map(Listed, files))
        message = "another writer has replaced the checkpoint, or cleared this save's data"
        return StorageError(errno.ESTALE, f"{self.path}: {message}, so this save is not committed")

    def _write_metadata(self, name: str, metadata: bytes, files: set[str]) -> None:
        try:
            self.bucket.write(name, metadata, self._version)
        except StorageError as error:
            # Until the version has changed, a delayed request may still commit this save.
            if error.errno != errno.ESTALE or self.bucket.version(name) == self._version:
                raise
            with suppress(MissingFileError):
                if self.bucket.read(name) == metadata:  # by an attempt whose answer was lost
                    return
            raise self._lost(files) from error

    def commit(self, rank: int | None, metadata: bytes, files: set[str], durable: bool) -> None:
        bucket, name = self.bucket, metadata_name(rank)
        listing = bucket.listing() + unfinished_uploads(bucket)
        others = metadata_among(listing, rank) - {name}
        old, kept = named_by(bucket, [name]), files | named_by(bucket, others)
        is_whole = files <= {each.name for each in listing if not each.upload}
        # The version is compared here too, since some servers ignore conditions.
        if not is_whole or bucket.version(name) != self._version or not bucket.is_guard_unchanged():
            raise self._lost(files)
        self._write_metadata(name, metadata, files)
        if not self._version and withdraw_if_broken(bucket, name):
            raise self._lost(files)
        try:
            bucket.remove(
                each
                for each in listing
                if is_managed_by(rank, each.name)
                and (each.name in old or is_ours(each.name))
                and (each.upload or each.name not in kept)
            )
        except Error as error:
            message = f"{self.path}: the checkpoint is saved, but older data remains: {error}"
            warnings.warn(message, RuntimeWarning, 1)
