"""Reading a model's tensors to their devices before its loader takes them."""

import itertools
import math
import operator
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch

from .._engine.job import Job
from .._frameworks.torch_adapter import resolve_device
from .._integration.tensor_reader import TensorReader
from .._loading import name_rules, new_tensors
from .._loading.checkpoint import Checkpoint, catalog_of
from .._loading.options import LoadOptions
from .._loading.tensor_specs import TensorSpec, narrowed

# The loader works on one batch while the next ones arrive. The engine serves its jobs in turn, so
# only a few run at a time. The first are smaller, so that they do not all end together.
_MOST_JOBS = 3
_FIRST_BATCH_BYTES, _MOST_BATCH_BYTES = 128 << 20, 512 << 20


class Target(NamedTuple):
    """What the loader wants of a stored tensor. With no dtype, it wants the stored one."""

    name: str
    device: Any
    dtype: torch.dtype | None


def _bytes_left(job: Job[Any]) -> int:
    _, done, total = job.poll(0)
    return total - done


class BatchedReads:
    """For one thread. It reads in batches, each of which is one job of the engine."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self._catalog = catalog_of(checkpoint).as_opened()
        self._reader = TensorReader(checkpoint)
        self._allocators = new_tensors.Allocators(self._catalog, LoadOptions("cpu"))
        self._waiting: dict[str, TensorSpec] = {}
        self._order: Iterator[TensorSpec] = iter(())
        self._started: dict[str, TensorSpec] = {}
        """Those that are in flight or have arrived, until they are taken."""
        self._started_bytes = 0
        self._most_bytes = math.inf
        self._batch_bytes = _FIRST_BATCH_BYTES
        self._jobs: list[Job[dict[str, Any]]] = []
        self._arrived: dict[str, torch.Tensor] = {}

    @property
    def has_started(self) -> bool:
        return bool(self._started)

    def _spec(self, target: Target) -> TensorSpec | None:
        """None for a tensor that is mapped, or that goes to a device that only torch can reach."""
        device = torch.device("cpu" if target.device is None else target.device)
        stored = self._catalog.entry(target.name)[1]
        wanted = stored if target.dtype is None else name_rules.dtype_name(target.dtype)
        # Some versions of torch round a float64 twice, and the result is to equal theirs.
        if stored == "float64" or not name_rules.can_deliver(stored, wanted):
            wanted = stored
        if device.type == "cuda":
            return narrowed(self._catalog, target.name, ..., wanted, resolve_device(device))
        if device.type != "cpu" or (wanted == stored and self.checkpoint[target.name].is_plain):
            return None
        return narrowed(self._catalog, target.name, ..., wanted, device)

    def nbytes_of(self, target: Target) -> int:
        """What reading it ahead would allocate."""
        spec = self._spec(target)
        return 0 if spec is None else spec.nbytes

    def _reserving(self, specs: Iterable[TensorSpec]) -> Iterator[TensorSpec]:
        """Across batches, since one alone is too small to reserve GPU memory for."""
        for device, run in itertools.groupby(specs, operator.attrgetter("device")):
            yield from self._allocators.on(device).reserving(run)

    def _start(self, batch: list[TensorSpec]) -> None:
        self._jobs.append(new_tensors.start(self._catalog, batch, LoadOptions(), self._allocators))
        self._started.update((spec.name, spec) for spec in batch)
        self._started_bytes += sum(spec.nbytes for spec in batch)

    def _start_batch(self) -> None:
        batch, nbytes = [], 0
        for spec in self._order:
            batch.append(self._waiting.pop(spec.name))
            nbytes += spec.nbytes
            if nbytes >= self._batch_bytes:
                break
        self._batch_bytes = min(2 * self._batch_bytes, _MOST_BATCH_BYTES)
        self._start(batch)

    def _finish(self, job: Job[dict[str, Any]]) -> None:
        self._arrived.update(self._reader.tally.wait(job))
        self._jobs.remove(job)

    def _start_more(self) -> None:
        for job in [job for job in self._jobs if job.poll(0)[0]]:
            self._finish(job)
        while self._waiting and self._started_bytes < self._most_bytes:
            if len(self._jobs) >= _MOST_JOBS:
                break
            self._start_batch()

    def _pop(self, name: str) -> torch.Tensor:
        self._start_more()
        while name not in self._arrived:
            self._finish(min(self._jobs, key=_bytes_left))
            self._start_more()
        self._started_bytes -= self._started.pop(name).nbytes
        return self._arrived.pop(name)

    def guess(self, targets: Iterable[Target]) -> None:
        """Start on all of these, as one job that needs no further call to keep it going."""
        if specs := [spec for spec in map(self._spec, targets) if spec is not None]:
            self._start(specs)

    def expect(self, targets: Iterable[Target], most_bytes: float) -> None:
        """Start reading them in this order, until `most_bytes` wait to be taken.

        What was guessed is kept if it is wanted in the same form. The rest is freed before any
        more is allocated.
        """
        specs = {spec.name: spec for spec in map(self._spec, targets) if spec is not None}
        for name in [name for name, spec in self._started.items() if specs.get(name) != spec]:
            self._pop(name)
        self._waiting = {name: spec for name, spec in specs.items() if name not in self._started}
        self._order = self._reserving(list(self._waiting.values()))
        self._most_bytes = most_bytes
        self._start_more()

    def take(self, target: Target) -> torch.Tensor:
        """Ready on every stream. A tensor that was not expected is read now."""
        name, device, dtype = target
        while name in self._waiting:
            self._start_batch()
        if name not in self._started:
            return self._reader.read(name, device, dtype)
        return self._pop(name).to(dtype=dtype)

    def close(self) -> None:
        """Stops the reads and frees what was not taken, which a traceback would keep alive."""
        while self._jobs:
            self._jobs.pop().abandon()
        self._arrived.clear()
        self._reader.tally.count(None)
        self._catalog.close()
        self.checkpoint.close()
