"""Stands in for `torch.load`. torch's own function runs, with its rules for `weights_only` and
`map_location`; only its zip reader is ours, and hands it storages on their final devices."""

import functools
import os
import re
import types
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from .. import _native
from .._engine.job import Job
from .._engine.paths import names_url
from .._errors import ArgumentError, Error, UnsupportedError
from .._loading import hub_urls, new_tensors, tensor_specs
from .._loading.bucket import Bucket
from .._loading.catalog import Catalog, EmbeddedArchives
from .._loading.options import LoadOptions
from .._loading.remote_options import StorageOptions
from .._loading.stored_tensor import StoredTensor
from .torch_crcs import ArchiveError, CheckedReader
from .torch_dry_run import leaves_storages_alone

_serialization: Any = torch.serialization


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

    def __init__(
        self, theirs: Any, checked: CheckedReader, storages: Catalog, map_location: Any
    ) -> None:
        self._theirs, self._checked = theirs, checked
        self._storages = storages
        self._map_location = map_location
        self._started: dict[str, Any] | None = None
        self._jobs: list[Job[Any]] = []
        self._handed_out: dict[str, weakref.ref[torch.UntypedStorage]] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._theirs, name)

    def _start_all(self, started: dict[str, Any]) -> None:
        catalog = self._storages
        device_for = functools.cache(lambda saved: _device_for(saved, self._map_location))
        keys_on: dict[str | None, list[str]] = {}
        for key in catalog.entries:
            keys_on.setdefault(device_for(StoredTensor(catalog, key).stored_device), []).append(key)
        # The rest go one by one, since each may be on its way to somewhere else.
        keys_on.pop(None, None)
        for device, keys in keys_on.items():
            options = LoadOptions(device, names=keys)
            specs = tensor_specs.choose(catalog, options)
            allocators = new_tensors.Allocators(catalog, options)
            self._jobs.append(new_tensors.start(catalog, specs, options, allocators, started))
        # Unpickling a model takes an eighth as long as copying it to a GPU, so the two overlap
        # where that is safe.
        if not leaves_storages_alone(self._theirs.get_record("data.pkl")):
            self.wait()

    def wait(self) -> None:
        while self._jobs:
            self._jobs.pop().wait()

    def stop(self) -> None:
        """Also lets go of the memory, which a traceback must not keep."""
        while self._jobs:
            self._jobs.pop().stop()
        if self._started:
            self._started.clear()

    def get_storage_from_record(self, name: str, nbytes: int, kind: Any) -> Any:
        key = name.removeprefix("data/")
        entry = self._storages.entries.get(key)
        if kind is not torch.UntypedStorage or entry is None or entry[3] != nbytes:
            return self._checked.get_storage_from_record(name, nbytes, kind)
        if self._started is None:
            self._started = {}
            self._start_all(self._started)
        tensor = self._started.pop(key, None)
        if tensor is None:
            tensor = StoredTensor(self._storages, key).read(device="cpu")
        self._handed_out[key] = weakref.ref(tensor.untyped_storage())
        return tensor

    def check_sizes(self) -> None:
        """torch enlarges a storage that a tensor reaches past, and leaves the new part unset."""
        for key, reference in self._handed_out.items():
            storage, stored = reference(), self._storages.entries[key][3]
            if storage is not None and storage.nbytes() > stored:
                raise ArchiveError(
                    f"{self._storages.path}: a tensor needs {storage.nbytes()} bytes of the "
                    f"storage 'data/{key}', which has {stored}; the file is damaged, or the "
                    "storage had been freed when it was saved"
                )


def _is_little_endian(reader: Any) -> bool:
    """torch swaps bytes on the host only."""
    if reader.has_record("byteorder"):
        return bool(reader.get_record("byteorder") == b"little")
    return bool(_serialization.get_default_load_endianness() != _serialization.LoadEndianness.BIG)


@contextmanager
def _open_reader(
    path: str,
    open_storages: Callable[[], Catalog],
    is_unreplaced: Callable[[Any], bool],
    map_location: Any,
    opened: Any,
) -> Iterator[Any]:
    storages = problem = None
    try:
        storages = open_storages()
    except Error as error:
        problem = error
    try:
        opener = _serialization._open_zipfile_reader(opened)
    except RuntimeError as error:
        raise ArchiveError(str(problem) if problem else f"{path}: {error}") from error
    with opener as theirs:
        # A save may have replaced the file since torch opened it.
        is_same = storages is not None and is_unreplaced(opened)
        checked = CheckedReader(theirs, opened, path)
        if storages is None or not is_same or not _is_little_endian(theirs):
            yield checked
            return
        with storages:
            reader = _Reader(theirs, checked, storages, map_location)
            try:
                yield reader
                reader.wait()
                reader.check_sizes()
            finally:
                reader.stop()


