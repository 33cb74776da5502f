"""How deep route `uncached` keeps its queue and what a request costs, as the kernel tells it."""

import os
import re
import threading
from pathlib import Path

from file_probes import Sample

import tensorduct

_SAMPLE_SECONDS = 0.001


def _ring_thread_seconds() -> float:
    tasks = Path("/proc/self/task").iterdir()
    [task] = (each for each in tasks if (each / "comm").read_text() == "duct-uring\n")
    return int((task / "schedstat").read_text().split()[0]) / 1e9


def _ring_info() -> Path:
    links = (each for each in Path("/proc/self/fd").iterdir() if each.is_symlink())
    [ring] = (each for each in links if "io_uring" in os.readlink(each))
    return Path("/proc/self/fdinfo", ring.name)


def _counters(info: Path) -> tuple[int, int] | None:
    """The requests that the kernel has taken, and has completed. A busy ring may tell nothing."""
    found = dict(re.findall(r"(SqHead|CqTail):\s*(\d+)", info.read_text()))
    return (int(found["SqHead"]), int(found["CqTail"])) if found else None


def ring_costs(sample: Sample) -> tuple[list[int], float]:
    """Samples of the requests in flight, and the ring's thread's CPU seconds for each request."""
    tensor, depths, has_ended = sample.blank(), [], threading.Event()
    sample.set_cached(False)
    with tensorduct.File(sample.path, route="uncached") as file:
        file.read(tensor)
        info, seconds = _ring_info(), _ring_thread_seconds()
        file.read_async(tensor.zero_()).add_done_callback(lambda _: has_ended.set())
        while not has_ended.wait(_SAMPLE_SECONDS):
            if counters := _counters(info):
                depths.append(counters[0] - counters[1])
        seconds = _ring_thread_seconds() - seconds
    sample.check(tensor)
    return depths, seconds * tensorduct.settings().block_bytes / sample.nbytes
