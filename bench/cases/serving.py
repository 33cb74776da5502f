"""What servers ask for, from the page cache: slices, streams and casts."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from ceilings import LINK
from contenders import LOAD_FILE, OURS, Pairs
from harness import Bench, Contender, Rows, Run, Samples, case, now
from workloads import (
    FLUX,
    RANKS,
    Checkpoint,
    Tensors,
    checkpoint,
    flux,
    llama_shapes,
    model,
    nbytes_of,
)

from .loads import load_rates

BUDGET = 2 << 30


def _read_each(module: Any, source: Checkpoint, device: str) -> Pairs:
    with module.open(source.path, device) as opened:
        yield from ((name, opened[name].read(source.share(name))) for name in opened)


def _get_slices(module: Any, source: Checkpoint, device: str, by_host: bool = False) -> Pairs:
    """Not by its `pread` backend, which reads each tensor whole."""
    for path in source.files:
        with module.safe_open(path, "pt", "cpu" if by_host else device) as file:
            for name in file.keys():  # noqa: SIM118
                part = file.get_slice(name)[source.share(name)]
                yield name, part.to(device, copy=device == "cpu").contiguous()


@case(
    "slices",
    "one rank's 2 GB of an 8-way split, later calls",
    {"tensorduct, a read for each tensor": 3, "tensorduct, one load": 4},
)
def slices(bench: Bench) -> Rows:
    source, device = model(bench), bench.device
    unsplit = nbytes_of(*(shape for shape in source.shapes.values() if len(shape) == 1))
    nbytes = unsplit + (source.nbytes - unsplit) // RANKS

    def check(tensors: Tensors) -> None:
        for name, whole in source.each_tensor(device):
            found, expected = tensors[name], whole[source.share(name)]
            assert found.is_contiguous(), name
            assert found.view(torch.int16).equal(expected.view(torch.int16)), name

    def trial(load: Run) -> Samples:
        return bench.rates(lambda: dict(load(source, device)), check, nbytes, later=True)

    rival = Contender("safetensors get_slice", "safetensors", _get_slices)
    ours = [
        Contender("tensorduct, a read for each tensor", "tensorduct", _read_each),
        OURS.at("one load", slices=source.share),
    ]
    return bench.compare([rival, rival.at("by host memory", by_host=True)], ours, trial, once=True)


def _filling(bench: Bench, source: Checkpoint, make: Callable[[], Tensors], fill: Run) -> Samples:
    tensors = make()

    def check(_: object) -> None:
        source.check_and_clear(tensors, bench.device)

    return bench.rates(partial(fill, tensors), check, source.nbytes, later=True)


@case("stream", "a stream of 16 GB into parameters, later calls", {"tensorduct": 0.80})
def stream(bench: Bench) -> Rows:
    source, device = model(bench), bench.device

    def ours(module: Any, parameters: Tensors) -> None:
        if bench.gpu:
            torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        for name, tensor in module.stream(source.path, device, budget=BUDGET):
            parameters[name].copy_(tensor)
        assert torch.cuda.max_memory_allocated() - before <= BUDGET

    def rival(module: Any, parameters: Tensors) -> None:
        options = {"device_memory_budget": BUDGET, "accumulate_resident": False, "nogds": True}
        options |= {"use_tqdm_on_load": False, "borrowed_tensors": True}
        loader = module.ParallelLoader(None, source.files, device=device, **options)
        for name, tensor in loader.iterate_weights():
            parameters[name].copy_(tensor)
            now()  # since the tensor is only lent

    theirs = Contender("fastsafetensors ParallelLoader", "fastsafetensors", rival, needs_gpu=True)
    others = [Contender("tensorduct", "tensorduct", ours), theirs.at("", FASTSAFETENSORS_ODIRECT=0)]
    trial = partial(_filling, bench, source, partial(source.zeros, device))
    return bench.compare([LINK], others, trial, once=True)


@case("strided", "16 GB into the left halves of wider matrices, later calls")
def strided(bench: Bench) -> Rows:
    source = model(bench)

    def halves() -> Tensors:
        zeros = partial(torch.zeros, dtype=torch.bfloat16, device=bench.device)
        shapes = source.shapes.items()
        return {name: zeros(*rest, 2 * width)[..., :width] for name, (*rest, width) in shapes}

    ours = Contender("tensorduct", "tensorduct", lambda td, to: td.load_into(source.path, to))
    return bench.compare([LINK], [ours], partial(_filling, bench, source, halves), once=True)


@case("cast", "16 GB of float32 to bfloat16, later calls", {"tensorduct": 0.80})
def cast(bench: Bench) -> Rows:
    source = checkpoint(bench.scratch / "float32", llama_shapes(16 * bench.scale), float32=True)

    def check(tensors: Tensors) -> None:
        for name, stored in source.each_tensor(bench.device):
            found = tensors[name]
            expected = stored.view(torch.float32).to(found.dtype)
            assert ((found == expected) | (found.isnan() & expected.isnan())).all(), name

    def trial(load: Run) -> Samples:
        return bench.rates(lambda: dict(load(source, bench.device)), check, source.nbytes, True)

    def load_and_cast(*arguments: Any) -> Pairs:
        return ((name, tensor.bfloat16()) for name, tensor in LOAD_FILE.run(*arguments))

    rival = Contender("safetensors load_file, then a cast", LOAD_FILE.module, load_and_cast)
    others = [OURS.at("", dtype="bfloat16"), rival]
    return bench.compare([OURS.at("no cast")], others, trial, once=True)


@case("safe-open", "16 GB by `get_tensor` in a loop, first call", {"tensorduct": 0.70})
def safe_open(bench: Bench) -> Rows:
    def loop(module: Any, source: Checkpoint, device: str) -> Pairs:
        for path in source.files:
            with module.safe_open(path, "pt", device) as file:
                yield from ((name, file.get_tensor(name)) for name in file.keys())  # noqa: SIM118

    stock = Contender("safetensors", "safetensors", loop, is_slow=True)
    ours = Contender("tensorduct", "tensorduct.safetensors", loop)
    return bench.compare([LINK], [ours, stock], partial(load_rates, bench, model(bench)))


@case(
    "diffusers",
    "12 GB of Flux by `from_pretrained`, first call",
    {"tensorduct": 0.65},
    imports=FLUX,
)
def diffusers(bench: Bench) -> Rows:
    source = flux(bench)

    def measure(module: Any) -> Samples:
        from diffusers import FluxTransformer2DModel as Flux

        is_stock = module.__name__ == "diffusers"
        load = Flux.from_pretrained if is_stock else partial(module.from_pretrained, Flux)
        work = partial(load, source.path, torch_dtype=torch.bfloat16, device_map=bench.device)
        return bench.rates(
            work, lambda built: source.check(built.state_dict(), bench.device), source.nbytes
        )

    ours = Contender("tensorduct", "tensorduct.diffusers", measure)
    return bench.compare([LINK], [ours, Contender("diffusers", "diffusers", measure, is_slow=True)])
