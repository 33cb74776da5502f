"""Each loader of safetensors: from a checkpoint to names and tensors that the caller may keep."""

import json
import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from checkpoints import Checkpoint, share_of
from contender import Contender

Pairs = Iterable[tuple[str, torch.Tensor]]
MIB = 1 << 20
CPUS = len(os.sched_getaffinity(0))
THREADS = sorted({max(CPUS // 2, 1), CPUS, 2 * CPUS})


def _tensorduct(module: Any, checkpoint: Checkpoint, device: str, **options: Any) -> Pairs:
    return module.load(checkpoint.folder, device, **options).items()


def _safetensors(module: Any, checkpoint: Checkpoint, device: str, backend: str = "mmap") -> Pairs:
    is_only_mapped = device == "cpu" and backend == "mmap"
    for file in checkpoint.files:
        for name, tensor in module.load_file(file, device, backend=backend).items():
            yield name, tensor.clone() if is_only_mapped else tensor


def _fastsafetensors(
    module: Any,
    checkpoint: Checkpoint,
    device: str,
    max_copy_block_size: int | None = None,
    **options: Any,
) -> Pairs:
    loader = module.SafeTensorsFileLoader(None, device, **options)
    loader.add_filenames({0: checkpoint.files})
    blocks = {"max_copy_block_size": max_copy_block_size} if max_copy_block_size else {}
    buffers = loader.copy_files_to_device(**blocks)
    yield from ((name, buffers.get_tensor(name)) for name in loader.get_keys())
    buffers.close()
    loader.close()


def _parallel_loader(module: Any, checkpoint: Checkpoint, device: str, **options: Any) -> Pairs:
    loader = module.ParallelLoader(
        None, checkpoint.files, device=device, use_tqdm_on_load=False, **options
    )
    yield from loader.iterate_weights()
    loader.close()


def _instanttensor(module: Any, checkpoint: Checkpoint, device: str, **options: Any) -> Pairs:
    with module.safe_open(list(checkpoint.files), "pt", device, **options) as file:
        yield from file.tensors()


def _runai(
    module: Any, checkpoint: Checkpoint, device: str, by_host: bool = False, **options: Any
) -> Pairs:
    with module.SafetensorsStreamer() as streamer:
        streamer.stream_files(checkpoint.files, device="cpu" if by_host else device, **options)
        yield from ((name, tensor.to(device)) for name, tensor in streamer.get_tensors())


def as_buffer(tensor: torch.Tensor) -> Any:
    """Its bytes, as kvikio takes them."""
    flat = tensor.view(-1).view(torch.uint8)
    return flat if flat.is_cuda else flat.numpy()


def _entries(path: str) -> Iterator[tuple[str, list[int], int]]:
    with open(path, "rb") as file:
        length = int.from_bytes(file.read(8), "little")
        for name, entry in json.loads(file.read(length)).items():
            if name != "__metadata__":
                yield name, entry["shape"], 8 + length + entry["data_offsets"][0]


def _kvikio(module: Any, checkpoint: Checkpoint, device: str) -> Pairs:
    """It knows no format, so this does the least that a user would have to."""
    files = [module.CuFile(path, "r") for path in checkpoint.files]
    reads = []
    for path, file in zip(checkpoint.files, files, strict=True):
        for name, shape, offset in _entries(path):
            tensor = torch.empty(shape, dtype=torch.bfloat16, device=device)
            reads.append((name, tensor, file.pread(as_buffer(tensor), file_offset=offset)))
    for name, tensor, future in reads:
        future.get()
        yield name, tensor
    for file in files:
        file.close()


OURS = Contender("tensorduct", "tensorduct", _tensorduct)
SAFETENSORS = Contender(
    "safetensors load_file", "safetensors.torch", _safetensors, {"backend": ["pread"]}
)
_FAST_KNOBS: dict[str, list[Any]] = {
    "nogds": [True],
    "FASTSAFETENSORS_ODIRECT": [0, 1],
    "max_threads": [count for count in THREADS if count != 16],
    "bbuf_size_kb": [64 << 10, 256 << 10],
}
FASTSAFETENSORS = Contender(
    "fastsafetensors",
    "fastsafetensors",
    _fastsafetensors,
    _FAST_KNOBS | {"max_copy_block_size": [16 * MIB, 64 * MIB, 256 * MIB]},
    presets=({"nogds": True, "FASTSAFETENSORS_ODIRECT": 0, "max_copy_block_size": 64 * MIB},),
)
PARALLEL_LOADER = Contender(
    "fastsafetensors ParallelLoader",
    "fastsafetensors",
    _parallel_loader,
    _FAST_KNOBS | {"queue_size": [2], "max_batch_bytes": [2048 * MIB]},
    presets=({"nogds": True, "FASTSAFETENSORS_ODIRECT": 0},),
)
INSTANTTENSOR = Contender(
    "InstantTensor",
    "instanttensor",
    _instanttensor,
    {
        "INSTANTTENSOR_BACKEND": ["MMAP", "URING_BUFFERED", "AIO"],
        "INSTANTTENSOR_CACHE_BUFFER": [1],
        "concurrency": THREADS,
        "chunk_size": [MIB, 4 * MIB, 16 * MIB],
        "io_depth": [16, 32, 128],
    },
    needs_gpu=True,
    presets=({"INSTANTTENSOR_BACKEND": "MMAP", "INSTANTTENSOR_CACHE_BUFFER": 1},),
)
RUNAI = Contender(
    "Run:ai Model Streamer",
    "runai_model_streamer",
    _runai,
    {
        "RUNAI_STREAMER_FS_STRATEGY": ["sync_buffered", "io_uring_buffered", "libaio_direct"],
        "RUNAI_STREAMER_FS_QUEUE_DEPTH": sorted({*THREADS, 64}),
        "RUNAI_STREAMER_FS_CHUNK_BYTESIZE": [2 * MIB, 16 * MIB],
        "RUNAI_STREAMER_FS_WORKERS_PER_MOUNT": [CPUS],
        "RUNAI_STREAMER_ORDERED_YIELD": [0],
        "RUNAI_STREAMER_PINNED_MEMORY_MODE": ["register"],
        "RUNAI_STREAMER_DEVICE_RING_SLOTS": [16],
        "by_host": [True],
    },
    presets=(
        {
            "RUNAI_STREAMER_FS_STRATEGY": "sync_buffered",
            "RUNAI_STREAMER_FS_CHUNK_BYTESIZE": 2 * MIB,
        },
    ),
)
KVIKIO_KNOBS: dict[str, list[Any]] = {
    "KVIKIO_COMPAT_MODE": ["ON"],
    "KVIKIO_NTHREADS": THREADS,
    "KVIKIO_TASK_SIZE": [2 * MIB, 16 * MIB],
}
KVIKIO = Contender(
    "kvikio",
    "kvikio",
    _kvikio,
    KVIKIO_KNOBS | {"KVIKIO_AUTO_DIRECT_IO_READ": ["OFF", "ON"]},
    needs_gpu=True,
    presets=({"KVIKIO_COMPAT_MODE": "ON", "KVIKIO_NTHREADS": CPUS},),
)
_RIVALS = [SAFETENSORS, FASTSAFETENSORS, PARALLEL_LOADER, INSTANTTENSOR, RUNAI, KVIKIO]
LOADERS = [OURS, *_RIVALS]
# Most rivals leave the page cache empty, which is less work than filling it for the next load.
_BYPASSING = replace(OURS, name="tensorduct, bypassing", run=partial(_tensorduct, cache="bypass"))
COLD_LOADERS = [OURS, _BYPASSING, *_RIVALS]


def _our_share(module: Any, checkpoint: Checkpoint, device: str) -> Pairs:
    return _tensorduct(module, checkpoint, device, slices=partial(share_of, checkpoint))


def _get_slices(module: Any, checkpoint: Checkpoint, device: str, by_host: bool = False) -> Pairs:
    """Not by its `pread` backend, which reads each tensor whole."""
    for path in checkpoint.files:
        with module.safe_open(path, "pt", "cpu" if by_host else device) as file:
            for name in file.keys():  # noqa: SIM118
                part = file.get_slice(name)[share_of(checkpoint, name)]
                yield name, part.to(device, copy=device == "cpu").contiguous()


def _cut(load: Any, module: Any, checkpoint: Checkpoint, device: str, **options: Any) -> Pairs:
    for name, tensor in load(module, checkpoint, device, **options):
        yield name, tensor[share_of(checkpoint, name)].clone(memory_format=torch.contiguous_format)
        if device != "cpu" and options.get("borrowed_tensors"):
            torch.cuda.synchronize()


def _cutting(loader: Contender, **knobs: list[Any]) -> Contender:
    """One that cannot slice loads each tensor whole. It may lend those, since they are not kept."""
    return replace(loader, run=partial(_cut, loader.run), knobs=loader.knobs | knobs)


OUR_SHARE = Contender("tensorduct", "tensorduct", _our_share)
GET_SLICE = Contender("safetensors get_slice", "safetensors", _get_slices, {"by_host": [True]})
SLICERS = [
    OUR_SHARE,
    GET_SLICE,
    _cutting(FASTSAFETENSORS),
    _cutting(PARALLEL_LOADER, accumulate_resident=[False], borrowed_tensors=[True]),
    _cutting(INSTANTTENSOR, copy=[False]),
    _cutting(RUNAI, owned=[False]),
    _cutting(KVIKIO),
]
