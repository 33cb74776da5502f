"""Runs each contender in a new process, times it, and gathers a case's rows."""

import ctypes
import gc
import importlib
import multiprocessing
import os
import signal
import statistics
import sys
import time
import traceback
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy
import torch

Result = TypeVar("Result")
Run = Callable[..., Any]
Samples = list[float] | dict[str, list[float]]
"""A dict makes several rows, with its keys appended to the contender's name."""
Rows = list[dict[str, Any]]

# A process that runs longer is taken to hang.
TIMEOUT_SECONDS = 180
# A slow contender's later calls stop once they have taken this long together.
ENOUGH_SECONDS = 2
CUDA_ERROR_NOT_INITIALIZED = 3


@dataclass(frozen=True)
class Contender:
    name: str
    module: str
    run: Run
    """Takes the imported module first, so that importing is not timed."""
    settings: dict[str, Any] = field(default_factory=dict)
    """Those in capitals are environment variables, and the others are keywords of `run`."""
    needs_gpu: bool = False
    is_slow: bool = False
    """It runs in the first round only."""
    times_itself: bool = False
    """`run` returns the samples, and is not given to the case's trial."""
    cpus: int | None = None
    """Its process is held to this many."""

    def on_cpus(self, count: int) -> "Contender":
        return replace(self, name=f"{self.name}, {count} CPUs", cpus=count)

    def at(self, suffix: str, **settings: Any) -> "Contender":
        name = f"{self.name}, {suffix}" if suffix else self.name
        return replace(self, name=name, settings=self.settings | settings)

    def measure(self, trial: Callable[[Run], Samples]) -> Samples:
        if self.cpus:
            os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: self.cpus])
        os.environ.update({key: str(each) for key, each in self.settings.items() if key.isupper()})
        keywords = {key: each for key, each in self.settings.items() if not key.isupper()}
        run = partial(self.run, importlib.import_module(self.module), **keywords)
        return run() if self.times_itself else trial(run)


def probe(name: str, measure: Callable[[], Samples], **traits: Any) -> Contender:
    """A row with a measurement of its own, such as a ceiling."""
    return Contender(name, "torch", lambda _: measure(), times_itself=True, **traits)


class ProcessError(Exception):
    pass


def isolated(function: Callable[[], Result]) -> Result:
    """Calls it in a forked process. The parent has imported torch, which saves seconds each time,
    but it must never compute with torch, touch CUDA or import tensorduct."""

    def child() -> None:
        signal.alarm(TIMEOUT_SECONDS)
        try:
            sender.send((function(), None))
        except ImportError as error:
            sender.send((None, ImportError(str(error))))
        except Exception:
            sender.send((None, ProcessError(traceback.format_exc())))
        os._exit(0)  # without waiting for a library's threads

    receiver, sender = multiprocessing.Pipe(duplex=False)
    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    sender.close()
    with receiver:
        try:
            result, error = receiver.recv()
        except EOFError:
            result, error = None, ProcessError("the process crashed, or ran out of time")
    process.join()
    if error:
        raise error
    return result


