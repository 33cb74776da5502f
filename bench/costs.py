"""What one call costs in time and memory, and a table of that."""

import mmap
import re
import statistics
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from probes import settle
from table import Table


@dataclass
class Cost:
    seconds: float = 0
    cpu_seconds: float = 0
    host_bytes: int = 0
    gpu_bytes: int = 0


def _bytes_in(table: str, field: str) -> int:
    found = re.search(rf"{field}:\s*(\d+) kB", Path(table).read_text())
    assert found
    return int(found[1]) << 10


def _resident(field: str) -> int:
    return _bytes_in("/proc/self/status", field)


def touch_free_memory(nbytes: int) -> None:
    """A virtual machine may hand idle pages back to its host, after which their first use costs
    ten times as much. A contender's rate would then depend on who ran before it."""
    nbytes = min(nbytes, _bytes_in("/proc/meminfo", "MemFree") * 3 // 4)
    with mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE) as pages:
        pages.madvise(mmap.MADV_HUGEPAGE)
        for offset in range(0, nbytes, mmap.PAGESIZE):
            pages[offset] = 1


@contextmanager
def _watching_gpu(cost: Cost) -> Iterator[None]:
    """By asking the driver, since not every contender allocates through torch."""
    free, has_ended = [torch.cuda.mem_get_info()[0]], threading.Event()

    def watch() -> None:
        while not has_ended.wait(0.002):
            free.append(torch.cuda.mem_get_info()[0])

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield
    finally:
        has_ended.set()
        watcher.join()
    cost.gpu_bytes = free[0] - min(*free, torch.cuda.mem_get_info()[0])


def timed(work: Callable[[], Any], device: str, cost: Cost) -> Any:
    start, cpu_start = settle(device), time.process_time()
    outcome = work()
    cost.seconds, cost.cpu_seconds = settle(device) - start, time.process_time() - cpu_start
    return outcome


def watched(work: Callable[[], Any], device: str, cost: Cost) -> Any:
    """Also notes how far the peaks of memory rise."""
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = _resident("VmRSS")
    if device == "cpu":
        outcome = timed(work, device, cost)
    else:
        with _watching_gpu(cost):
            outcome = timed(work, device, cost)
    cost.host_bytes = _resident("VmHWM") - before
    return outcome


class CostTable(Table):
    more_columns = ("seconds", "CPU seconds", "host MiB", "GPU MiB")

    def __init__(self, title: str, nbytes: int) -> None:
        super().__init__(title)
        self.nbytes = nbytes
        self.costs: dict[str, list[Cost]] = defaultdict(list)

    def add(self, row: str, costs: list[Cost]) -> None:
        self.costs[row] += costs
        self.rates[row] += [self.nbytes / each.seconds / 1e9 for each in costs]

    def more_cells(self, row: str) -> list[str]:
        if not (costs := self.costs[row]):
            return [""] * len(self.more_columns)
        return [
            f"{statistics.median(each.seconds for each in costs):.2f}",
            f"{statistics.median(each.cpu_seconds for each in costs):.2f}",
            f"{max(0, *(each.host_bytes for each in costs)) >> 20:,}",
            f"{max(0, *(each.gpu_bytes for each in costs)) >> 20:,}",
        ]
