"""The measurements of swapping. Each runs in a process of its own, and rates are in GB/s."""

import itertools
import os
import statistics
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from file_probes import Sample, plain_work, stretches_of
from probes import settle

import tensorduct.deepspeed

TENSOR_BYTES = 256 << 20

Settings = tuple[int, int, bool, bool, int]
"""The arguments of a handle."""

ZERO_DEFAULTS: Settings = 1 << 20, 8, False, True, 1
SWEEP: list[Settings] = [
    (block, depth, False, True, threads)
    for block, depth, threads in itertools.product([1 << 20, 8 << 20], [8, 32, 128], [1, 8])
]


@dataclass(frozen=True)
class Swap:
    """Tensors that have a file each. It is overwritten, as in training."""

    folder: str
    count: int
    device: str = "cpu"
    kind: str = "tensorduct aio_handle"
    settings: Settings = ZERO_DEFAULTS

    @property
    def samples(self) -> list[Sample]:
        paths = (f"{self.folder}/{index}.swp" for index in range(self.count))
        return [Sample(path, TENSOR_BYTES, self.device) for path in paths]

    def rate_of(self, work: Callable[[], object]) -> float:
        return self.count * self.samples[0].rate_of(work)

    def new_handle(self) -> Any:
        maker, name = self.kind.split()
        if maker == "tensorduct":
            return getattr(tensorduct.deepspeed, name)(*self.settings)
        from deepspeed.ops.op_builder import AsyncIOBuilder

        return AsyncIOBuilder().load().aio_handle(*self.settings)

    def new_tensors(self) -> list[torch.Tensor]:
        """Pinned in the handle's own way."""
        handle, contents = self.new_handle(), self.samples[0].contents()
        if self.device == "cpu":
            new = handle.new_cpu_locked_tensor
        else:
            new = getattr(
                handle, "new_pinned_device_tensor", lambda _, like: torch.empty_like(like)
            )
        return [new(len(contents), contents).copy_(contents) for _ in range(self.count)]

    def submit(self, handle: Any, tensors: list[torch.Tensor], is_write: bool) -> list[float]:
        """Returns the seconds that each call took."""
        call, seconds = handle.async_pwrite if is_write else handle.async_pread, []
        for tensor, sample in zip(tensors, self.samples, strict=True):
            start = time.perf_counter()
            status = call(tensor, sample.path, 0)
            seconds.append(time.perf_counter() - start)
            assert status == 0
        return seconds

    def move(self, handle: Any, tensors: list[torch.Tensor], is_write: bool) -> None:
        self.submit(handle, tensors, is_write)
        assert handle.wait() == self.count


def generate(swap: Swap) -> None:
    os.makedirs(swap.folder, exist_ok=True)
    for sample in swap.samples:
        sample.generate()
        sample.set_cached(False)


def plain_rate(swap: Swap, is_write: bool) -> float:
    """O_DIRECT on 16 threads. A write is to files of their own, since it changes them."""
    if is_write:
        swap = replace(swap, folder=f"{swap.folder}/plain")
    each = max(1, 16 // swap.count)
    stretches = [part for one in swap.samples for part in stretches_of(one.path, one.nbytes, each)]
    return swap.rate_of(plain_work(stretches, is_write, True))


def swap_rate(swap: Swap, is_write: bool) -> float:
    """A handle's second round. Every byte is read and compared at the end."""
    handle, tensors = swap.new_handle(), swap.new_tensors()
    swap.move(handle, tensors, is_write)
    rate = swap.rate_of(lambda: swap.move(handle, tensors, is_write))
    swap.move(handle, [tensor.zero_() for tensor in tensors], False)
    for sample, tensor in zip(swap.samples, tensors, strict=True):
        sample.check(tensor)
    return rate


def best_settings(swap: Swap, is_write: bool) -> Settings:
    swap = replace(swap, count=min(swap.count, 4))
    tensors = swap.new_tensors()

    def rate(settings: Settings) -> float:
        handle = replace(swap, settings=settings).new_handle()
        return swap.rate_of(lambda: swap.move(handle, tensors, is_write))

    return max(SWEEP, key=rate)


def submit_microseconds(swap: Swap, is_write: bool) -> tuple[float, float]:
    """The median of all calls, and of those that find the handle asleep."""
    handle, tensors = swap.new_handle(), swap.new_tensors()
    rounds = []
    for _ in range(6):
        rounds.append(swap.submit(handle, tensors, is_write))
        assert handle.wait() == swap.count
    del rounds[0]
    firsts = [each[0] for each in rounds]
    return 1e6 * statistics.median(itertools.chain(*rounds)), 1e6 * statistics.median(firsts)


def _repeat(work: Callable[[], None], stop: threading.Event, ends: list[float]) -> threading.Thread:
    def run() -> None:
        while not stop.is_set():
            work()
            ends.append(time.perf_counter())

    thread = threading.Thread(target=run)
    thread.start()
    return thread


def _swapper(swap: Swap, is_write: bool) -> Callable[[], None]:
    handle, tensors = swap.new_handle(), swap.new_tensors()
    return lambda: swap.move(handle, tensors, is_write)


def shared_rates(swap: Swap, names: list[str], seconds: float) -> list[float]:
    """Of any of "swap-in", "swap-out" and a durable "save", repeated at the same time."""

    def saver() -> Callable[[], None]:
        state = {sample.path: sample.contents() for sample in swap.samples}
        return lambda: tensorduct.save(state, f"{swap.folder}/state.safetensors")

    makers = {
        "swap-in": lambda: _swapper(swap, False),
        "swap-out": lambda: _swapper(replace(swap, folder=f"{swap.folder}/plain"), True),
        "save": saver,
    }
    works = [makers[name]() for name in names]
    stop, start = threading.Event(), time.perf_counter()
    ends: list[list[float]] = [[] for _ in works]
    threads = [_repeat(work, stop, times) for work, times in zip(works, ends, strict=True)]
    time.sleep(seconds)
    stop.set()
    for thread in threads:
        thread.join()
    # Rounds that ended later had the disk partly to themselves.
    counted = [[end for end in times if end < start + seconds] for times in ends]
    gigabytes = swap.count * TENSOR_BYTES / 1e9
    return [gigabytes * len(times) / (times[-1] - start) if times else 0.0 for times in counted]


def product_slowdown(swap: Swap, is_write: bool) -> float:
    """The median time of matrix products beside swapping, over that of those before and after."""
    matrix = torch.randn(8192, 8192, dtype=torch.bfloat16, device="cuda")
    work, computing = (
        _swapper(swap, is_write),
        torch.cuda.Stream(),
    )  # or the swaps would wait for it

    def timings() -> list[float]:
        seconds = []
        with torch.cuda.stream(computing):
            for _ in range(10):
                start = time.perf_counter()
                for _ in range(100):
                    matrix @ matrix
                computing.synchronize()
                seconds.append(time.perf_counter() - start)
        return seconds

    work()
    settle("cuda")
    timings()  # until the clocks have settled
    alone, stop = timings(), threading.Event()
    thread = _repeat(work, stop, [])
    beside = timings()
    stop.set()
    thread.join()
    return statistics.median(beside) / statistics.median(alone + timings())