def now() -> float:
    """The time, once the GPU is idle."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def touch_free_memory(nbytes: int) -> None:
    """A virtual machine may hand idle pages back to its host, after which their first use costs
    ten times as much. A contender's rate would then depend on who ran before it."""
    free = os.sysconf("SC_AVPHYS_PAGES") * os.sysconf("SC_PAGESIZE")
    numpy.ones(min(nbytes, free * 3 // 4), numpy.uint8)


@dataclass
class Bench:
    folder: Path
    """Holds the files that cases share."""
    gpu: str | None
    scale: float
    rounds: int
    calls: int
    only: list[str]
    model: str | None
    """A real model's folder, or its name on the hub."""
    has_failed: bool = False

    @property
    def device(self) -> str:
        return "cuda:0" if self.gpu else "cpu"

    @property
    def scratch(self) -> Path:
        """Emptied after each case."""
        return self.folder / "scratch"

    def rates(
        self, work: Callable[[], Any], check: Run, nbytes: int, later: bool = False
    ) -> list[float]:
        """The GB/s of the process's first call, or of its `later` ones. Each call's outcome is
        checked and freed, and the next call starts at once."""
        torch.zeros(1, device=self.device)
        if not self.gpu:
            touch_free_memory(2 * nbytes)
        seconds: list[float] = []
        outcome = None
        while len(seconds) <= self.calls * later and sum(seconds[1:]) < ENOUGH_SECONDS:
            gc.collect()
            del outcome
            torch.cuda.empty_cache()
            start = now()
            outcome = work()
            seconds.append(now() - start)
            check(outcome)
        return [nbytes / each / 1e9 for each in seconds[later:]]

    def compare(
        self,
        baselines: Sequence[Contender],
        others: Sequence[Contender],
        trial: Callable[[Run], Samples] = lambda run: run(),
        once: bool = False,
    ) -> Rows:
        """The contenders take turns, so that a drifting machine treats all alike. One round is
        enough for a trial that repeats its call."""
        chosen = [each for each in others if any(word in each.name for word in self.only)]
        entrants = [each for each in (*baselines, *chosen) if self.gpu or not each.needs_gpu]
        samples: dict[tuple[str, bool], list[float]] = defaultdict(list)
        for _ in range(1 if once else self.rounds):
            for each in list(entrants):
                found = self._attempt(each, trial)
                if not found or each.is_slow:
                    entrants.remove(each)
                for suffix, values in found.items():
                    samples[each.name + suffix, each in baselines] += values
        return [_summary(*key, values) for key, values in samples.items()]

    def _attempt(self, contender: Contender, trial: Run) -> dict[str, list[float]]:
        try:
            found = isolated(partial(contender.measure, trial))
        except (ImportError, ProcessError) as error:
            print(f"{contender.name} is left out: {error}", file=sys.stderr)
            self.has_failed |= isinstance(error, ProcessError) or "tensorduct" in contender.name
            return {}
        return found if isinstance(found, dict) else {"": found}


def _summary(name: str, is_baseline: bool, values: list[float]) -> dict[str, Any]:
    figures = {"median": statistics.median(values), "low": min(values), "high": max(values)}
    row = {"name": name, **{key: round(each, 3) for key, each in figures.items()}}
    return row | {"runs": len(values)} | ({"is_baseline": True} if is_baseline else {})


def in_group(group: str, rows: Rows) -> Rows:
    """Their ratios are to their own baseline, and not to the case's others."""
    return [row | {"group": group} for row in rows]


def _has_started_cuda() -> bool:
    with suppress(OSError):
        status = ctypes.CDLL("libcuda.so.1").cuCtxGetCurrent(ctypes.byref(ctypes.c_void_p()))
        return bool(status != CUDA_ERROR_NOT_INITIALIZED)
    return False


def _after_importing(modules: Sequence[str], run: Run, bench: Bench) -> Rows:
    """Forks the contenders from a process that has imported these, which saves each of them
    seconds. If that starts CUDA, no fork could use it, and each imports for itself."""

    def parent() -> tuple[Rows, bool] | None:
        signal.alarm(0)  # each contender has its own
        os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
        for name in modules:
            importlib.import_module(name)
        return None if _has_started_cuda() else (run(bench), bench.has_failed)

    rows, bench.has_failed = isolated(parent) or (run(bench), bench.has_failed)
    return rows


@dataclass(frozen=True)
class Case:
    title: str
    run: Callable[[Bench], Rows]
    targets: dict[str, float]
    """By row: the least ratio to the best baseline, or the most that a cost may be."""
    is_cost: bool
    """Its figures are not GB/s: the title or the rows name the unit, and less is better."""


CASES: dict[str, Case] = {}


def case(
    name: str,
    title: str,
    targets: dict[str, float] | None = None,
    is_cost: bool = False,
    imports: Sequence[str] = (),
) -> Callable[[Run], Run]:
    def register(run: Run) -> Run:
        whole = partial(_after_importing, imports, run) if imports else run
        CASES[name] = Case(title, whole, targets or {}, is_cost)
        return run

    return register
