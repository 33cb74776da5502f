"""Keeps the weights that are needed next in memory, within a budget."""

import atexit
import functools
import os
import threading
import weakref
from collections.abc import Iterator, Sequence

import torch

from .._errors import UnsupportedError
from .._frameworks.torch_adapter import current_stream
from . import plan
from .pinned import padded
from .weight import Load, Weight, pin

_schedulers: "weakref.WeakSet[Scheduler]" = weakref.WeakSet()


class Scheduler:
    """The plan only decides what is read early and what is kept. A weight that is asked for and is
    not in memory is read then, so a wrong plan costs only time."""

    def __init__(self, modules: Sequence[Sequence[Weight]], budget: int, pinned: int) -> None:
        # Copies, since a cycle through `fetch` would keep the memory until a garbage collection.
        self._modules = [[Weight(**vars(each)) for each in weights] for weights in modules]
        self._sizes = [sum(each.spec.nbytes for each in weights) for weights in modules]
        self._budget, self._pinned_room = budget, pinned
        self._device = modules[0][0].device
        self._is_gpu = self._device.type == "cuda"
        self._lock = threading.RLock()
        self._values: dict[int, tuple[list[torch.Tensor], int]] = {}
        """For each module in memory, its tensors and the stream that they were allocated on."""
        self._loads: dict[int, tuple[Load, list[int]]] = {}
        """For each group that is being read, the load and the modules in it."""
        self._uses: dict[int, bool] = {}
        """The modules of this pass by first use, and whether each was used again later."""
        self._last_used = -1
        self._last_order: list[int] = []
        self._planned_order: list[int] | None = None
        self._follow(plan.make(self._sizes, range(len(modules)), (), budget))
        for module, weights in enumerate(modules):
            for index, weight in enumerate(weights):
                weight.fetch = functools.partial(self._fetch, module, index)
        _schedulers.add(self)

    def _follow(self, new: plan.Plan) -> None:
        self.cancel()
        self._plan = new
        self._group_of = {each: at for at, group in enumerate(new.groups) for each in group}
        self._streamed = [[at for at in group if at not in new.resident] for group in new.groups]
        self._group_bytes = [sum(self._sizes[at] for at in group) for group in self._streamed]
        self._values = {at: each for at, each in self._values.items() if at in new.resident}
        self._held: list[int] = []
        self._pin()

    def _pin(self) -> None:
        """Nothing is unpinned for a new plan, since pinning takes longer than several reads."""
        streamed = (self._modules[at] for group in self._streamed for at in group)
        modules = [each for each in streamed if each[0].pinned_bytes is None]
        sizes = [sum(padded(each.spec.nbytes) for each in weights) for weights in modules]
        if chosen := plan.spread(range(len(modules)), sizes, self._pinned_room):
            pin([weight for at in chosen for weight in modules[at]])
            self._pinned_room -= sum(sizes[at] for at in chosen)

    def cancel(self) -> None:
        """Stops reading ahead."""
        self._current = -1
        while self._loads:
            self._loads.popitem()[1][0].cancel()

    def forget_uses(self) -> None:
        """The uses so far are not part of a pass."""
        self._uses, self._last_used = {}, -1

    def end_pass(self) -> None:
        """Plans for the order of the first pass, and later for any order that comes twice in a row.
        So experts that change with each token do not change the resident set."""
        with self._lock:
            uses = self._uses
            self.forget_uses()
            order = list(uses)
            if not order:
                return
            is_trusted = self._planned_order is None or order == self._last_order
            self._last_order = order
            if is_trusted and order != self._planned_order:
                self._planned_order = order
                repeated = [each for each in order if uses[each]]
                new = plan.make(self._sizes, order, repeated, self._budget)
                if new != self._plan:
                    self._follow(new)
                    self._advance(new.loop)

    def _fetch(self, module: int, index: int) -> torch.Tensor:
        if self._is_gpu and torch.cuda.is_current_stream_capturing():
            raise UnsupportedError("a CUDA graph cannot capture offloaded weights, which move")
        with self._lock:
            if module != self._last_used:
                self._uses[module] = module in self._uses
                self._last_used = module
            group = self._group_of[module]
            is_missing = module not in self._values
            if is_missing or (group != self._current and module not in self._plan.resident):
                self._advance(group)
            if is_missing:
                self._receive(group)
            tensors, stream = self._values[module]
        tensor = tensors[index]
        if self._is_gpu and stream != current_stream(self._device.index):
            tensor.record_stream(torch.cuda.current_stream(self._device))
        return tensor

    def _window_from(self, group: int) -> Iterator[int]:
        """This group, and as many of the next as fit."""
        count, loop = len(self._plan.groups), self._plan.loop
        room = self._plan.window
        for each in (*range(group, count), *range(loop, group)):
            room -= self._group_bytes[each]
            if room < 0:
                return
            yield each

    def _advance(self, group: int) -> None:
        """Frees what is not in the window any more, and only then starts to read what is."""
        self._current = -1
        wanted = list(self._window_from(group))
        for each in set(self._held).difference(wanted):
            if each in self._loads:
                self._loads.pop(each)[0].cancel()
            for module in self._streamed[each]:
                self._values.pop(module, None)
        self._held = wanted
        for each in wanted:
            if each not in self._loads:
                self._start(each)
        self._current = group

    def _start(self, group: int) -> None:
        if missing := [each for each in self._plan.groups[group] if each not in self._values]:
            weights = [weight for each in missing for weight in self._modules[each]]
            self._loads[group] = Load(weights), missing

    def _receive(self, group: int) -> None:
        """If the load fails or is interrupted, nothing of it is kept, and the next use retries."""
        load, modules = self._loads.pop(group)
        tensors = iter(load.wait())
        for each in modules:
            self._values[each] = [next(tensors) for _ in self._modules[each]], load.stream


@atexit.register
def _cancel_all() -> None:
    """The framework is about to free the memory that is being filled."""
    for scheduler in list(_schedulers):
        scheduler.cancel()


def _forget_parent() -> None:
    for scheduler in list(_schedulers):
        scheduler._lock = threading.RLock()  # a thread that the child lacks may hold it
        if not scheduler._is_gpu:  # a child cannot use CUDA, not even to free an event
            scheduler.cancel()


os.register_at_fork(after_in_child=_forget_parent)
