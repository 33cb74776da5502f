"""Keeps this process from truncating a file that holds offloaded weights.

`torch.save(model.state_dict(), path)` and the like empty the file before they look at a tensor, and
that file may be the only copy. So the check has to be where files are opened.
"""

import contextlib
import functools
import gc
import os
import sys
import weakref
from collections.abc import Iterable
from typing import Any

import torch

from .. import _native
from .._errors import UnsupportedError
from .._loading.catalog import Catalog

_Version = tuple[int, int, int]

_files: "weakref.WeakKeyDictionary[object, set[_Version]]" = weakref.WeakKeyDictionary()


def _version(path: Any) -> _Version | None:
    """With the time, since a deleted file's inode may be used again."""
    with contextlib.suppress(OSError, ValueError, TypeError):
        found = os.stat(path)
        return found.st_dev, found.st_ino, found.st_mtime_ns
    return None


def _is_in_use(path: Any) -> bool:
    version = _version(path)
    return any(version in _files.get(each(), ()) for each in _files.keyrefs())


def _check(path: Any) -> None:
    if not _files or not isinstance(path, str | bytes | os.PathLike) or not _is_in_use(path):
        return
    gc.collect()  # the model may be garbage
    if _is_in_use(path):
        raise UnsupportedError(
            f"{os.fsdecode(path)}: an offloaded model reads its weights from this file, so writing "
            "over it would destroy them; save to another path, and then rename that file"
        )


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open" and arguments[2] & os.O_TRUNC:
        _check(arguments[0])


@functools.cache
def _watch_opens() -> None:
    sys.addaudithook(_audit)
    # torch.save opens its file in C++, which raises no audit event, and torch has no hook for it.
    serialization: Any = torch.serialization
    stock = serialization._open_zipfile_writer

    @functools.wraps(stock)
    def checked(name_or_buffer: Any, *args: Any, **kwargs: Any) -> Any:
        _check(name_or_buffer)
        return stock(name_or_buffer, *args, **kwargs)

    serialization._open_zipfile_writer = checked


def protect(reader: object, catalogs: Iterable[Catalog]) -> None:
    """For as long as the reader lives."""
    paths = {
        _native.storage(catalog.handle(), entry[0])[2]
        for catalog in catalogs
        for entry in catalog.entries.values()
    }
    _files[reader] = {version for each in paths if (version := _version(each))}
    _watch_opens()
