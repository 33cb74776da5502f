"""An open checkpoint as the package uses it. Users get a `Checkpoint`, which wraps one."""

from __future__ import annotations

import errno
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

from .. import _native
from .._engine.job import Job, Request, Result
from .._engine.paths import Paths, path_text
from .._errors import ArgumentError, Error, MissingTensorError, StorageError, UnsupportedError
from .._frameworks.base import Shape
from . import hub_urls, remote_options, tables
from .options import LoadOptions
from .remote_options import StorageOptions

Entry = tuple[str, str, Shape, int]
"""A stored tensor's name, dtype, shape and bytes."""

Agreement = Callable[[dict[str, str]], dict[str, str]] | None
"""A collective, from the commits on the hub that this rank has opened to the group's."""

_MOST_RESTARTS = 10


def _absolute(path: str) -> str:
    """Not `abspath`, which would resolve ".." wrongly after a symbolic link."""
    return path if "://" in path or os.path.isabs(path) else os.path.join(os.getcwd(), path)


class Catalog:
    """The library's handle, what it lists, and the defaults for loading from it."""

    gds: str | None = None
    """A stand-in's preferred DMA driver."""
    table: Any = None
    """Of an HDF5 file: the `Hdf5File`, through which h5py can read what is omitted."""
    is_as_opened = False
    """Whether its loads fail once a Zarr array has been replaced, and so give one version."""

    def __init__(
        self,
        path: Paths,
        device: Any = None,
        framework: str = "torch",
        storage_options: StorageOptions = None,
        part: str | None = None,
    ) -> None:
        if part is not None and not (isinstance(part, str) and part.isprintable()):
            raise ArgumentError(f"part must be the prefix of some names, not {part!r}")
        self.part = part
        is_several = isinstance(path, Sequence) and not isinstance(path, str | bytes)
        paths: Any = path if is_several else [path]
        self._paths = tuple(map(path_text, paths))
        self._storage_options = storage_options
        self.device, self.framework = device, framework
        self.commits: dict[str, str] = {}
        """Of the revisions on the hub that the paths name. Opening it again takes the same."""
        self._attach()
        self._paths = tuple(map(_absolute, self._paths))  # for a worker in another directory

    def _open(self) -> _native.CheckpointHandle:
        paths = tuple(os.fsencode(hub_urls.pinned(each, self.commits)) for each in self._paths)
        remote = remote_options.arguments(self._paths, self._storage_options)
        try:
            return _native.open(paths, self.part, *remote)
        except UnsupportedError as refusal:
            if not (format := tables.format_named_by(refusal)):
                raise
        if len(paths) > 1:
            raise ArgumentError(
                f"{format} files cannot be opened together with other paths; open each alone, or "
                "join them in one kerchunk references file"
            )
        path = os.fsdecode(paths[0])
        handle, self.table = tables.open(path, format, self.part, self._storage_options, remote)
        return handle

    def _attach(self) -> None:
        handle = self._open()
        self._handle: _native.CheckpointHandle | None = handle
        self.path, self.format, self.metadata_json = _native.summary(handle)
        self.nodes = _native.nodes(handle)
        self.entries: dict[str, Entry] = _native.entries(handle)
        for index, url in enumerate(map(hub_urls.parse, self._paths)):
            if url and (pinned := hub_urls.parse(_native.pinned_path(handle, index))):
                self.commits[url.reference] = pinned.revision

    def reopen_at(self, commits: Mapping[str, str]) -> None:
        self.commits = dict(commits)
        self._attach()

    def __getstate__(self) -> dict[str, Any]:
        self.handle()
        read_anew = "_handle", "metadata_json", "nodes", "entries", "table"
        return {name: value for name, value in vars(self).items() if name not in read_anew}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._attach()

    def __enter__(self) -> Catalog:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._handle = self.table = None

    def handle(self) -> _native.CheckpointHandle:
        handle = self._handle
        if handle is None:
            raise ArgumentError(f"{self.path}: the checkpoint is closed")
        return handle

    def as_opened(self) -> Catalog:
        """A copy for one read that takes several jobs. It stays open when this one is closed."""
        self.handle()
        copy = object.__new__(type(self))
        vars(copy).update(vars(self), is_as_opened=True)
        return copy

    @property
    def omitted(self) -> dict[str, str]:
        return {name: why.decode(errors="replace") for name, _, why in self.nodes if why}

    def check_complete(self) -> None:
        """For calls that take every tensor: raises if an array is missing because it is damaged."""
        _native.check_complete(self.handle())

    def warn_of_omitted(self) -> None:
        self.check_complete()
        omitted = list(self.omitted.items())
        # A distributed checkpoint has an entry for every number in the state.
        shown = omitted[:3] if self.format == "dcp" else omitted
        for name, why in shown:
            warnings.warn(f"{self.path}: the array {name!r} is left out: {why}", stacklevel=5)
        if more := len(omitted) - len(shown):
            warnings.warn(f"{self.path}: entries left out besides these: {more}", stacklevel=5)

    def entry(self, name: str) -> Entry:
        if entry := self.entries.get(name):
            return entry
        if self.format == "zarr" and isinstance(name, str) and name.isprintable():
            with suppress(MissingTensorError, UnsupportedError):
                _native.storage(self.handle(), name)  # raises if it is damaged, or its group is
        if why := self.omitted.get(name):
            raise UnsupportedError(f"{self.path}: the array {name!r} cannot be read: {why}")
        raise MissingTensorError(f"{self.path}: there is no tensor {name!r}")

    def device_for(self, options: LoadOptions) -> Any:
        return self.device if options.device is None else options.device

    def with_path(self, error: Error) -> Error:
        return type(error)(f"{self.path}: {error}")

    def with_tensor(self, name: str, error: Error) -> Error:
        file = _native.storage(self.handle(), self.entry(name)[0])[2]
        return type(error)(f"{file}: tensor {name!r}: {error}")

    def begin(self, options: LoadOptions, conclude: Callable[[], Result]) -> Job[Result]:
        """A load with no requests yet. Add them within its `with` block."""
        route, cache = options.route, options.cache
        handle = _native.job_begin(self.handle(), route, cache, self.gds, self.is_as_opened)
        return Job(handle, conclude, options.progress)

    def start(self, requests: list[Request], options: LoadOptions, result: Result) -> Job[Result]:
        with self.begin(options, lambda: result) as job:
            job.add(requests)
        return job


