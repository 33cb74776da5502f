"""The measurements of swapping. Each runs in a process of its own, and rates are in GB/s."""

import collections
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


def build(swap: Swap) -> None:
    swap.new_handle()


def plain_rate(swap: Swap, is_write: bool) -> float:
    """O_DIRECT on 16 threads. A write is to files of their own, since it changes them."""
    if is_write:
        swap = replace(swap, folder=f"{swap.folder}/plain")
    each = max(1, 16 // swap.count)
    stretches = [part for one in swap.samples for part in stretches_of(one.path, one.nbytes, each)]
    return swap.rate_of(plain_work(stretches, is_write, True))


def _second_rate(swap: Swap, tensors: list[torch.Tensor], is_write: bool) -> float:
    """After one tensor, which pays for a new handle's threads and buffers."""
    handle = swap.new_handle()
    replace(swap, count=1).move(handle, tensors[:1], is_write)
    return swap.rate_of(lambda: swap.move(handle, tensors, is_write))


def _best_settings(swap: Swap, tensors: list[torch.Tensor], is_write: bool) -> Settings:
    few = replace(swap, count=min(swap.count, 2))
    return max(
        SWEEP,
        key=lambda each: _second_rate(replace(few, settings=each), tensors[: few.count], is_write),
    )


def compared_rates(
    contenders: list[Swap], is_write: bool, rounds: int
) -> dict[Swap | None, list[float]]:
    """The contenders take turns with the plain rate, whose key is None. They share a process, so
    that the turns are short: a disk drifts. Every byte is read and compared at the end."""
    tensors = {swap: swap.new_tensors() for swap in contenders}
    # A sweep is noisy, so each is also timed at the others' best settings.
    chosen = {
        ZERO_DEFAULTS,
        *(_best_settings(swap, tensors[swap], is_write) for swap in contenders),
    }
    rates: dict[Swap | None, list[float]] = collections.defaultdict(list)
    for _, swap in itertools.product(range(rounds), contenders):
        rates[None].append(plain_rate(swap, is_write))
        for each in (replace(swap, settings=settings) for settings in sorted(chosen)):
            rates[each].append(_second_rate(each, tensors[swap], is_write))
    for swap, own in tensors.items():
        swap.move(swap.new_handle(), [tensor.zero_() for tensor in own], False)
        for sample, tensor in zip(swap.samples, own, strict=True):
            sample.check(tensor)
    return rates


def submit_costs(swap: Swap) -> list[float]:
    """Median microseconds, in and then out: of all calls, and of those that find it idle."""
    handle, tensors, costs = swap.new_handle(), swap.new_tensors(), []
    for is_write in False, True:
        rounds = []
        for _ in range(6):
            rounds.append(swap.submit(handle, tensors, is_write))
            assert handle.wait() == swap.count
        del rounds[0]
        for seconds in itertools.chain(*rounds), (each[0] for each in rounds):
            costs.append(1e6 * statistics.median(seconds))
    return costs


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
