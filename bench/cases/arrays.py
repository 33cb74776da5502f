"""Zarr arrays. Rates are of decoded values."""

import math
import os
import random
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from ceilings import files_in
from harness import Bench, Contender, Rows, Run, Samples, case, in_group
from workloads import MULTIPLIER, provide

SLAB, PATCH, BATCH, BATCHES = 16, 128, 64, 20
CACHE_OFF = 1

_BYTES = {"name": "bytes", "configuration": {"endian": "little"}}
CODECS: dict[str, list[Any]] = {
    "raw": [_BYTES],
    "lz4": [
        _BYTES,
        {"name": "blosc", "configuration": {"cname": "lz4", "clevel": 5, "shuffle": "shuffle"}},
    ],
    "blosc-zstd": [
        _BYTES,
        {"name": "blosc", "configuration": {"cname": "zstd", "clevel": 1, "shuffle": "shuffle"}},
    ],
    "zstd": [_BYTES, {"name": "zstd", "configuration": {"level": 3, "checksum": False}}],
}


def _maps(time: torch.Tensor, row: torch.Tensor, column: torch.Tensor) -> torch.Tensor:
    """Smooth, with noise in the low bits."""
    noise = ((time * len(row) + row) * len(column) + column).mul_(MULTIPLIER)
    noise = (noise ^ noise >> 29).mul_(MULTIPLIER) >> 58
    return (17000 + (column - time).abs() + row + noise).float() / 64


def _weather(time: torch.Tensor, row: torch.Tensor, column: torch.Tensor) -> torch.Tensor:
    smooth = 280 + 20 * (column / 90 + time / 9).sin() * (row / 70).cos()
    torch.manual_seed(int(time[0]))
    return (64 * (smooth + 0.3 * torch.randn_like(smooth))).round() / 64


@dataclass(frozen=True)
class Field:
    """A float32 array."""

    shape: tuple[int, int, int]
    chunks: list[int]
    formula: Callable[..., torch.Tensor]

    def scaled(self, scale: float) -> "Field":
        return replace(
            self, shape=(SLAB * math.ceil(self.shape[0] * scale / SLAB), *self.shape[1:])
        )

    def slab(self, first: int, device: str) -> torch.Tensor:
        count = partial(torch.arange, device=device)
        time, row = count(first, first + SLAB).view(-1, 1, 1), count(self.shape[1]).view(-1, 1)
        return self.formula(time, row, count(self.shape[2]))

    def metadata(self, codecs: list[Any]) -> dict[str, Any]:
        grid = {"name": "regular", "configuration": {"chunk_shape": self.chunks}}
        return {"shape": self.shape, "data_type": "float32", "chunk_grid": grid, "codecs": codecs}

    def write(self, codecs: list[Any], device: str, path: Path) -> None:
        import tensorstore

        store = open_tensorstore(tensorstore, path, metadata=self.metadata(codecs), create=True)
        firsts = range(0, self.shape[0], SLAB)
        writes = [store[at : at + SLAB].write(self.slab(at, device).cpu().numpy()) for at in firsts]
        for each in writes:
            each.result()

    def check(self, tensor: torch.Tensor, device: str) -> None:
        assert tensor.shape == self.shape
        for first in range(0, len(tensor), SLAB):
            assert tensor[first : first + SLAB].equal(self.slab(first, device)), "wrong values"


MAPS = Field((480, 1024, 1024), [1, 1024, 1024], _maps)
WEATHER = Field((512, 720, 1440), [8, 360, 360], _weather)


def open_tensorstore(tensorstore: Any, path: Path, **more: Any) -> Any:
    spec = {"driver": "zarr3", "kvstore": {"driver": "file", "path": str(path)}}
    return tensorstore.open(spec | more).result()


def _tensorstore(module: Any, path: Path, device: str) -> torch.Tensor:
    """Mapped, and in eight parts, so that the copies to the GPU overlap the decoding."""
    store = open_tensorstore(module, path, context={"file_io_mode": {"mode": "memmap"}})
    if device == "cpu":
        return torch.from_numpy(store.read().result())
    tensor = torch.empty(store.shape, dtype=torch.float32, device=device)
    step = len(tensor) // 8
    reads = {at: store[at : at + step].read() for at in range(0, len(tensor), step)}
    for at in list(reads):
        tensor[at : at + step] = torch.from_numpy(reads.pop(at).result())
    return tensor


def _zarr_python(module: Any, path: Path, device: str) -> torch.Tensor:
    return torch.from_numpy(module.open_array(path, mode="r")[...]).to(device)


def _kvikio(module: Any, path: Path, device: str) -> torch.Tensor:
    """As zarr-python's store, with its GPU buffers."""
    import zarr

    with zarr.config.enable_gpu(), zarr.config.set({"async.concurrency": 64}):
        return torch.as_tensor(zarr.open_array(module.GDSStore(path), mode="r")[...], device=device)


