"""Handing tensors to the engine to be saved, for every way of saving."""

import os
import re
import struct
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NamedTuple

from .. import _frameworks, _native
from .._engine.job import Job, Progress
from .._engine.paths import names_url
from .._engine.sizes import Size, size_in_bytes
from .._errors import ArgumentError, Error, UnsupportedError
from .._frameworks.view import Span, View
from .._loading import remote_options
from .._loading.name_rules import ITEM_BYTES

Named = Collection[tuple[str, View]]
Deferred = Mapping[str, str]
"""The sources that may be copied after the call, with what errors call them."""

_NO_LIMIT = (1 << 64) - 1
# What aligning may add to each tensor in a snapshot.
_SLACK_BYTES = 4096


class Description(NamedTuple):
    """What Zarr stores of a source besides its values, as in duct_source."""

    dimension_names: tuple[str, ...]
    attributes: str
    fill_value: bytes | None
    chunk_shape: bytes | None
    shard_shape: bytes | None


Members = tuple[tuple[str, bytes], ...]
"""Keys and contents, as duct_member."""


class Options(NamedTuple):
    """As duct_save_options, in the order that the extension reads them."""

    route: str | None = None
    cache: str | None = None
    format: str | None = None
    metadata: str | None = None
    max_shard_bytes: int = 0
    atomic: bool = True
    durable: bool = True
    follow_link: bool = False
    replace_set: bool = True
    pickle: bytes | None = None
    snapshot: bool = False
    budget_bytes: int = 0
    spare: Span = Span(0, 0, 0, 0, None)
    compress: bool = False
    overwrite: bool = False
    copy_without_rename: bool = False
    module_versions: str | None = None
    remote: tuple[str | None, Callable[[], bytes | str] | None] = (None, None)
    """From `remote_options.arguments`."""
    guard: tuple[str | None, bytes | None] = (None, None)
    chunks: str | None = None
    shards: str | None = None
    members: Members = ()
    descriptions: tuple[Description, ...] = ()
    """One for each source, or none."""


class Guarded(NamedTuple):
    """In place of storage options, with the name and the version of a save's guard."""

    access: Any
    guard: tuple[str, bytes]


class _Url(str):
    """In a message, it leaves out what may be secret."""

    def __format__(self, spec: str) -> str:
        return format(re.sub(r"(?<=://)[^/]*:[^/]*@|\?.*", "", self), spec)


def target(path: str) -> str:
    has_secrets = names_url(path) and re.match(r"(https?|az|abfss?):", path, re.IGNORECASE)
    return _Url(path) if has_secrets else path


def with_access(
    path: str, options: Options, access: remote_options.StorageOptions | Guarded
) -> Options:
    if isinstance(access, Guarded):
        return with_access(path, options._replace(guard=access.guard), access.access)
    return options._replace(remote=remote_options.arguments([path], access))


def _check_name(name: object) -> None:
    if not isinstance(name, str):
        raise ArgumentError(f"its name is a {type(name).__name__}, not a string")
    if "\0" in name or name.encode(errors="replace").decode() != name:
        raise ArgumentError("its name holds NUL or a surrogate")


def describe(path: str, tensors: Iterable[tuple[Any, Any]], stream: Any) -> Named:
    named = {}
    for name, tensor in tensors:
        try:
            _check_name(name)
            source = _frameworks.source(tensor, stream)
            if source.dtype not in ITEM_BYTES:
                raise UnsupportedError(f"its dtype {source.dtype} cannot be saved")
        except Error as error:
            raise type(error)(f"{path}: tensor {name!r}: {error}") from None
        named[name] = source
    return named.items()


def _spare_for(named: Named, budget: int) -> Span:
    """On the GPU of the first tensor whose framework can lend any."""
    on_gpu = [source for _, source in named if source.on_gpu]
    wanted = min(sum(source.nbytes + _SLACK_BYTES for source in on_gpu), budget)
    return next(filter(None, (source.lend(wanted) for source in on_gpu)), Options().spare)


def with_snapshot(
    path: str, options: Options, named: Named, snapshot: str, budget: Size
) -> Options:
    if snapshot not in ("host", "gpu"):
        raise ArgumentError(f'{path}: snapshot is {snapshot!r}, but must be "host" or "gpu"')
    nbytes = _NO_LIMIT if budget is None else size_in_bytes(f"{path}: budget", budget, 0)
    spare = _spare_for(named, nbytes) if snapshot == "gpu" else options.spare
    host_bytes = max(nbytes - spare.nbytes, 1)  # 1 means none, and 0 no limit
    return options._replace(snapshot=True, budget_bytes=host_bytes, spare=spare)


def _rows(named: Named, deferred: Deferred) -> tuple[object, ...]:
    """One flat tuple, since a tuple for each of many tensors would cause garbage collections."""
    rows: list[object] = []
    for name, source in named:
        layout = f"{len(source.shape)}q"
        strides = None if source.strides is None else struct.pack(layout, *source.strides)
        rows += name, source.dtype, struct.pack(layout, *source.shape), strides
        rows += source.address, source.memory, source.stream, source.owner, deferred.get(name)
    return tuple(rows)


def start(path: str, named: Named, options: Options, progress: Progress = None) -> Job[None]:
    return start_deferring(path, named, {}, options, progress)[0]


def start_deferring(
    path: str, named: Named, deferred: Deferred, options: Options, progress: Progress = None
) -> tuple[Job[None], Job[None] | None]:
    """The save, and a job that ends when the deferred sources may change."""
    handle, _, copies = _native.save_begin(
        os.fsencode(path), _rows(named, deferred), options, False
    )
    return Job(handle, lambda: None, progress), copies and Job(copies, lambda: None, None)


def start_snapshot(named: Named, deferred: Deferred) -> tuple[Job[None], object, list[int]]:
    """Copy the tensors to pinned memory. Also returns that memory's owner, and the addresses."""
    handle, owner, addresses = _native.snapshot_begin(_rows(named, deferred))
    return Job(handle, lambda: None, None), owner, list(memoryview(addresses).cast("P"))


def save_parts(path: str, named: Named, options: Options) -> tuple[int, ...]:
    """Save each tensor as an archive of its own, in one file. Returns where each ends."""
    handle, ends, _ = _native.save_begin(os.fsencode(path), _rows(named, {}), options, True)
    return Job(handle, lambda: ends, None).wait()
