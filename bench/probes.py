"""The measurements. Each runs in a process of its own, and rates are in GB/s."""

import gc
import mmap
import multiprocessing
import os
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from typing import Any, TypeVar

import torch
from checkpoints import Checkpoint
from contender import Contender

Result = TypeVar("Result")

READ_BYTES = 4 << 20
LINK = "ceiling: pinned memory to GPU"
DIRECT = "ceiling: O_DIRECT, 16 threads"
DISK_READS = {DIRECT: True, "ceiling: buffered, 16 threads": False}

# Forking a server that has imported torch, but not touched the GPU, saves seconds for each probe.
_processes = multiprocessing.get_context("forkserver")


def preload(*modules: str) -> None:
    """Call before the first probe."""
    _processes.set_forkserver_preload(["torch", "numpy", *modules])


preload()


def isolated(probe: Callable[..., Result], *arguments: Any) -> Result:
    with ProcessPoolExecutor(1, mp_context=_processes) as pool:
        return pool.submit(probe, *arguments).result()


def gpu_name() -> str | None:
    return torch.cuda.get_device_name(0) if torch.cuda.is_available() else None


def settle(device: str) -> float:
    if device != "cpu":
        torch.cuda.synchronize()
    return time.perf_counter()


def release_memory(device: str) -> None:
    """So that the next call allocates afresh. For some 40 ms after GPU memory is freed, copies run
    slower, and that call would pay for this one's tensors."""
    gc.collect()
    if device != "cpu":
        torch.cuda.empty_cache()
        time.sleep(0.2)


def link_rates(repeats: int, to_host: bool = False) -> list[float]:
    """Pinned host memory to the GPU, or back, in copies of 1 GiB."""
    target = torch.randint(256, (1 << 30,), dtype=torch.uint8, device="cuda")
    source = torch.empty(target.shape, dtype=torch.uint8, pin_memory=True).copy_(target)
    if to_host:
        source, target = target, source
    rates = []
    for _ in range(repeats):
        start = settle("cuda")
        for _ in range(4):
            target.copy_(source, non_blocking=True)
        rates.append(4 * source.nbytes / (settle("cuda") - start) / 1e9)
    return rates


def disk_rate(checkpoint: Checkpoint, direct: bool, threads: int) -> float:
    """Plain reads that keep nothing: each thread takes long runs of a file, in order."""
    run_bytes = 64 * READ_BYTES
    runs = [
        (file, offset)
        for file in checkpoint.files
        for offset in range(0, os.path.getsize(file), run_bytes)
    ]

    def read_run(file: str, start: int) -> int:
        descriptor = os.open(file, os.O_RDONLY | (os.O_DIRECT if direct else 0))
        with mmap.mmap(-1, READ_BYTES, mmap.MAP_PRIVATE) as buffer:
            buffer.madvise(mmap.MADV_HUGEPAGE)
            stop = min(start + run_bytes, os.path.getsize(file))
            count = sum(
                os.preadv(descriptor, [buffer], at) for at in range(start, stop, READ_BYTES)
            )
        os.close(descriptor)
        return count

    start = time.perf_counter()
    with ThreadPoolExecutor(threads) as pool:
        total = sum(pool.map(read_run, *zip(*runs, strict=True)))
    return total / (time.perf_counter() - start) / 1e9


def link_rates_beside_reads(checkpoint: Checkpoint, threads: int) -> list[float]:
    """A load uses the link and the CPUs' copying at once, and they share the host's memory."""
    link_rates(1)  # starts CUDA, and leaves the pinned memory in torch's cache
    with ThreadPoolExecutor(1) as pool:
        rates = pool.submit(link_rates, 3)
        while not rates.done():
            disk_rate(checkpoint, False, threads)
    return rates.result()


def cold_disk_rate(checkpoint: Checkpoint, direct: bool) -> float:
    checkpoint.evict()
    return disk_rate(checkpoint, direct, 16)


def warmed(checkpoint: Checkpoint) -> Checkpoint:
    """Leaves it in the page cache as a plain sequential read does, favouring no contender."""
    checkpoint.evict()
    isolated(disk_rate, checkpoint, False, len(os.sched_getaffinity(0)))
    return checkpoint


def repeated_rates(
    work: Callable[[], Any], check: Callable[[Any], None], nbytes: int, device: str, calls: int
) -> list[float]:
    """Successive calls, each allocating afresh and each checked."""
    torch.zeros(1, device=device)
    rates = []
    for _ in range(calls):
        start = settle(device)
        outcome = work()
        rates.append(nbytes / (settle(device) - start) / 1e9)
        check(outcome)
        del outcome
        release_memory(device)
    return rates


def load_rates(
    loader: Contender, checkpoint: Checkpoint, device: str, calls: int, cpus: int | None = None
) -> list[float]:
    """Successive loads, each from the call to usable tensors and each allocating afresh."""
    if cpus:
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cpus])
        torch.set_num_threads(cpus)
    load = loader.prepare()
    return repeated_rates(
        lambda: dict(load(checkpoint, device)), checkpoint.check, checkpoint.nbytes, device, calls
    )


def extra_memory(checkpoint: Checkpoint, device: str) -> tuple[int, int]:
    """The bytes that tensorduct pins, and the most that it takes on the GPU beyond torch's."""
    import tensorduct

    torch.zeros(1, device=device)
    tensors = {
        name: torch.empty(shape, dtype=torch.bfloat16, device=device)
        for name, shape in checkpoint.shapes.items()
    }
    before = least = torch.cuda.mem_get_info()[0]
    future = tensorduct.load_into_async(checkpoint.folder, tensors)
    while not future.done():
        least = min(least, torch.cuda.mem_get_info()[0])
        time.sleep(0.002)
    future.result()
    checkpoint.check(tensors)
    assert future.report
    return future.report.pinned_bytes, before - least
