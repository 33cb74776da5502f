"""An open checkpoint, and its tensors before they are read."""

from __future__ import annotations

import copy
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from . import _fresh, _native, _rules, _wanted
from ._collector import collector_paused
from ._errors import ArgumentError, Error, MissingTensorError
from ._fresh import Way
from ._job import Progress
from ._selection import Shape
from ._stream import DEFAULT_BUDGET, Pairs
from ._wanted import Names

Path = str | bytes | os.PathLike[str] | os.PathLike[bytes]
Paths = Path | Sequence[Path]


def path_text(path: Path) -> str:
    return os.path.expanduser(os.fsdecode(path))


class StoredTensor:
    """A tensor in an open checkpoint. Nothing is read until `read` or indexing."""

    name: str
    dtype: str
    """PyTorch's name for it, such as "bfloat16"."""
    shape: Shape
    nbytes: int
    stored_dtype: str
    """With `stored_shape`, the format's own terms, which count values narrower than a byte."""
    stored_shape: Shape
    file: str
    offset: int
    """Where in `file` its bytes start."""
    is_plain: bool
    """Whether they lie there as delivered: not strided, compressed or byte-swapped."""
    device: str | None
    """What it was saved from, if the format stores that."""

    def __init__(self, checkpoint: Checkpoint, name: str) -> None:
        self._checkpoint = checkpoint
        self.name, self.dtype, self.shape, self.nbytes = checkpoint._entry(name)
        stored = _native.storage(checkpoint._open_handle(), name)
        self.stored_dtype, self.stored_shape, self.file, self.offset = stored[:4]
        self.is_plain, self.device = stored[4:]

    def read(
        self,
        index: Any = ...,
        device: Any = None,
        dtype: Any = None,
        *,
        framework: str | None = None,
        stream: Any = None,
        route: str | None = None,
        cache: str | None = None,
        progress: Progress = None,
    ) -> Any:
        """Read `tensor[index]` into a new contiguous tensor.

        The index holds integers, slices with positive steps, None and Ellipsis. `device` and
        `framework` default to those given to `open`. `dtype` casts it on the way.
        """
        checkpoint = self._checkpoint
        device = _rules.by_name(checkpoint._device if device is None else device)(self.name)
        wanted = _wanted.narrowed(checkpoint, self.name, index, dtype, device)
        way = Way(framework, stream, route, cache)
        allocators = _fresh.Allocators(checkpoint, way, device)
        return _fresh.start(checkpoint, [wanted], way, allocators, progress).wait()[self.name]

    def __getitem__(self, index: Any) -> Any:
        return self.read(index)

    def __repr__(self) -> str:
        return f"<StoredTensor {self.name!r} {self.dtype} {list(self.shape)}>"


class Checkpoint(Mapping[str, StoredTensor]):
    """Maps names to stored tensors, in storage order. Threads may share one."""

    path: str
    """As given; of several files, the first."""
    format: str
    _gds: str | None = None
    """A stand-in's preference."""

    def __init__(self, path: Paths, device: Any = None, *, framework: str = "torch") -> None:
        is_several = isinstance(path, Sequence) and not isinstance(path, str | bytes)
        paths: Any = path if is_several else [path]
        self._paths = tuple(map(path_text, paths))
        self.path = self._paths[0] if self._paths else ""
        self._device = device
        self._framework = framework
        handle = self._open()
        self._handle: _native.CheckpointHandle | None = handle
        self.format, self._metadata = _native.summary(handle)
        with collector_paused():
            self._entries = _native.entries(handle)

    def _open(self) -> _native.CheckpointHandle:
        return _native.open(tuple(map(os.fsencode, self._paths)))

    @property
    def metadata(self) -> dict[str, Any]:
        """Empty if the checkpoint stores none."""
        stored: dict[str, Any] = json.loads(self._metadata or "{}")
        return stored

    def stream(
        self,
        device: Any = None,
        names: Names = None,
        dtype: Any = None,
        *,
        budget: int | str = DEFAULT_BUDGET,
        group: Any = None,
        slices: Any = None,
        framework: str | None = None,
        stream: Any = None,
        route: str | None = None,
        cache: str | None = None,
        progress: Progress = None,
    ) -> Pairs:
        """`tensorduct.stream` of this checkpoint."""
        from ._load import start_stream

        way = Way(framework, stream, route, cache)
        return start_stream(self, device, names, dtype, slices, budget, group, way, progress)

    def close(self) -> None:
        """Close the files, once the loads in progress have ended. Tensors stay valid."""
        self._handle = None

    def _open_handle(self) -> _native.CheckpointHandle:
        handle = self._handle
        if handle is None:
            raise ArgumentError(f"{self.path}: the checkpoint is closed")
        return handle

    def _kept_open(self) -> Checkpoint:
        """A twin that `close` does not reach."""
        self._open_handle()
        return copy.copy(self)

    def _begin(self, way: Way) -> _native.JobHandle:
        return _native.job_begin(self._open_handle(), way.route, way.cache, self._gds)

    def _about(self, name: str, error: Error) -> Error:
        return type(error)(f"{self[name].file}: tensor {name!r}: {error}")

    @contextmanager
    def _naming_errors(self) -> Iterator[None]:
        try:
            yield
        except Error as error:
            raise type(error)(f"{self.path}: {error}") from error.__cause__

    def _entry(self, name: str) -> tuple[str, str, Shape, int]:
        """Name, dtype, shape and bytes."""
        if name not in self._entries:
            raise MissingTensorError(f"{self.path}: there is no tensor {name!r}")
        return self._entries[name]

    def __getitem__(self, name: str) -> StoredTensor:
        return StoredTensor(self, name)

    def __contains__(self, name: object) -> bool:
        return name in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def __enter__(self) -> Checkpoint:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Checkpoint {self.path!r}: {self.format}, {len(self)} tensors>"


class Parts(Checkpoint):
    """torch.save archives within files, each given as in duct_part: path, offset, bytes, name."""

    def __init__(self, parts: Sequence[tuple[str, int, int, str | None]]) -> None:
        self._parts = parts
        super().__init__(parts[0][0])

    def _open(self) -> _native.CheckpointHandle:
        return _native.open_parts(tuple((os.fsencode(part[0]), *part[1:]) for part in self._parts))


Source = Paths | Checkpoint


def open(path: Paths, device: Any = None, *, framework: str = "torch") -> Checkpoint:
    """Open a file, an index file, a model folder or a list of files, reading only the headers.

    `device` and `framework` are the defaults for reading its tensors.
    """
    return Checkpoint(path, device, framework=framework)


def opened(source: Source) -> AbstractContextManager[Checkpoint]:
    """A checkpoint for one `with` block, which closes it unless it was open before."""
    return nullcontext(source) if isinstance(source, Checkpoint) else Checkpoint(source)
