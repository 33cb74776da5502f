"""Compressed checkpoints and casts, which the GPU may decode."""

import statistics
import sys
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from ceilings import LINK, disk_reads, disk_write, evict, files_in, remove
from contenders import OURS
from harness import Bench, Contender, Rows, Run, Samples, case, in_group, isolated, now, probe
from workloads import Checkpoint, Shapes, Tensors, llama_shapes, model, provide

from .loads import load_rates

ON_HOST = OURS.at("decode_on=host", TENSORDUCT_DECODE_ON="host")
ON_GPU = replace(OURS.at("decode_on=gpu", TENSORDUCT_DECODE_ON="gpu"), needs_gpu=True)


class Weights(Checkpoint):
    """Normally distributed, as trained ones nearly are."""

    def each_tensor(self, device: str | torch.device) -> Iterator[tuple[str, torch.Tensor]]:
        generator = torch.Generator(device).manual_seed(0)
        for name, shape in self.shapes.items():
            yield name, (torch.randn(shape, device=device, generator=generator) * 0.02).bfloat16()

    def check(self, tensors: Tensors, device: str) -> None:
        for name, expected in self.each_tensor(device):
            assert tensors[name].equal(expected), f"wrong values in {name}"


def _weights(bench: Bench, path: Path, shapes: Shapes, is_warm: bool = True) -> Weights:
    """Compressed, if the path is Zarr's."""
    weights = Weights(path, shapes)

    def write(to: Path) -> None:
        import tensorduct

        tensors = dict(weights.each_tensor(bench.device))
        tensorduct.save(tensors, to, compress=to.suffix == ".zarr")

    provide(path, write, is_warm)
    return weights


def _compressed_model(bench: Bench, is_warm: bool = True) -> Weights:
    return _weights(bench, bench.folder / "weights.zarr", llama_shapes(16 * bench.scale), is_warm)


@case("compressed", "16 GB of compressed weights, cold, first call", {"tensorduct": 1.4})
def compressed(bench: Bench) -> Rows:
    source = _compressed_model(bench, is_warm=False)

    def trial(load: Run) -> Samples:
        evict(source.path)
        return load_rates(bench, source, load)

    return bench.compare(disk_reads(source.path)[:1], [OURS], trial)


@case("compressed-warm", "16 GB of compressed weights, warm, first call", {"tensorduct": 1.25})
def compressed_warm(bench: Bench) -> Rows:
    trial = partial(load_rates, bench, _compressed_model(bench))
    uncached = OURS.at("no JIT cache", CUDA_CACHE_DISABLE=1)
    others = [OURS, replace(ON_HOST, is_slow=True), replace(uncached, is_slow=True, needs_gpu=True)]
    _fill_jit_cache(bench)
    return bench.compare([LINK], others, trial)


@case("compressed-cpus", "the same on 4 CPUs, first call", {"tensorduct, 4 CPUs": 1.3})
def compressed_cpus(bench: Bench) -> Rows:
    plain = partial(load_rates, bench, model(bench))
    baseline = probe("tensorduct, not compressed", lambda: OURS.measure(plain))
    trial = partial(load_rates, bench, _compressed_model(bench))
    _fill_jit_cache(bench)
    return bench.compare([baseline.on_cpus(4)], [OURS.on_cpus(4)], trial)


def _fill_jit_cache(bench: Bench) -> None:
    """The driver compiles the kernels at their first use on a machine, and keeps the result."""
    if bench.gpu:
        source = _weights(bench, bench.scratch / "tiny.zarr", {"weight": (1024, 1024)})
        isolated(lambda: ON_GPU.measure(partial(load_rates, bench, source)))