OURS = Contender("tensorduct", "tensorduct", lambda td, path, device: td.load(path, device)[""])
TENSORSTORE = Contender("tensorstore, tuned", "tensorstore", _tensorstore)
OTHER_RIVALS = [
    Contender("zarr-python", "zarr", _zarr_python),
    Contender("kvikio", "kvikio.zarr", _kvikio, needs_gpu=True).at(
        "tuned", KVIKIO_NTHREADS=8, KVIKIO_TASK_SIZE=2 << 20
    ),
]


def _whole(
    field: Field,
    codec: str,
    others: list[Contender],
    bench: Bench,
    baseline: Contender = TENSORSTORE,
) -> Rows:
    field, device = field.scaled(bench.scale), bench.device
    path = provide(bench.scratch / "array", partial(field.write, CODECS[codec], device))

    def trial(read: Run) -> Samples:
        check, nbytes = partial(field.check, device=device), 4 * math.prod(field.shape)
        return bench.rates(partial(read, path, device), check, nbytes, later=True)

    return bench.compare([baseline], others, trial, once=True)


def _compressed_weather(codec: str, bench: Bench) -> Rows:
    on_host = OURS.at("decode_on=host", TENSORDUCT_DECODE_ON="host")
    rows = _whole(WEATHER, codec, [OURS, on_host], bench)
    on_few = _whole(WEATHER, codec, [OURS.on_cpus(4)], bench, OURS.at("all CPUs"))
    return rows + in_group("CPUs", on_few)


for _codec, _target in {"raw": 6, "lz4": 4, "zstd": 3}.items():
    _run = partial(_whole, MAPS, _codec, [OURS, *OTHER_RIVALS])
    case(f"zarr-{_codec}", f"2 GB of maps, {_codec}", {"tensorduct": _target})(_run)
case("weather-raw", "2 GB of weather, raw")(partial(_whole, WEATHER, "raw", [OURS]))
for _codec, _target in {"lz4": 8, "zstd": 5}.items():
    _targets = {"tensorduct": _target, "tensorduct, 4 CPUs": 0.7}
    _run = partial(_compressed_weather, _codec)
    case(f"weather-{_codec}", f"2 GB of weather, {_codec}", _targets)(_run)


def _our_batches(module: Any, path: Path, device: str) -> Run:
    return module.open(path, device)[""].read_batch


def _tensorstore_batches(module: Any, path: Path, device: str) -> Run:
    import tensorduct

    cache_bytes = tensorduct.settings().chunk_cache_bytes
    context = {"cache_pool": {"total_bytes_limit": 0 if cache_bytes == CACHE_OFF else cache_bytes}}
    store = open_tensorstore(module, path, context=context, recheck_cached_data="open")

    def read(patches: list[Any]) -> torch.Tensor:
        stacked = module.stack([store[each].translate_to[0] for each in patches])
        return torch.from_numpy(stacked.read().result()).to(device)

    return read


def _patches(field: Field, codecs: list[Any], settings: dict[str, int], bench: Bench) -> Rows:
    field, device = field.scaled(bench.scale), bench.device
    path = provide(bench.scratch / "array", partial(field.write, codecs, device))
    for each in files_in(path):  # as a dataset is, since young chunks are fetched for every read
        os.utime(each, (0, 0))
    choose, count = random.Random(0).randrange, math.ceil(BATCHES * bench.scale)

    def patch() -> tuple[int, slice, slice]:
        row, column = (choose(side - PATCH) for side in field.shape[1:])
        return choose(field.shape[0]), slice(row, row + PATCH), slice(column, column + PATCH)

    def trial(open_reader: Run) -> Samples:
        """The caches, which are equally large, stay from call to call."""
        read = open_reader(path, device)
        whole = torch.cat([field.slab(at, device) for at in range(0, field.shape[0], SLAB)])

        def work() -> list[Any]:
            batches = ([patch() for _ in range(BATCH)] for _ in range(count))
            return [(patches, read(patches)) for patches in batches]

        def check(batches: list[Any]) -> None:
            for patches, found in batches:
                assert found.equal(torch.stack([whole[each] for each in patches])), "wrong values"

        return bench.rates(work, check, count * BATCH * PATCH**2 * 4, later=True)

    rival = Contender("tensorstore", "tensorstore", _tensorstore_batches, settings)
    ours = replace(OURS, run=_our_batches, settings=settings)
    return bench.compare([rival], [ours], trial, once=True)


def _shards_of(chunks: list[int]) -> list[Any]:
    inner = {"chunk_shape": chunks, "codecs": CODECS["zstd"]}
    return [{"name": "sharding_indexed", "configuration": inner}]


_FEW_MAPS = MAPS.scaled(1 / 4)
case("patches", "batches of patches, zstd")(partial(_patches, _FEW_MAPS, CODECS["zstd"], {}))
case("patches-shards", "the same, in shards")(
    partial(_patches, replace(_FEW_MAPS, chunks=[SLAB, 1024, 1024]), _shards_of([1, 64, 64]), {})
)
case("patches-uncached", "patches of weather in shards, with no chunk cache", {"tensorduct": 3})(
    partial(
        _patches,
        replace(WEATHER, chunks=[SLAB, 720, 1440]),
        _shards_of([1, 180, 180]),
        {"TENSORDUCT_CHUNK_CACHE_BYTES": CACHE_OFF},
    )
)
