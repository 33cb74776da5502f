"""Keeps the weights that are needed next in memory, within a budget."""

import atexit
import functools
import os
import threading
import weakref
from collections.abc import Collection, Iterator, Sequence

import torch

from .._errors import UnsupportedError
from .._frameworks.torch_adapter import current_stream
from . import plan
from .pinned import padded
from .weight import Load, Place, Weight, pin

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
        self._repeated: list[int] = []
        self._kept: set[int] = set()
        """These may have been written to, so they never leave. Their bytes are taken from
        `_budget`, and their `_sizes` are 0."""
        self._follow(self._new_plan())
        for module, weights in enumerate(modules):
            for index, weight in enumerate(weights):
                weight.fetch = functools.partial(self._fetch, module, index)
                weight.place = Place(self, module, index)
        _schedulers.add(self)

    def _new_plan(self) -> plan.Plan:
        order = self._planned_order or range(len(self._sizes))
        new = plan.make(self._sizes, order, self._repeated, self._budget)
        return new._replace(resident=new.resident | self._kept)

    def check_room(self, modules: Collection[int], growth: int, action: str) -> None:
        """The largest of the other modules must still fit."""
        others = (size for at, size in enumerate(self._sizes) if at not in modules)
        needed = sum(self._sizes[at] for at in modules) + growth + max(others, default=0)
        if needed > self._budget:
            first = self._modules[min(modules)][0]
            more = f" and {len(modules) - 1} more modules" if len(modules) > 1 else ""
            raise UnsupportedError(
                f"{first.catalog.path}: tensor {first.spec.name!r} is offloaded, and {action} "
                f"needs it{more} to stay in memory, for which the budget is "
                f"{needed - self._budget} bytes too small; clone() gives an ordinary tensor"
            )

    def keep(self, modules: set[int], action: str) -> None:
        with self._lock:
            if modules <= self._kept:
                return
            self.check_room(modules, 0, action)
            for each in modules:
                self._budget -= self._sizes[each]
                self._sizes[each] = 0
            self._kept |= modules
            self._follow(self._new_plan())  # which frees the room for them
            for each in modules.difference(self._values):
                load = Load(self._modules[each])
                self._values[each] = load.wait(), load.stream

    def replace(self, weight: Weight, nbytes: int) -> None:
        """An ordinary tensor of this size takes the place of a writable weight, whose memory then
        lives only as long as its views."""
        assert weight.place
        with self._lock:
            _, module, index = weight.place
            weight.hold(weight.value())
            self._values[module][0][index] = torch.empty(0)
            self._budget -= nbytes - weight.spec.nbytes
            self._follow(self._new_plan())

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
                self._repeated = [each for each in order if uses[each]]
                new = self._new_plan()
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
