"""The measurements of Zarr. Each has a process of its own; rates are in GB/s of values."""

import math
import os
import random
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy
import torch
from checkpoints import Checkpoint, Shapes
from probes import repeated_rates

import tensorduct

Index = tuple[Any, ...]
SIDE, PATCH, BATCH, BATCHES = 1024, 128, 64, 20

_BYTES = {"name": "bytes", "configuration": {"endian": "little"}}
_ZSTD = {"name": "zstd", "configuration": {"level": 0, "checksum": False}}
_LZ4 = {"name": "blosc", "configuration": {"cname": "lz4", "clevel": 5, "shuffle": "shuffle"}}
_SHARDS = {"chunk_shape": [1, 64, 64], "codecs": [_BYTES, _ZSTD]}
# A chunk's shape, and its codecs. The first three are whole maps of 4 MiB.
LAYOUTS: dict[str, tuple[list[int], list[Any]]] = {
    "raw": ([1, SIDE, SIDE], [_BYTES]),
    "blosc-lz4": ([1, SIDE, SIDE], [_BYTES, _LZ4]),
    "zstd": ([1, SIDE, SIDE], [_BYTES, _ZSTD]),
    "blosc-lz4, in tiles": ([16, 256, 256], [_BYTES, _LZ4]),
    "zstd, in shards": ([16, SIDE, SIDE], [{"name": "sharding_indexed", "configuration": _SHARDS}]),
}


def _field(first: int, count: int, device: str) -> torch.Tensor:
    """Smooth maps with noise in their low bits, made of whole numbers so that devices agree."""
    time = torch.arange(first, first + count, device=device).view(-1, 1, 1)
    row = torch.arange(SIDE, device=device)
    noise = ((time * SIDE + row.view(-1, 1)) * SIDE + row).mul_(0x5851F42D4C957F2D)
    noise = (noise ^ noise >> 29).mul_(0x5851F42D4C957F2D) >> 58
    return (17000 + (row - time).abs() + row.view(-1, 1) + noise).float() / 64


@dataclass(frozen=True)
class Array:
    path: Path
    maps: int
    ratio: float

    @property
    def nbytes(self) -> int:
        return 4 * self.maps * SIDE**2

    def check(self, tensor: torch.Tensor) -> None:
        assert tensor.shape == (self.maps, SIDE, SIDE)
        for number in {0, self.maps - 1, *random.sample(range(self.maps), min(self.maps, 16))}:
            assert tensor[number].equal(_field(number, 1, str(tensor.device))[0])


def _in_tensorstore(path: Path, **more: Any) -> Any:
    import tensorstore

    spec = {"driver": "zarr3", "kvstore": {"driver": "file", "path": str(path)}}
    return tensorstore.open(spec | more).result()


def write_array(path: Path, layout: str, gigabytes: float) -> Array:
    """By tensorstore, which leaves it in the page cache."""
    maps, (chunks, codecs) = math.ceil(gigabytes * 1e9 / 4 / SIDE**2 / 16) * 16, LAYOUTS[layout]
    grid = {"name": "regular", "configuration": {"chunk_shape": chunks}}
    metadata = {"shape": [maps, SIDE, SIDE], "data_type": "float32", "chunk_grid": grid}
    store = _in_tensorstore(path, metadata=metadata | {"codecs": codecs}, create=True)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    for first in range(0, maps, 16):
        store[first : first + 16] = _field(first, 16, device).cpu().numpy()
    stored = sum(each.stat().st_size for each in path.rglob("*") if each.is_file())
    return Array(path, maps, 4 * maps * SIDE**2 / stored)


def _opened(reader: str, path: Path, cache_bytes: int) -> Any:
    if reader == "tensorstore":
        context = {"cache_pool": {"total_bytes_limit": cache_bytes}}
        return _in_tensorstore(path, context=context, recheck_cached_data="open")
    import zarr

    zarr.config.set({"async.concurrency": 64})
    return zarr.open_array(path, mode="r")


def array_rates(reader: str, array: Array, device: str, calls: int) -> list[float]:
    def read() -> torch.Tensor:
        if reader == "tensorduct":
            return tensorduct.load(array.path, device)[""]
        store = _opened(reader, array.path, 0)
        values = store.read().result() if reader == "tensorstore" else store[...]
        return torch.from_numpy(values).to(device)

    return repeated_rates(read, array.check, array.nbytes, device, calls)


def _batch_reader(reader: str, path: Path, device: str) -> Callable[[list[Index]], torch.Tensor]:
    if reader == "tensorduct":
        return tensorduct.open(path, device)[""].read_batch
    store = _opened(reader, path, tensorduct.settings().chunk_cache_bytes)

    def read(patches: list[Index]) -> torch.Tensor:
        if reader == "tensorstore":
            import tensorstore

            values = (
                tensorstore.stack([store[each].translate_to[0] for each in patches]).read().result()
            )
        else:
            values = numpy.stack([store[each] for each in patches])
        return torch.from_numpy(values).to(device)

    return read


def patch_rates(reader: str, array: Array, device: str, calls: int) -> list[float]:
    """The caches, which are equally large, stay from call to call."""
    read, count = (
        _batch_reader(reader, array.path, device),
        1 if reader == "zarr-python" else BATCHES,
    )
    choose = random.Random(0).randrange

    def work() -> tuple[list[Index], torch.Tensor]:
        for _ in range(count):
            starts = [
                (choose(array.maps), choose(SIDE - PATCH), choose(SIDE - PATCH))
                for _ in range(BATCH)
            ]
            patches: list[Index] = [
                (t, slice(y, y + PATCH), slice(x, x + PATCH)) for t, y, x in starts
            ]
            batch = read(patches)
        return patches, batch

    def check(last: tuple[list[Index], torch.Tensor]) -> None:
        for (number, *index), patch in list(zip(*last, strict=True))[::16]:
            assert patch.equal(_field(number, 1, device)[0][tuple(index)])

    return repeated_rates(work, check, count * BATCH * PATCH**2 * 4, device, calls)


def _weight(number: int, shape: tuple[int, ...], device: str) -> torch.Tensor:
    generator = torch.Generator(device).manual_seed(number)
    return (torch.randn(shape, generator=generator, device=device) * 0.02).bfloat16()


class Weights(Checkpoint):
    """Normally distributed, as trained ones nearly are."""

    @classmethod
    def found(cls, path: Path, shapes: Shapes) -> "Weights":
        return cls(path, [str(each) for each in path.rglob("c.*")], shapes)

    def check(self, tensors: dict[str, torch.Tensor]) -> None:
        for number, (name, shape) in enumerate(self.shapes.items()):
            assert tensors[name].equal(_weight(number, shape, str(tensors[name].device))), name


def save_weights(path: Path, shapes: Shapes, device: str, compress: bool) -> list[float]:
    tensors = {name: _weight(number, shapes[name], device) for number, name in enumerate(shapes)}
    nbytes = sum(each.nbytes for each in tensors.values())
    os.sync()
    return repeated_rates(
        lambda: tensorduct.save(tensors, path, compress=compress), lambda _: None, nbytes, device, 1
    )


def weight_rates(weights: Weights, device: str, cache: str) -> list[float]:
    return repeated_rates(
        lambda: tensorduct.load(weights.folder, device, cache=cache),
        weights.check,
        weights.nbytes,
        device,
        1,
    )
