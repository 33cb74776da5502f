"""Stands in for `fastsafe_open`, `SafeTensorsFileLoader` and `ParallelLoader` of fastsafetensors.

`nogds` and `use_fgds` are preferences for route `auto`. The arguments that tune the original's
buffers and threads are taken and ignored. Other frameworks than PyTorch go to the original.
"""

import importlib
import itertools
from collections.abc import Callable
from typing import Any

from .._errors import ArgumentError, MissingTensorError, UnsupportedError
from .._integration.file_lists import open_at, open_files
from .._loading.checkpoint import Checkpoint
from .._loading.options import DEFAULT_BUDGET
from .._loading.process_group import ranks_of, together
from .._loading.tensor_specs import Pairs
from ._buffer import DType, FilesBufferOnDevice, SingleGroup, TensorWrapper

__all__ = [
    "DType",
    "FilesBufferOnDevice",
    "ParallelLoader",
    "SafeTensorsFileLoader",
    "SingleGroup",
    "fastsafe_open",
]

_TORCH = "pt", "pytorch", "torch"


def _gds(nogds: bool, use_fgds: bool) -> str | None:
    return "off" if nogds else "fgds" if use_fgds else None


class _StandIn:
    def __new__(cls, *arguments: Any, **keywords: Any) -> Any:
        code = cls.__init__.__code__
        given = (
            dict(zip(code.co_varnames[1 : code.co_argcount], arguments, strict=False)) | keywords
        )
        if given.get("framework", "pt") in _TORCH:
            return super().__new__(cls)
        try:
            original = importlib.import_module("fastsafetensors")
        except ImportError as error:
            raise UnsupportedError(
                f"framework {given['framework']!r} needs the fastsafetensors package"
            ) from error
        return getattr(original, cls.__name__)(*arguments, **keywords)


class SafeTensorsFileLoader(_StandIn):
    """Each rank of `pg` loads its own files, and hands their tensors to the others on request."""

    def __init__(
        self,
        pg: Any,
        device: str = "cpu",
        bbuf_size_kb: int = 16 * 1024,
        max_threads: int = 16,
        nogds: bool = False,
        set_numa: bool = True,
        disable_cache: bool = True,
        debug_log: bool = False,
        framework: str = "pytorch",
        use_fgds: bool = False,
        **kwargs: Any,
    ) -> None:
        self._group, self._device, self._gds = pg, device, _gds(nogds, use_fgds)
        self._files: dict[str, tuple[Checkpoint, int]] = {}
        self._commits: dict[str, str] = {}
        self._keep: Callable[[str], bool] | None = None

    def reset(self) -> None:
        self._files, self._commits = {}, {}

    def close(self) -> None:
        self.reset()

    def set_tensor_filter(self, keep_tensor: Callable[[str], bool] | None) -> None:
        self._keep = keep_tensor

    def add_filenames(self, filenames: dict[int, list[str]]) -> None:
        """By the rank that is to read them. Every rank opens every header."""
        for turn in itertools.zip_longest(*filenames.values()):
            for rank, path in zip(filenames, turn, strict=True):
                if path is not None:
                    self._files[path] = open_at(path, self._commits), rank

    def get_keys(self) -> list[str]:
        names = (name for checkpoint, _ in self._files.values() for name in checkpoint)
        return list(dict.fromkeys(filter(self._keep or (lambda _: True), names)))

    def get_shape(self, tensor_name: str) -> list[int]:
        if self._keep is not None and not self._keep(tensor_name):
            raise ArgumentError(f"tensor {tensor_name!r} is filtered out")
        holders = (each for each, _ in self._files.values() if tensor_name in each)
        if (holder := next(holders, None)) is None:
            raise MissingTensorError(f"none of {list(self._files)} has a tensor {tensor_name!r}")
        return list(holder[tensor_name].stored_shape)

    def copy_files_to_device(
        self,
        dtype: Any = DType.AUTO,
        use_buf_register: bool = True,
        max_copy_block_size: int = 16 * 1024 * 1024 * 1024,
        allow_inflight: bool = False,
        borrowed_tensors: bool = False,
    ) -> FilesBufferOnDevice:
        ranks = ranks_of(self._group, self._device)
        with together(ranks):
            if ranks and (commits := ranks.agree_on(self._commits)) != self._commits:
                self._commits = commits
                for path, (_, rank) in self._files.items():
                    self._files[path] = open_at(path, commits), rank
            files = sorted(self._files.values(), key=lambda file: (file[1], file[0].path))
            return FilesBufferOnDevice(files, self._keep, ranks, self._device, dtype, self._gds)


