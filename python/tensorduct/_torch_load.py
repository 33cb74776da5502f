"""Stands in for `torch.load`. torch's own function runs, with its rules for `weights_only` and
`map_location`; only its zip reader is ours, and hands it storages that are in place already."""

import os
import re
import types
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from . import _load
from ._checkpoint import Checkpoint, Parts
from ._errors import Error, FormatError

_serialization: Any = torch.serialization


class _ArchiveError(FormatError, RuntimeError):
    """torch raises RuntimeError."""


def _usable_device(location: object) -> str | None:
    """None where torch must decide, or fail in its own words."""
    match = re.fullmatch(r"cpu|cuda(?::(\d+))?", str(location))
    if not match or (match[0] != "cpu" and int(match[1] or 0) >= torch.cuda.device_count()):
        return None
    return match[0]


def _device_for(saved_from: str | None, map_location: Any) -> str | None:
    if map_location is None or isinstance(map_location, dict):
        return _usable_device((map_location or {}).get(saved_from, saved_from))
    return None if callable(map_location) else _usable_device(map_location)


class _Reader:
    """torch's reader for everything but the storages."""

    def __init__(self, theirs: Any, storages: Checkpoint, map_location: Any) -> None:
        self._theirs = theirs
        self._storages = storages
        self._map_location = map_location
        self._loaded: dict[str, Any] | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._theirs, name)

    def _load_all(self) -> dict[str, Any]:
        """At once, and before the first is handed out: unpickling may read a tensor's values."""
        keys: dict[str | None, list[str]] = {}
        for key, storage in self._storages.items():
            keys.setdefault(_device_for(storage.device, self._map_location), []).append(key)
        # The rest go one by one, since each may be on its way to somewhere else.
        keys.pop(None, None)
        return _load.load_to_devices(self._storages, keys)

    def get_storage_from_record(self, name: str, nbytes: int, kind: Any) -> Any:
        key = name.removeprefix("data/")
        if (
            kind is not torch.UntypedStorage
            or key not in self._storages
            or self._storages[key].nbytes != nbytes
        ):
            return self._theirs.get_storage_from_record(name, nbytes, kind)
        if self._loaded is None:
            self._loaded = self._load_all()
        loaded = self._loaded.pop(key, None)
        return self._storages[key].read(device="cpu") if loaded is None else loaded


def _is_little_endian(reader: Any) -> bool:
    """torch swaps bytes on the host only."""
    if reader.has_record("byteorder"):
        return bool(reader.get_record("byteorder") == b"little")
    return bool(_serialization.get_default_load_endianness() != _serialization.LoadEndianness.BIG)


@contextmanager
def _open_reader(path: str, opened: Any, map_location: Any) -> Iterator[Any]:
    storages = problem = None
    try:
        storages = Parts([(path, 0, 0, None)])
    except Error as error:
        problem = error
    try:
        opener = _serialization._open_zipfile_reader(opened)
    except RuntimeError as error:
        raise _ArchiveError(str(problem) if problem else f"{path}: {error}") from error
    with opener as theirs:
        # A save may have replaced the file since torch opened it.
        is_same = storages is not None and os.path.samestat(
            os.fstat(opened.fileno()), os.stat(path)
        )
        if storages is None or not is_same or not _is_little_endian(theirs):
            yield theirs
            return
        with storages:
            reader = _Reader(theirs, storages, map_location)
            try:
                yield reader
            finally:
                reader._loaded = None  # a traceback must not keep a model's worth of memory


def load(
    f: Any,
    map_location: Any = None,
    pickle_module: Any = None,
    *,
    weights_only: bool | None = None,
    mmap: bool | None = None,
    **pickle_load_args: Any,
) -> Any:
    """As `torch.load`, with each storage read straight to the device that it is meant for.

    A file object, the legacy format, and `mmap` for anything but a GPU are left to torch.
    """
    original = function = _serialization.load
    if isinstance(f, str | os.PathLike) and os.path.isfile(f):
        path = os.fsdecode(f)
        # A copy of the function with one global changed, so that no other caller is affected.
        names = original.__globals__ | {
            "_open_zipfile_reader": lambda opened: _open_reader(path, opened, map_location)
        }
        function = types.FunctionType(
            original.__code__, names, None, original.__defaults__, original.__closure__
        )
        function.__kwdefaults__ = original.__kwdefaults__
        if isinstance(map_location, str | torch.device) and str(map_location).startswith("cuda"):
            mmap = False  # the mapping would only be copied from
    return function(
        f, map_location, pickle_module, weights_only=weights_only, mmap=mmap, **pickle_load_args
    )
