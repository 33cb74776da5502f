"""An open checkpoint, and its tensors before they are read."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from . import _fresh, _native
from ._collector import collector_paused
from ._errors import ArgumentError, MissingTensorError, SliceError, UnsupportedError
from ._job import Progress
from ._selection import Shape, select

Path = str | bytes | os.PathLike[str] | os.PathLike[bytes]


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
        *,
        framework: str | None = None,
        stream: Any = None,
        route: str | None = None,
        cache: str | None = None,
        progress: Progress = None,
    ) -> Any:
        """Read `tensor[index]` into a new contiguous tensor.

        The index holds integers, slices with positive steps, None and Ellipsis. `device` and
        `framework` default to those given to `open`.
        """
        checkpoint = self._checkpoint
        try:
            slices, shape = select(self.shape, index)
        except (SliceError, UnsupportedError) as error:
            raise type(error)(f"{self.file}: tensor {self.name!r}: {error}") from None
        nbytes = self.nbytes and self.nbytes // math.prod(self.shape) * math.prod(shape)
        return _fresh.start(
            checkpoint._open_handle(),
            checkpoint.path,
            [(self.name, self.dtype, shape, nbytes)],
            slices,
            device=checkpoint._device if device is None else device,
            framework=framework or checkpoint._framework,
            stream=stream,
            route=route,
            cache=cache,
            progress=progress,
        ).wait()[self.name]

    def __getitem__(self, index: Any) -> Any:
        return self.read(index)

    def __repr__(self) -> str:
        return f"<StoredTensor {self.name!r} {self.dtype} {list(self.shape)}>"


class Checkpoint(Mapping[str, StoredTensor]):
    """Maps names to stored tensors, in storage order. Threads may share one."""

    path: str
    format: str

    def __init__(self, path: Path, device: Any = None, *, framework: str = "torch") -> None:
        self.path = path_text(path)
        self._device = device
        self._framework = framework
        handle = self._open()
        self._handle: _native.CheckpointHandle | None = handle
        self.format, self._metadata = _native.summary(handle)
        with collector_paused():
            self._entries = _native.entries(handle)

    def _open(self) -> _native.CheckpointHandle:
        return _native.open(os.fsencode(self.path))

    @property
    def metadata(self) -> dict[str, Any]:
        """Empty if the checkpoint stores none."""
        stored: dict[str, Any] = json.loads(self._metadata or "{}")
        return stored

    def close(self) -> None:
        """Close the files, once the loads in progress have ended. Tensors stay valid."""
        self._handle = None

    def _open_handle(self) -> _native.CheckpointHandle:
        handle = self._handle
        if handle is None:
            raise ArgumentError(f"{self.path}: the checkpoint is closed")
        return handle

    def _entry(self, name: str) -> _fresh.Wanted:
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


def open(path: Path, device: Any = None, *, framework: str = "torch") -> Checkpoint:
    """Open a file, an index file or a model folder, reading only its headers.

    `device` and `framework` are the defaults for reading its tensors.
    """
    return Checkpoint(path, device, framework=framework)


def opened(source: Path | Checkpoint) -> AbstractContextManager[Checkpoint]:
    """A checkpoint for one `with` block, which closes it unless it was open before."""
    return nullcontext(source) if isinstance(source, Checkpoint) else Checkpoint(source)