class fastsafe_open(_StandIn):
    """Loads one or more files at once. The tensors outlive the `with` block."""

    def __init__(
        self,
        filenames: str | list[str] | dict[int, list[str]],
        framework: str = "pt",
        pg: Any = None,
        device: str = "cpu",
        nogds: bool = False,
        debug_log: bool = False,
        max_copy_block_size: int = 16 * 1024 * 1024 * 1024,
        use_fgds: bool = False,
    ) -> None:
        if not isinstance(filenames, dict):
            filenames = {0: list(filenames) if isinstance(filenames, list | tuple) else [filenames]}
        self.loader = SafeTensorsFileLoader(pg, device, nogds=nogds, use_fgds=use_fgds)
        with together(ranks_of(pg, device)):
            self.loader.add_filenames(filenames)
        self.fb = self.loader.copy_files_to_device()

    def metadata(self) -> dict[str, dict[str, str]]:
        return {path: checkpoint.metadata for path, (checkpoint, _) in self.loader._files.items()}

    def keys(self) -> list[str]:
        return list(self.fb.key_to_rank_lidx)

    def get_tensor_wrapped(self, name: str) -> TensorWrapper:
        return self.fb.get_tensor_wrapped(name)

    def get_tensor(self, name: str) -> Any:
        return self.fb.get_tensor(name)

    def __enter__(self) -> "fastsafe_open":
        return self

    def __exit__(self, exc_type: object, exc_value: object, tb: object) -> None:
        self.fb.close()
        self.loader.close()


class ParallelLoader(_StandIn):
    """`tensorduct.stream` of a list of files. Every tensor is the caller's to keep."""

    def __init__(
        self,
        pg: Any,
        hf_weights_files: list[str],
        max_concurrent_producers: int = 1,
        queue_size: int = 0,
        use_tqdm_on_load: bool = True,
        device: str = "cpu",
        bbuf_size_kb: int = 16 * 1024,
        max_threads: int = 16,
        nogds: bool = False,
        set_numa: bool = True,
        debug_log: bool = False,
        framework: str = "pytorch",
        tensor_filter: Callable[[str], bool] | None = None,
        all_local: bool = False,
        max_batch_bytes: int | None = None,
        use_chunk_budget_as_allocation_size: bool = False,
        device_memory_budget: int | None = None,
        accumulate_resident: bool = True,
        resident_tensor: Callable[[str], bool] | None = None,
        use_fgds: bool = False,
        broadcast_run_bytes: int = 16 << 20,
        broadcast_run_tensors: int = 64,
        overlap_io: bool = True,
        borrowed_tensors: bool = False,
        **kwargs: Any,
    ) -> None:
        self._ranks = ranks_of(None if all_local else pg, device)
        self._paths, self._gds = list(hf_weights_files), _gds(nogds, use_fgds)
        self._device, self._keep = device, tensor_filter or (lambda _: True)
        self._has_bar = use_tqdm_on_load and not (self._ranks and self._ranks.rank)
        batches = max(queue_size + 2, 1)
        self._budget = min(DEFAULT_BUDGET, batches * (max_batch_bytes or DEFAULT_BUDGET))
        self._memory = device_memory_budget
        self._stays = resident_tensor or (lambda _: accumulate_resident)

    def _budget_beside(self, chosen: list[tuple[Checkpoint, list[str]]]) -> int:
        """What `device_memory_budget` leaves, once the tensors that stay have been counted."""
        if self._memory is None:
            return self._budget
        sizes = (each[name].nbytes for each, names in chosen for name in filter(self._stays, names))
        if (staying := sum(sizes)) > self._memory:
            raise ArgumentError(
                f"{self._paths[0]}: the tensors that stay take {staying} bytes, which is more than "
                f"the device_memory_budget of {self._memory}"
            )
        return max(1, min(self._budget, self._memory - staying))

    def iterate_weights(self) -> Pairs:
        with together(self._ranks):
            checkpoints = open_files(self._paths, self._gds)
            chosen = [(each, list(filter(self._keep, each))) for each in checkpoints]
            budget = self._budget_beside(chosen)
        group = self._ranks and self._ranks.group
        for checkpoint, names in chosen:
            yield from checkpoint.stream(
                self._device, names, budget=budget, group=group, progress=self._has_bar
            )

    def close(self) -> None:
        """The files are open only while `iterate_weights` runs."""