@contextmanager
def _open_file_object(opened: Any) -> Iterator[Any]:
    with _serialization._open_zipfile_reader(opened) as theirs:
        yield CheckedReader(theirs, opened, str(getattr(opened, "name", "the file object")))


def _writes_through_mappings() -> bool:
    return bool(_serialization.get_default_mmap_options() == _serialization.MAP_SHARED)


def _downloaded(url: hub_urls.HubUrl) -> str:
    try:
        from huggingface_hub import hf_hub_download
    except ImportError as error:
        raise UnsupportedError(
            "tensorduct.torch.load needs the package huggingface_hub for an hf:// URL; "
            "tensorduct.load does not"
        ) from error
    return str(hf_hub_download(url.name, url.path, repo_type=url.kind[:-1], revision=url.revision))


def _torch_load_with(open_reader: Any) -> Any:
    # torch has no supported hook for this. `map_location` and `register_package` see a storage only
    # after torch has read it, `pickle_module` is refused with `weights_only`, and `skip_data` is a
    # prototype that allocates every storage on the host. With `mmap` they see an unread storage,
    # but not which record it is. Patching the module would reach other threads' calls, so this
    # runs a copy of the function in which one global is ours.
    original = _serialization.load
    names = original.__globals__ | {"_open_zipfile_reader": open_reader}
    function = types.FunctionType(
        original.__code__, names, None, original.__defaults__, original.__closure__
    )
    function.__kwdefaults__ = original.__kwdefaults__
    return function


def load(
    f: Any,
    map_location: Any = None,
    pickle_module: Any = None,
    *,
    weights_only: bool | None = None,
    mmap: bool | None = None,
    storage_options: StorageOptions = None,
    **pickle_load_args: Any,
) -> Any:
    """As `torch.load`, with each storage read straight to the device that it is meant for.

    A file object, the legacy format, and `mmap` for anything but a GPU are read by torch.
    `f` may also be a URL, which is never mapped.
    """
    if url := hub_urls.parse(f):  # torch reads the pickle, and wants a file for that
        if storage_options:
            raise ArgumentError(f"{f}: huggingface_hub downloads it, and takes no storage_options")
        f = _downloaded(url)
    elif isinstance(f, str | os.PathLike) and names_url(os.fsdecode(f)):
        folder, name = Bucket(os.fsdecode(f), storage_options).split()
        more = {"pickle_module": pickle_module, **pickle_load_args}
        return load_object(folder, name, map_location, weights_only, **more)
    open_reader: Any = _open_file_object
    if isinstance(f, str | os.PathLike) and os.path.isfile(f):
        path = os.fsdecode(f)
        open_reader = functools.partial(
            _open_reader,
            path,
            lambda: EmbeddedArchives([(path, 0, 0, None)]),
            lambda opened: os.path.samestat(os.fstat(opened.fileno()), os.stat(path)),
            map_location,
        )
        if isinstance(map_location, str | torch.device) and str(map_location).startswith("cuda"):
            mmap = False  # the mapping would only be copied from
        elif _native.is_on_fuse(os.fsencode(f)) and not _writes_through_mappings():
            mmap = False  # page faults may deadlock there
    return _torch_load_with(open_reader)(
        f, map_location, pickle_module, weights_only=weights_only, mmap=mmap, **pickle_load_args
    )


def load_object(
    bucket: Bucket, name: str, map_location: Any, weights_only: bool | None, **more: Any
) -> Any:
    """As `load`, for a file in a bucket or on a web server."""
    version = bucket.version(name)
    open_reader = functools.partial(
        _open_reader,
        f"{bucket}/{name}",
        lambda: EmbeddedArchives([(bucket.url_of(name), 0, 0, None)], bucket.storage_options),
        lambda _: True,  # the version is compared at the end
        map_location,
    )
    with bucket.open(name) as file:
        state = _torch_load_with(open_reader)(
            file, map_location, weights_only=weights_only, mmap=False, **more
        )
    if bucket.version(name) != version:
        raise bucket.replaced(name)
    return state
