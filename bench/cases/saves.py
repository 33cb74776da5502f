"""Training checkpoints: durable saves, saves in the background, and distributed checkpoints."""

import importlib
import warnings
from functools import partial
from pathlib import Path
from typing import Any

import torch
from ceilings import LINK_BACK, disk_write, remove, sync
from harness import Bench, Contender, Rows, Run, Samples, case, now
from workloads import Checkpoint, Tensors, header_of, llama_shapes, provide

warnings.filterwarnings("ignore", "torch.distributed is disabled|Detected an existing checkpoint")

DCP = "torch.distributed.checkpoint"
STAGING_BYTES = 256 << 20


def _tensorduct(module: Any, tensors: Tensors, path: Path, **options: Any) -> None:
    module.save(tensors, path, **options)
    assert module.last_report().pinned_bytes <= STAGING_BYTES


def _stock(module: Any, tensors: Tensors, path: Path, function: str) -> None:
    getattr(module, function)(tensors, path)
    sync(path)


def _kvikio(module: Any, tensors: Tensors, path: Path) -> None:
    """A safetensors file, with its data aligned for O_DIRECT."""
    header = header_of({name: tuple(each.shape) for name, each in tensors.items()}, alignment=4096)
    offset, writes = path.write_bytes(header), []
    with module.CuFile(path, "r+") as file:
        for tensor in tensors.values():
            writes.append(file.pwrite(tensor.view(-1).view(torch.uint8), file_offset=offset))
            offset += tensor.nbytes
        for each in writes:
            each.get()
    sync(path)


def _save_dcp(module: Any, tensors: Tensors, path: Path, **options: Any) -> None:
    writer = module.FileSystemWriter(path, **options)
    importlib.import_module(DCP).save(tensors, storage_writer=writer)


def _load_dcp(module: Any, tensors: Tensors, path: Path) -> None:
    importlib.import_module(DCP).load(tensors, storage_reader=module.FileSystemReader(path))


def _check_saved(saved: Checkpoint, device: str) -> None:
    import tensorduct

    if saved.path.is_dir():
        tensors = saved.zeros(device)
        _load_dcp(importlib.import_module("tensorduct.dcp"), tensors, saved.path)
    else:
        tensors = tensorduct.load(saved.path, device, cache="bypass")
    saved.check(tensors, device)
    remove(saved.path)


def _unsaved(bench: Bench, gigabytes: int) -> Checkpoint:
    return Checkpoint(bench.scratch / "saved", llama_shapes(gigabytes * bench.scale))


def _save_rates(bench: Bench, state: Checkpoint, save: Run) -> Samples:
    work = partial(save, dict(state.each_tensor(bench.device)), state.path)
    return bench.rates(work, lambda _: _check_saved(state, bench.device), state.nbytes)


@case(
    "save",
    "a durable save of 4 GB, first call",
    {"tensorduct, safetensors": 0.90, "tensorduct, torch": 0.90},
)
def save(bench: Bench) -> Rows:
    state, ours = _unsaved(bench, 4), Contender("tensorduct", "tensorduct", _tensorduct)
    stock = partial(Contender, run=_stock, is_slow=True)
    others = [
        *(ours.at(each, format=each) for each in ("safetensors", "torch")),
        stock("safetensors save_file", "safetensors.torch").at("", function="save_file"),
        stock("torch.save", "torch").at("", function="save"),
        Contender("kvikio", "kvikio", _kvikio, needs_gpu=True, is_slow=True),
    ]
    ceiling = disk_write(state.path, state.nbytes)
    return bench.compare([ceiling], others, partial(_save_rates, bench, state))


@case("dcp-save", "a durable `dcp.save` of 4 GB on one rank, first call", {"tensorduct": 3})
def dcp_save(bench: Bench) -> Rows:
    stock = Contender("stock", DCP, _save_dcp)
    others = [stock.at("8 threads", thread_count=8)]
    others += [Contender("tensorduct", "tensorduct.dcp", _save_dcp)]
    return bench.compare(
        [stock], others, partial(_save_rates, bench, _unsaved(bench, 4)), once=True
    )


@case("dcp-load", "`dcp.load` of the stock writer's 4 GB, warm, later calls", {"tensorduct": 15})
def dcp_load(bench: Bench) -> Rows:
    state, device = _unsaved(bench, 4), bench.device

    def write(path: Path) -> None:
        _save_dcp(importlib.import_module(DCP), dict(state.each_tensor(device)), path)

    def trial(load: Run) -> Samples:
        tensors = state.zeros(device)
        work = partial(load, tensors, state.path)
        return bench.rates(
            work, lambda _: state.check_and_clear(tensors, device), state.nbytes, later=True
        )

    provide(state.path, write)
    ours = Contender("tensorduct", "tensorduct.dcp", _load_dcp)
    return bench.compare([Contender("stock", DCP, _load_dcp)], [ours], trial, once=True)


def _save_async(module: Any, tensors: Tensors, path: Path, **options: Any) -> Any:
    return module.save_async(tensors, path, format="torch", **options)


def _dcp_async(module: Any, tensors: Tensors, path: Path) -> Any:
    writer = module.FileSystemWriter(path)
    return importlib.import_module(DCP).async_save(tensors, storage_writer=writer)


SAVE_ASYNC = Contender("tensorduct.save_async", "tensorduct", _save_async)
DCP_ASYNC = Contender("tensorduct.dcp, async_save", "tensorduct.dcp", _dcp_async)


@case(
    "hold",
    "16 GB over the time for which a background save blocks, later calls",
    {"tensorduct.save_async, host": 0.87, "tensorduct.save_async, gpu": 9},
)
def hold(bench: Bench) -> Rows:
    state = _unsaved(bench, 16)

    def trial(start: Run) -> Samples:
        """Each save but the last is cancelled, if it can be. The last is checked."""
        tensors, rates = dict(state.each_tensor(bench.device)), []
        for is_last in False, False, True:
            remove(state.path)
            began = now()
            pending = start(tensors, state.path)
            rates.append(state.nbytes / (now() - began) / 1e9)
            if is_last:  # a save that still read the tensors would now fail its check
                state.check_and_clear(tensors, bench.device)
            if is_last or not pending.cancel():
                pending.result()
        del tensors
        _check_saved(state, bench.device)
        return {"": rates[1:], ", first call": rates[:1]}

    snapshots = ["host", "gpu"] if bench.gpu else ["host"]
    others = [*(SAVE_ASYNC.at(each, snapshot=each) for each in snapshots), DCP_ASYNC]
    return bench.compare([LINK_BACK], others, trial, once=True)
