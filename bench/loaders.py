"""Each contender: from a checkpoint's path to tensors that the caller may keep."""

import importlib
import importlib.util
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from checkpoints import Checkpoint

Tensors = dict[str, torch.Tensor]


@dataclass(frozen=True)
class Loader:
    name: str
    module: str
    run: Callable[[Any, Checkpoint, str], Tensors]
    """Takes the imported module, so that importing is not timed."""

    @property
    def package(self) -> str:
        return self.module.partition(".")[0]

    @property
    def is_installed(self) -> bool:
        return importlib.util.find_spec(self.package) is not None

    def prepare(self) -> Callable[[Checkpoint, str], Tensors]:
        return partial(self.run, importlib.import_module(self.module))


def with_tensorduct(module: Any, checkpoint: Checkpoint, device: str, **options: Any) -> Tensors:
    return module.load(checkpoint.folder, device=device, **options)


def with_load_file(module: Any, checkpoint: Checkpoint, device: str, **options: Any) -> Tensors:
    tensors: Tensors = {}
    for file in checkpoint.files:
        tensors |= module.load_file(file, device=device, **options)
    return tensors


def with_load_file_and_clone(module: Any, checkpoint: Checkpoint, device: str) -> Tensors:
    mapped = with_load_file(module, checkpoint, device)
    return {name: tensor.clone() for name, tensor in mapped.items()}


def with_fastsafetensors(module: Any, checkpoint: Checkpoint, device: str, direct: bool) -> Tensors:
    os.environ["FASTSAFETENSORS_ODIRECT"] = str(int(direct))
    loader = module.SafeTensorsFileLoader(None, device, nogds=True)
    loader.add_filenames({0: checkpoint.files})
    buffers = loader.copy_files_to_device(max_copy_block_size=64 << 20)
    tensors = {name: buffers.get_tensor(name) for name in loader.get_keys()}
    # The tensors are views of these buffers, which closing would free.
    next(iter(tensors.values())).buffers = (loader, buffers)
    return tensors


def with_parallel_loader(module: Any, checkpoint: Checkpoint, device: str) -> Tensors:
    os.environ["FASTSAFETENSORS_ODIRECT"] = "0"
    loader = module.ParallelLoader(
        None, checkpoint.files, device=device, nogds=True, use_tqdm_on_load=False
    )
    tensors = dict(loader.iterate_weights())
    loader.close()
    return tensors


def with_instanttensor(module: Any, checkpoint: Checkpoint, device: str, backend: str) -> Tensors:
    chosen = getattr(module.Backend, backend) if backend else None
    with module.safe_open(checkpoint.files, framework="pt", device=device, backend=chosen) as file:
        return dict(file.tensors())


def with_runai(module: Any, checkpoint: Checkpoint, device: str) -> Tensors:
    os.environ.setdefault("RUNAI_STREAMER_CONCURRENCY", str(len(os.sched_getaffinity(0))))
    with module.SafetensorsStreamer() as streamer:
        streamer.stream_files(checkpoint.files)
        return {name: tensor.to(device, copy=True) for name, tensor in streamer.get_tensors()}


OURS = Loader("tensorduct", "tensorduct", with_tensorduct)
OURS_UNCACHED = Loader(
    "tensorduct, route uncached", "tensorduct", partial(with_tensorduct, route="uncached")
)
LOAD_FILE = Loader("safetensors load_file", "safetensors.torch", with_load_file)
LOAD_FILE_PREAD = Loader(
    "safetensors load_file, pread", "safetensors.torch", partial(with_load_file, backend="pread")
)
LOAD_FILE_CLONE = Loader(
    "safetensors load_file, clone", "safetensors.torch", with_load_file_and_clone
)
RUNAI = Loader("Run:ai Model Streamer", "runai_model_streamer", with_runai)

# fastsafetensors and InstantTensor bypass the page cache unless told otherwise.
WARM_RIVALS = [
    Loader(
        "fastsafetensors, buffered", "fastsafetensors", partial(with_fastsafetensors, direct=False)
    ),
    Loader("fastsafetensors ParallelLoader, buffered", "fastsafetensors", with_parallel_loader),
    Loader("InstantTensor, mmap", "instanttensor", partial(with_instanttensor, backend="MMAP")),
    Loader(
        "InstantTensor, buffered io_uring",
        "instanttensor",
        partial(with_instanttensor, backend="URING_BUFFERED"),
    ),
    RUNAI,
]
COLD_RIVALS = [
    Loader(
        "fastsafetensors, O_DIRECT", "fastsafetensors", partial(with_fastsafetensors, direct=True)
    ),
    Loader("InstantTensor, O_DIRECT", "instanttensor", partial(with_instanttensor, backend="")),
    RUNAI,
]
