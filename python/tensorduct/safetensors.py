"""Stands in for `safetensors.safe_open`, and the file and model functions of `safetensors.torch`.

What the engine does not serve, such as TensorFlow or an Apple GPU, is handed to the original.
"""

import importlib
import os
from collections.abc import Mapping
from typing import Any

from ._engine.paths import Path
from ._errors import ArgumentError, Error, UnsupportedError
from ._frameworks.ties import tied_names, unfilled_names
from ._integration.file_lists import complete
from ._integration.read_ahead import ReadAhead
from ._loading import load
from ._loading.checkpoint import Checkpoint, catalog_of
from ._loading.remote_options import StorageOptions
from ._loading.stored_tensor import StoredTensor
from ._saving import sources
from ._saving.save import metadata_text

__all__ = ["SafetensorError", "load_file", "load_model", "safe_open", "save_file", "save_model"]

SafetensorError = Error

_FRAMEWORKS = {
    "pt": "torch",
    "torch": "torch",
    "pytorch": "torch",
    "np": "numpy",
    "numpy": "numpy",
    "flax": "jax",
    "jax": "jax",
}


def _is_served(framework: str, device: Any) -> bool:
    kind = str(device).partition(":")[0]
    on_cpu_or_cuda = device is None or isinstance(device, int) or kind in ("cpu", "cuda")
    return framework in _FRAMEWORKS and on_cpu_or_cuda


def _open_original(filename: Path, framework: str, device: Any, backend: str) -> Any:
    try:
        original = importlib.import_module("safetensors")
    except ImportError as error:
        raise UnsupportedError(
            f"{os.fsdecode(filename)}: framework {framework!r} on device {device!r} needs the "
            "safetensors package"
        ) from error
    options = {} if backend == "mmap" else {"backend": backend}
    return original.safe_open(filename, framework, device, **options)


class _Slice:
    """What `get_slice` returns. As the original's does, it outlives the `with` block."""

    def __init__(self, tensor: StoredTensor, mapped: Any, ahead: ReadAhead) -> None:
        self._tensor = tensor
        self._ahead = ahead
        self._mapped = mapped

    def get_shape(self) -> list[int]:
        return list(self._tensor.stored_shape)

    def get_dtype(self) -> str:
        return self._tensor.stored_dtype

    def __getitem__(self, index: Any) -> Any:
        if self._mapped is not None:
            return self._mapped[index]
        is_all_rows = type(index) is slice and index == slice(None) and self._tensor.shape
        if index is ... or is_all_rows:
            return self._ahead.read(self._tensor)
        try:
            return self._tensor.read(index)
        except UnsupportedError:  # a list of indices, say
            return self._tensor.read()[index]


class safe_open:
    """Opens a checkpoint, and reads tensors when asked.

    As in the original, torch tensors for the CPU are private mappings of the file unless `backend`
    is "pread", or the file is on FUSE or has CRCs to compare. Every other tensor owns its memory,
    and is read ahead once three have been asked for in sorted order or in storage order.
    """

    def __new__(
        cls,
        filename: Path,
        framework: str,
        device: Any = "cpu",
        *,
        backend: str = "mmap",
        storage_options: StorageOptions = None,
    ) -> Any:
        if _is_served(framework, device):
            return super().__new__(cls)
        return _open_original(filename, framework, device, backend)

    def __init__(
        self,
        filename: Path,
        framework: str,
        device: Any = "cpu",
        *,
        backend: str = "mmap",
        storage_options: StorageOptions = None,
    ) -> None:
        if backend not in ("mmap", "pread"):
            raise ArgumentError(f"backend is {backend!r}, but must be mmap or pread")
        framework = _FRAMEWORKS[framework]
        on_host = device is None or str(device) == "cpu"
        if on_host:  # where the original leaves JAX to choose
            device = None if framework == "jax" else "cpu"
        self._path = os.fsdecode(filename)
        self._open: Checkpoint | None = complete(
            Checkpoint(filename, device, framework=framework, storage_options=storage_options)
        )
        self._mappings = None
        if framework == "torch" and on_host and backend == "mmap":
            from ._integration.torch_mapping import Mappings

            self._mappings = Mappings(self._checkpoint)
        checkpoint, mappings = self._checkpoint, self._mappings
        self._ahead = ReadAhead(
            checkpoint, lambda name: mappings is None or not mappings.has(checkpoint[name])
        )

    def __enter__(self) -> "safe_open":
        return self

    def __exit__(self, *_: object) -> None:
        self._ahead.close()
        self._open = self._mappings = None

    @property
    def _checkpoint(self) -> Checkpoint:
        if self._open is None:
            raise ArgumentError(f"{self._path}: the file is closed")
        return self._open

    def _map(self, tensor: StoredTensor) -> Any:
        return None if self._mappings is None else self._mappings.view(tensor)

    def keys(self) -> list[str]:
        return sorted(self._checkpoint)

    def offset_keys(self) -> list[str]:
        return list(self._checkpoint)

    def metadata(self) -> dict[str, str] | None:
        is_stored = catalog_of(self._checkpoint).metadata_json is not None
        return self._checkpoint.metadata if is_stored else None

    def get_slice(self, name: str) -> _Slice:
        tensor = self._checkpoint[name]
        return _Slice(tensor, self._map(tensor), self._ahead)

    def get_tensor(self, name: str) -> Any:
        tensor = self._checkpoint[name]
        mapped = self._map(tensor)
        return self._ahead.read(tensor) if mapped is None else mapped

    def get_tensors(self) -> dict[str, Any]:
        if self._mappings is None:
            return load.load(self._checkpoint)
        tensors = {name: self._map(tensor) for name, tensor in self._checkpoint.items()}
        unmapped = [name for name, tensor in tensors.items() if tensor is None]
        return tensors | load.load(self._checkpoint, names=unmapped) if unmapped else tensors