@case("compressed-save", "a durable compressed save of 8 GB, first call", {"tensorduct": 1.3})
def compressed_save(bench: Bench) -> Rows:
    state = Weights(bench.scratch / "saved.zarr", llama_shapes(8 * bench.scale))

    def measure(module: Any) -> Samples:
        def check(_: None) -> None:
            state.check(module.load(state.path, bench.device, cache="bypass"), bench.device)
            remove(state.path)

        tensors = dict(state.each_tensor(bench.device))
        save = partial(module.save, tensors, state.path, compress=True)
        return bench.rates(save, check, state.nbytes)

    ceiling = disk_write(bench.scratch / "plain", state.nbytes * 2 // 3)
    return bench.compare([ceiling], [Contender("tensorduct", "tensorduct", measure)])


@case(
    "compressed-size",
    "a real model's compressed size, in % of its weights",
    {"tensorduct": round(100 / 1.45, 2)},
    is_cost=True,
)
def compressed_size(bench: Bench) -> Rows:
    if not (name := bench.model):
        print("compressed-size is left out: it needs --model", file=sys.stderr)
        return []

    def measure(module: Any) -> Samples:
        source, target = name, bench.scratch / "model.zarr"
        if not Path(source).exists():
            from huggingface_hub import snapshot_download

            source = snapshot_download(name, allow_patterns=["*.safetensors", "*.json"])
        module.convert(source, target, compress=True, durable=False)
        nbytes = sum(each.nbytes for each in module.open(target).values())
        return [100 * sum(each.stat().st_size for each in files_in(target)) / nbytes]

    return bench.compare([], [Contender("tensorduct", "tensorduct", measure)], once=True)


def _cast(dtype: str, cpus: int | None, bench: Bench) -> Rows:
    """Rates are of the file's bytes."""
    source = model(bench)

    def check(tensors: Tensors) -> None:
        for name, stored in source.each_tensor(bench.device):
            found = tensors[name]
            expected = stored.to(found.dtype)
            assert ((found == expected) | (found.isnan() & expected.isnan())).all(), name

    def trial(load: Run) -> Samples:
        return bench.rates(lambda: dict(load(source, bench.device)), check, source.nbytes, True)

    baseline = replace(OURS.at("no cast"), cpus=cpus)
    others = [replace(each.at("", dtype=dtype), cpus=cpus) for each in (OURS, ON_HOST)]
    return bench.compare([baseline], others, trial, once=True)


_CAST_TARGET = {"tensorduct": round(1 / 1.1, 2)}
case("cast-float32", "16 GB of bfloat16 to float32, later calls", _CAST_TARGET)(
    partial(_cast, "float32", None)
)
case("cast-float16", "16 GB of bfloat16 to float16 on 4 CPUs, later calls", _CAST_TARGET)(
    partial(_cast, "float16", 4)
)

SIZES = {f"{size} KiB": size << 10 for size in (64, 256)}
SIZES |= {f"{size} MiB": size << 20 for size in (1, 4, 16, 64, 256)}
# Each size is read at least this often, and for at least this long.
LEAST_CALLS, LEAST_SECONDS = 5, 0.1


def _small_reads(file_name: str, dtype: str | None, bench: Bench) -> Rows:
    """Each size is a whole tensor, which leaves the chunk cache out. A sample is a process's
    median, and rates are of bfloat16."""
    most = max(max(SIZES.values()) * bench.scale, min(SIZES.values()))
    shapes: Shapes = {name: (size // 2,) for name, size in SIZES.items() if size <= most}
    source = _weights(bench, bench.scratch / file_name, shapes)

    def rate(read: Run, expected: torch.Tensor) -> float:
        seconds: list[float] = []
        while len(seconds) <= LEAST_CALLS or sum(seconds[1:]) < LEAST_SECONDS:
            start = now()
            found = read()
            seconds.append(now() - start)
            assert found.equal(expected), "wrong values"
            found.zero_()  # since a later call gets the same memory
        return 2 * len(expected) / statistics.median(seconds[1:]) / 1e9

    def measure(module: Any) -> Samples:
        expected = dict(source.each_tensor(bench.device))
        opened, kind = module.open(source.path, bench.device), getattr(torch, dtype or "bfloat16")
        return {
            f", {name}": [rate(partial(opened[name].read, dtype=dtype), each.to(kind))]
            for name, each in expected.items()
        }

    on_host, *others = (replace(each, run=measure) for each in (ON_HOST, OURS, ON_GPU))
    rows = bench.compare([on_host], others)
    by_size = {name: [row for row in rows if row["name"].endswith(f", {name}")] for name in shapes}
    return [row for name, own in by_size.items() for row in in_group(name, own)]


_SMALL_TARGETS = {f"tensorduct, {name}": 0.95 for name in SIZES}
case("small-chunks", "one read of compressed weights, warm", _SMALL_TARGETS)(
    partial(_small_reads, "sizes.zarr", None)
)
for _dtype in "float32", "float16":
    case(f"small-{_dtype}", f"one read of bfloat16 as {_dtype}, warm", _SMALL_TARGETS)(
        partial(_small_reads, "sizes.safetensors", _dtype)
    )
