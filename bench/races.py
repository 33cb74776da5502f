"""The work that contenders are set. Each entry runs in a process of its own, and is checked."""

import os
import shutil
import signal
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from checkpoints import Checkpoint
from chunk_probes import Array
from contender import Contender
from costs import Cost, timed, touch_free_memory, watched
from probes import release_memory

import tensorduct

# What a process's first call may spend on pinning memory and opening drivers.
_SETUP_SECONDS = 3
# Warm calls stop once they have taken this long together.
_ENOUGH_SECONDS = 1.5
# Setting up is a small part of a first call this long, so its time is taken as it is.
_TOO_LONG_TO_REPEAT_SECONDS = 8


class Race:
    nbytes: int
    is_warm = True
    """Then a process's first call gives only the memory, and the later ones the time."""
    keeps_tensors = True

    @property
    def patience(self) -> float:
        """The seconds after which a call is taken to hang."""
        return 20 + self.nbytes / 50e6

    def work(self, run: Callable[..., Any], device: str) -> Callable[[], Any]:
        raise NotImplementedError

    def check(self, outcome: Any, device: str) -> None:
        raise NotImplementedError


@dataclass
class Load(Race):
    checkpoint: Checkpoint
    is_warm: bool = True

    def __post_init__(self) -> None:
        self.nbytes = self.checkpoint.nbytes

    def work(self, run: Callable[..., Any], device: str) -> Callable[[], Any]:
        if not self.is_warm:
            self.checkpoint.evict()
        return lambda: dict(run(self.checkpoint, device))

    def check(self, outcome: Any, device: str) -> None:
        assert all(each.device == torch.device(device) for each in outcome.values())
        self.checkpoint.check(outcome)


class Share(Load):
    def __post_init__(self) -> None:
        self.nbytes = self.checkpoint.share_bytes

    def check(self, outcome: Any, device: str) -> None:
        self.checkpoint.check_share(outcome, device)


@dataclass
class Save(Race):
    checkpoint: Checkpoint
    is_warm = keeps_tensors = False

    def __post_init__(self) -> None:
        self.nbytes = self.checkpoint.nbytes

    @property
    def path(self) -> Path:
        return self.checkpoint.folder / "saved"

    def remove(self) -> None:
        shutil.rmtree(self.path) if self.path.is_dir() else self.path.unlink(missing_ok=True)
        os.sync()  # or the next contender pays for the freeing

    def work(self, run: Callable[..., Any], device: str) -> Callable[[], Any]:
        self.remove()
        return partial(run, self.checkpoint.tensors(device), self.path)

    def check(self, outcome: Any, device: str) -> None:
        self.checkpoint.check(tensorduct.load(self.path, device, cache="bypass"))
        self.remove()


@dataclass
class ReadArray(Race):
    array: Array

    def __post_init__(self) -> None:
        self.nbytes = self.array.nbytes

    def work(self, run: Callable[..., Any], device: str) -> Callable[[], Any]:
        return partial(run, self.array.path, device)

    def check(self, outcome: Any, device: str) -> None:
        assert outcome.device == torch.device(device)
        self.array.check(outcome)


def enter(
    race: Race, contender: Contender, device: str, warm_calls: int, rate_to_beat: float = 0
) -> list[Cost]:
    """Memory is counted beyond the tensors that are returned. The process is ended if a call hangs,
    or falls hopelessly short of `rate_to_beat`."""
    patience = _SETUP_SECONDS + 2 * race.nbytes / rate_to_beat if rate_to_beat else race.patience
    run = contender.prepare()
    torch.zeros(1, device=device)
    costs: list[Cost] = []
    for _ in range(1 + warm_calls * race.is_warm):
        if sum(each.seconds for each in costs[1:]) > _ENOUGH_SECONDS:
            break
        cost = replace(costs[0]) if costs else Cost()
        work = race.work(run, device)
        if device == "cpu":
            touch_free_memory(3 * race.nbytes)  # the tensors, the page cache, a rival's copy
        signal.setitimer(signal.ITIMER_REAL, patience)
        outcome = (timed if costs else watched)(work, device, cost)
        signal.setitimer(signal.ITIMER_REAL, 0)
        if not costs and race.keeps_tensors:
            cost.host_bytes -= race.nbytes * (device == "cpu")
            cost.gpu_bytes -= race.nbytes * (device != "cpu")
        costs.append(cost)
        race.check(outcome, device)
        del work, outcome
        release_memory(device)
        if costs[0].seconds > _TOO_LONG_TO_REPEAT_SECONDS:
            return costs
    return costs[race.is_warm :]
