"""The objects under one URL, for checkpoints that consist of several."""

from __future__ import annotations

import copy
import errno
import io
import os
import re
import urllib.parse
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import IO, Any, NamedTuple

from .. import _native
from .._errors import ArgumentError, StorageError
from . import remote_options
from .remote_options import StorageOptions

_URL = re.compile(r"([A-Za-z][A-Za-z0-9+]+):(//|/|$)")
# The library takes a "?" in these for part of the name.
_WITHOUT_QUERY = "s3", "gs", "gcs"
_BUFFER_BYTES = 1 << 20


def is_url(path: str | os.PathLike[str]) -> bool:
    url = _URL.match(os.fspath(path))
    if url and url[2] != "//":
        raise ArgumentError(
            f"{url[1]}://: pathlib drops one of the slashes; give a URL as a string"
        )
    return bool(url)


class Listed(NamedTuple):
    name: str
    upload: bytes | None = None
    """The id of an unfinished upload."""
    age: float = 0
    """In seconds, by the server's clock."""


class Bucket:
    """Making one sends no request, and looks for no credentials."""

    def __init__(self, url: str, storage_options: StorageOptions) -> None:
        has_query = url.partition(":")[0].lower() not in _WITHOUT_QUERY
        root, mark, query = url.partition("?") if has_query else (url, "", "")
        self._given_options = storage_options
        self._is_web = url.lower().startswith("http")  # only those URLs are percent-encoded
        self._root, self._query, self._prefix = root.rstrip("/"), mark + query, ""
        self._opened: list[tuple[_native.BucketHandle, Any]] = []  # shared with the folders inside
        self.guard: tuple[str, bytes] | None = None
        """An object at the top and its version. Once it has another, no save may commit."""

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_opened": []}

    def __str__(self) -> str:
        """The URL without its password and query."""
        root = re.sub(r"^(https?://)[^/]*@", r"\1", self._root, flags=re.IGNORECASE)
        return f"{root}/{self._prefix}".removesuffix("/")

    def _open(self) -> tuple[_native.BucketHandle, Any]:
        if not self._opened:
            url = f"{self._root}/{self._query}"
            options = remote_options.Resolved(url, self._given_options)
            handle = _native.bucket_open(os.fsencode(url), *options.arguments())
            self._opened.append((handle, options))
        return self._opened[0]

    def _handle(self) -> _native.BucketHandle:
        return self._open()[0]

    @property
    def storage_options(self) -> Any:
        """For loads and saves of its objects, which then need not look for credentials again."""
        return self._open()[1]

    def _key(self, name: str) -> bytes:
        return os.fsencode(self._prefix + name)

    def url_of(self, name: str) -> str:
        inner = self._prefix + name
        return f"{self._root}/{urllib.parse.quote(inner) if self._is_web else inner}{self._query}"

    def inside(self, folder: str) -> Bucket:
        inner = copy.copy(self)
        inner._prefix, inner._opened = f"{self._prefix}{folder}/", self._opened
        return inner

    def split(self) -> tuple[Bucket, str]:
        """For the URL of one object: its folder, and its name there."""
        folder, _, name = self._root.rpartition("/")
        name = urllib.parse.unquote(name) if self._is_web else name
        return Bucket(folder + self._query, self._given_options), name

    def listing(self, uploads: bool = False) -> list[Listed]:
        """The objects at any depth, or else the unfinished uploads."""
        rows = _native.bucket_list(self._handle(), self._key(""), uploads)
        return [Listed(os.fsdecode(name), upload, age) for name, upload, age in rows]

    def names(self) -> list[str]:
        return [each.name for each in self.listing()]

    def version(self, name: str) -> bytes:
        """Empty if there is no such object."""
        return _native.bucket_version(self._handle(), self._key(name))

    def is_guard_unchanged(self) -> bool:
        if not self.guard:
            return True
        return _native.bucket_version(self._handle(), os.fsencode(self.guard[0])) == self.guard[1]

    def read_range(self, name: str, offset: int, nbytes: int) -> tuple[bytes, int]:
        """As much as there is of the range, and the object's size."""
        data, size = _native.bucket_read(self._handle(), self._key(name), offset, nbytes)
        return data[: max(size - offset, 0)], size

    def read(self, name: str) -> bytes:
        data, size = b"", _BUFFER_BYTES
        while len(data) < size:
            data, size = self.read_range(name, 0, size)
        return data

    @contextmanager
    def open(self, name: str) -> Iterator[IO[bytes]]:
        """Its reads are separate requests, so the object must not be replaced meanwhile."""
        file = _File(self, name)
        try:
            with io.BufferedReader(file, _BUFFER_BYTES) as buffered:
                yield buffered
        finally:
            if file.failure:  # torch and zipfile take a failed read for a damaged archive
                raise file.failure

    def write(self, name: str, data: bytes, version: bytes | None = None) -> None:
        """With a version, it fails with ESTALE if the object has another."""
        _native.bucket_write(self._handle(), self._key(name), data, version)

    def move(self, source: str, target: str) -> None:
        """Copies through this process. A failure may leave both."""
        _native.bucket_copy(self._handle(), self._key(source), self._key(target))
        self.remove([Listed(source)])

    def remove(self, objects: Iterable[Listed]) -> None:
        rows = tuple((self._key(each.name), each.upload) for each in objects)
        _native.bucket_remove(self._handle(), rows)

    def replaced(self, name: str) -> StorageError:
        return StorageError(errno.ESTALE, f"{self}/{name}: it was replaced while it was being read")


class _File(io.RawIOBase):
    def __init__(self, bucket: Bucket, name: str) -> None:
        self._bucket, self._name, self._position = bucket, name, 0
        self.failure: BaseException | None = None
        self._size = bucket.read_range(name, 0, 0)[1]

    def readable(self) -> bool:
        return True

    seekable = readable

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
        self._position = position
        return position

    def _next(self, nbytes: int) -> bytes:
        if (nbytes := min(nbytes, self._size - self._position)) <= 0:
            return b""
        try:
            data, size = self._bucket.read_range(self._name, self._position, nbytes)
            if size != self._size:
                raise self._bucket.replaced(self._name)
        except BaseException as error:
            self.failure = error
            raise
        self._position += nbytes
        return data

    def readall(self) -> bytes:
        return self._next(self._size)

    def readinto(self, buffer: Any) -> int:
        data = self._next(len(buffer))
        buffer[: len(data)] = data
        return len(data)