class EmbeddedArchives(Catalog):
    """torch.save archives within files, each a path, an offset, bytes and a name.

    With None for a name, its storages are listed in place of its tensors.
    """

    def __init__(
        self,
        parts: Sequence[tuple[str, int, int, str | None]],
        storage_options: StorageOptions = None,
    ) -> None:
        self._parts = parts
        super().__init__(parts[0][0], storage_options=storage_options)

    def _open(self) -> _native.CheckpointHandle:
        rows = tuple((os.fsencode(part[0]), *part[1:]) for part in self._parts)
        paths = list(dict.fromkeys(part[0] for part in self._parts))
        return _native.open_parts(rows, *remote_options.arguments(paths, self._storage_options))


def opened(
    source: Paths | Catalog,
    storage_options: StorageOptions,
    part: str | None,
    agree: Agreement = None,
) -> AbstractContextManager[Catalog]:
    """A catalog for one `with` block, which closes it unless it was open before."""
    if not isinstance(source, Catalog):
        catalog = Catalog(source, storage_options=storage_options, part=part)
        catalog.is_as_opened = True
        if agree and (commits := agree(catalog.commits)) != catalog.commits:
            catalog.reopen_at(commits)
        return catalog
    if storage_options is not None:
        raise ArgumentError(f"{source.path}: it is open already; give storage_options to `open`")
    if part is not None:
        raise ArgumentError(f"{source.path}: it is open already; give part to `open`")
    if agree and agree(source.commits) != source.commits:
        raise ArgumentError(
            f"{source.path}: another rank of the group has opened another commit; name one in the "
            "URL, or pass the URL itself"
        )
    return nullcontext(source)


def again_if_replaced(source: Paths | Catalog, read: Callable[[], Result]) -> Result:
    """Start a whole read over if a save replaced the checkpoint under it.

    Open files outlive a save, but chunks do not, nor do shards beyond the descriptor budget.
    """
    for _ in range(0 if isinstance(source, Catalog) else _MOST_RESTARTS):
        try:
            return read()
        except StorageError as error:
            if error.errno != errno.ESTALE:
                raise
    return read()
