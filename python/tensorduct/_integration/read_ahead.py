"""Reading ahead of a caller that asks for one tensor after another, in a predictable order."""

import itertools
import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from .._errors import Error
from .._loading import streaming
from .._loading.checkpoint import Checkpoint, catalog_of
from .._loading.new_tensors import allocator_on
from .._loading.options import DEFAULT_BUDGET, LoadOptions
from .._loading.stored_tensor import StoredTensor
from .._loading.stream_plan import plan_stream
from .._loading.tensor_specs import Pairs

# Two in order prove little: they may be one layer's bias and weight.
_LEAST_RUN = 3
# A run may pass over one byte for this many that it takes.
_TAKEN_PER_SKIPPED = 4
# The caller needs memory too, and we know only what torch has free.
_FREE_PER_BUDGET = 4
_CAUTIOUS_BUDGET = 256 << 20

_Source = tuple[Checkpoint, Callable[[str], bool]]


class _Run:
    """The latest requests that have followed one order."""

    def __init__(self, names: list[str], checkpoint: Checkpoint) -> None:
        entries = catalog_of(checkpoint).entries
        self.names = names
        self._places = {name: place for place, name in enumerate(names)}
        self._offsets = [0, *itertools.accumulate(entries[name][3] for name in names)]
        self.place = self._first = self._taken_bytes = self.length = 0

    def follow(self, name: str) -> None:
        """Extend the run, or start a new one."""
        place, offsets = self._places[name], self._offsets
        skipped = offsets[place] - offsets[self._first] - self._taken_bytes
        may_skip = _TAKEN_PER_SKIPPED * skipped <= self._taken_bytes
        if not (self.length and place > self.place and (may_skip or place == self.place + 1)):
            self._first, self._taken_bytes, self.length = place, 0, 0
        self.place = place
        self._taken_bytes += offsets[place + 1] - offsets[place]
        self.length += 1


class ReadAhead:
    """Gives what `tensor.read()` gives, or raises what it raises. Threads may share it."""

    def __init__(self, checkpoint: Checkpoint, is_read: Callable[[str], bool]) -> None:
        """`is_read` tells the names that may be asked for."""
        self._source: _Source | None = checkpoint, is_read
        """None once reading ahead has been given up."""
        self._lock = threading.Lock()
        self._least_run = _LEAST_RUN
        self._last: str | None = None
        self._context: object = None
        self._runs: list[_Run] = []
        self._stream: tuple[_Run, Pairs] | None = None

    def read(self, tensor: StoredTensor) -> Any:
        if not self._lock.acquire(blocking=False):
            return tensor.read()
        try:
            # The failure may be that of another tensor, or come from the memory held for others.
            with suppress(Error, MemoryError):
                if (source := self._source) and self._predict(tensor.name, *source):
                    return self._take(tensor.name)
                if self._stream is not None:
                    return tensor.read()
            if self._stream is not None:
                self._source = None
        except BaseException:
            self._stop()
            raise
        finally:
            if self._source is None:
                self._stop()
            self._lock.release()
        return tensor.read()

    def close(self) -> None:
        self._source = None
        if self._lock.acquire(blocking=False):  # or else the thread that holds it stops the stream
            try:
                self._stop()
            finally:
                self._lock.release()

    def _stop(self) -> None:
        stream, self._stream = self._stream, None
        if stream is not None:
            stream[1].close()

    def _predict(self, name: str, checkpoint: Checkpoint, is_read: Callable[[str], bool]) -> bool:
        """Whether the stream, started here if need be, has this name still to come."""
        last, self._last = self._last, name
        if last == name:
            return False
        catalog = catalog_of(checkpoint)
        allocator = allocator_on(catalog, LoadOptions(), catalog.device)
        # A tensor must have been allocated as the request for it would have allocated it.
        is_torch = catalog.framework == "torch"
        is_inference = is_torch and sys.modules["torch"].is_inference_mode_enabled()
        caller = os.getpid(), threading.get_ident()
        context = caller, allocator.device, allocator.stream, is_inference
        previous, self._context = self._context, context
        if last is None:
            return False
        if not self._runs:
            stored = list(filter(is_read, checkpoint))
            self._runs = [_Run(names, checkpoint) for names in (sorted(stored), stored)]
            for run in self._runs:
                run.follow(last)
        for run in self._runs:
            run.length *= context == previous
            run.follow(name)
        if self._stream is not None and self._stream[0].length == 1:
            self._stop()
            self._least_run *= 2  # which bounds what wrong predictions waste
        run = max(self._runs, key=lambda each: each.length)
        if self._stream is None and run.length >= self._least_run:
            budget = _CAUTIOUS_BUDGET
            if is_torch and allocator.on_gpu:
                from .._frameworks.torch_adapter import free_bytes

                budget = min(DEFAULT_BUDGET, free_bytes(allocator.device) // _FREE_PER_BUDGET + 1)
            options = LoadOptions(allocator.device, names=run.names[run.place :], budget=budget)
            self._stream = run, streaming.reserving(plan_stream(catalog, options))
        return self._stream is not None

    def _take(self, name: str) -> Any:
        assert self._stream is not None
        run, pairs = self._stream
        tensor = next(tensor for found, tensor in pairs if found == name)
        if name == run.names[-1]:
            self._stop()
        return tensor