def load_file(
    filename: Path,
    device: Any = "cpu",
    *,
    backend: str = "mmap",
    storage_options: StorageOptions = None,
) -> dict[str, Any]:
    """Load every tensor for torch. Unlike the original, also takes an index, a folder or a URL."""
    with safe_open(
        filename, "pt", device, backend=backend, storage_options=storage_options
    ) as file:
        if isinstance(file, safe_open):
            return file.get_tensors()
        # Before 0.8 the original has no get_tensors.
        return {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118


def load_model(
    model: Any,
    filename: Path,
    strict: bool = True,
    device: Any = "cpu",
    *,
    backend: str = "mmap",
    storage_options: StorageOptions = None,
) -> tuple[list[str], list[str]]:
    """Load through `load_state_dict`, with its hooks and casts; tied names are not missing.

    Returns the missing and the unexpected names. `tensorduct.load_into` needs no second copy.
    """
    stored = load_file(filename, device, backend=backend, storage_options=storage_options)
    missing, unexpected = model.load_state_dict(stored, strict=False)
    unfilled = unfilled_names(model.state_dict(), stored)
    missing = [name for name in missing if name in unfilled]
    if strict and (missing or unexpected):
        raise _StateDictError(
            f"{os.fsdecode(filename)}: Error(s) in loading state_dict for {type(model).__name__}: "
            f"missing keys {missing}, unexpected keys {unexpected}"
        )
    return missing, unexpected


def save_file(
    tensors: dict[str, Any],
    filename: Path,
    metadata: dict[str, str] | None = None,
    *,
    storage_options: StorageOptions = None,
) -> None:
    """Save atomically and durably. Also takes strided and tied tensors, and a bucket's URL."""
    path = sources.target(os.fsdecode(filename))
    if not isinstance(tensors, Mapping):
        raise ArgumentError(f"{path}: tensors must be a mapping, not {type(tensors)}")
    served = ((name, _where_served(tensor)) for name, tensor in tensors.items())
    options = sources.Options(
        format="safetensors",
        metadata=metadata_text(path, metadata),
        replace_set=False,
        copy_without_rename=True,
    )
    options = sources.with_access(path, options, storage_options)
    sources.start(path, sources.describe(path, served, None), options).wait()


def _where_served(tensor: Any) -> Any:
    kind = getattr(getattr(tensor, "device", None), "type", "cpu")
    return tensor if kind in ("cpu", "cuda", "meta") else tensor.cpu()


def save_model(
    model: Any,
    filename: Path,
    metadata: dict[str, str] | None = None,
    force_contiguous: bool = True,
    *,
    storage_options: StorageOptions = None,
) -> None:
    """Save a module's state, less what is tied. The metadata maps each name left out to its holder.

    `force_contiguous` changes nothing, since any strides can be saved.
    """
    state = model.state_dict()
    left_out = tied_names(state)
    kept = {name: tensor for name, tensor in state.items() if name not in left_out}
    metadata = (left_out | (metadata or {})) if left_out else metadata
    save_file(kept, filename, metadata, storage_options=storage_options)


class _StateDictError(ArgumentError, RuntimeError):
    """The original raises RuntimeError."""
